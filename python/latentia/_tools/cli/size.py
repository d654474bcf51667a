"""Divides one rank's memory between the workspace and the cache, and counts what it holds."""

import argparse
import dataclasses
import warnings

from rich import box
from rich.table import Table

from latentia._layers.model import Model
from latentia._ops.config import Config
from latentia._runtime.sizing import Budget, CacheSize, free_memory, size_cache
from latentia._tools.cli import _budget, _common
from latentia._tools.cli._common import format_bytes, positive_int

REPORT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("config", nargs="?", metavar="CONFIG", help="the same as --model")
    model.add_argument("--model", metavar="CONFIG_OR_PRESET", help=_common.model_help())
    _common.add_tensor_parallel_argument(parser)
    for option, meaning in (
        ("--pipeline-parallel", "size the fullest of N stages"),
        ("--context-parallel", "interleave each request over N ranks"),
    ):
        parser.add_argument(option, type=positive_int, default=1, metavar="N", help=meaning)
    _common.add_cache_format_argument(parser)
    parser.add_argument("--draft", action="store_true", help="cache the draft layers too")
    parser.add_argument(
        "--average-length",
        type=positive_int,
        metavar="N",
        help="tokens in a request, for counting concurrent ones (default: the longest)",
    )
    parser.add_argument(
        "--pool-ratios",
        type=float,
        nargs="+",
        default=(),
        metavar="R",
        help="the latent and indexer pools' shares (default: equal tokens)",
    )
    parser.add_argument(
        "--activations",
        type=_budget.byte_count,
        default=0,
        metavar="SIZE",
        help="set this much aside for the rest of the model's step",
    )
    parser.add_argument(
        "--weights",
        type=_budget.byte_count,
        default=0,
        metavar="SIZE",
        help="take this rank's weights off the free memory first",
    )
    _budget.add_budget_arguments(parser, default="0.9 of the free memory")
    _budget.add_limit_arguments(parser, max_tokens="8192", max_batch="256")
    _common.add_device_argument(parser, or_chip=True)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(arguments: argparse.Namespace) -> int:
    model = Model.from_config(arguments.config if arguments.model is None else arguments.model)
    config = model.config(
        arguments.tensor_parallel,
        cache_format=arguments.cache_format,
        **_budget.limit_fields(arguments),
    )
    budget = Budget(
        **_budget.budget_fields(arguments),
        draft=arguments.draft,
        pipeline_parallel=arguments.pipeline_parallel,
        context_parallel=arguments.context_parallel,
        average_length=arguments.average_length,
        pool_ratios=arguments.pool_ratios,
    )
    device = arguments.chip or _common.pick_device(arguments.device)
    size = size_cache(
        model,
        config,
        device,
        budget,
        activation_bytes=arguments.activations,
        weight_bytes=arguments.weights,
    )
    if arguments.chip and size.budget_bytes > (memory := free_memory(device)):
        asked, held = format_bytes(size.budget_bytes), format_bytes(memory)
        warnings.warn(f"the budget is {asked}, and {device} has {held}", stacklevel=1)
    if arguments.json:
        setup = {
            "model": model.name,
            "device": str(device),
            "page_size": config.page_size,
            "weight_bytes": arguments.weights,
        }
        _common.print_json({"version": REPORT_VERSION, **setup, **dataclasses.asdict(size)})
    else:
        _print(model, config, str(device), size, arguments.weights)
    return 0


def _print(model: Model, config: Config, device: str, size: CacheSize, weights: int) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Use")
    table.add_column("Bytes", justify="right", no_wrap=True)
    table.add_column("Size", justify="right", no_wrap=True)
    table.add_column("Made of")

    def add(use: str, count: int, parts: str = "") -> None:
        table.add_row(use, f"{count:,}", format_bytes(count), parts)

    add("workspace", size.workspace_bytes, f"{config.max_tokens:,} tokens a step on {device}")
    add("activations", size.activation_bytes, "--activations")
    for pool in size.pools:
        parts = f"{pool.pages:,} x {pool.page_rows} x {pool.layers} x {pool.row_bytes:,}"
        add(f"{pool.name} pool", pool.bytes, parts)
    add("unused", size.unused_bytes)
    table.add_section()
    add("budget", size.budget_bytes, "weights aside")
    if weights:
        add("weights", weights, "--weights")

    console = _common.stdout()
    console.print(
        f"{model.name}: {model.layers} MLA layers of {model.total_layers}, {config.heads} heads "
        f"on this rank, {config.cache_format} cache"
    )
    console.print(table)
    console.print("A pool is pages x rows in a page x layers x row bytes.")
    console.print(
        f"{size.bytes_per_token:,} bytes a token: {size.pages:,} pages, {size.tokens:,} tokens, "
        f"{size.requests:,} concurrent requests of {size.request_length:,} tokens"
    )
    if size.requests == 0:
        console.print("The longest request does not fit. Try --average-length or --max-context.")
    elif size.requests > config.max_batch:
        console.print(f"A step holds {config.max_batch:,} of them (--max-batch).")
