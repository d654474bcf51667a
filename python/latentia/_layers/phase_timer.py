import itertools
import time
from typing import Any

import torch

from latentia._ops.device import DeviceLike, resolve_device

PHASES = ("projection", "up_projection", "attention")


class _HostEvent:
    """The part of `torch.cuda.Event` that timing needs, for the CPU."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end._seconds - self._seconds) * 1e3


class PhaseTimer:
    """A `Step.on_phase` hook that times a layer's phases.

    In a CUDA graph the marks are captured too, and `seconds` describes the latest replay.
    """

    def __init__(self, device: DeviceLike) -> None:
        self._on_gpu = resolve_device(device).type == "cuda"
        self._events: list[Any] = []
        self._phases: list[str | None] = []

    def __call__(self, phase: str | None) -> None:
        if self._phases and self._phases[-1] == phase:
            return
        if len(self._events) == len(self._phases):
            self._events.append(
                torch.cuda.Event(enable_timing=True, external=True)
                if self._on_gpu
                else _HostEvent()
            )
        self._events[len(self._phases)].record()
        self._phases.append(phase)

    def seconds(self) -> dict[str, float]:
        """Waits for the marks since `reset`, and adds up the time of each phase."""
        totals = dict.fromkeys(PHASES, 0.0)
        events = self._events[: len(self._phases)]
        for phase, (start, end) in zip(self._phases, itertools.pairwise(events), strict=False):
            if phase is not None:
                end.synchronize()
                totals[phase] = totals.get(phase, 0.0) + start.elapsed_time(end) / 1e3
        return totals

    def reset(self) -> None:
        self._phases.clear()
