"""Times every eligible kernel at a model's head sizes, and writes a table for --tuning-table or
LATENTIA_TUNING_TABLE."""

import argparse
import itertools
from pathlib import Path

from latentia._core import Error
from latentia._ops.config import Config
from latentia._tools.bench.inputs import RandomPool
from latentia._tools.cli import CHECK_FAILED, _common, _kernels
from latentia._tools.tuning import Shape, Times, Tuner

# On a GPU, every number of rows at which the rule changes its choice.
_ROWS = {"cuda": (16, 32, 64, 128, 192, 256, 384, 512), "cpu": (16, 128)}
_REQUESTS = {"cuda": (1, 4, 32, 128), "cpu": (4,)}
_LIMITS = {"page_sizes": 1024, "rows": 4096, "requests": 1024}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _kernels.add_layer_arguments(parser)
    for option, meaning in (
        ("--page-sizes", f"(default: {Config.page_size})"),
        ("--rows", "heads times query tokens of a request (default: 16 to 512)"),
        ("--requests", "requests in a step (default: 1, 4, 32 and 128)"),
    ):
        parser.add_argument(option, nargs="+", type=_common.positive_int, metavar="N", help=meaning)
    parser.add_argument(
        "--repeats", type=_common.positive_int, default=3, metavar="N", help="(default: 3)"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("latentia-tuning.json"),
        metavar="FILE",
        help="(default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    _common.require_writable(output)
    for name, limit in _LIMITS.items():
        if (most := max(getattr(arguments, name) or [0])) > limit:
            raise Error(f"--{name.replace('_', '-')} has {most}; the limit is {limit}")
    _, config = _kernels.layer_config(arguments)
    device = _common.pick_device(arguments.device)
    grid = itertools.product(
        arguments.page_sizes or [Config.page_size],
        arguments.rows or _ROWS[device.type],
        arguments.requests or _REQUESTS[device.type],
    )
    shapes = [Shape(*sizes) for sizes in dict.fromkeys(grid)]

    tuner = Tuner(config, RandomPool(device), arguments.repeats)
    _show("prefill", tuner.time_prefill())
    for index, shape in enumerate(shapes, 1):
        label = f"page size {shape.page_size}, rows {shape.rows}, requests {shape.requests}"
        _show(f"[{index}/{len(shapes)}] {label}", tuner.time_decode(shape))
    if not tuner.measurements:
        raise Error("no kernel could be timed, so nothing is written; `latentia explain` says why")
    output.write_text(tuner.table(), encoding="utf-8")
    _common.stdout().print(f"Wrote {output}. Use it with LATENTIA_TUNING_TABLE.", soft_wrap=True)
    return CHECK_FAILED if tuner.failed else 0


def _show(label: str, times: Times) -> None:
    """The fastest kernel at each length."""
    fastest = (min(zip(column, times, strict=True)) for column in zip(*times.values(), strict=True))
    summary = ", ".join(f"{kernel} {time:,.1f} µs" for time, kernel in fastest)
    _common.stderr().print(f"{label}: {summary or 'no kernel runs'}", soft_wrap=True)
