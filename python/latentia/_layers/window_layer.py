"""The `Layer` of a model that attends to a window and to compressed rows: DeepSeek-V4."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from latentia._core import Error
from latentia._layers.layer import Layer, _find_rank
from latentia._layers.model import Model
from latentia._layers.rotary import Frequencies
from latentia._layers.step import Step
from latentia._layers.weights import is_unaltered
from latentia._layers.window_step import LayerCache, WindowStep, layer_kind
from latentia._ops.config import Config

# From the published checkpoint's names to transformers', in this order.
_RENAMES = (
    (r"^indexer\.weights_proj\.", "compressor.indexer.scorer.weights_proj."),
    (r"^indexer\.(compressor\.)?", "compressor.indexer."),
    (r"\.scale$", ".weight_scale_inv"),
    (r"\bwq_a\b", "q_a_proj"),
    (r"\bq_norm\b", "q_a_norm"),
    (r"\bwq_b\b", "q_b_proj"),
    (r"\bwkv\b", "kv_proj"),
    (r"\bwgate\b", "gate_proj"),
    (r"\bape\b", "position_bias"),
    (r"\bnorm\b", "kv_norm"),
    (r"\bwo_a\b", "o_a_proj"),
    (r"\bwo_b\b", "o_b_proj"),
    (r"\battn_sink\b", "sinks"),
)


class GroupedLinear(nn.Linear):
    """[T, groups, in] -> [T, groups, out], where each group has its own rows of the weight."""

    def forward(self, input: Tensor) -> Tensor:
        blocks = self.weight.unflatten(0, (input.shape[1], -1))
        return torch.bmm(input.transpose(0, 1), blocks.mT).transpose(0, 1)


class _CompressorWeights(nn.Module):
    def __init__(self, model: Model, index: int, width: int, place: dict[str, Any]) -> None:
        super().__init__()
        channels = 2 * width if layer_kind(model, index) == "indexed" else width
        exact: dict[str, Any] = place | {"dtype": torch.float32}
        self.kv_proj = nn.Linear(model.hidden_size, channels, False, **place)
        self.gate_proj = nn.Linear(model.hidden_size, channels, False, **place)
        bias = torch.zeros(model.compress_ratios[index], channels, **exact)
        self.position_bias = nn.Parameter(bias)
        self.kv_norm = nn.RMSNorm(width, model.norm_epsilon, **exact)


def make_window_parts(
    model: Model, index: int, config: Config, device: torch.device
) -> dict[str, nn.Module | nn.Parameter]:
    """One rank's parts of layer `index`, with random weights, under transformers' names."""
    place: dict[str, Any] = {"device": device, "dtype": config.dtype}
    exact: dict[str, Any] = place | {"dtype": torch.float32}
    hidden, rank, width = model.hidden_size, model.q_lora_rank or 0, model.value_dim
    groups = _own_groups(model, config.heads)
    grouped = groups * model.output_rank
    parts: dict[str, nn.Module | nn.Parameter] = {
        "q_a_proj": nn.Linear(hidden, rank, False, **place),
        "q_a_norm": nn.RMSNorm(rank, model.norm_epsilon, **place),
        "q_b_proj": nn.Linear(rank, config.heads * width, False, **place),
        "kv_proj": nn.Linear(hidden, width, False, **place),
        "kv_norm": nn.RMSNorm(width, model.norm_epsilon, **exact),
        "o_a_proj": GroupedLinear(config.heads * width // groups, grouped, False, **place),
        "o_b_proj": nn.Linear(grouped, hidden, False, **place),
        "sinks": nn.Parameter(torch.zeros(config.heads, **exact)),
    }
    if (kind := layer_kind(model, index)) != "window":
        parts["compressor"] = compressor = _CompressorWeights(model, index, width, place)
    if kind == "indexed":
        heads, dim = model.indexer_heads, model.indexer_dim
        compressor.indexer = indexer = _CompressorWeights(model, index, dim, place)
        indexer.q_b_proj = nn.Linear(rank, heads * dim, False, **place)
        indexer.scorer = nn.ModuleDict({"weights_proj": nn.Linear(hidden, heads, False, **place)})
    return parts


def _own_groups(model: Model, heads: int) -> int:
    """The output groups that a rank has heads of. Several ranks may share one."""
    group_heads = model.heads // model.output_groups
    if heads % group_heads and group_heads % heads:
        raise Error(
            f"the step has {heads} heads; that must be a multiple or a divisor of the "
            f"{group_heads} in one of the model's output groups"
        )
    return max(heads // group_heads, 1)


class WindowLayer(Layer):
    """What `Layer(model, step)` builds for a model with a window. `step` is a `WindowStep`."""

    step: WindowStep
    q_a_norm: Any
    kv_proj: Any
    kv_norm: Any
    o_a_proj: Any
    o_b_proj: Any
    compressor: Any

    def __init__(
        self,
        model: Model,
        step: Step,
        *,
        index: int | None = None,
        weights: Mapping[str, Tensor] | None = None,
        rank: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        ignore_extras: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        if model.layer_refusal:
            raise Error(f"Layer does not implement {model.name}'s attention: {model.layer_refusal}")
        if ignore_extras:
            raise Error(f"ignore_extras is set, but {model.name} has no plain MLA layer")
        if not isinstance(step, WindowStep) or step.model != model:
            raise Error(f"{model.name} has a window; its step must be WindowStep(model, attention)")
        config, device = step.attention.config, step.attention.device
        self._model, self._index = model, index or 0
        model.config(layer=self._index)  # It refuses an index that is no layer's.
        self.step, self.group = step, group
        self.ranks, self.rank = _find_rank(model.heads, config.heads, rank, group)
        values, scale = model.inverse_frequencies, model.rotary_scale
        if layer_kind(model, self._index) == "window":
            values, scale = model.window_inverse_frequencies, 1.0
        # They are no buffer, which `Module.to(dtype)` would round.
        inverse = torch.tensor(values, dtype=torch.float32, device=device)
        self._frequencies = Frequencies(inverse, scale)

        place = device if weights is None else torch.device("meta")
        self._install(make_window_parts(model, self._index, config, place), weights)

    @property
    def has_indexer(self) -> bool:
        return layer_kind(self._model, self._index) == "indexed"

    def new_indexer_state(self, requests: int, spare: int = 0) -> None:
        """The indexer's state is part of the `LayerCache`."""

    def new_cache(self, pages: int, window_pages: int | None = None) -> LayerCache:
        """This layer's zeroed caches. By default the window has as many pages as the rest."""
        return self.step.new_cache(self._index, pages, window_pages)

    @torch.no_grad()
    def forward(  # type: ignore[override]
        self, hidden: Tensor, cache: LayerCache, scale: Tensor | None = None
    ) -> Tensor:
        """[T, hidden_size] in and out, for the planned step. Adds the tokens to the caches."""
        self._check_hidden(hidden)
        return self._run_window(hidden, cache, scale, self._frequencies)

    def _run_window(
        self, hidden: Tensor, cache: LayerCache, scale: Tensor | None, frequencies: Frequencies
    ) -> Tensor:
        model, step, config = self._model, self.step, self.step.attention.config
        compressors = [] if layer_kind(model, self._index) == "window" else [self.compressor]
        if self.has_indexer:
            compressors.append(self.compressor.indexer)
        caches = self._checked_caches(cache, len(compressors))

        step._enter("projection")
        latent = self.q_a_norm(self.q_a_proj(hidden))
        q = self.q_b_proj(latent).unflatten(1, (config.heads, model.value_dim))
        projected = [q, self.kv_proj(hidden)]
        weights = [frequencies.inverse, self.sinks, self.kv_norm.weight]
        epsilons = [self._query_epsilon(), self._epsilon(self.kv_norm)]
        for compressor in compressors:
            projected += [compressor.kv_proj(hidden), compressor.gate_proj(hidden)]
            weights += [compressor.position_bias, compressor.kv_norm.weight]
            epsilons.append(self._epsilon(compressor.kv_norm))
        if self.has_indexer:
            shape = model.indexer_heads, model.indexer_dim
            projected.append(compressors[1].q_b_proj(latent).unflatten(1, shape))
        projected = [values.to(config.dtype) for values in projected]
        if self.has_indexer:
            # The model scales all scores by a positive constant, which changes no pick.
            projected.append(compressors[1].scorer.weights_proj(hidden).float())

        exact = [weight.float() for weight in weights]
        attended = step._attend_window(projected, caches, exact, scale, epsilons, frequencies.scale)
        step._enter("projection")
        grouped = attended.flatten(1).unflatten(1, (_own_groups(model, config.heads), -1))
        out: Tensor = self.o_b_proj(self.o_a_proj(grouped.to(hidden.dtype)).flatten(1))
        if self.group is not None:
            dist.all_reduce(out, group=self.group)
        step._enter(None)
        return out

    def _checked_caches(self, cache: LayerCache, compressors: int) -> list[Tensor]:
        if not isinstance(cache, LayerCache):
            raise Error(
                f"cache is a {type(cache).__name__}; it must be a LayerCache from new_cache"
            )
        caches = [tensor for tensor in [*cache][: 1 + 2 * compressors] if tensor is not None]
        if not len(caches) == 1 + 2 * compressors == sum(each is not None for each in cache):
            names = ", ".join(LayerCache._fields[: 1 + 2 * compressors])
            raise Error(f"layer {self._index}'s cache must have {names} and nothing else")
        page_size = self.step.attention.config.page_size
        for rows, state in zip(caches[1::2], caches[2::2], strict=True):
            page_rows = page_size // self._model.compress_ratios[self._index]
            if rows.shape[1:2] != (page_rows,) or state.shape[:2] != caches[0].shape[:2]:
                raise Error(
                    f"layer {self._index}'s compressed pages must have {page_rows} rows, and its "
                    "state the window's pages; use its own new_cache"
                )
        return caches

    def _query_epsilon(self) -> float:
        return self._model.norm_epsilon

    def _epsilon(self, norm: Any) -> float:
        if type(norm) is not nn.RMSNorm or not is_unaltered(norm) or norm.eps is None:
            raise Error("a kv_norm is replaced or hooked, but the kernels only read its weight")
        return norm.eps

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name = key.removeprefix(prefix)
            for published, own in _RENAMES:
                name = re.sub(published, own, name)
            state_dict[prefix + name] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _adapt_weight(self, name: str, weight: Tensor, own: Mapping[str, Tensor]) -> Tensor:
        """Takes this rank's output groups, or its heads' columns of a group that ranks share."""
        model = self._model
        groups, sharers = model.output_groups, max(self.ranks // model.output_groups, 1)
        whole = {
            "o_a_proj.weight": (
                groups * model.output_rank,
                model.heads * model.value_dim // groups,
            ),
            "o_b_proj.weight": (model.hidden_size, groups * model.output_rank),
        }
        if self.ranks > 1 and weight.shape == whole.get(name):
            shares = (
                divmod(self.rank, sharers)
                if name == "o_a_proj.weight"
                else (0, self.rank // sharers)
            )
            for axis, (share, size) in enumerate(zip(shares, own[name].shape, strict=True)):
                weight = weight.narrow(axis, share * size, size)
            weight = weight.clone()  # A view would keep the other ranks' shares in memory.
        return super()._adapt_weight(name, weight, own)
