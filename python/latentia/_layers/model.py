import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from latentia import _core
from latentia._core import Error
from latentia._ops.config import Config


class _HasDict(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """What a model's ``config.json`` says about its attention."""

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
    """Why these fields do not describe a whole layer. Attention and sizing are right anyway."""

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

    def config(self, tensor_parallel: int = 1, **overrides: Any) -> Config:
        """One rank's attention. Keywords override its fields."""
        return dataclasses.replace(_core.model_config(self, tensor_parallel), **overrides)


_core.set_model_class(Model)


def _plain(value: Any) -> Any:
    """Nested configs, NumPy values and dtypes, as JSON holds them."""
    for conversion in ("to_dict", "tolist"):
        if hasattr(value, conversion):
            return getattr(value, conversion)()
    return str(value).removeprefix("torch.")
