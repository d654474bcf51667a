from dataclasses import dataclass

import torch

from latentia import _core


@dataclass(frozen=True, kw_only=True)
class Config:
    """One attention layer's sizes on one rank, and the limits of a step."""

    heads: int
    softmax_scale: float
    latent_dim: int = 512
    rope_dim: int = 64
    nope_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    cache_format: str = "native"
    page_size: int = 64
    max_batch: int = 256
    """Requests in a step."""
    max_tokens: int = 8192
    """Query tokens in a step."""
    max_context: int = 163840
    """Keys in a request."""
    batch_invariant: bool = False
    force_splits: int = 0
    """For tests: decode cuts each request's keys into this many parts. 0 lets the plan choose."""

    def __post_init__(self) -> None:
        _core.validate(self)

    @property
    def cache_row_bytes(self) -> int:
        """The bytes that one token takes in one layer's cache."""
        return _core.cache_row_bytes(self)


_core.set_config_class(Config)
