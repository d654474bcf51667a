"""The chart: each case's speed-up over its best rival, beside what the floor would give."""

import importlib.util
from pathlib import Path

from latentia._core import Error
from latentia._tools.bench.analysis import groups
from latentia._tools.bench.results import Run

_FORMATS = (".png", ".svg", ".pdf")
_FASTER, _SLOWER, _FLOOR = "#2a78b5", "#e08a1e", "#444444"


def check_target(path: Path) -> None:
    """Fails before a run, where `plot` would fail after it."""
    if path.suffix.lower() not in _FORMATS:
        raise Error(f"the chart's file is {path}; it must end in one of {', '.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("the chart needs Matplotlib: install latentia[plot]")


def plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    measured = run.measured()
    has_peers = any(found.peers for found in measured.values())
    panels = []
    for group in groups(run):
        bars = [
            (case.name, speedup, speedup * found.time / found.floor)
            for case, found in measured.items()
            if case.group == group.name
            and (speedup := found.peer_speedup if has_peers else found.baseline_speedup)
        ]
        if bars:
            mean = group.peer_speedup if has_peers else group.baseline_speedup
            partial = f"\n({len(bars)} of {group.cases} cases)" * (len(bars) < group.cases)
            panels.append((f"{group.name}: {mean:.2f}{partial}", bars))
    if not panels:
        raise Error("there is nothing to draw: no case has a peer's or PyTorch's time")

    widths = [len(bars) + 1 for _, bars in panels]
    figure = Figure(figsize=(max(7, 0.34 * sum(widths)), 4.8), layout="constrained")
    (row,) = figure.subplots(1, len(panels), sharey=True, width_ratios=widths, squeeze=False)
    for axes, (title, bars) in zip(row, panels, strict=True):
        names, speedups, at_floor = zip(*bars, strict=True)
        places = range(len(bars))
        drawn = axes.bar(places, speedups, color=[_FASTER if s >= 1 else _SLOWER for s in speedups])
        axes.bar_label(drawn, fmt="%.2f", label_type="center", rotation=90, color="white", size=8)
        marks = axes.scatter(places, at_floor, marker="_", s=150, color=_FLOOR, zorder=3)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set_xticks(places, names, rotation=50, ha="right", rotation_mode="anchor", size=8)
        axes.set_xlim(-0.7, len(bars) - 0.3)
        axes.set_title(title, size=10)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_ylabel("Speed-up (higher is faster)")
    row[0].legend([marks], ["at the floor"], loc="upper left", frameon=False, fontsize=8)
    rival = "the best recorded peer on each case" if has_peers else "the best PyTorch form"
    figure.suptitle(f"Latentia over {rival}, with geometric means\n{run.hardware}", size=11)
    figure.savefig(path, dpi=130)
