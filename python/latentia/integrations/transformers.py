"""Runs a transformers model's attention on Latentia, over a paged latent cache."""

import functools
import inspect
import itertools
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from latentia._core import Error
from latentia._layers.layer import Layer
from latentia._layers.model import Model
from latentia._layers.step import Step
from latentia._ops.attention import Attention
from latentia.integrations._paged_cache import PagedLayer, block_table, paged_layers

__all__ = ["MODEL_TYPES", "patch"]

MODEL_TYPES = ("axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "youtu")

_Model = TypeVar("_Model", bound=PreTrainedModel)


def patch(model: _Model, *, backend: str = "auto", **limits: Any) -> _Model:
    """Replaces the model's attention modules with `Layer`s over the same weights, in place.

    Move and cast the model first. `limits` override fields of the `Config`, such as `max_tokens`
    (longer inputs are cut into steps), `max_batch` and `cache_format`.
    """
    decoder: Any = model.base_model
    modules = _attention_modules(model)
    weight = modules[0].get_parameter("kv_a_layernorm.weight")
    sizes = Model.from_config(model.config)
    fields: dict[str, Any] = {"dtype": weight.dtype, "max_tokens": 2048} | limits
    config = sizes.config(**fields)
    if (config.dtype, config.heads) != (weight.dtype, sizes.heads):
        raise Error("dtype and heads come from the model; they cannot be overridden")
    if config.cache_format == "fp8":
        raise Error("cache_format is 'fp8', which needs a scale for each layer; use 'fp8_block'")
    step = Step(Attention(config, weight.device, backend=backend))
    # All are built before any is installed, so that a refusal leaves the model as it was.
    patched = [_PatchedAttention(sizes, step, *each) for each in enumerate(modules)]
    for block, module in zip(decoder.layers, patched, strict=True):
        block.self_attn = module.train(model.training)
    names = list(inspect.signature(decoder.forward).parameters)
    decoder.register_forward_pre_hook(functools.partial(_prepare, step, names), with_kwargs=True)
    return model


def _attention_modules(model: PreTrainedModel) -> list[nn.Module]:
    kind = model.config.model_type
    if kind not in MODEL_TYPES:
        raise Error(f"model_type is {kind!r}; it must be one of {', '.join(MODEL_TYPES)}")
    decoder: Any = model.base_model
    modules: list[nn.Module] = [block.self_attn for block in decoder.layers]
    if any(isinstance(module, Layer) for module in modules):
        raise Error("the model is already patched")
    if not all(type(module).__module__.startswith("transformers.models.") for module in modules):
        raise Error("the model has its own attention code; load it without trust_remote_code")
    devices = {str(weight.device) for module in modules for weight in module.parameters()}
    if len(devices) > 1:
        raise Error(f"the model's attention is on {', '.join(sorted(devices))}; use one device")
    return modules


@dataclass(frozen=True)
class _Part:
    """As many of a call's tokens as one step holds."""

    tokens: slice
    q_lens: list[int]
    kv_lens: list[int]


class _Call:
    """One forward pass of a padded batch, as steps over its real tokens."""

    def __init__(
        self, step: Step, caches: list[PagedLayer] | None, mask: Tensor, positions: Tensor
    ) -> None:
        config = step.attention.config
        self.caches, self.mask = caches, mask
        self._step = step
        new = mask[:, mask.shape[1] - positions.shape[1] :]
        q_lens, kv_lens = torch.stack([new.sum(1), mask.sum(1)]).tolist()
        tokens = sum(q_lens)
        self.rows = None if tokens == new.numel() else new.flatten().nonzero().squeeze(1)
        self._positions = self.select(positions.expand(new.shape).flatten().contiguous())
        self.pages_each = max(1, -(-max(kv_lens) // config.page_size))
        self._table = block_table(len(mask), self.pages_each, mask.device)
        self.parts = [
            _cut_part(q_lens, kv_lens, start, start + config.max_tokens)
            for start in range(0, max(tokens, 1), config.max_tokens)
        ]
        self._planned: _Part | None = None
        self.plan(self.parts[-1])  # It has the longest contexts: refuse them before any write.

    def select(self, padded: Tensor) -> Tensor:
        return padded if self.rows is None else padded[self.rows]

    def plan(self, part: _Part) -> None:
        if part is not self._planned:
            positions = self._positions[part.tokens]
            self._step.plan(part.q_lens, part.kv_lens, self._table, positions=positions)
            self._planned = part


def _cut_part(q_lens: list[int], kv_lens: list[int], start: int, stop: int) -> _Part:
    part = _Part(slice(start, stop), [], [])
    for end, queries, keys in zip(itertools.accumulate(q_lens), q_lens, kv_lens, strict=True):
        later = min(max(end - stop, 0), queries)
        part.q_lens.append(min(max(end - start, 0), queries) - later)
        part.kv_lens.append(keys - later)
    return part


def _prepare(
    step: Step, names: list[str], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]] | None:
    """Plans the decoder's call, and adds the plan to the keywords that reach each attention."""
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    inputs = kwargs.get("input_ids")
    if inputs is None and (inputs := kwargs.get("inputs_embeds")) is None:
        return None  # The decoder says what is missing.
    if kwargs.get("output_attentions", decoder.config.output_attentions):
        raise Error("output_attentions is not supported: the kernels never form the weights")

    # Later releases of transformers 5 name the argument `cache`, and take either name.
    cache_name = "cache" if "cache" in names else "past_key_values"
    cache = kwargs.setdefault(cache_name, kwargs.pop("past_key_values", None))
    use_cache = kwargs.get("use_cache")
    if cache is None and (decoder.config.use_cache if use_cache is None else use_cache):
        cache = kwargs[cache_name] = DynamicCache()
    caches = None if cache is None else paged_layers(cache, len(decoder.layers))
    past = caches[0].get_seq_length() if caches else 0
    batch, columns, device = inputs.shape[0], past + inputs.shape[1], step.attention.device

    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if positions is None:
        positions = torch.arange(past, columns, device=device)[None]
    elif mask is None and cache is None and (positions.diff() != 1).any():
        raise Error("position_ids describe packed sequences, which are not supported; pad instead")
    if mask is None:
        mask = torch.ones(batch, columns, dtype=torch.bool, device=device)
    if not isinstance(mask, Tensor) or mask.shape != (batch, columns):
        raise Error(f"attention_mask must be [{batch}, {columns}]: cached, then new tokens")
    mask = mask.to(device, torch.bool, copy=True)
    if caches and past and not torch.equal(mask[:, :past], caches[0].mask):
        raise Error("attention_mask must start with the mask that the cache was filled under")

    kwargs["latentia_call"] = _Call(step, caches, mask, positions.to(device))
    # transformers passes a 4-D mask on as it is, which saves building a square one.
    kwargs["attention_mask"] = mask.new_empty(0, 0, 0, 0)
    return (), kwargs


class _NoGradient(torch.autograd.Function):
    """Without this, a backward pass would skip attention in silence."""

    @staticmethod
    def forward(context: Any, out: Tensor, hidden: Tensor) -> Tensor:
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise Error("a patched model has no backward pass; Latentia is for inference")


class _PatchedAttention(Layer):
    def __init__(self, model: Model, step: Step, index: int, original: nn.Module) -> None:
        super().__init__(model, step, weights=original.state_dict())
        self.layer_idx = index

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, *, latentia_call: _Call, **_: Any
    ) -> tuple[Tensor, None]:
        call = latentia_call
        paged = call.caches[self.layer_idx] if call.caches else PagedLayer()
        cache = paged.extend(self.step.attention, call.mask, call.pages_each)
        padded = hidden_states.flatten(0, 1)
        hidden = call.select(padded)
        outs = []
        for part in call.parts:
            call.plan(part)
            outs.append(super().forward(hidden[part.tokens], cache))
        out = outs[0] if len(outs) == 1 else torch.cat(outs)
        if call.rows is not None:
            out = torch.zeros_like(padded).index_copy_(0, call.rows, out)
        if hidden_states.requires_grad:
            out = _NoGradient.apply(out, hidden_states)  # type: ignore[no-untyped-call]
        return out.view_as(hidden_states), None
