import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from latentia._core import Error
from latentia._layers import parts
from latentia._layers.indexing import project_for_indexer
from latentia._layers.model import Model
from latentia._layers.rotary import Frequencies, Rotary, Rotation
from latentia._layers.step import Step
from latentia._layers.weights import (
    FLOAT_DTYPES,
    dequantise,
    has_global_hooks,
    is_plain_linear,
    is_unaltered,
    matrix_of,
)
from latentia._ops.projection import MOST_TOKENS, project

_SHARED_SIZES = ("latent_dim", "rope_dim", "nope_dim", "value_dim", "softmax_scale")
# What publishers' checkpoints call the parts that transformers renames.
_PUBLISHED_NAMES = {"dense": "o_proj", "linear_gate": "gate_proj", "learnable_sink_param": "sinks"}


class Layer(nn.Module):
    """A whole MLA layer for inference, with the parts that `model` describes.

    `step` sets the device, the dtype and this rank's share of the heads. `index` is the layer's
    number in the model, where layers differ; the default is the first MLA layer. With a `group` the
    ranks' outputs are summed; with only a `rank`, the output is that rank's term of the sum.
    `weights` is a state dict to use in place of random weights, with no copy unless one is needed.
    `ignore_extras` builds a plain layer of the model's sizes, with an indexer only if the step has
    one: the output is then good for timing only.
    """

    # Which of these exist depends on the model. Any of them may be wrapped or replaced later.
    q_proj: Any
    q_a_proj: Any
    q_a_layernorm: Any
    q_b_proj: Any
    kv_a_proj_with_mqa: Any
    kv_a_layernorm: Any
    kv_b_proj: Any
    o_proj: Any
    sinks: Any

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
        super().__init__()
        if ignore_extras:
            model, _ = parts.without_extras(model)
            if step.indexer is None:
                model = dataclasses.replace(model, indexer_layers=0)
        if model.layer_refusal:
            raise Error(f"Layer does not implement {model.name}'s attention: {model.layer_refusal}")
        if index is None:
            index = [kind != "other" for kind in model.layer_kinds].index(True)
        if model.indexer_layers:
            step._take_offered_indexer()
        _check_step(model, index, step)
        config, device = step.attention.config, step.attention.device
        self.step = step
        self.group = group
        self.ranks, self.rank = _find_rank(model.heads, config.heads, rank, group)
        self._model, self._index = model, index
        self._rotary = Rotary(model, device)

        place = device if weights is None else torch.device("meta")
        self._install(parts.make_parts(model, index, config, place), weights)

    def _install(self, own: Mapping[str, Any], weights: Mapping[str, Tensor] | None) -> None:
        for name, part in own.items():
            setattr(self, name, part)
        self.requires_grad_(False)
        if weights is not None:
            try:
                self.load_state_dict(weights, assign=True)
            except RuntimeError as error:
                raise Error(f"weights do not fit {self._model.name}: {error}") from None

    def __new__(cls, model: Model | None = None, *args: Any, **kwargs: Any) -> "Layer":
        """A model with a window gets a `WindowLayer`, which shares none of these projections."""
        from latentia._layers.window_layer import WindowLayer

        has_window = cls is Layer and isinstance(model, Model) and model.window > 0
        return super().__new__(WindowLayer if has_window else cls)

    # With this, `help` and `inspect` show the arguments of `__init__`.
    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]

    @property
    def has_indexer(self) -> bool:
        """Whether this layer picks keys itself, and so takes an `indexer_cache`."""
        return parts.has_indexer(self._model, self._index)

    def new_indexer_state(self, requests: int, spare: int = 0) -> Tensor | None:
        """The latest tokens of each request, for an indexer that pools its keys; else None.

        Up to `spare` tokens, such as rejected drafts, can be taken back from a request.
        """
        model, attention = self._model, self.step.attention
        if model.indexer_pool == 1 or not self.has_indexer:
            return None
        shape = requests, model.indexer_pool + spare, 2 * model.indexer_dim
        return torch.zeros(shape, dtype=attention.config.dtype, device=attention.device)

    @torch.no_grad()
    def forward(
        self,
        hidden: Tensor,
        cache: Tensor,
        scale: Tensor | None = None,
        *,
        indexer_cache: Tensor | None = None,
        indexer_state: Tensor | None = None,
        rotation: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """[T, hidden_size] in and out, for the planned step. Adds the tokens to the caches.

        `scale` is that of `cache`, in the "fp8" format. `rotation` replaces the model's rotary
        embedding with each token's cosines and sines, [T, rope_dim / 2].
        """
        self._check_hidden(hidden)
        if self.has_indexer != (indexer_cache is not None):
            has, wants = ("an", "its") if self.has_indexer else ("no", "no")
            raise Error(f"layer {self._index} has {has} indexer, so it takes {wants} indexer_cache")
        rotary = self._rotary.for_step(self.step, rotation)
        return self._run(hidden, cache, scale, rotary, indexer_cache, indexer_state)

    def _run(
        self,
        hidden: Tensor,
        cache: Tensor,
        scale: Tensor | None,
        rotary: Frequencies | Rotation,
        indexer_cache: Tensor | None,
        indexer_state: Tensor | None,
    ) -> Tensor:
        model, step = self._model, self.step
        config = step.attention.config
        style = model.rotary_style if config.rope_dim else "none"
        step._enter("projection")
        compressed, projected = self._project_hidden(hidden)
        q, gate, query_latent = self._project_query(hidden, compressed)

        indexer_inputs = None
        if indexer_cache is not None:
            rotation = None if style == "none" else self._rotation(rotary)
            indexer_inputs = project_for_indexer(
                self.indexer,
                model,
                step,
                hidden,
                query_latent,
                rotation,
                indexer_cache,
                indexer_state,
            )

        kv, norm_weight, epsilon = self._project_row(projected, q, rotary, style)
        frequencies, rotary_scale = rotary if isinstance(rotary, Frequencies) else (None, 1.0)
        attended = step._attend(
            q,
            kv,
            cache,
            scale,
            self._up_weight(hidden),
            norm_weight,
            frequencies,
            epsilon,
            rotary_scale,
            style,
            self.sinks if model.sinks else None,
            *(indexer_inputs or (None,) * 5),
        )
        step._enter("projection")
        if gate is not None:
            attended = attended * gate.sigmoid()
        out = self._project_output(attended.flatten(1).to(hidden.dtype))
        step._enter(None)
        return out

    def _can_fuse(self, rows: Tensor, *linears: Any) -> bool:
        """Whether `project` may stand in for calling these modules on `rows`."""
        config = self.step.attention.config
        return (
            rows.is_cuda
            and rows.dtype == config.dtype
            # A compiled layer serves any number of tokens, so there `project` decides.
            and (torch.compiler.is_dynamo_compiling() or rows.shape[0] <= MOST_TOKENS)
            and not (config.batch_invariant or has_global_hooks())
            and not torch.is_autocast_enabled("cuda")
            and all(is_plain_linear(each) and _is_like(each.weight, rows) for each in linears)
        )

    def _project_hidden(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """The query's first projection, and the cache rows' if this layer has its own."""
        linears = [self.q_proj if self._model.q_lora_rank is None else self.q_a_proj]
        if parts.cache_source(self._model, self._index) == self._index:
            linears.append(self.kv_a_proj_with_mqa)
        outs = self._project(hidden, *linears)
        return outs[0], outs[1] if len(outs) > 1 else None

    def _expand_query(self, compressed: Tensor) -> tuple[Tensor, Tensor | None]:
        """The query, and its normalised latent unless the projection has applied the norm."""
        linear, latent = self.q_b_proj, compressed
        if self._model.latent_norms:
            norm = self.q_a_layernorm
            if not self.has_indexer and self._can_fuse(compressed, linear):
                epsilon = self._plain_norm_epsilon(norm)
                if epsilon is not None and _is_like(norm.weight, compressed):
                    (q,) = project(compressed, [linear.weight], [linear.bias], norm.weight, epsilon)
                    return q, None
            latent = norm(compressed)
        return self._project(latent, linear)[0], latent

    def _project(self, rows: Tensor, *linears: Any) -> list[Tensor]:
        if self._can_fuse(rows, *linears):
            weights, biases = [each.weight for each in linears], [each.bias for each in linears]
            return project(rows, weights, biases)
        return [linear(rows) for linear in linears]

    def _project_query(
        self, hidden: Tensor, compressed: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The scaled query, the gate's logits, and the normalised latent for any indexer."""
        model, config = self._model, self.step.attention.config
        width, gate, latent = config.nope_dim + config.rope_dim, None, None
        if model.q_lora_rank is None:
            q = compressed
        elif model.output_gate == "query":
            latent = self.q_a_layernorm(compressed) if model.latent_norms else compressed
            both = getattr(self, model.gate_projection)(torch.cat([latent, compressed], 1))
            q, gate = both.unflatten(1, (config.heads, -1)).tensor_split((width,), 2)
            q = q.flatten(1).contiguous()
        else:
            q, latent = self._expand_query(compressed)
        if model.output_gate in ("head", "channel"):
            gate = getattr(self, model.gate_projection)(hidden).unflatten(1, (config.heads, -1))

        q = q.to(config.dtype).unflatten(1, (config.heads, width))
        if model.query_scale != 1:
            q *= model.query_scale
        if model.query_scaling_beta:
            periods = self.step._planned().positions.clamp(min=0) // model.query_scaling_period
            q *= (1 + model.query_scaling_beta * periods.float().log1p())[:, None, None]
        if model.learned_query_scaling:
            q *= parts.learned_factors(self.softmax_scaling, self.step._planned().positions)
        return q, gate, latent

    def _project_row(
        self, projected: Tensor | None, q: Tensor, rotary: Frequencies | Rotation, style: str
    ) -> tuple[Tensor | None, Tensor | None, float]:
        """The tokens' cache rows, and the weight and epsilon of a norm that is still to be applied.

        With such a norm the cache write also rotates the rows and `q`. Otherwise that is done here.
        """
        model, config = self._model, self.step.attention.config
        kv = None
        if projected is not None:
            kv = projected.to(config.dtype)
            norm = self.kv_a_layernorm if model.latent_norms else None
            epsilon = None if norm is None else self._plain_norm_epsilon(norm)
            if norm is not None and epsilon is not None and isinstance(rotary, Frequencies):
                weight = (
                    norm.weight if model.latent_scale == 1 else norm.weight * model.latent_scale
                )
                return kv, weight.to(config.dtype), epsilon
            if norm is not None:
                kv[:, : config.latent_dim] = norm(projected[:, : config.latent_dim])
            if model.latent_scale != 1:
                kv[:, : config.latent_dim] *= model.latent_scale
        if style != "none":
            rotation = self._rotation(rotary)
            rotation.apply(q[..., config.nope_dim :], style)
            if kv is not None:
                rotation.apply(kv[:, None, config.latent_dim :], style)
        return kv, None, 0.0

    def _rotation(self, rotary: Frequencies | Rotation) -> Rotation:
        return rotary if isinstance(rotary, Rotation) else rotary.at(self.step._planned().positions)

    def _plain_norm_epsilon(self, norm: Any) -> float | None:
        """None unless the module is an RMS norm that a kernel can stand in for."""
        plain = type(norm) is nn.RMSNorm and is_unaltered(norm) and norm.weight is not None
        return norm.eps if plain else None

    def _up_weight(self, hidden: Tensor) -> Tensor:
        config = self.step.attention.config
        return matrix_of("kv_b_proj", self.kv_b_proj, config.latent_dim, hidden).to(config.dtype)

    def _project_output(self, attended: Tensor) -> Tensor:
        out: Tensor
        # The ranks' sum must hold the bias once.
        if self.rank == 0:
            (out,) = self._project(attended, self.o_proj)
        elif self._can_fuse(attended, self.o_proj):
            (out,) = project(attended, [self.o_proj.weight], [None])
        elif is_plain_linear(self.o_proj):
            out = nn.functional.linear(attended, self.o_proj.weight)
        else:
            out = self.o_proj(attended) - self.o_proj(torch.zeros_like(attended[:1]))
        if self.group is not None:
            dist.all_reduce(out, group=self.group)
        return out

    def _check_hidden(self, hidden: Tensor) -> None:
        if not isinstance(hidden, Tensor):
            raise Error(f"hidden is a {type(hidden).__name__}; it must be a tensor")
        dtype, device = self.step.attention.config.dtype, self.step.attention.device
        size = self._model.hidden_size
        if (hidden.device, hidden.shape[1:]) != (device, (size,)) or not (
            hidden.dtype == dtype or torch.is_autocast_enabled(device.type)
        ):
            raise Error(
                f"hidden is {hidden.dtype} {list(hidden.shape)} on {hidden.device}; "
                f"it must be {dtype} [T, {size}] on {device}"
            )
        if torch.compiler.is_dynamo_compiling():
            return  # Reading the plan here would compile the layer again for each plan.
        if hidden.shape[0] != (tokens := self.step._planned().tokens):
            raise Error(f"hidden has {hidden.shape[0]} tokens; the step was planned for {tokens}")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # PyTorch passes a copy of the caller's dict, and hands it on to the submodules.
        own = self.state_dict(keep_vars=True)
        given = {}
        for key in [key for key in state_dict if key.startswith(prefix)]:
            part, dot, rest = key.removeprefix(prefix).partition(".")
            given[_PUBLISHED_NAMES.get(part, part) + dot + rest] = state_dict.pop(key)
        given.pop("rotary_emb.inv_freq", None)  # Older checkpoints store what the config implies.
        self._dequantise(given)
        for name, weight in given.items():
            state_dict[prefix + name] = self._adapt_weight(name, weight, own)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _dequantise(self, given: dict[str, Tensor]) -> None:
        model, attention = self._model, self.step.attention
        block = model.weight_block_rows, model.weight_block_columns
        for name in [name for name in given if f"{name}_scale_inv" in given]:
            weight, scales = given[name].detach(), given.pop(f"{name}_scale_inv").detach()
            given[name] = dequantise(
                name, weight.to(attention.device), scales, block, attention.config.dtype
            )
            # The activations are not rounded to FP8 here, so their scale has no use.
            given.pop(name.removesuffix("weight") + "activation_scale", None)

    def _adapt_weight(self, name: str, weight: Tensor, own: Mapping[str, Tensor]) -> Tensor:
        """Takes this rank's heads. What would load into a wrong layer is refused, strict or not."""
        if weight.dtype not in FLOAT_DTYPES or "weight_scale" in name:
            raise Error(
                f"{name} belongs to a quantised weight. Only an e4m3 weight that comes with its "
                "weight_scale_inv is read; dequantise others first"
            )
        if name not in own:
            raise Error(
                f"{name} is a weight that this Layer does not implement; it has {', '.join(own)}"
            )
        axis = parts.head_axis(self._model, name)
        if axis is not None and self.ranks > 1 and weight.dim() == own[name].dim():
            share = own[name].shape[axis]
            if weight.shape[axis] == share * self.ranks:
                # A view would keep the other ranks' heads in memory.
                weight = weight.narrow(axis, share * self.rank, share).clone()
        return weight.detach().to(self.step.attention.device, own[name].dtype).contiguous()


def _is_like(weight: Tensor, rows: Tensor) -> bool:
    kind = type(weight), weight.layout, weight.dtype, weight.device
    return kind == (nn.Parameter, torch.strided, rows.dtype, rows.device)


def _check_step(model: Model, index: int, step: Step) -> None:
    config, wanted = step.attention.config, model.config(layer=index)
    for name in _SHARED_SIZES:
        if getattr(config, name) != getattr(wanted, name):
            layer = f"layer={index}" if index in model.layers_without_rope else ""
            raise Error(
                f"the step's {name} is {getattr(config, name)}; the model's is "
                f"{getattr(wanted, name)}. Build the Attention from model.config({layer})"
            )
    if not model.indexer_layers:
        if step.indexer is not None:
            raise Error(f"the step has an indexer, but {model.name} is not sparse")
        return
    advice = "Build the Step with indexer=Indexer(model.indexer_config(config), device)"
    if step.indexer is None:
        raise Error(f"{model.name} is sparse, but the step has no indexer. {advice}")
    found, needed = step.indexer.config, model.indexer_config(config)
    for name in ("heads", "dim", "top_k", "page_size"):
        if getattr(found, name) != getattr(needed, name):
            raise Error(
                f"the step's indexer has {name} {getattr(found, name)}; "
                f"the model needs {getattr(needed, name)}. {advice}"
            )


def _find_rank(
    all_heads: int, heads: int, rank: int | None, group: "dist.ProcessGroup | None"
) -> tuple[int, int]:
    ranks, remainder = divmod(all_heads, heads)
    if remainder:
        raise Error(f"the step has {heads} heads, which does not divide the model's {all_heads}")
    if group is not None:
        if group.size() != ranks:
            raise Error(
                f"group has {group.size()} ranks; {heads} of {all_heads} heads each need {ranks}"
            )
        if rank not in (None, group.rank()):
            raise Error(f"rank is {rank}, but this process is rank {group.rank()} of group")
        return ranks, group.rank()
    if rank is not None and rank not in range(ranks):
        raise Error(f"rank is {rank!r}; it must be from 0 to {ranks - 1}")
    return ranks, rank or 0
