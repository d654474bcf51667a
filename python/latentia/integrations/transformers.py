"""Runs a transformers model's attention on Latentia, over a paged latent cache."""

import functools
import inspect
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from latentia._core import Error
from latentia._layers.layer import Layer
from latentia._layers.model import Model
from latentia._layers.parts import make_parts
from latentia._layers.rotary import Frequencies, frequencies_vary
from latentia._layers.weights import is_unaltered
from latentia.integrations._paged_cache import PagedLayer, paged_layers
from latentia.integrations._patched_attention import PatchedAttention, Steps, check_containers
from latentia.integrations._patched_call import Call
from latentia.integrations._patched_window import (
    PatchedWindowAttention,
    WindowCall,
    WindowedLayer,
    WindowSteps,
    check_window_attention,
)

__all__ = ["MODEL_TYPES", "patch"]

MODEL_TYPES = (
    "axk1",
    "axk2",
    "bailing_hybrid",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "glm4_moe_lite",
    "glm5_next",
    "glm_moe_dsa",
    "hy_v4",
    "hy_v4_vl",
    "kimi_k25",
    "kimi_linear",
    "longcat_flash",
    "minicpm3",
    "mistral4",
    "mistral_large4",
    "sarvam_mla",
    "youtu",
)

# The oldest release of transformers whose code for a type is known to be what `Model` describes.
# That code does change: 5.17 pairs the rotary channels of hy_v4 differently.
_OLDEST_RELEASES = {
    (5, 0): ("axk1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "youtu"),
    (5, 17): (
        "axk2",
        "deepseek_v32",
        "glm_moe_dsa",
        "kimi_k25",
        "kimi_linear",
        "longcat_flash",
        "mistral4",
    ),
    (5, 27): MODEL_TYPES,
}
_MODELS_OWN_FIELDS = ("heads", "latent_dim", "rope_dim", "nope_dim", "value_dim", "softmax_scale")

_Model = TypeVar("_Model", bound=PreTrainedModel)


def patch(model: _Model, *, backend: str = "auto", **limits: Any) -> _Model:
    """Makes the model's MLA modules run as `Layer`s over their own submodules, in place.

    `limits` override fields of the `Config`, such as `max_tokens` (longer inputs are cut into
    steps) and `cache_format`. `max_batch` and `max_context` grow with need unless they are given.
    """
    decoder = _find_decoder(model)
    modules: list[Any] = [each for each in decoder.modules() if _is_attention(each)]
    if any(isinstance(module, Layer) for module in modules):
        raise Error("the model is already patched")
    if not all(type(module).__module__.startswith("transformers.models.") for module in modules):
        raise Error("the model has its own attention code; load it without trust_remote_code")
    sizes = _read_config(decoder.config)
    dtype = decoder.dtype
    own = {name: getattr(sizes, name) for name in _MODELS_OWN_FIELDS} | {"dtype": dtype}
    for name, value in own.items():
        if limits.get(name, value) != value:
            raise Error(f"{name} comes from the model; it cannot be overridden")
    if limits.get("cache_format") == "fp8":
        raise Error("cache_format is 'fp8', which needs a scale for each layer; use 'fp8_block'")
    steps = (WindowSteps if sizes.window else Steps)(sizes, backend, {"max_tokens": 2048} | limits)

    # All are checked before any is changed, so that a refusal leaves the model as it was.
    for module in modules:
        _check_attention(module, sizes)
    if reason := _why_unknown(decoder.config.model_type.removesuffix("_text")):
        raise Error(reason)
    for module in modules:
        output = module.o_b_proj if sizes.window else module.o_proj
        device = next(output.parameters(), torch.empty(0, device="meta")).device
        # Weights that are offloaded, or wait for autocast, do not tell where and how they will run.
        if device.type == "cpu" or (device.type == "cuda" and dtype != torch.float32):
            module.step = steps.find(module, device, dtype, 1, 1).step
    for module in modules:
        (PatchedWindowAttention if sizes.window else PatchedAttention).adopt(module, steps)
    names = list(inspect.signature(decoder.forward).parameters)
    prepare = functools.partial(_prepare, steps, [module.layer_idx for module in modules], names)
    decoder.register_forward_pre_hook(prepare, with_kwargs=True)
    return model


def _is_attention(module: nn.Module) -> bool:
    return hasattr(module, "kv_b_proj") or hasattr(module, "o_b_proj")


def _find_decoder(model: nn.Module) -> Any:
    """The language model proper, inside any head, multimodal wrapper or adapter."""
    decoders = [
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel)
        and isinstance(layers := getattr(module, "layers", None), nn.ModuleList)
        and any(map(_is_attention, layers.modules()))
    ]
    if len(decoders) == 1:
        return decoders[0]
    if not decoders:
        Model.from_config(model.config)  # type: ignore[arg-type]  # It usually knows the cause.
    raise Error(f"the model has {len(decoders)} decoders with MLA layers; patch one at a time")


def _why_unknown(kind: str) -> str | None:
    oldest = next((release for release, kinds in _OLDEST_RELEASES.items() if kind in kinds), None)
    if oldest is None:
        return f"{kind}'s attention code may do more than its config and weights show"
    if tuple(map(int, transformers.__version__.split(".")[:2])) < oldest:
        return f"{kind} needs transformers {oldest[0]}.{oldest[1]}, not {transformers.__version__}"
    return None


def _read_config(config: PreTrainedConfig) -> Model:
    """Only what this type's code reads counts, so that the results are the unpatched model's."""
    given, known = config.to_dict(), type(config)().to_dict()
    fields = {name: value for name, value in given.items() if name in known}
    if "llama_4_scaling_beta" not in (known.get("rope_parameters") or {}):
        rope = fields["rope_parameters"] = dict(fields.get("rope_parameters") or {})
        rope.pop("llama_4_scaling_beta", None)
    for name in ("sliding_window", "attention_chunk_size"):  # Every model's cache reads these.
        fields[name] = given.get(name)
    model = Model.from_config(fields)
    if model.layer_refusal:
        raise Error(f"{model.name}'s attention is not supported: {model.layer_refusal}")
    _check_cache_sources(model)
    return model


def _check_cache_sources(model: Model) -> None:
    """transformers keeps one shared cache for layers that rotate, and one for those that do not."""
    latest = {}
    for layer, source in enumerate(model.cache_sources):
        kind = layer in model.layers_without_rope
        if layer in model.cache_sources[layer + 1 :]:
            latest[kind] = layer
        if source != layer and source != latest[kind]:
            raise Error(
                f"kv_source_layers gives layer {layer} the cache of layer {source}, "
                f"but transformers gives it that of layer {latest[kind]}"
            )


def _check_attention(module: Any, model: Model) -> None:
    if "forward" in vars(module) and "_old_forward" not in vars(module):
        raise Error(f"layer {module.layer_idx}'s attention has had its forward replaced")
    if model.window:
        check_window_attention(module, model)
        return
    check_containers(module, type(module))
    config = model.config(layer=module.layer_idx)
    expected = nn.Module()
    for name, part in make_parts(model, module.layer_idx, config, torch.device("meta")).items():
        setattr(expected, name, part)
    pairs = [("", module, expected)]
    if hasattr(expected, "indexer") and getattr(module, "indexer", None) is not None:
        pairs.append(("indexer.", module.indexer, expected.get_submodule("indexer")))
    for prefix, found, wanted in pairs:
        for name in sorted(_part_names(found) ^ _part_names(wanted)):
            fault = "lacks" if hasattr(wanted, name) else "has"
            raise Error(
                f"layer {module.layer_idx}'s attention {fault} {prefix}{name}, "
                f"unlike the layer that {model.name}'s config describes"
            )


def _part_names(module: nn.Module) -> set[str]:
    members = module._modules | module._parameters
    return {name for name, member in members.items() if member is not None}


def _prepare(
    steps: Steps,
    indices: list[int],
    names: list[str],
    decoder: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[()], dict[str, Any]] | None:
    """Describes the decoder's call, and adds that to the keywords that reach each attention."""
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    inputs = kwargs.get("input_ids")
    if inputs is None and (inputs := kwargs.get("inputs_embeds")) is None:
        return None  # The decoder says what is missing.
    if type(kwargs.get("cache")).__module__.startswith(
        "transformers.generation.continuous_batching"
    ):
        return None  # Such a cache stays with transformers' attention.
    _check_options(decoder.config, kwargs)

    # Later releases of transformers 5 name the argument `cache`, and take either name.
    cache_name = "cache" if "cache" in names else "past_key_values"
    cache = kwargs.setdefault(cache_name, kwargs.pop("past_key_values", None))
    use_cache = kwargs.get("use_cache")
    if cache is None and (decoder.config.use_cache if use_cache is None else use_cache):
        cache = kwargs[cache_name] = DynamicCache(config=decoder.config)
    kind = WindowedLayer if steps.model.window else PagedLayer
    caches = {} if cache is None else paged_layers(cache, decoder.config, indices, kind)
    cached_mask = caches[indices[0]].mask if caches else torch.empty(0, 0)
    past, (batch, new) = cached_mask.shape[1], inputs.shape[:2]

    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    if positions is None:
        positions = torch.arange(past, past + new, device=inputs.device)[None]
    elif positions.dim() == 3:
        positions = positions[0]  # Images have more axes, which the rotary module's output holds.
    elif mask is None and cache is None and (positions.diff() != 1).any():
        raise Error("position_ids describe packed sequences, which are not supported; pad instead")
    if mask is None:
        mask = torch.ones(batch, past + new, dtype=torch.bool, device=inputs.device)
    if not isinstance(mask, Tensor) or mask.shape != (batch, past + new):
        raise Error(f"attention_mask must be [{batch}, {past + new}]: cached, then new tokens")
    mask = mask.to(inputs.device, torch.bool, copy=True)
    if past and not torch.equal(mask[:, :past], cached_mask.to(mask.device)):
        raise Error("attention_mask must start with the mask that the cache was filled under")

    if steps.model.window:
        given = kwargs.get("position_ids")
        call: Call = WindowCall(caches, mask, new, given, decoder.rotary_emb, steps)
    else:
        config, frequencies = steps.config, _fixed_frequencies(decoder, steps.model)
        call = Call(caches, mask, positions, frequencies, config.max_tokens, config.page_size)
    steps.check(batch, call.longest)
    kwargs["latentia_call"] = call
    _skip_square_mask(steps.model, decoder.config, kwargs, inputs)
    return (), kwargs


def _check_options(config: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions", config.output_attentions):
        raise Error("output_attentions is not supported: the kernels never form the weights")
    if (causal := kwargs.get("is_causal", getattr(config, "is_causal", None))) in (False, 0):
        raise Error(f"is_causal is {causal}; a patched model attends causally")
    if kwargs.get("cu_seq_lens_q") is not None:
        raise Error(
            "cu_seq_lens_q describes packed sequences, which are not supported; pad instead"
        )


def _fixed_frequencies(decoder: Any, model: Model) -> Frequencies | None:
    """The rotary module's frequencies, if they and the positions say all that it computes."""
    rotary: Any = getattr(decoder, "rotary_emb", None)
    if (
        type(rotary).__module__ != type(decoder).__module__
        or not is_unaltered(rotary)
        or hasattr(rotary, "mrope_section")
        or rotary.rope_type != model.rope_type
        or model.learned_rotary
        or frequencies_vary(model)
    ):
        return None
    return Frequencies(rotary.inv_freq, rotary.attention_scaling)


def _skip_square_mask(model: Model, config: Any, kwargs: dict[str, Any], inputs: Tensor) -> None:
    """transformers passes on a mask that is 4-D or is one for each type of layer, as it is."""
    if model.window:
        kwargs["attention_mask"] = {}
        return
    if model.indexer_layers:
        return  # A sparse model's mask is a row of counts.
    if model.layers == model.total_layers:
        kwargs["attention_mask"] = inputs.new_empty(0, 0, 0, 0, dtype=torch.bool)
        return
    # The releases of transformers that lack these hybrids lack this function too.
    from transformers.masking_utils import create_recurrent_attention_mask

    recurrent = create_recurrent_attention_mask(config, inputs, kwargs.get("attention_mask"))
    kwargs["attention_mask"] = {"full_attention": None, "linear_attention": recurrent}
