import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

from latentia import _core
from latentia._core import Error
from latentia._layers.model import Model
from latentia._layers.step_buffers import step_workspace_bytes
from latentia._layers.window_step import WindowStep
from latentia._ops.attention import workspace_bytes
from latentia._ops.config import Config
from latentia._ops.device import DeviceLike, resolve_target

DEFAULT_MEMORY_FRACTION = 0.9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """The memory that one rank may use, weights aside, and what its cache must hold.

    Give at most one of the first three fields. With none, 90% of free memory is used.
    """

    memory_fraction: float | None = None
    """Of the device's free memory, for the workspace, the activations and the cache."""
    total_bytes: int | None = None
    """For the workspace, the activations and the cache."""
    cache_bytes: int | None = None
    """For the cache alone; the rest comes on top."""
    layers: int | None = None
    """Cache this many MLA layers, not the model's."""
    draft: bool = False
    """Cache the model's draft layers too."""
    pipeline_parallel: int = 1
    context_parallel: int = 1
    average_length: int | None = None
    """Tokens in a request, for counting concurrent requests. The default is `max_context`."""
    pool_ratios: Sequence[float] = ()
    """The latent and indexer pools' shares of the bytes. By default both hold as many tokens."""

    def __post_init__(self) -> None:
        amounts = self.memory_fraction, self.total_bytes, self.cache_bytes
        if sum(amount is not None for amount in amounts) > 1:
            raise Error("give only one of memory_fraction, total_bytes and cache_bytes")
        fraction = self.memory_fraction
        if fraction is not None and not (isinstance(fraction, int | float) and 0 < fraction <= 1):
            raise Error(f"memory_fraction is {fraction!r}; it must be above 0 and at most 1")
        for name in ("total_bytes", "cache_bytes"):
            require_count(name, getattr(self, name), 0, 2**49)
        for name in ("layers", "pipeline_parallel", "context_parallel", "average_length"):
            require_count(name, getattr(self, name), 1, 2**31 - 1)
        try:
            ratios = tuple(map(float, self.pool_ratios))
        except (TypeError, ValueError):
            raise Error(f"pool_ratios is {self.pool_ratios!r}; it must hold numbers") from None
        object.__setattr__(self, "pool_ratios", ratios)
        object.__setattr__(self, "draft", bool(self.draft))


def require_count(name: str, value: object, least: int, most: int) -> None:
    if value is not None and not (type(value) is int and least <= value <= most):
        raise Error(f"{name} is {value!r}; it must be an integer from {least} to {most}")


@dataclasses.dataclass(frozen=True)
class PoolSize:
    name: str
    """Either "latent" or "indexer". A model with a window has others."""
    layers: int
    row_bytes: int
    pages: int
    bytes: int
    page_rows: int = dataclasses.field(default=0, compare=False)
    """The page size, or less if a row stands for several tokens."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheSize:
    """One rank's memory. Workspace, activations, pools and unused bytes add up to the budget."""

    budget_bytes: int
    workspace_bytes: int
    activation_bytes: int
    pools: tuple[PoolSize, ...]
    unused_bytes: int
    bytes_per_token: int
    pages: int
    """Those that every pool has."""
    tokens: int
    request_length: int
    requests: int
    """Of `request_length` tokens at once, sharing nothing."""
    window_pages: int = 0
    """With a window, the pages of its rows and states. `pages` are then the compressed ones."""


def free_memory(device: torch.device | str) -> int:
    if isinstance(device, str):
        return _core.CHIP_MEMORY[device]
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    fields = Path("/proc/meminfo").read_text().split()
    return int(fields[fields.index("MemAvailable:") + 1]) * 1024


def divide_budget(
    model: Model,
    config: Config,
    device: torch.device | str,
    budget: Budget,
    workspace: int,
    activations: int,
    already_taken: int = 0,
) -> CacheSize:
    """`already_taken` is the part of the workspace and activations that is no longer free."""
    if not isinstance(budget, Budget):
        raise Error(f"budget is a {type(budget).__name__}; it must be a latentia.Budget")
    if budget.cache_bytes is not None:
        total = workspace + activations + budget.cache_bytes
    elif budget.total_bytes is not None:
        total = budget.total_bytes
    else:
        fraction = budget.memory_fraction or DEFAULT_MEMORY_FRACTION
        total = int(fraction * (free_memory(device) + already_taken))
    fields = _core.size_cache(model, config, budget, total, workspace, activations)
    pools = tuple(PoolSize(*pool) for pool in fields.pop("pools"))
    return CacheSize(pools=pools, **fields)


def size_cache(
    model: Model,
    config: Config,
    device: DeviceLike,
    budget: Budget | None = None,
    *,
    activation_bytes: int = 0,
    weight_bytes: int = 0,
) -> CacheSize:
    """Divides a budget between the workspace, the caller's activations and the cache.

    Nothing is allocated. Too small a budget is an `Error` that gives the minimum. `device` may name
    a chip, such as "h100", whose memory is all free. `weight_bytes` is for weights that are not
    loaded yet: it comes off the free memory, of which the budget then takes its fraction.
    """
    device = resolve_target(device)
    require_count("activation_bytes", activation_bytes, 0, 2**49)
    workspace = workspace_bytes(config, device)
    if isinstance(model, Model) and model.window:
        workspace += WindowStep.workspace_bytes(model, config, device)
    else:
        workspace += step_workspace_bytes(config) + _indexer_workspace_bytes(model, config, device)
    budget = budget or Budget()
    _check_weights(weight_bytes, device, budget)
    return divide_budget(
        model, config, device, budget, workspace, activation_bytes, -(weight_bytes or 0)
    )


def _indexer_workspace_bytes(model: Model, config: Config, device: torch.device | str) -> int:
    try:
        indexer = model.indexer_config(config)
    except Error:
        return 0  # The model is dense, or no Indexer runs it. Its cache can be sized anyway.
    return workspace_bytes(indexer, device)


def _check_weights(weight_bytes: int, device: torch.device | str, budget: Budget) -> None:
    require_count("weight_bytes", weight_bytes, 0, 2**49)
    if not weight_bytes or not isinstance(budget, Budget):
        return
    if budget.total_bytes is not None or budget.cache_bytes is not None:
        raise Error("a budget in bytes leaves out the weights already; give one or the other")
    if weight_bytes >= (free := free_memory(device)):
        raise Error(f"the weights take {weight_bytes:,} bytes, and {device} has {free:,} free")
