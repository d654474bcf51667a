"""What a run measured, and its JSON form."""

import dataclasses
import json
import math
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latentia._core import Error
from latentia._tools.bench.cases import Case

VERSION = 1
# Version 1 has gained these fields, so an earlier file may lack them.
_LATER_FIELDS = {
    "window": 0,
    "prefix": 0,
    "prefixes": 1,
    "shared_prefixes": False,
    "fp8_products": False,
}


@dataclass(frozen=True)
class Rates:
    read_gb_per_s: float
    tflops: float


@dataclass
class Measurement:
    """Times are microseconds per call."""

    kernel: str
    time: float
    floor: float
    bytes: int
    flops: int
    error: float
    peers: dict[str, float] = field(default_factory=dict)
    """Recorded separately, on the same model of card."""
    live_peers: dict[str, float] = field(default_factory=dict)
    """Timed in this run, if that was asked for."""
    baselines: dict[str, float] = field(default_factory=dict)
    """Timed in this run."""
    kernels: dict[str, float] = field(default_factory=dict)
    """Every eligible kernel, if that was asked for."""
    base_time: float | None = None
    """Of the case that this one varies, timed in this run."""

    @property
    def gb_per_s(self) -> float:
        return self.bytes / self.time / 1e3

    @property
    def tflops(self) -> float:
        return self.flops / self.time / 1e6

    @property
    def peer_speedup(self) -> float | None:
        return min(self.peers.values()) / self.time if self.peers else None

    @property
    def live_peer_speedup(self) -> float | None:
        return min(self.live_peers.values()) / self.time if self.live_peers else None

    @property
    def baseline_speedup(self) -> float | None:
        return min(self.baselines.values()) / self.time if self.baselines else None

    @property
    def base_speedup(self) -> float | None:
        return self.base_time / self.time if self.base_time else None

    @property
    def choice_slowdown(self) -> float | None:
        """The chosen kernel's time over the fastest one's."""
        return self.time / min(self.kernels.values()) if self.kernels else None


@dataclass
class Result:
    case: Case
    status: str
    """ok, skipped or failed."""
    measurement: Measurement | None = None
    note: str = ""


@dataclass
class Run:
    device: str
    threads: int | None
    """None on a GPU."""
    software: str
    repeats: int
    rates: Rates | None = None
    results: list[Result] = field(default_factory=list)
    overheads: dict[str, float] = field(default_factory=dict)
    overheads_failure: str = ""

    @property
    def hardware(self) -> str:
        if self.threads is None:
            return self.device
        return f"{self.device}, {self.threads} thread{'s' * (self.threads > 1)}"

    @property
    def failed(self) -> bool:
        return bool(self.overheads_failure) or any(r.status == "failed" for r in self.results)

    def measured(self) -> dict[Case, Measurement]:
        return {r.case: r.measurement for r in self.results if r.measurement is not None}


def _parse(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`. Fields that `kind` lacks are derived figures, and are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _parse(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_parse(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _parse(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints, value = typing.get_type_hints(kind).items(), _LATER_FIELDS | value
        return kind(**{key: _parse(hint, value.get(key), f"{where}.{key}") for key, hint in hints})
    if kind is float and type(value) in (int, float):
        # All but the error are times or rates, which are divided by.
        if 0 < value < math.inf or (value == 0 and where.endswith(".error")):
            return float(value)
    elif type(value) is kind:
        return value
    raise ValueError(f"{where} is {'missing' if value is None else json.dumps(value)[:40]}")


def load(path: Path) -> Run:
    try:
        document = json.loads(path.read_bytes())
        version = document.get("version") if isinstance(document, dict) else None
        if version != VERSION:
            raise ValueError(f"its version is {version}, and this release reads version {VERSION}")
        run: Run = _parse(Run, document, "run")
    except (ValueError, RecursionError, OverflowError) as error:
        raise Error(f"{path} is not a result of `latentia bench`: {error}") from None
    return run


def require_same_hardware(first: Run, second: Run) -> None:
    if first.hardware != second.hardware:
        raise Error(f"one run is from {first.hardware} and the other from {second.hardware}")


def join(runs: Sequence[Run]) -> Run:
    """One run from several. A later result replaces an earlier one, unless it was skipped."""
    results: dict[Case, Result] = {}
    for run in runs:
        require_same_hardware(runs[0], run)
        for result in run.results:
            if result.status != "skipped" or result.case not in results:
                results[result.case] = result
    return dataclasses.replace(
        runs[-1],
        repeats=min(run.repeats for run in runs),
        rates=next((run.rates for run in reversed(runs) if run.rates), None),
        results=list(results.values()),
        overheads={name: time for run in runs for name, time in run.overheads.items()},
    )
