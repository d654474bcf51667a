"""What FlashMLA's functions keep between calls: workspaces, and the work done once for a step."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from latentia import _core
from latentia._ops.attention import Attention
from latentia._ops.config import Config

Value = TypeVar("Value")


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Memo(Generic[Value]):
    """The last result of some work on the device, which is repeated only if its inputs differ.

    Each CUDA graph repeats it, so that a replay follows the tensors. PyTorch counts no writes to a
    tensor that was made in inference mode, so outside a graph such a tensor always differs.
    """

    _value: Value

    def __init__(self) -> None:
        self._key: object = None
        self._inputs: tuple[Tensor, ...] = ()  # While they live, no other takes their addresses.

    def get(self, settings: object, inputs: tuple[Tensor, ...], work: Callable[[], Value]) -> Value:
        device = inputs[0].device
        capture = _core.capture_id(device) if _is_capturing(device) else None
        versions = [None if tensor.is_inference() else tensor._version for tensor in inputs]
        places = [
            (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs
        ]
        key = (settings, capture, threading.get_ident(), versions, places)
        if key != self._key or (capture is None and None in versions):
            self.forget()
            self._value = work()
            self._key, self._inputs = key, inputs
        return self._value

    def forget(self) -> None:
        self._key = None


class SharedAttention:
    """An Attention with FlashMLA's LSE, for all calls of one shape on one stream."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.attention = Attention(config, device)
        self.attention._native.use_positive_empty_lse()
        self.unit_scale = torch.ones(1, dtype=torch.float32, device=device)
        self._indptrs: dict[int, Tensor] = {}
        self._plan: Memo[None] = Memo()
        self._is_in_a_graph = False

    def plan(self, step: object, q_len: int, lengths: Tensor, table: Tensor, causal: bool) -> None:
        """Plans unless the current plan is this one. `step` is the caller's metadata."""

        def work() -> None:
            q_indptr = self._indptr(q_len)[: len(lengths) + 1]
            self.attention.plan(q_indptr, lengths, table, max(q_len, 1), causal)

        if _is_capturing(lengths.device):
            self._is_in_a_graph = True
        elif self._is_in_a_graph:
            self._plan.forget()  # A replay may have replaced the plan since the last call.
        if isinstance(step, Tensor):
            self._plan.get((q_len, causal), (lengths, table, step), work)
        else:
            self._plan.get((q_len, causal, step), (lengths, table), work)

    def _indptr(self, q_len: int) -> Tensor:
        if q_len in self._indptrs:
            return self._indptrs[q_len]
        device, requests = self.attention.device, self.attention.config.max_batch
        indptr = torch.arange(requests + 1, dtype=torch.int32, device=device) * q_len
        if not _is_capturing(device):  # A captured one is filled only by its own graph.
            self._indptrs[q_len] = indptr
        return indptr


# FlashMLA's interface has no object that outlives a step, so the workspaces are kept here, for each
# config and stream. None is ever dropped, since a CUDA graph may point into it.
_attentions: dict[tuple[Any, ...], dict[int, SharedAttention]] = {}


def round_limit(needed: int, least: int) -> int:
    """A power of two, so that many shapes share a workspace."""
    return max(least, 1 << (needed - 1).bit_length())


def shared_attention(device: torch.device, **fields: Any) -> SharedAttention:
    by_stream = _attentions.setdefault((device, *fields.items()), {})
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    if stream in by_stream:
        return by_stream[stream]
    if _is_capturing(device):
        # Building one synchronises. PyTorch captures on a stream of its own, after the warm-up's.
        if not by_stream:
            raise _core.Error("call this function once with these shapes before capturing it")
        return next(reversed(by_stream.values()))
    return by_stream.setdefault(stream, SharedAttention(Config(**fields), device))
