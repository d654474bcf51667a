"""Runs cases. One that fails is recorded, and the others go on."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import latentia as lt
from latentia._tools.bench.baselines import baselines
from latentia._tools.bench.cases import Case, base_of, recorded_peers
from latentia._tools.bench.floor import floor_microseconds, measure_rates
from latentia._tools.bench.inputs import RandomPool
from latentia._tools.bench.peers import time_peers
from latentia._tools.bench.results import Measurement, Result, Run
from latentia._tools.bench.timing import DEFAULT_REPEATS, Call, time_calls, time_on_host
from latentia._tools.bench.verify import Mismatch
from latentia._tools.bench.workloads import make_workload
from latentia._tools.bench.workloads.base import Workload
from latentia._tools.bench.workloads.decode import DecodeWorkload

_FAILURES = (lt.Error, Mismatch, RuntimeError)
_PLANS_PER_GRAPH = 32
_PLANNED = {
    "256 requests": Case(batch=256, kv_len=2048, lengths="ramp"),
    "256 requests that share 32K keys": Case(
        batch=256, kv_len=64, prefix=32768, shared_prefixes=True
    ),
}


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    repeats: int = DEFAULT_REPEATS
    all_kernels: bool = False
    baselines: bool = True
    peers: bool = False
    trace: Sequence[int] = ()


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()  # Arm's kernel gives no name.


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


class Runner:
    def __init__(self, device: torch.device, options: Options) -> None:
        self._device = device
        self._options = options
        self._pool = RandomPool(device)
        self._times: dict[Case, float] = {}
        on_gpu = device.type == "cuda"
        self.run = Run(
            device=_device_name(device),
            threads=None if on_gpu else torch.get_num_threads(),
            software=f"latentia {lt.__version__}, torch {torch.__version__}",
            repeats=options.repeats,
        )

    def run_case(self, case: Case) -> Result:
        known = len(self._options.trace)
        if case.lengths == "trace" and known < case.batch:
            cause = f"the trace has {known}" if known else "no --trace was given"
            note = f"it needs the lengths of a trace's first {case.batch} requests, and {cause}"
            result = Result(case, "skipped", note=note)
        else:
            try:
                result = self._measure(case)
            except _FAILURES as error:
                result = Result(case, "failed", note=_first_line(error))
        self.run.results.append(result)
        return result

    def run_overheads(self) -> None:
        backend, repeats = self._options.backend, self._options.repeats
        try:
            if self._device.type == "cuda":
                for name, case in _PLANNED.items():
                    many = DecodeWorkload(case, self._pool)
                    plans = [partial(many.plan, many.attention(backend))] * _PLANS_PER_GRAPH
                    time = time_calls(plans, self._device, repeats)
                    self.run.overheads[f"plan for {name}, on the device"] = time
            small = DecodeWorkload(Case(kv_len=1), self._pool)
            call = small.calls(small.attention(backend))[0]
            allocating: Call = partial(call, out=None, lse=None)  # type: ignore[call-arg]
            for outputs, variant in (("given", call), ("allocated", allocating)):
                time = time_on_host(variant, self._device, repeats)
                self.run.overheads[f"eager decode on the host, outputs {outputs}"] = time
        except _FAILURES as error:
            self.run.overheads_failure = _first_line(error)

    def _measure(self, case: Case) -> Result:
        options = self._options
        if self.run.rates is None:
            self.run.rates = measure_rates(self._pool)
        base_time = self._base_time(case) if case.base else None
        workload = make_workload(case, self._pool, trace=options.trace)
        timed = workload.measure(options.backend, options.repeats)
        self._times[case] = timed.microseconds
        measurement = Measurement(
            kernel=timed.kernel,
            time=timed.microseconds,
            floor=floor_microseconds(workload, self.run.rates),
            bytes=workload.bytes_moved,
            flops=workload.flops,
            error=timed.error,
            peers=recorded_peers(self.run.device, case, options.trace),
            base_time=base_time,
        )
        failures = self._time_kernels(workload, measurement) if options.all_kernels else []
        notes = self._time_baselines(workload, measurement) if options.baselines else []
        notes += self._time_peers(workload, measurement) if options.peers else []
        return Result(
            case, "failed" if failures else "ok", measurement, "; ".join(failures + notes)
        )

    def _base_time(self, variant: Case) -> float:
        base, options = base_of(variant), self._options
        if base not in self._times:
            workload = make_workload(base, self._pool, trace=options.trace)
            self._times[base] = workload.measure(options.backend, options.repeats).microseconds
        return self._times[base]

    def _time_kernels(self, workload: Workload, measurement: Measurement) -> list[str]:
        failures = []
        measurement.kernels[measurement.kernel] = measurement.time
        for kernel in workload.eligible_kernels():
            if kernel != measurement.kernel:
                try:
                    timed = workload.measure(kernel, self._options.repeats)
                    measurement.kernels[kernel] = timed.microseconds
                except _FAILURES as error:
                    failures.append(f"{kernel} failed: {_first_line(error)}")
        return failures

    def _time_peers(self, workload: Workload, measurement: Measurement) -> list[str]:
        measurement.live_peers, failures = time_peers(workload, self._options.repeats)
        return [f"{name} was not timed: {_first_line(error)}" for name, error in failures.items()]

    def _time_baselines(self, workload: Workload, measurement: Measurement) -> list[str]:
        notes = []
        for name, make_calls in baselines(workload):
            try:
                time = time_calls(make_calls(), self._device, self._options.repeats)
                measurement.baselines[name] = time
            except RuntimeError as error:
                notes.append(f"{name} did not run: {_first_line(error)}")
        return notes
