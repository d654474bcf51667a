"""Runs the kernels chosen for a model against float64, with large logits and empty rows."""

import argparse
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from rich import box
from rich.table import Table

from latentia import _core
from latentia._ops.attention import Attention
from latentia._ops.config import Config
from latentia._ops.dispatch import OPERATIONS, KernelCheck, explain
from latentia._ops.indexer import Indexer
from latentia._tools.cli import CHECK_FAILED, _common, _kernels

REPORT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _kernels.add_layer_arguments(parser)
    _kernels.add_dispatch_arguments(parser)
    parser.add_argument(
        "--all-options",
        action="store_true",
        help="also check every cache format and config option that a kernel takes at these sizes",
    )


def _other_configs(
    config: Config, device: torch.device, dispatch: dict[str, Any]
) -> Iterator[tuple[str, Config]]:
    """Each declared cache format, alone and with each declared feature that is a config field."""
    reports = explain(config, device, operations=OPERATIONS, **dispatch)
    formats = dict.fromkeys(name for report in reports for name in report.formats)
    features = {name for report in reports for name in report.features if hasattr(config, name)}
    plain = dataclasses.replace(config, fp8_products=False)  # The other formats refuse it.
    for cache_format in formats:
        for names in [(), *((name,) for name in sorted(features))]:
            fields: dict[str, Any] = {"cache_format": cache_format, **dict.fromkeys(names, True)}
            try:
                other = dataclasses.replace(plain, **fields)
                Attention(other, device, **dispatch)
            except _core.Error:
                continue  # No kernel takes this combination, and `latentia explain` says why.
            if other != config:
                yield ", ".join([cache_format, *names]), other


def run(arguments: argparse.Namespace) -> int:
    # The check brings its own scratch, so the smallest workspace will do.
    model, config = _kernels.layer_config(
        arguments, page_size=arguments.page_size, max_batch=1, max_tokens=1
    )
    device = _common.pick_device(arguments.device)
    dispatch = _kernels.dispatch_options(arguments)
    attention = Attention(config, device, **dispatch)
    start = time.perf_counter()
    checks: list[tuple[str, KernelCheck]] = []
    try:
        own = config.cache_format + ", fp8_products" * config.fp8_products
        checks += [(own, check) for check in attention.self_check(list_all=True)]
        for options, other in (
            _other_configs(config, device, dispatch) if arguments.all_options else ()
        ):
            found = Attention(other, device, **dispatch).self_check(list_all=True)
            checks += [(options, check) for check in found]
        if model.indexer_layers:
            keys = model.indexer_config(config)
            formats = ("native", "fp8") if arguments.all_options else (keys.cache_format,)
            for name in formats:
                sizes = dataclasses.replace(keys, cache_format=name)
                found = Indexer(sizes, device, backend=arguments.backend).self_check()
                checks += [(name, check) for check in found]
    except _core.Error as none_left:
        _common.stderr().print(f"latentia: {none_left}")
        return CHECK_FAILED
    seconds = time.perf_counter() - start
    chip = _core.chip_name(device)
    failures = sum(bool(check.failure) for _, check in checks)
    if arguments.json:
        rows = [
            dataclasses.asdict(check)
            | {"error": None if math.isinf(check.error) else check.error, "options": options}
            for options, check in checks
        ]
        setup = {"model": model.name, "chip": chip, "seconds": seconds}
        _common.print_json({"version": REPORT_VERSION, **setup, "kernels": rows})
    else:
        table = Table("Operation", "Kernel", "Options", "Result", box=box.SIMPLE_HEAD)
        for options, check in checks:
            result = f"right (relative error {check.error:.2g})"
            table.add_row(check.operation, check.name, options, check.failure or result)
        console = _common.stdout()
        console.print(_kernels.describe(model, config, chip))
        console.print(table)
        if attention.prefill_kernel is None:
            console.print("No prefill kernel serves this model; `latentia explain` says why.")
        console.print(f"{len(checks) - failures} right, {failures} barred, in {seconds:.2f} s")
    return CHECK_FAILED if failures else 0
