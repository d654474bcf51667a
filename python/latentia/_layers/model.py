import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from latentia import _core
from latentia._core import Error
from latentia._ops.config import Config, IndexerConfig


class _HasDict(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """What a model's ``config.json`` says about its attention: the sizes and the layer's parts."""

    name: str
    layers: int
    """MLA layers, without draft layers."""
    total_layers: int
    draft_layers: int
    layer_kinds: tuple[str, ...] = dataclasses.field(repr=False)
    """For each of ``total_layers``: "mla", "mla_with_indexer" or "other"."""
    heads: int
    """Over all ranks."""
    latent_dim: int
    rope_dim: int
    nope_dim: int
    value_dim: int
    softmax_scale: float
    max_context: int
    dtype: torch.dtype

    hidden_size: int
    q_lora_rank: int | None
    norm_epsilon: float
    """Of the query's and the latent's norms."""
    attention_bias: bool

    rotary_style: str
    """One of "interleaved", "half_split" and "none"."""
    rope_type: str
    rope_theta: float
    rope_factor: float
    original_context: int
    inverse_frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    rotary_scale: float
    """Multiplies the sines and cosines."""

    indexer_layers: int
    indexer_dim: int
    indexer_top_k: int

    layer_refusal: str | None
    """Why these fields do not describe a whole layer. The sizes are right anyway."""

    cache_sources: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """For each of ``total_layers``, the layer whose cache it reads. Empty if none is shared."""
    layers_without_rope: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """Layers that cache no rotary key, and so have a ``config(layer=)`` of their own."""

    latent_norms: bool = True
    """Whether the query's and the keys' latents are RMS-normalised."""
    query_bias: bool = False
    """The biases are on the query's last projection and on the latent's, as in converted models."""
    query_scale: float = 1.0
    latent_scale: float = 1.0
    """Multiplies the normalised latent."""
    query_scaling_beta: float = 0.0
    """At position p the query is multiplied by 1 + beta ln(1 + p // query_scaling_period)."""
    query_scaling_period: int = 1
    learned_query_scaling: bool = False
    """Each head's query, and the indexer's, is multiplied by a learned a ln(p + 1) + b."""
    output_gate: str = "none"
    """One of "none", "head", "channel", and "query" for a gate projected with the query."""
    gate_projection: str = ""
    """The name of the gate's module."""
    sinks: bool = False
    weight_block_rows: int = 128
    """FP8 weights have a scale for each block of this many rows and columns."""
    weight_block_columns: int = 128

    long_inverse_frequencies: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    """LongRoPE's, for requests past ``original_context``. Empty if they do not change."""
    learned_rotary: bool = False
    """Weights outside the layers scale the frequencies."""

    indexer_heads: int = 0
    indexer_pool: int = 1
    """Tokens that one of the indexer's keys stands for. ``indexer_top_k`` counts tokens."""
    indexer_norm_epsilon: float = 1e-6
    indexer_rotary_style: str = "none"
    indexer_rotates_last: bool = False
    """Its last ``rope_dim`` channels are rotated, and not its first."""

    window: int = 0
    """In DeepSeek-V4 a token attends to this many tokens, and to compressed rows. Else 0."""
    compress_ratios: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """For each layer and draft layer, the tokens that a compressed row stands for, or 0."""
    window_inverse_frequencies: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    """For the layers without compressed rows."""
    output_groups: int = 0
    """Each group of adjacent heads is projected to ``output_rank`` values."""
    output_rank: int = 0

    @property
    def window_reach(self) -> int:
        """The tokens, itself included, whose window rows or compressor states a token may read."""
        return _core.model_window_reach(self)

    def window_pages(self, page_size: int, new_tokens: int = 1) -> int:
        """The most window pages that a request needs for a step that brings it `new_tokens`."""
        return _core.model_window_pages(self, page_size, new_tokens)

    @classmethod
    def from_config(cls, source: str | os.PathLike[str] | Mapping[str, Any] | _HasDict) -> "Model":
        """Reads a ``config.json``, its folder, a preset's name, a dict or a transformers config."""
        if isinstance(source, str | os.PathLike):
            return cls(**_core.model_from_config(os.fsencode(os.path.expanduser(source))))
        if not isinstance(source, Mapping) and not hasattr(source, "to_dict"):
            raise Error(
                f"source is a {type(source).__name__}; it must be a path, a preset's name, "
                "a dict or a transformers config"
            )
        fields = dict(source) if isinstance(source, Mapping) else source.to_dict()
        text = json.dumps(fields, default=_plain, skipkeys=True)
        # Hybrids' configs hold infinite limits, which Python writes but JSON does not have.
        return cls(**_core.model_from_json(json.dumps(json.loads(text, parse_constant=str))))

    @staticmethod
    def presets() -> list[str]:
        """The well-known models that ``from_config`` takes by name."""
        return _core.model_presets()

    def cache_bytes_per_token(self, cache_format: str = "native") -> int:
        """The latent cache of all MLA layers. Every tensor-parallel rank holds all of it."""
        return _core.model_cache_bytes_per_token(self, cache_format)

    def config(
        self, tensor_parallel: int = 1, *, layer: int | None = None, **overrides: Any
    ) -> Config:
        """One rank's attention, or that of one `layer`. Other keywords override its fields."""
        if layer is None:
            return dataclasses.replace(_core.model_config(self, tensor_parallel), **overrides)
        config = _core.model_layer_config(self, layer, tensor_parallel)
        return dataclasses.replace(config, **overrides)

    def indexer_config(self, config: Config | None = None, **overrides: Any) -> IndexerConfig:
        """The indexer that goes with an attention's `config`. Keywords override its fields.

        Its keys are FP8 beside a quantised latent cache, and its pages hold the same tokens.
        """
        config = self.config() if config is None else config
        if not isinstance(config, Config):
            raise Error(f"config is a {type(config).__name__}; it must be a latentia.Config")
        if not self.indexer_layers:
            raise Error(f"{self.name} is not sparse, so it has no indexer")
        if config.page_size % self.indexer_pool:
            raise Error(
                f"page_size is {config.page_size}; it must be a multiple of the "
                f"{self.indexer_pool} tokens that one of the indexer's keys stands for"
            )
        fields: dict[str, Any] = {
            "heads": self.indexer_heads,
            "top_k": self.indexer_top_k // self.indexer_pool,
            "dim": self.indexer_dim,
            "dtype": config.dtype,
            "cache_format": "native" if config.cache_format == "native" else "fp8",
            "page_size": config.page_size // self.indexer_pool,
            "max_batch": config.max_batch,
            "max_tokens": config.max_tokens,
            "max_context": config.max_context,
        }
        return IndexerConfig(**fields | overrides)


_core.set_model_class(Model)


def _plain(value: Any) -> Any:
    """Nested configs, NumPy values and dtypes, as JSON holds them."""
    for conversion in ("to_dict", "tolist"):
        if hasattr(value, conversion):
            return getattr(value, conversion)()
    return str(value).removeprefix("torch.")
