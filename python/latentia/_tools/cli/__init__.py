"""The ``latentia`` command. Each sub-command is a module with ``add_arguments`` and ``run``."""

import argparse
import importlib
import os
import sys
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


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if a check failed, or 2 for bad input."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (latentia.Error, OSError, torch.cuda.OutOfMemoryError) as error:
        print(f"latentia: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("latentia: interrupted", file=sys.stderr)
        return INTERRUPTED
