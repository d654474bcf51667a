"""The one way in which Latentia times a call."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

DEFAULT_REPEATS = 15
_REST_SECONDS = 0.02
_CPU_BUDGET_SECONDS = 2.0
_CPU_LEAST_REPEATS = 3
_HOST_CALLS = 100


def time_calls(
    calls: Sequence[Call], device: torch.device, repeats: int = DEFAULT_REPEATS, rest: bool = True
) -> float:
    """Median microseconds per call. The calls do the same work, each on inputs of its own.

    With `rest`, a GPU pauses before each sample, so that it runs at its highest clocks.
    """
    if device.type == "cuda":
        with torch.cuda.device(device):
            return statistics.median(_graph_samples(calls, repeats, rest))
    return statistics.median(_cpu_samples(calls, repeats))


def time_on_host(call: Call, device: torch.device, repeats: int = DEFAULT_REPEATS) -> float:
    """Median microseconds until the call returns, whether or not the device has finished."""
    samples = []
    for _ in range(repeats + 1):
        _synchronise(device)
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / _HOST_CALLS)
    _synchronise(device)
    return statistics.median(samples[1:])


def _synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    """Not ``torch.cuda.graph``, which empties the allocator's cache each time."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        calls[0]()  # cuBLAS and cuDNN set themselves up for each stream, which cannot be captured.
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def _graph_samples(calls: Sequence[Call], repeats: int, rest: bool) -> list[float]:
    graph = _capture(calls)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        time.sleep(_REST_SECONDS if rest else 0)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / len(calls))
    return samples


def _cpu_samples(calls: Sequence[Call], repeats: int) -> list[float]:
    calls[-1]()
    deadline = time.perf_counter() + _CPU_BUDGET_SECONDS
    samples = []
    for repeat in range(repeats):
        start = time.perf_counter()
        if start > deadline and repeat >= _CPU_LEAST_REPEATS:
            break
        calls[repeat % len(calls)]()
        samples.append((time.perf_counter() - start) * 1e6)
    return samples
