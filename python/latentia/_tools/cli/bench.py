"""Check attention kernels against float64, then time them beside the floor and their peers."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch

import latentia as lt
from latentia._tools.bench import analysis, cases, peers, plot, report, results
from latentia._tools.bench.cases import Case
from latentia._tools.bench.results import Run
from latentia._tools.bench.runner import Options, Runner
from latentia._tools.bench.timing import DEFAULT_REPEATS
from latentia._tools.cli._common import (
    add_device_argument,
    pick_device,
    positive_int,
    print_json,
    require_writable,
    stderr,
    stdout,
)
from latentia._tools.traces import read_trace

_SUITES = (*cases.SUITES, "overheads")
_SWEEP_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
_SWEEP_HEADS = (8, 12, 16, 20, 32, 40, 64, 96, 128)


def _percent(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to run").add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    what("--suite", **many, choices=_SUITES, help="default: cpu on a CPU, the others on a GPU")
    what("--group", **many, help="only these groups")
    what("--case", **many, help="only these cases; * and ? are wildcards")
    what("--shape", **many, metavar="FIELD=VALUE,...", help="shapes of your own")
    what("--sweep", action="store_true", help="vary each shape's batch and heads; report cliffs")
    what("--batches", nargs="+", type=positive_int, metavar="N", help="the sweep's batch sizes")
    what("--heads", nargs="+", type=positive_int, metavar="N", help="the sweep's head counts")
    what("--trace", type=Path, metavar="FILE", help="gives the trace cases their lengths")
    what("--load", **many, type=Path, metavar="JSON", help="run nothing; report saved runs")

    add_device_argument(parser)
    how = parser.add_argument_group("how to run it").add_argument
    how("--backend", default="auto", metavar="NAME", help="force a back end or a kernel")
    how("--all-kernels", action="store_true", help="also time every other eligible kernel")
    how(
        "--peers",
        action="store_true",
        help="also check and time the kernels of vLLM and FlashInfer",
    )
    how("--no-baselines", action="store_true", help="leave out cuDNN and plain PyTorch")
    how("--threads", type=positive_int, metavar="N", help="CPU threads (default: PyTorch's)")
    how("--repeats", type=positive_int, default=DEFAULT_REPEATS, metavar="N", help="default: 15")

    output = parser.add_argument_group("output")
    form = output.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print JSON")
    form("--markdown", action="store_true", help="print Markdown, with each peer's time")
    also = output.add_argument
    also("--output", type=Path, metavar="JSON", help="save the run, after every case")
    also("--plot", type=Path, metavar="FILE", help="draw the speed-ups (.png, .svg or .pdf)")
    also("--compare", type=Path, metavar="OLD.json", help="exit with 1 if a case has slowed down")
    also("--threshold", type=_percent, default=3.0, metavar="PERCENT", help="default: 3")


def _device(arguments: argparse.Namespace) -> torch.device:
    names = [*arguments.suite, *arguments.group, *arguments.case]
    only_cpu = bool(names) and all(name.startswith("cpu") for name in names)
    return pick_device(arguments.device or ("cpu" if only_cpu else None))


def _select(arguments: argparse.Namespace, device: torch.device) -> tuple[list[Case], bool]:
    """The cases, and whether to time the overheads."""
    shapes = [cases.parse_shape(text) for text in arguments.shape]
    if arguments.sweep or arguments.batches or arguments.heads:
        batches, heads = arguments.batches or _SWEEP_BATCHES, arguments.heads or _SWEEP_HEADS
        shapes = cases.sweep(shapes or [Case()], batches, heads)
    suites = arguments.suite
    if not suites and (arguments.group or arguments.case):
        suites = cases.SUITES
    elif not suites and not shapes:
        suites = ["cpu"] if device.type == "cpu" else [name for name in _SUITES if name != "cpu"]
    listed = cases.select_cases(suites, arguments.group, arguments.case)
    return [*listed, *dict.fromkeys(shapes)], "overheads" in suites


def _check_backend(name: str, device: torch.device) -> None:
    reports = lt.explain(lt.Config(heads=1, softmax_scale=1.0), device)
    known = dict.fromkeys(["auto", *(r.backend for r in reports), *(r.name for r in reports)])
    if name not in known:
        raise lt.Error(f"--backend is {name!r}; it must be one of {', '.join(known)}")


def _save(found: Run, path: Path | None) -> None:
    if path is not None:
        path.write_text(json.dumps(analysis.document(found), indent=1) + "\n", encoding="utf-8")


def _measure(arguments: argparse.Namespace, earlier: Run | None) -> Run:
    device = _device(arguments)
    selected, overheads = _select(arguments, device)
    _check_backend(arguments.backend, device)
    if arguments.peers:
        peers.require_runnable(device)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    needed = max((case.batch for case in selected if case.lengths == "trace"), default=1)
    requests = read_trace(arguments.trace, needed).requests if arguments.trace else []
    runner = Runner(
        device,
        Options(
            backend=arguments.backend,
            repeats=arguments.repeats,
            all_kernels=arguments.all_kernels,
            baselines=not arguments.no_baselines,
            peers=arguments.peers,
            trace=[request.input_length for request in requests],
        ),
    )
    if earlier is not None:
        results.require_same_hardware(earlier, runner.run)

    progress = stderr()
    for index, case in enumerate(selected, 1):
        result = runner.run_case(case)
        _save(runner.run, arguments.output)
        outcome = [result.status, result.note]
        if (found := result.measurement) is not None:
            outcome.insert(1, f"{found.time:,.1f} µs by {found.kernel}")
        summary = ", ".join(filter(None, outcome))
        progress.print(f"[{index}/{len(selected)}] {case.name}: {summary}", soft_wrap=True)
    if overheads:
        runner.run_overheads()
    return runner.run


def run(arguments: argparse.Namespace) -> int:
    for path in (arguments.output, arguments.plot):
        if path is not None:
            require_writable(path)
    if arguments.plot:
        plot.check_target(arguments.plot)
    earlier = results.load(arguments.compare) if arguments.compare else None
    if arguments.load:
        names = ("suite", "group", "case", "shape", "sweep", "batches", "heads")
        if given := [f"--{name}" for name in names if getattr(arguments, name)]:
            raise lt.Error(f"--load reports whole runs, so it cannot take {', '.join(given)}")
        found = results.join([results.load(path) for path in arguments.load])
    else:
        found = _measure(arguments, earlier)
    _save(found, arguments.output)

    changes = analysis.compare(earlier, found, arguments.threshold) if earlier else []
    if arguments.json:
        print_json(analysis.document(found, changes))
    elif arguments.markdown:
        print(report.markdown(found, changes))
    else:
        report.print_tables(found, changes, stdout())
    if earlier and not changes:
        raise lt.Error(f"{arguments.compare} has no measured case in common with this run")
    if arguments.plot:
        plot.plot(found, arguments.plot)
    return int(found.failed or any(change.regressed for change in changes))
