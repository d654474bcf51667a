"""Options of the sub-commands that ask about a model's kernels."""

import argparse
from typing import Any

import torch

from latentia._layers.model import Model
from latentia._ops.config import Config
from latentia._tools.cli import _common


def add_layer_arguments(parser: argparse.ArgumentParser, or_chip: bool = False) -> None:
    _common.add_model_arguments(parser)
    _common.add_dtype_argument(parser)
    _common.add_cache_format_argument(parser)
    _common.add_fp8_products_argument(parser)
    _common.add_device_argument(parser, or_chip)


def add_dispatch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--page-size",
        type=_common.positive_int,
        default=Config.page_size,
        metavar="N",
        help="(default: %(default)s)",
    )
    for option, subject in (
        ("--backend", "a back end or a kernel"),
        ("--decode-backend", "one for decode alone"),
        ("--prefill-backend", "one for prefill alone"),
    ):
        parser.add_argument(option, default="auto", metavar="NAME", help=f"force {subject}")
    parser.add_argument("--tuning-table", metavar="FILE", help="a table from `latentia tune`")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def layer_config(arguments: argparse.Namespace, **fields: Any) -> tuple[Model, Config]:
    model = Model.from_config(arguments.model)
    if arguments.dtype:
        fields["dtype"] = getattr(torch, arguments.dtype)
    fields["cache_format"] = arguments.cache_format
    fields["fp8_products"] = arguments.fp8_products
    return model, model.config(arguments.tensor_parallel, **fields)


def dispatch_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("backend", "decode_backend", "prefill_backend", "tuning_table")
    return {name: getattr(arguments, name) for name in names}


def describe(model: Model, config: Config, chip: str) -> str:
    dtype = str(config.dtype).removeprefix("torch.")
    cache = f"{config.cache_format} cache in pages of {config.page_size}"
    products = ", fp8_products" * config.fp8_products
    return f"{model.name} on {chip}: {config.heads} heads, {dtype}, {cache}{products}"
