"""Reads cache rows without the library's kernels, for the checks of their results."""

import torch
from torch import Tensor

from latentia._ops.config import Config

_VALUES_PER_SCALE = 128


def cache_values(rows: Tensor, config: Config, scale: Tensor | float | None) -> Tensor:
    """The [S, latent_dim + rope_dim] values that rows stand for. `scale` is the "fp8" format's."""
    if config.cache_format == "native":
        return rows
    values = rows.view(torch.float8_e4m3fn).double()
    if config.cache_format == "fp8":
        assert scale is not None
        return values * scale
    size, rope_bytes = config.latent_dim, 2 * config.rope_dim
    scales, rope = rows[:, size:].split([rows.shape[1] - size - rope_bytes, rope_bytes], 1)
    scales = scales.flatten().view(torch.float32).view(len(rows), -1)
    latent = values[:, :size] * scales.repeat_interleave(_VALUES_PER_SCALE, 1)[:, :size]
    rope = rope.flatten().view(torch.bfloat16).view(len(rows), config.rope_dim)
    return torch.cat([latent, rope], 1)
