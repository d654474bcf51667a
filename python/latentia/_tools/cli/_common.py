"""Options and output that several sub-commands share."""

import argparse
import json
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from rich.console import Console

from latentia import _core
from latentia._layers.model import Model
from latentia._ops.device import resolve_device

_LARGEST_INT = 2**31 - 1


class _PlainConsole(Console):
    """Without markup, so that a user's file name stays text."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False)

    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which means that a check failed."""
        raise BrokenPipeError


def stdout() -> Console:
    return _PlainConsole(stderr=False)


def stderr() -> Console:
    return _PlainConsole(stderr=True)


def print_json(document: Mapping[str, object]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def _bounded_int(text: str, least: int) -> int:
    if not text.isdecimal() or not least <= int(text) <= _LARGEST_INT:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number from {least} to {_LARGEST_INT}"
        )
    return int(text)


def positive_int(text: str) -> int:
    return _bounded_int(text, 1)


def non_negative_int(text: str) -> int:
    return _bounded_int(text, 0)


def model_help() -> str:
    return f"a config.json, its folder, or one of {', '.join(Model.presets())}"


def add_tensor_parallel_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensor-parallel",
        type=positive_int,
        default=1,
        metavar="N",
        help="take one of N ranks' heads (default: 1)",
    )


def add_model_arguments(parser: argparse.ArgumentParser, default: str = "deepseek-v2-lite") -> None:
    parser.add_argument(
        "--model",
        default=default,
        metavar="CONFIG_OR_PRESET",
        help=f"{model_help()} (default: {default})",
    )
    add_tensor_parallel_argument(parser)


def add_dtype_argument(parser: argparse.ArgumentParser, default: str = "the model's") -> None:
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), help=f"(default: {default})"
    )


def add_cache_format_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-format",
        choices=("native", "fp8", "fp8_block", "fp8_v4"),
        default="native",
        help="(default: %(default)s)",
    )


def add_fp8_products_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fp8-products",
        action="store_true",
        help="with --cache-format fp8, let decode round queries and weights to FP8",
    )


def add_device_argument(parser: argparse.ArgumentParser, or_chip: bool = False) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    if or_chip:
        group.add_argument(
            "--chip",
            type=str.lower,
            choices=list(_core.CHIP_MEMORY),
            help="plan for this GPU, which need not be here",
        )


def pick_device(name: str | None) -> torch.device:
    if name or not torch.cuda.is_available():
        return resolve_device(name or "cpu")
    gpu = resolve_device("cuda")
    try:
        _core.chip_name(gpu)
    except _core.Error as cause:
        warnings.warn(f"running on the CPU: {cause}", stacklevel=1)
        return torch.device("cpu")
    return gpu


def require_writable(path: Path) -> None:
    """Refuses before a long run what would fail after it."""
    try:
        if not path.exists():
            path.touch()
            path.resolve().unlink()
        elif not path.is_fifo():  # Closing a pipe would tell its reader that nothing more comes.
            path.open("ab").close()
    except OSError as error:
        raise _core.Error(f"cannot write {path}: {error.strerror}") from None


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{count / size:,.2f} {unit}"
    return f"{count:,.0f} B"
