"""Runs the kernels chosen for a model against float64, with large logits and empty rows."""

import argparse
import dataclasses
import math
import time

from rich import box
from rich.table import Table

from latentia import _core
from latentia._ops.attention import Attention
from latentia._tools.cli import CHECK_FAILED, _common, _kernels

REPORT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _kernels.add_layer_arguments(parser)
    _kernels.add_dispatch_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    # The check brings its own scratch, so the smallest workspace will do.
    model, config = _kernels.layer_config(
        arguments, page_size=arguments.page_size, max_batch=1, max_tokens=1
    )
    device = _common.pick_device(arguments.device)
    attention = Attention(config, device, **_kernels.dispatch_options(arguments))
    start = time.perf_counter()
    try:
        checks = attention.self_check()
    except _core.Error as none_left:
        _common.stderr().print(f"latentia: {none_left}")
        return CHECK_FAILED
    seconds = time.perf_counter() - start
    chip = _core.chip_name(device)
    failures = sum(bool(check.failure) for check in checks)
    if arguments.json:
        rows = [
            dataclasses.asdict(check) | {"error": None if math.isinf(check.error) else check.error}
            for check in checks
        ]
        setup = {"model": model.name, "chip": chip, "seconds": seconds}
        _common.print_json({"version": REPORT_VERSION, **setup, "kernels": rows})
    else:
        table = Table("Operation", "Kernel", "Result", box=box.SIMPLE_HEAD)
        for check in checks:
            result = f"right (relative error {check.error:.2g})"
            table.add_row(check.operation, check.name, check.failure or result)
        console = _common.stdout()
        console.print(_kernels.describe(model, config, chip))
        console.print(table)
        if attention.prefill_kernel is None:
            console.print("No prefill kernel serves this model; `latentia explain` says why.")
        console.print(f"{len(checks) - failures} right, {failures} barred, in {seconds:.2f} s")
    return CHECK_FAILED if failures else 0
