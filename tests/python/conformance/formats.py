"""The cache formats in plain PyTorch. It shares no code with the library."""

import torch
from torch.nn.functional import pad

FP8_FORMATS = ["fp8", "fp8_block"]
FORMATS = ["native", *FP8_FORMATS]
BLOCK = 128
LARGEST = 448.0
NAN_BYTE = 0xFF  # As an e4m3, and as part of a float32 or bfloat16 of nothing else.


def new_scale(config, device, value=0.03):
    return torch.tensor([value], device=device) if config.cache_format == "fp8" else None


def as_bytes(values):
    return (
        values.flatten()
        .view(torch.uint8)
        .view(*values.shape[:-1], values.shape[-1] * values.itemsize)
    )


def from_bytes(stored, dtype):
    values = stored.clone(memory_format=torch.contiguous_format).flatten().view(dtype)
    return values.view(*stored.shape[:-1], stored.shape[-1] // dtype.itemsize)


def to_e4m3(values):
    return values.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)


def encode(config, rows, scale=None):
    """[..., latent_dim + rope_dim] as a cache stores it."""
    if config.cache_format == "native":
        return rows
    if config.cache_format == "fp8":
        return to_e4m3(rows.float() / scale)
    latent, rope = rows.split([config.latent_dim, config.rope_dim], -1)
    blocks = pad(latent.float(), (0, -config.latent_dim % BLOCK)).unflatten(-1, (-1, BLOCK))
    # A GPU would multiply by the reciprocal of a Python number, which rounds differently.
    scales = blocks.abs().amax(-1) / blocks.new_full((1,), LARGEST)
    codes = to_e4m3(blocks / scales.masked_fill(scales == 0, 1)[..., None]).flatten(-2)
    parts = [codes[..., : config.latent_dim], as_bytes(scales), as_bytes(rope.bfloat16())]
    return torch.cat(parts, -1)


def real_values(config, stored, scale=None):
    """What stored rows stand for, in float64."""
    if config.cache_format == "native":
        return stored.double()
    if config.cache_format == "fp8":
        return stored.view(torch.float8_e4m3fn).double() * scale.double()
    blocks = -(-config.latent_dim // BLOCK)
    codes, scales, rope = stored.split([config.latent_dim, 4 * blocks, 2 * config.rope_dim], -1)
    scales = (
        from_bytes(scales, torch.float32)
        .double()[..., None]
        .expand(*codes.shape[:-1], blocks, BLOCK)
    )
    latent = codes.view(torch.float8_e4m3fn).double() * scales.flatten(-2)[..., : config.latent_dim]
    return torch.cat([latent, from_bytes(rope, torch.bfloat16).double()], -1)
