"""The modules and parameters that a `Model` gives its layers, under transformers' names."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from latentia._layers.model import Model
from latentia._ops.config import Config

# What a plain DeepSeek-V3 layer has in place of each further part.
_EXTRAS: dict[str, dict[str, Any]] = {
    "its attention has an output gate": {"output_gate": "none"},
    "its heads have sinks": {"sinks": False},
    "it rescales the query and the latent": {"query_scale": 1.0, "latent_scale": 1.0},
    "it scales queries by position": {"query_scaling_beta": 0.0, "learned_query_scaling": False},
    "its latents have no norms": {"latent_norms": True},
    "its layers differ in their caches": {"cache_sources": (), "layers_without_rope": ()},
    "it learns its rotary frequencies": {"learned_rotary": False},
    "its rotary frequencies change with the length": {"long_inverse_frequencies": ()},
}


def without_extras(model: Model) -> tuple[Model, list[str]]:
    """The model with a plain layer and any indexer, and the parts that this leaves out."""
    left_out = [model.layer_refusal] if model.layer_refusal else []
    changes: dict[str, Any] = {"layer_refusal": None}
    for part, fields in _EXTRAS.items():
        if any(getattr(model, name) != value for name, value in fields.items()):
            left_out.append(part)
            changes |= fields
    if model.rope_type == "dynamic":
        left_out.append("its rotary frequencies change with the length")
        changes["rope_type"] = "default"
    return dataclasses.replace(model, **changes), left_out


def has_indexer(model: Model, index: int) -> bool:
    """A sparse model's draft layers, which follow the others, always have one."""
    kinds = model.layer_kinds
    return model.indexer_layers > 0 and (index >= len(kinds) or kinds[index] == "mla_with_indexer")


def cache_source(model: Model, index: int) -> int:
    return model.cache_sources[index] if index < len(model.cache_sources) else index


class QueryScaling(nn.Module):
    """Each head's a and b in a ln(position + 1) + b."""

    def __init__(self, heads: int, place: dict[str, Any]) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(heads, **place))
        self.bias = nn.Parameter(torch.ones(heads, **place))


def learned_factors(scaling: Any, positions: Tensor) -> Tensor:
    """Float32 [T, H, 1]. Padding has position -1."""
    logarithms = positions.clamp(min=0).float().log1p()[:, None]
    factors: Tensor = torch.addcmul(scaling.bias.float(), logarithms, scaling.scale.float())
    return factors.unsqueeze(2)


class IndexerWeights(nn.Module):
    def __init__(self, model: Model, place: dict[str, Any]) -> None:
        super().__init__()
        hidden, heads, dim = model.hidden_size, model.indexer_heads, model.indexer_dim
        self.wq_b = nn.Linear(model.q_lora_rank or hidden, heads * dim, False, **place)
        self.wk = nn.Linear(hidden, dim, False, **place)
        self.k_norm = nn.LayerNorm(dim, model.indexer_norm_epsilon, **place)
        self.weights_proj = nn.Linear(hidden, heads, False, **place)
        if model.q_lora_rank is None:
            self.q_input_norm = nn.LayerNorm(hidden, model.indexer_norm_epsilon, **place)
        if model.learned_query_scaling:
            self.softmax_scaling = QueryScaling(heads, place)
        if (pool := model.indexer_pool) > 1:
            self.index_kpool_compress_ape = nn.Parameter(torch.zeros(pool, dim, **place))
            self.index_kpool_compress_gate = nn.Parameter(torch.zeros(dim, hidden, **place))


def make_parts(
    model: Model, index: int, config: Config, device: torch.device
) -> dict[str, nn.Module | nn.Parameter]:
    """One rank's parts of layer `index`, with random weights."""
    place: dict[str, Any] = {"device": device, "dtype": config.dtype}
    hidden, heads, latent = model.hidden_size, config.heads, config.latent_dim
    query_width, value_width = heads * (config.nope_dim + config.rope_dim), heads * config.value_dim
    outer_bias = model.attention_bias and not model.query_bias
    parts: dict[str, nn.Module | nn.Parameter] = {}

    if (rank := model.q_lora_rank) is None:
        parts["q_proj"] = nn.Linear(hidden, query_width, model.query_bias, **place)
    else:
        parts["q_a_proj"] = nn.Linear(hidden, rank, outer_bias, **place)
        if model.latent_norms:
            parts["q_a_layernorm"] = nn.RMSNorm(rank, model.norm_epsilon, **place)
        if model.output_gate == "query":
            both = nn.Linear(2 * rank, query_width + value_width, False, **place)
            parts[model.gate_projection] = both
        else:
            parts["q_b_proj"] = nn.Linear(rank, query_width, model.query_bias, **place)
    if cache_source(model, index) == index:
        row = latent + config.rope_dim
        parts["kv_a_proj_with_mqa"] = nn.Linear(hidden, row, model.attention_bias, **place)
        if model.latent_norms:
            parts["kv_a_layernorm"] = nn.RMSNorm(latent, model.norm_epsilon, **place)
    parts["kv_b_proj"] = nn.Linear(latent, heads * config.nope_dim + value_width, False, **place)
    parts["o_proj"] = nn.Linear(value_width, hidden, outer_bias, **place)

    if model.output_gate in ("head", "channel"):
        width = heads if model.output_gate == "head" else value_width
        parts[model.gate_projection] = nn.Linear(hidden, width, False, **place)
    if model.sinks:
        parts["sinks"] = nn.Parameter(torch.zeros(heads, dtype=torch.float32, device=device))
    if model.learned_query_scaling:
        parts["softmax_scaling"] = QueryScaling(heads, place)
    if has_indexer(model, index):
        parts["indexer"] = IndexerWeights(model, place)
    return parts


def head_axis(model: Model, name: str) -> int | None:
    """The axis along which a weight is divided between ranks. None if each holds all of it."""
    if name == "o_proj.weight":
        return 1
    divided = ("q_proj", "q_b_proj", "kv_b_proj", "sinks", "softmax_scaling", model.gate_projection)
    return 0 if name.partition(".")[0] in divided else None
