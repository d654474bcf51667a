"""What follows from a run's times: group means, cliffs, and changes since an earlier run."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from latentia._tools.bench.cases import Case, listed_cases
from latentia._tools.bench.results import VERSION, Run, require_same_hardware

_CLIFF = 1.05


@dataclass(frozen=True)
class Group:
    """Geometric means over the group's measured cases."""

    name: str
    measured: int
    cases: int
    peer_speedup: float | None
    live_peer_speedup: float | None
    baseline_speedup: float | None
    base_speedup: float | None
    floor_fraction: float | None


@dataclass(frozen=True)
class Cliff:
    smaller: str
    larger: str
    slowdown: float


@dataclass(frozen=True)
class Change:
    name: str
    old: float
    new: float
    regressed: bool


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def groups(run: Run) -> list[Group]:
    sizes = Counter(case.group for case in {*listed_cases(), *(r.case for r in run.results)})
    summaries = []
    for name in dict.fromkeys(result.case.group for result in run.results):
        members = [found for case, found in run.measured().items() if case.group == name]
        summaries.append(
            Group(
                name,
                len(members),
                sizes[name],
                _mean(member.peer_speedup for member in members),
                _mean(member.live_peer_speedup for member in members),
                _mean(member.baseline_speedup for member in members),
                _mean(member.base_speedup for member in members),
                _mean(member.floor / member.time for member in members),
            )
        )
    return summaries


def cliffs(run: Run) -> list[Cliff]:
    """Custom shapes more than 5% slower than one that differs only by more requests or heads."""
    times = {case: found.time for case, found in run.measured().items() if case.suite == "custom"}

    def contains(larger: Case, smaller: Case) -> bool:
        shrunk = replace(larger, name=smaller.name, batch=smaller.batch, heads=smaller.heads)
        return shrunk == smaller and larger.batch >= smaller.batch and larger.heads >= smaller.heads

    found = []
    for case, time in times.items():
        fastest = min((other for other in times if contains(other, case)), key=times.__getitem__)
        if time > _CLIFF * times[fastest]:
            found.append(Cliff(case.name, fastest.name, time / times[fastest]))
    return found


def compare(old: Run, new: Run, threshold_percent: float) -> list[Change]:
    """Every time that both runs have. Equal FLOPs tell that a trace case had the same trace."""
    require_same_hardware(old, new)
    before = old.measured()
    pairs = [
        (f"{case.group}/{case.name}", before[case].time, found.time)
        for case, found in new.measured().items()
        if case in before and before[case].flops == found.flops
    ]
    pairs += [
        (name, old.overheads[name], time)
        for name, time in new.overheads.items()
        if name in old.overheads
    ]
    limit = 1 + threshold_percent / 100
    return [Change(name, was, now, now > limit * was) for name, was, now in pairs]


def document(run: Run, changes: Iterable[Change] = ()) -> dict[str, Any]:
    """The JSON form: the run, and the derived figures for readers other than Latentia."""
    fields = asdict(run)
    for result, entry in zip(run.results, fields["results"], strict=True):
        if result.measurement is not None:
            derived = (
                "gb_per_s",
                "tflops",
                "peer_speedup",
                "live_peer_speedup",
                "baseline_speedup",
                "base_speedup",
                "choice_slowdown",
            )
            entry["measurement"] |= {name: getattr(result.measurement, name) for name in derived}
    return {
        "version": VERSION,
        **fields,
        "groups": [asdict(group) for group in groups(run)],
        "cliffs": [asdict(cliff) for cliff in cliffs(run)],
        "changes": [asdict(change) for change in changes],
    }
