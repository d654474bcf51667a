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
    rope_in_value: bool = False
    """The whole row is the value, as in DeepSeek-V4. Only `sparse` attends with it."""
    power_of_two_scales: bool = False
    """An "fp8_block" cache is written with each scale rounded up to a power of two."""
    fp8_products: bool = False
    """With an "fp8" cache, `decode` may round queries and weights to e4m3. Its error is larger."""

    def __post_init__(self) -> None:
        _core.validate(self)

    @property
    def cache_row_bytes(self) -> int:
        """The bytes that one token takes in one layer's cache."""
        return _core.cache_row_bytes(self)


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """One indexer's sizes, and the limits of a step."""

    heads: int
    top_k: int
    """The keys that a token keeps."""
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    cache_format: str = "fp8"
    """Or "native". In "fp8" a page holds its keys' e4m3 values, and then their float32 scales."""
    page_size: int = 64
    """Keys in a page."""
    max_batch: int = 256
    """Requests in a step."""
    max_tokens: int = 8192
    """Query tokens in a step."""
    max_context: int = 163840
    """Tokens in a request."""

    def __post_init__(self) -> None:
        _core.validate_indexer(self)

    @property
    def cache_row_bytes(self) -> int:
        """The bytes that one key takes in one layer's cache."""
        return _core.indexer_row_bytes(self)


def zeroed_cache(config: Config | IndexerConfig, pages: int, device: torch.device) -> torch.Tensor:
    _core.require_pages(pages, config.page_size)
    dtype = config.dtype if config.cache_format == "native" else torch.uint8
    shape = (pages, config.page_size, config.cache_row_bytes // dtype.itemsize)
    return torch.zeros(shape, dtype=dtype, device=device)


_core.set_config_class(Config)
_core.set_indexer_config_class(IndexerConfig)
