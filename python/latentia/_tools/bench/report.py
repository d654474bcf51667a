"""A run as tables, for a terminal or as Markdown."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from latentia._tools.bench.analysis import Change, cliffs, groups
from latentia._tools.bench.cases import Case
from latentia._tools.bench.results import Measurement, Run

_Column = tuple[str, Callable[[Measurement], str]]


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """The others hold numbers."""

    def without_blank_columns(self) -> "Section":
        kept = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        rows = [[row[i] for i in kept] for row in self.rows]
        return Section(self.title, [self.header[i] for i in kept], rows, self.text_columns)


def _time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.1f}"


def _tflops(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.3f}"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _percent(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio - 1:+.1%}"


def _time_columns(members: Sequence[Measurement], field: str, label: str) -> Iterator[_Column]:
    """One for each name in a field that holds times by name."""

    def column(name: str) -> _Column:
        return name + label, lambda found: _time(getattr(found, field).get(name))

    return map(column, dict.fromkeys(name for found in members for name in getattr(found, field)))


def _group_sections(group: str, members: dict[Case, Measurement], wide: bool) -> Iterator[Section]:
    def section(title: str, columns: Sequence[_Column], with_kernel: bool = True) -> Section:
        if with_kernel:
            columns = [("Kernel", lambda found: found.kernel), *columns]
        header = ["Case", *(name for name, _ in columns)]
        rows = [
            [case.name, *(cell(found) for _, cell in columns)] for case, found in members.items()
        ]
        return Section(title, header, rows, text_columns=1 + with_kernel)

    times = list(members.values())
    best_peer: _Column = ("Best peer", lambda found: _time(min(found.peers.values(), default=None)))
    baselines = list(_time_columns(times, "baselines", ""))
    yield section(
        group,
        [
            ("Time", lambda found: _time(found.time)),
            ("Floor", lambda found: _time(found.floor)),
            ("GB/s", lambda found: f"{found.gb_per_s:,.{int(found.gb_per_s < 100)}f}"),
            ("TFLOPS", lambda found: _tflops(found.tflops)),
            *(_time_columns(times, "peers", " (recorded)") if wide else [best_peer]),
            ("Over peers", lambda found: _ratio(found.peer_speedup)),
            *_time_columns(times, "live_peers", " (this run)"),
            ("Over live peers", lambda found: _ratio(found.live_peer_speedup)),
            *(baselines if len(baselines) == 1 else []),
            ("Over PyTorch", lambda found: _ratio(found.baseline_speedup)),
            ("Base case", lambda found: _time(found.base_time)),
            ("Over base", lambda found: _ratio(found.base_speedup)),
        ],
    )
    if len(baselines) > 1:
        yield section(f"{group}: PyTorch's times", baselines, with_kernel=False)
    if any(found.kernels for found in times):
        gap: _Column = ("From the best", lambda found: _percent(found.choice_slowdown))
        yield section(f"{group}: every kernel", [gap, *_time_columns(times, "kernels", "")])


def _sections(run: Run, changes: Sequence[Change], wide: bool) -> list[Section]:
    summaries = groups(run)
    sections: list[Section] = []
    for group in summaries:
        members = {
            case: found for case, found in run.measured().items() if case.group == group.name
        }
        sections += _group_sections(group.name, members, wide)
    sections += [
        Section(
            "Geometric means",
            [
                "Group",
                "Cases",
                "Over peers",
                "Over live peers",
                "Over PyTorch",
                "Over base",
                "Floor / time",
            ],
            [
                [
                    group.name,
                    f"{group.measured} of {group.cases}"
                    + " (partial)" * (group.measured < group.cases),
                    _ratio(group.peer_speedup),
                    _ratio(group.live_peer_speedup),
                    _ratio(group.baseline_speedup),
                    _ratio(group.base_speedup),
                    _ratio(group.floor_fraction),
                ]
                for group in summaries
            ],
            text_columns=2,
        ),
        Section(
            "Overheads",
            ["Call", "Time"],
            [[name, _time(time)] for name, time in run.overheads.items()],
        ),
        Section(
            "Cliffs",
            ["Smaller problem", "Larger problem", "Slower by"],
            [[cliff.smaller, cliff.larger, _percent(cliff.slowdown)] for cliff in cliffs(run)],
            text_columns=2,
        ),
        Section(
            "Against the earlier run",
            ["Case", "Before", "Now", "Change", "Verdict"],
            [
                [
                    c.name,
                    _time(c.old),
                    _time(c.new),
                    _percent(c.new / c.old),
                    "slower" * c.regressed,
                ]
                for c in changes
            ],
        ),
    ]
    return [section.without_blank_columns() for section in sections if section.rows]


def _preamble(run: Run) -> list[str]:
    lines = [f"{run.hardware}; {run.software}. Times are µs per call, medians of {run.repeats}."]
    if run.rates is not None:
        lines.append(
            f"The floor rests on reading at {run.rates.read_gb_per_s:,.0f} GB/s and on matrix "
            f"products at {_tflops(run.rates.tflops)} TFLOPS, measured in the same run."
        )
    if any(found.peers for found in run.measured().values()):
        lines.append("The peers' times were recorded separately, on the same model of card.")
    if any(found.base_time for found in run.measured().values()):
        lines.append("A base case is the one named after the prefix, timed in the same run.")
    return lines


def _notes(run: Run) -> list[str]:
    notes = [
        f"{result.case.name}: {result.note}."
        if result.status == "ok"
        else f"{result.case.name} {result.status}: {result.note}."
        + f" The means of {result.case.group} are partial." * (result.measurement is None)
        for result in run.results
        if result.note
    ]
    if run.overheads_failure:
        notes.append(f"overheads failed: {run.overheads_failure}.")
    if sum(case.suite == "custom" for case in run.measured()) > 1 and not cliffs(run):
        notes.append("No cliffs: no shape is more than 5% slower than a larger one.")
    return notes


def print_tables(run: Run, changes: Sequence[Change], console: Console) -> None:
    for line in _preamble(run):
        console.print(line, soft_wrap=True)
    for section in _sections(run, changes, wide=False):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(section.header):
            # Headings wrap, so that the table is narrow and no figure is ever cut short.
            words = [*name.split(), *(row[index] for row in section.rows)]
            justify = "left" if index < section.text_columns else "right"
            table.add_column(name, justify=justify, width=max(map(len, words)))  # type: ignore[arg-type]
        for row in section.rows:
            table.add_row(*row)
        table.width = sum((column.width or 0) + 3 for column in table.columns) - 3
        console.print(f"\n{section.title}", style="bold")
        console.print(table, crop=False)
    if notes := _notes(run):
        console.print("", *notes, sep="\n", soft_wrap=True)


def _escape(text: str) -> str:
    """Underscores within a word need no escape, and kernels' names are full of them."""
    return re.sub(r"[\\`*\[\]<>|&~#]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def markdown(run: Run, changes: Sequence[Change]) -> str:
    blocks = [_escape(" ".join(_preamble(run)))]
    for section in _sections(run, changes, wide=True):
        rule = ["---" if i < section.text_columns else "--:" for i in range(len(section.header))]
        lines = (section.header, rule, *section.rows)
        blocks.append(f"### {_escape(section.title)}")
        blocks.append("\n".join(f"| {' | '.join(map(_escape, line))} |" for line in lines))
    if notes := _notes(run):
        blocks.append("\n".join(f"- {_escape(note)}" for note in notes))
    return "\n\n".join(blocks)
