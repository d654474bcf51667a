"""The memory options of `size` and `replay`."""

import argparse
import re
from typing import Any

from latentia._tools.cli._common import positive_int

_UNITS = {"": 1} | {
    prefix + binary: (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", start=1)
    for binary in ("", "i")
}


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,16}(?:\.\d+)?)\s*([kmgt]i?)?b?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 40GiB, 1.5GB or 1000000")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def add_budget_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    group = parser.add_argument_group(f"memory (default: {default})").add_mutually_exclusive_group()
    group.add_argument(
        "--memory-fraction", type=float, metavar="F", help="use this share of the free memory"
    )
    group.add_argument(
        "--budget", type=byte_count, metavar="SIZE", help="for all but the weights, such as 40GiB"
    )
    group.add_argument("--cache-size", type=byte_count, metavar="SIZE", help="for the cache alone")


def budget_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    fields = {
        "memory_fraction": arguments.memory_fraction,
        "total_bytes": arguments.budget,
        "cache_bytes": arguments.cache_size,
    }
    return {name: value for name, value in fields.items() if value is not None}


def add_limit_arguments(parser: argparse.ArgumentParser, max_tokens: str, max_batch: str) -> None:
    group = parser.add_argument_group("limits")
    for option, meaning in (
        ("--page-size", "tokens in a page (default: 64, or 128 for DeepSeek-V4)"),
        ("--max-tokens", f"query tokens in a step (default: {max_tokens})"),
        ("--max-batch", f"requests in a step (default: {max_batch})"),
        ("--max-context", "tokens in a request (default: the model's)"),
    ):
        group.add_argument(option, type=positive_int, metavar="N", help=meaning)


def limit_fields(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    names = "page_size", "max_tokens", "max_batch", "max_context"
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}
