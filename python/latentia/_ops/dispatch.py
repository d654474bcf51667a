"""Which kernels there are, and which is chosen."""

import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass

from latentia import _core
from latentia._ops.config import Config, IndexerConfig
from latentia._ops.device import DeviceLike, resolve_target

PathLike = str | os.PathLike[str]
OPERATIONS = ("decode", "prefill", "sparse")


@dataclass(frozen=True)
class KernelReport:
    """What dispatch makes of one kernel."""

    name: str
    backend: str
    operation: str
    """'decode', 'prefill', 'sparse' or 'indexer'."""
    verdict: str
    """'chosen', 'slower', 'excluded' (another was forced) or 'unsupported'."""
    reason: str
    slowdown: float | None
    """Its time over the chosen kernel's, at the worst length where both were measured."""
    formats: tuple[str, ...] = ()
    """The cache formats that it declares, whatever the config."""
    features: tuple[str, ...] = ()
    """The config fields and arguments that it takes."""
    tile_rows: int = 0
    """The rows that share one pass over the keys, or zero."""
    error_bound: float = 0.0
    """On a request's relative error. FP8 products raise it."""


@dataclass(frozen=True)
class KernelCheck:
    """One kernel's result in the self-check."""

    name: str
    operation: str
    error: float
    """The largest relative error of a request."""
    failure: str
    """Empty if it passed."""


def require_name(argument: str, name: object) -> None:
    if not isinstance(name, str) or not name.isascii():
        raise _core.Error(f"{argument} is {name!r}; it must be 'auto' or a name")


def warned_checks(rows: list[tuple[str, str, float, str]]) -> list[KernelCheck]:
    """A self-check's results. Its caller gets a warning for each kernel that was barred."""
    checks = [KernelCheck(*row) for row in rows]
    for check in checks:
        if check.failure:
            text = f"{check.name} failed the self-check and is barred: {check.failure}"
            warnings.warn(text, RuntimeWarning, stacklevel=3)
    return checks


def dispatch_settings(
    backend: str, decode_backend: str, prefill_backend: str, tuning_table: PathLike | None
) -> _core.Dispatch:
    names = {
        "backend": backend,
        "decode_backend": decode_backend,
        "prefill_backend": prefill_backend,
    }
    for argument, name in names.items():
        require_name(argument, name)
    table = b"" if tuning_table is None else os.fsencode(tuning_table)
    return _core.Dispatch(backend, decode_backend, prefill_backend, table)


def explain(
    config: Config | IndexerConfig,
    device: DeviceLike,
    requests: int = 1,
    max_q_len: int = 1,
    *,
    backend: str = "auto",
    decode_backend: str = "auto",
    prefill_backend: str = "auto",
    tuning_table: PathLike | None = None,
    operations: Collection[str] | None = None,
) -> list[KernelReport]:
    """This build's kernels for `operations`, each with its verdict for a step of this shape.

    Nothing is run. The default is decode and prefill, or for an `IndexerConfig` the indexer.
    """
    settings = dispatch_settings(backend, decode_backend, prefill_backend, tuning_table)
    if isinstance(config, IndexerConfig):
        if (decode_backend, prefill_backend, tuning_table) != ("auto", "auto", None):
            raise _core.Error("decode_backend, prefill_backend and tuning_table need a Config")
        if operations is not None and list(operations) != ["indexer"]:
            raise _core.Error(f"operations is {operations!r}; an IndexerConfig has only 'indexer'")
        rows = _core.explain_indexer(config, resolve_target(device), requests, max_q_len, backend)
        return [KernelReport(*row) for row in rows]
    operations = ("decode", "prefill") if operations is None else operations
    if not set(operations) <= set(OPERATIONS):
        raise _core.Error(f"operations is {operations!r}; each must be one of {OPERATIONS}")
    rows = _core.explain(config, resolve_target(device), requests, max_q_len, settings)
    reports = [KernelReport(*row) for row in rows]
    return [report for report in reports if report.operation in operations]
