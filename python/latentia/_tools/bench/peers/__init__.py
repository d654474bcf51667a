"""Other libraries' kernels on a workload's own inputs, checked and timed in the same run."""

import importlib.util
from collections.abc import Iterator

import torch

from latentia._core import Error
from latentia._tools.bench.peers import flashinfer, vllm_attention, vllm_indexer
from latentia._tools.bench.peers.peer import Peer
from latentia._tools.bench.timing import time_calls
from latentia._tools.bench.workloads.base import Workload

_SOURCES = {"flashinfer": (flashinfer,), "vllm": (vllm_attention, vllm_indexer)}


def _installed() -> list[str]:
    return [package for package in _SOURCES if importlib.util.find_spec(package)]


def require_runnable(device: torch.device) -> None:
    if device.type != "cuda":
        raise Error("--peers needs a GPU, for the kernels of vLLM and FlashInfer")
    if not _installed():
        raise Error("--peers needs vLLM or FlashInfer: install latentia[vllm] or latentia[peers]")


def _peers(workload: Workload) -> Iterator[Peer]:
    if not (workload.case.tree or workload.case.invariant):
        for package in _installed():
            for source in _SOURCES[package]:
                yield from source.peers(workload)


def time_peers(workload: Workload, repeats: int) -> tuple[dict[str, float], dict[str, Exception]]:
    """Each peer's best time, and why the others have none."""
    times: dict[str, float] = {}
    failures: dict[str, Exception] = {}
    for peer in _peers(workload):
        try:
            calls = peer.make_calls()
            workload.check_output(peer.name, calls[-1](), peer.tolerance)
            time = time_calls(calls, workload.device, repeats)
            times[peer.name] = min(time, times.get(peer.name, time))
        except Exception as error:  # These libraries refuse a shape with errors of many types.
            failures.setdefault(peer.name, error.with_traceback(None))
    return times, {name: error for name, error in failures.items() if name not in times}
