"""Workspaces that vLLM counts before it sizes its cache, and that its sleep mode leaves alone."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from latentia._ops.attention import Attention, workspace_bytes
from latentia._ops.config import Config, IndexerConfig
from latentia._ops.device import DeviceLike, resolve_device

Owner = TypeVar("Owner")


class Reservation:
    """Memory that layers take while the model loads, and lend to their metadata builders."""

    def __init__(self, size: int, device: torch.device, copies: int) -> None:
        self._device = device
        self._spare = [_allocate(size, device) for _ in range(copies)]
        self._shared: weakref.WeakValueDictionary[Config, Attention] = weakref.WeakValueDictionary()

    def lend(self, kind: type[Owner], config: Config | IndexerConfig) -> Owner:
        """A `kind(config, device, workspace)`, whose workspace comes back when it is deleted."""
        size = workspace_bytes(config, self._device)
        workspace = self._spare.pop() if self._spare else None
        if workspace is None or len(workspace) < size:
            workspace = _allocate(size, self._device)
        owner = kind(config, self._device, workspace)  # type: ignore[call-arg]
        weakref.finalize(owner, self._spare.append, workspace)
        return owner

    def share(self, config: Config) -> Attention:
        """One `Attention` for all borrowers, which must keep no plan in it and use one stream."""
        attention = self._shared.get(config)
        if attention is None:
            attention = self._shared[config] = self.lend(Attention, config)
        return attention


_reservations: weakref.WeakValueDictionary[object, Reservation] = weakref.WeakValueDictionary()


def reserve(config: Config | IndexerConfig, device: DeviceLike, copies: int) -> Reservation:
    """Layers of one config share one reservation, which lasts as long as any of them."""
    device = resolve_device(device)
    reservation = _reservations.get((config, device))
    if reservation is None:
        reservation = Reservation(workspace_bytes(config, device), device, copies)
        _reservations[config, device] = reservation
    return reservation


def _allocate(size: int, device: torch.device) -> Tensor:
    # Sleep discards vLLM's memory pools, and the kernels need their counters to stay zero. PyTorch
    # routes only the current thread's allocations to a pool, so another thread's lie outside.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: torch.empty(size, dtype=torch.uint8, device=device)).result()
