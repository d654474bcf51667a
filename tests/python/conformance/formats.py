"""The cache formats in plain PyTorch. It shares no code with the library."""

import torch
from torch.nn.functional import pad

FP8_FORMATS = ["fp8", "fp8_block"]
FORMATS = ["native", *FP8_FORMATS]
SPARSE_FORMATS = [*FORMATS, "fp8_v4"]
BLOCK = 128
V4_BLOCK = 64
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


def e4m3_precision(values):
    """Rounded to four significant bits, at whatever exponent."""
    wide = values.float()
    unit = power_at_least(wide.abs().nan_to_num(1).clamp(min=2**-100)) / 16
    return ((wide / unit).round() * unit).to(values.dtype)


def power_at_least(values):
    """The least power of two that is no smaller. It takes no logarithm, which could round."""
    fraction, _ = values.frexp()
    return torch.where(fraction == 0.5, values, (values.double() / fraction).float())


def encode_blocks(values, block, scale_of):
    """The e4m3 codes of [..., width], and a float32 scale for each block."""
    width = values.shape[-1]
    blocks = pad(values.float(), (0, -width % block)).unflatten(-1, (-1, block))
    scales = scale_of(blocks.abs().nan_to_num(0, torch.inf).amax(-1))
    codes = to_e4m3(blocks / scales.masked_fill(scales == 0, 1)[..., None]).flatten(-2)
    return codes[..., :width], scales


def block_values(codes, scales, block):
    scales = scales.double().repeat_interleave(block, -1)[..., : codes.shape[-1]]
    return codes.view(torch.float8_e4m3fn).double() * scales


def plain_scale(largest):
    # A GPU would multiply by the reciprocal of a Python number, which rounds differently.
    return largest / largest.new_full((1,), LARGEST)


def engines_scale(largest):
    """Of DeepSeek-V4's rows, and of an indexer's keys and queries."""
    return power_at_least(plain_scale(largest.clamp(min=1e-4)))


def ds_mla_scale(largest):
    """As vLLM writes fp8_ds_mla."""
    return power_at_least(plain_scale(largest).clamp(min=1e-4))


def in_planes(rows, first):
    """Pages [..., page_size, bytes] with the `first` bytes of every row before all the others."""
    return torch.cat([rows[..., :first].flatten(-2), rows[..., first:].flatten(-2)], -1).view(
        rows.shape
    )


def from_planes(pages, first):
    page_size, width = pages.shape[-2:]
    front, back = pages.flatten(-2).split([page_size * first, page_size * (width - first)], -1)
    return torch.cat(
        [front.unflatten(-1, (page_size, first)), back.unflatten(-1, (page_size, width - first))],
        -1,
    )


def to_pages(config, rows):
    """The cache that holds these encoded rows, [pages, page_size, row]."""
    is_planar = config.cache_format == "fp8_v4"
    return in_planes(rows, config.latent_dim + 2 * config.rope_dim) if is_planar else rows


def to_rows(config, cache):
    is_planar = config.cache_format == "fp8_v4"
    return from_planes(cache, config.latent_dim + 2 * config.rope_dim) if is_planar else cache


def encode(config, rows, scale=None):
    """[..., latent_dim + rope_dim] as a cache stores it, with each token's bytes together."""
    if config.cache_format == "native":
        return rows
    if config.cache_format == "fp8":
        return to_e4m3(rows.float() / scale)
    latent, rope = rows.split([config.latent_dim, config.rope_dim], -1)
    if config.cache_format == "fp8_v4":
        codes, scales = encode_blocks(latent, V4_BLOCK, engines_scale)
        exponents = (scales.double().log2().round() + 127).to(torch.uint8)
        exponents = pad(exponents, (0, -exponents.shape[-1] % 8))
        return torch.cat([codes, as_bytes(rope.bfloat16()), exponents], -1)
    scale_of = ds_mla_scale if config.power_of_two_scales else plain_scale
    codes, scales = encode_blocks(latent, BLOCK, scale_of)
    return torch.cat([codes, as_bytes(scales), as_bytes(rope.bfloat16())], -1)


def real_values(config, stored, scale=None):
    """What stored rows stand for, in float64."""
    if config.cache_format == "native":
        return stored.double()
    if config.cache_format == "fp8":
        return stored.view(torch.float8_e4m3fn).double() * scale.double()
    if config.cache_format == "fp8_v4":
        codes, rope, exponents = stored.tensor_split(
            [config.latent_dim, config.latent_dim + 2 * config.rope_dim], -1
        )
        scales = (
            (exponents.double() - 127).exp2().float().masked_fill(exponents == NAN_BYTE, torch.nan)
        )
        latent = block_values(codes, scales, V4_BLOCK)
    else:
        blocks = -(-config.latent_dim // BLOCK)
        codes, scales, rope = stored.split([config.latent_dim, 4 * blocks, 2 * config.rope_dim], -1)
        latent = block_values(codes, from_bytes(scales, torch.float32), BLOCK)
    return torch.cat([latent, from_bytes(rope, torch.bfloat16).double()], -1)
