"""The ``latentia`` command. Each sub-command is a module with ``add_arguments`` and ``run``."""

import argparse
import contextlib
import importlib
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

import torch

import latentia

COMMANDS: dict[str, str] = {
    "replay": "serve a request trace through one attention layer",
    "explain": "say which kernel runs for a model, and why not the others",
    "check": "compare a model's kernels with the float64 reference",
    "size": "divide memory between the workspace and the cache",
    "bench": "check and time the kernels",
    "tune": "time the eligible kernels on this device, and write a table for dispatch",
}

CHECK_FAILED = 1
BAD_INPUT = 2
INTERNAL_ERROR = 70
INTERRUPTED = 130
PIPE_CLOSED = 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="latentia", description=latentia.__doc__)
    parser.add_argument("--version", action="version", version=f"latentia {latentia.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=summary, description=module.__doc__ or summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _show_warning(message: Warning | str, *_details: object, **_options: object) -> None:
    print(f"latentia: warning: {message}", file=sys.stderr)


def _is_out_of_memory(error: Exception) -> bool:
    """PyTorch's CPU allocator has no exception type of its own."""
    kinds = MemoryError, torch.cuda.OutOfMemoryError
    return isinstance(error, kinds) or "can't allocate memory" in str(error)


def _explain_failure(error: Exception | KeyboardInterrupt) -> tuple[int, str]:
    if isinstance(error, BrokenPipeError):
        return PIPE_CLOSED, ""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "latentia: interrupted\n"
    if isinstance(error, latentia.Error | OSError):
        return BAD_INPUT, f"latentia: error: {error}\n"
    if _is_out_of_memory(error):
        cause = str(error).partition("\n")[0].rpartition("DefaultCPUAllocator: ")[2]
        return BAD_INPUT, f"latentia: error: these sizes do not fit in memory: {cause}\n"
    return INTERNAL_ERROR, "".join(traceback.format_exception(error))


def _run(argv: Sequence[str] | None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = arguments.run(arguments)
        return status
    finally:
        sys.stdout.flush()


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or one of the statuses above. Only a failed check gives 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name need not be UTF-8.
    try:
        return _run(argv)
    except (Exception, KeyboardInterrupt) as error:
        status, message = _explain_failure(error)
    with contextlib.suppress(OSError):
        sys.stderr.write(message)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # Python flushes once more as it exits, and would change the status if that failed.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status
