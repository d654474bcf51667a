"""Lists every kernel as chosen, slower or unsupported for a model and a batch shape."""

import argparse
import dataclasses
import warnings

from rich import box
from rich.table import Table

from latentia import _core
from latentia._ops.dispatch import OPERATIONS, explain
from latentia._tools.cli import CHECK_FAILED, _common, _kernels

REPORT_VERSION = 1
_VERDICTS = ("chosen", "slower", "excluded", "unsupported")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _kernels.add_layer_arguments(parser, or_chip=True)
    for option, meaning in (
        ("--requests", "requests in the step"),
        ("--max-q-len", "the most query tokens of a request"),
    ):
        parser.add_argument(
            option,
            type=_common.positive_int,
            default=1,
            metavar="N",
            help=f"{meaning} (default: 1)",
        )
    parser.add_argument("--batch-invariant", action="store_true", help="require batch invariance")
    _kernels.add_dispatch_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    model, config = _kernels.layer_config(
        arguments, page_size=arguments.page_size, batch_invariant=arguments.batch_invariant
    )
    device = arguments.chip or _common.pick_device(arguments.device)
    shape = {"requests": arguments.requests, "max_q_len": arguments.max_q_len}
    kernels = explain(
        config, device, **shape, operations=OPERATIONS, **_kernels.dispatch_options(arguments)
    )
    if model.indexer_layers:
        try:
            kernels += explain(
                model.indexer_config(config), device, **shape, backend=arguments.backend
            )
        except _core.Error as cause:
            warnings.warn(f"the indexer's kernels are not listed: {cause}", stacklevel=1)
    kernels.sort(key=lambda k: (k.operation, _VERDICTS.index(k.verdict), k.slowdown or 0))
    chip = _core.chip_name(device)
    if arguments.json:
        rows = [dataclasses.asdict(kernel) for kernel in kernels]
        setup = {"model": model.name, "chip": chip, **shape}
        _common.print_json({"version": REPORT_VERSION, **setup, "kernels": rows})
    else:
        table = Table("Operation", box=box.SIMPLE_HEAD)
        table.add_column("Kernel", no_wrap=True)
        table.add_column("Verdict", no_wrap=True)
        table.add_column("Why")
        for kernel in kernels:
            style = "bold" if kernel.verdict == "chosen" else None
            table.add_row(kernel.operation, kernel.name, kernel.verdict, kernel.reason, style=style)
        console = _common.stdout()
        console.print(_kernels.describe(model, config, chip))
        console.print(f"Requests: {arguments.requests}; max_q_len: {arguments.max_q_len}")
        console.print(table)
    served = {kernel.operation for kernel in kernels if kernel.verdict == "chosen"}
    needed = {"sparse"} if config.rope_in_value else {"decode", "prefill"}
    return 0 if served >= needed else CHECK_FAILED
