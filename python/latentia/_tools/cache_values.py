"""Reads cache rows without the library's kernels, for the checks of their results."""

import torch
from torch import Tensor

from latentia._ops.config import Config

_VALUES_PER_SCALE = 128

_VALUES_PER_EXPONENT = 64


def whole_rows(cache: Tensor, config: Config, pages: Tensor, offsets: Tensor) -> Tensor:
    """Each token's bytes. An "fp8_v4" page keeps its scales apart, and here they end the row."""
    if config.cache_format != "fp8_v4":
        return cache[pages, offsets]
    page_rows, width = cache.shape[1], config.latent_dim + 2 * config.rope_dim
    planes = cache.flatten(1).tensor_split((page_rows * width,), 1)
    return torch.cat([plane.unflatten(1, (page_rows, -1))[pages, offsets] for plane in planes], 1)


def cache_values(rows: Tensor, config: Config, scale: Tensor | float | None) -> Tensor:
    """The [S, latent_dim + rope_dim] values that rows stand for. `scale` is the "fp8" format's."""
    if config.cache_format == "native":
        return rows
    values = rows.view(torch.float8_e4m3fn).double()
    if config.cache_format == "fp8":
        assert scale is not None
        return values * scale
    size, rope_bytes = config.latent_dim, 2 * config.rope_dim
    if config.cache_format == "fp8_v4":
        rope, exponents = rows[:, size:].tensor_split((rope_bytes,), 1)
        powers = (exponents.double() - 127).exp2().repeat_interleave(_VALUES_PER_EXPONENT, 1)
        rope = rope.flatten().clone().view(torch.bfloat16).view(len(rows), config.rope_dim)
        return torch.cat([values[:, :size] * powers[:, :size], rope], 1)
    scales, rope = rows[:, size:].split([rows.shape[1] - size - rope_bytes, rope_bytes], 1)
    scales = scales.flatten().view(torch.float32).view(len(rows), -1)
    latent = values[:, :size] * scales.repeat_interleave(_VALUES_PER_SCALE, 1)[:, :size]
    rope = rope.flatten().view(torch.bfloat16).view(len(rows), config.rope_dim)
    return torch.cat([latent, rope], 1)
