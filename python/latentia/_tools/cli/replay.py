"""Serves a request trace through one attention layer as an engine would, checks a sample of its
outputs against float64, and reports the time that attention took."""

import argparse
import warnings
from typing import Any

import torch
from rich import box
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from latentia import _core
from latentia._core import Error
from latentia._layers.model import Model
from latentia._ops.config import Config
from latentia._runtime.sizing import Budget, free_memory
from latentia._tools import traces
from latentia._tools.cli import CHECK_FAILED, _budget, _common
from latentia._tools.cli._common import format_bytes, positive_int
from latentia._tools.replay import windowed
from latentia._tools.replay.engine import Replay, default_budget

_BUILT_IN_REQUESTS = 32
_CPU_DEFAULTS: dict[str, Any] = {"max_tokens": 512, "max_batch": 32, "dtype": torch.float32}
_MOST_LINES_SHOWN = 10

_ROWS = (
    ("Steps", "steps", ",d"),
    ("Tokens", "tokens", ",d"),
    ("Attention per step, median (µs)", "attention_median_microseconds", ",.0f"),
    ("Attention per step, p99 (µs)", "attention_p99_microseconds", ",.0f"),
    ("Attention, tokens/s", "attention_tokens_per_second", ",.0f"),
    ("Attention, GB/s", "attention_gigabytes_per_second", ",.1f"),
    ("Attention, TFLOPS", "attention_tflops", ",.3f"),
    ("Attention (s)", "attention_seconds", ",.3f"),
    ("Indexer per step, median (µs)", "indexer_median_microseconds", ",.0f"),
    ("Indexer per step, p99 (µs)", "indexer_p99_microseconds", ",.0f"),
    ("Indexer (s)", "indexer_seconds", ",.3f"),
    ("Up-projection (s)", "up_projection_seconds", ",.3f"),
    ("Other projections (s)", "projection_seconds", ",.3f"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace",
        nargs="?",
        metavar="TRACE",
        help="JSON Lines or CSV, as Mooncake, Azure and BurstGPT publish them "
        "(default: a small built-in workload)",
    )
    _common.add_model_arguments(parser)
    parser.add_argument("--requests", type=positive_int, metavar="N", help="serve the first N")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    _common.add_device_argument(parser)
    _common.add_dtype_argument(parser, "the model's on a GPU, float32 on the CPU")
    _common.add_cache_format_argument(parser)
    _common.add_fp8_products_argument(parser)
    parser.add_argument(
        "--form",
        choices=("auto", "absorbed", "expanded"),
        default="auto",
        help="force one form of attention for all requests",
    )
    parser.add_argument("--backend", default="auto", help="force a back end or a kernel")
    for option, default, meaning in (
        ("--block-size", 512, "tokens under one of hash_ids"),
        ("--samples", 32, "requests to check"),
    ):
        parser.add_argument(
            option,
            type=positive_int,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    parser.add_argument(
        "--seed", type=_common.non_negative_int, default=0, help="of the weights and the samples"
    )
    _budget.add_budget_arguments(parser, default="what the trace fills, up to half of what is free")
    _budget.add_limit_arguments(parser, "8192, or 512 on the CPU", "256, or 32 on the CPU")


def run(arguments: argparse.Namespace) -> int:
    model = Model.from_config(arguments.model)
    trace, empty_lines = _read_trace(arguments)
    device = _common.pick_device(arguments.device)
    config = _config(arguments, model, trace, device)
    given = _budget.budget_fields(arguments)
    usual = windowed.default_budget if model.window else default_budget
    budget = Budget(**given) if given else usual(trace, model, config, device)
    _require_room(budget, device)

    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=_common.stderr(), refresh_per_second=4) as progress:
        task = progress.add_task("Starting", total=None)
        replay = (windowed.WindowReplay if model.window else Replay)(
            trace,
            model,
            config,
            device,
            budget,
            samples=arguments.samples,
            seed=arguments.seed,
            form=arguments.form,
            backend=arguments.backend,
        )
        requests = len(trace.cached_lengths()) - len(replay.skipped)
        if requests == 0:
            raise Error(
                f"no request fits; of line {replay.skipped[0].line}, {replay.skipped[0].reason}"
            )
        skipped = [(one.line, one.reason) for one in replay.skipped]
        skipped = sorted(skipped + [(line, "it has no input tokens") for line in empty_lines])
        _report_skipped(skipped)
        progress.update(task, description="Requests", total=requests)
        report = replay.run(lambda finished: progress.update(task, completed=finished))
    report["requests"]["skipped"] = [{"line": line, "reason": reason} for line, reason in skipped]

    if arguments.json:
        _common.print_json(report)
    else:
        _print(report)
    return 0 if report["check"]["passed"] and not report["pages"]["leaked"] else CHECK_FAILED


def _read_trace(arguments: argparse.Namespace) -> tuple[_core.Trace, list[int]]:
    """The requests, and the lines of those that have no input tokens."""
    if arguments.trace is None:
        return _core.Trace.built_in(arguments.requests or _BUILT_IN_REQUESTS), []
    file = traces.read_trace(arguments.trace, arguments.requests)
    traces.check_block_size(file, arguments.block_size)
    trace = _core.Trace(arguments.block_size)
    for request in file.requests:
        trace.add(request.line, request.input_length, request.output_length, request.hash_ids)
    return trace, file.empty_lines


def _require_room(budget: Budget, device: torch.device) -> None:
    """Linux may grant more memory than it has, and then kill the process that fills it."""
    free = free_memory(device)
    for option, size in (("--cache-size", budget.cache_bytes), ("--budget", budget.total_bytes)):
        if size is not None and size > free:
            raise Error(
                f"{option} is {format_bytes(size)}, but {device} has {format_bytes(free)} free"
            )


def _config(
    arguments: argparse.Namespace, model: Model, trace: _core.Trace, device: torch.device
) -> Config:
    fields = (_CPU_DEFAULTS if device.type == "cpu" else {}) | _budget.limit_fields(arguments)
    if arguments.dtype:
        fields["dtype"] = getattr(torch, arguments.dtype)
    fields.setdefault(
        "max_batch", min(Config.max_batch, fields.get("max_tokens", Config.max_tokens))
    )
    fields["fp8_products"] = arguments.fp8_products
    config = model.config(arguments.tensor_parallel, cache_format=arguments.cache_format, **fields)
    lengths = trace.cached_lengths()
    if min(lengths) > config.max_context:
        raise Error(
            f"no request fits: the shortest has {min(lengths)} tokens, and the context limit is "
            f"{config.max_context}"
        )
    return config


def _report_skipped(skipped: list[tuple[int, str]]) -> None:
    for line, reason in skipped[:_MOST_LINES_SHOWN]:
        warnings.warn(f"skipping line {line}: {reason}", stacklevel=1)
    if (more := len(skipped) - _MOST_LINES_SHOWN) > 0:
        warnings.warn(f"skipping {more} more requests, which --json lists", stacklevel=1)


def _print(report: dict[str, Any]) -> None:
    console = _common.stdout()
    setup, steps = report["setup"], report["steps"]
    products = " with fp8_products" * setup["fp8_products"]
    console.print(
        f"{setup['model']}, {setup['heads']} heads, {setup['dtype']}, "
        f"{setup['cache_format']} cache{products}, on {setup['device']}"
    )
    console.print(report["scope"])
    for part in setup["left_out"]:
        console.print(f"The layer leaves out that {part}.")

    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("")
    for heading in ("All steps", "Decode only", "With prompts"):
        table.add_column(heading, justify="right", no_wrap=True)
    kinds = steps["all"], steps["decode"], steps["with_prompts"]
    for label, key, style in _ROWS:
        if setup["top_k"] or not key.startswith("indexer"):
            table.add_row(label, *(format(kind[key], style) if kind else "-" for kind in kinds))
    console.print(table)

    facts = Table.grid(padding=(0, 2))
    for label, text in _facts(report):
        facts.add_row(label, text)
    console.print(facts)


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    requests, pages, memory = report["requests"], report["pages"], report["memory"]
    setup, wall, check = report["setup"], report["wall_seconds"], report["check"]
    facts = [
        (
            "Requests",
            f"{requests['served']:,} served, {len(requests['skipped']):,} skipped; "
            f"{requests['prompt_tokens']:,} tokens in, {requests['output_tokens']:,} out",
        ),
        ("Prefix hits", f"{requests['prefix_hit_rate']:.1%} of prompt tokens"),
        ("Pages", f"peak {pages['peak']:,} of {pages['total']:,}; {pages['leaked']:,} leaked"),
        ("Kernels", ", ".join(setup["kernels"]) + f"; form {setup['form']}"),
    ]
    if "window_total" in pages:
        facts.insert(
            3, ("Window", f"peak {pages['window_peak']:,} of {pages['window_total']:,} pages")
        )
    if memory:
        facts += [
            ("Graphs", f"{report['steps']['from_graphs']:,} steps"),
            (
                "Peak memory",
                f"{format_bytes(memory['measured_peak_bytes'])} measured, "
                f"{format_bytes(memory['estimated_peak_bytes'])} estimated; "
                f"{memory['allocations_after_lock']} allocations after start-up",
            ),
        ]
    facts += [
        (
            "Wall time",
            f"{wall['start_up']:.1f} s start-up, {wall['serving']:.1f} s serving, "
            f"{wall['check']:.1f} s check",
        ),
        (
            "Check",
            f"{'passed' if check['passed'] else 'FAILED'}: {check['outputs']:,} outputs and "
            f"{check['cache_rows']:,} cache rows against float64",
        ),
        (
            "Worst error",
            _errors(check["worst_output_error"], check["worst_cache_error"])
            + f"; at most {check['tolerance']} passes",
        ),
    ]
    if setup["top_k"]:
        picks = (
            f"{check['selections']:,} selections of {setup['top_k']:,} keys; worst error "
            f"{_shown(check['worst_pick_error'])}; at most {check['pick_tolerance']:.3g} passes"
        )
        facts.append(("Picks", picks))
    return facts + [
        (
            "Mismatch",
            f"line {one['line']}, token {one['position']}: "
            + _errors(one["output_error"], one["cache_error"])
            + (f", picks {_shown(one['pick_error'])}" if setup["top_k"] else ""),
        )
        for one in check["mismatches"][:_MOST_LINES_SHOWN]
    ]


def _errors(output: float | None, cache: float | None) -> str:
    return f"output {_shown(output)}, cache {_shown(cache)}"


def _shown(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.2g}"
