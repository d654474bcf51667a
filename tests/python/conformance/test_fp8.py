"""The FP8 cache formats: their bytes, and attention over them."""

import math

import pytest
import torch

from . import formats
from .cases import DecodeCase, SparseCase, indptr
from .formats import FP8_FORMATS
from .harness import (
    assert_same_bits,
    captured,
    int32,
    normal,
    padded_view,
    poisoned,
    seeded,
)

each_format = pytest.mark.parametrize("cache_format", FP8_FORMATS)


def parts(config, rows):
    return rows.split([config.latent_dim, config.rope_dim], -1)


def appended(attention, rows, scale):
    """The rows as stored, and as gathered again."""
    config, device = attention.config, attention.device
    pages = -(-len(rows) // config.page_size)
    cache, gathered = attention.new_cache(pages), poisoned(*rows.shape, like=rows)
    attention.append(cache, *parts(config, rows), torch.arange(len(rows), device=device), scale)
    ranges = (int32([range(pages)], device), int32([0], device), indptr([len(rows)], device))
    attention.gather(cache, *ranges, *parts(config, gathered), scale)
    attention.check()
    return cache.flatten(0, 1)[: len(rows)], gathered


def assert_exact_round_trip(attention, rows, scale):
    config = attention.config
    stored = formats.encode(config, rows, scale)
    real = formats.real_values(config, stored, scale).float().to(config.dtype)
    assert_same_bits(appended(attention, rows, scale), [stored, real])


def test_the_layouts_spelled_out(ops):
    rows = torch.zeros(1, 576, dtype=torch.bfloat16, device=ops.device)
    rows[0, :2], rows[0, 128], rows[0, 511], rows[0, 575] = 896, -7, 1.75, 1
    rows[0, 1] = 3

    stored, _ = appended(
        ops.attention(cache_format="fp8"), rows, rows.new_tensor(2.0, dtype=torch.float32)
    )
    expected = bytearray(576)
    expected[:2], expected[128], expected[511], expected[575] = b"\x7e\x3c", 0xC6, 0x36, 0x30
    assert bytes(stored[0].tolist()) == expected

    stored, _ = appended(ops.attention(cache_format="fp8_block"), rows, None)
    expected = bytearray(656)
    expected[:2], expected[128], expected[511] = b"\x7e\x3c", 0xFE, 0x7E
    expected[512:528] = bytes.fromhex("00000040 0000803c 00000000 0000803b")  # 2, 2^-6, 0, 2^-8
    expected[654:] = b"\x80\x3f"
    assert bytes(stored[0].tolist()) == expected


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_finite_value_is_stored_and_gathered_exactly(ops, cache_format, dtype):
    attention = ops.attention(cache_format=cache_format, dtype=dtype)
    every = torch.arange(-(2**15), 2**15, device=ops.device).to(torch.int16).view(dtype)
    every = every[every.isfinite()]
    rows = every.repeat(2)[: 120 * 576].view(120, 576)
    for value in (1.0, 0.03):
        assert_exact_round_trip(
            attention, rows, formats.new_scale(attention.config, ops.device, value)
        )


@pytest.mark.memcheck
@each_format
@pytest.mark.parametrize(("latent_dim", "rope_dim"), [(512, 64), (256, 64), (256, 32), (512, 0)])
def test_append_changes_no_other_byte(ops, cache_format, latent_dim, rope_dim):
    attention = ops.attention(
        cache_format=cache_format, latent_dim=latent_dim, rope_dim=rope_dim, page_size=24
    )
    config, generator = attention.config, seeded(ops.device)
    scale = formats.new_scale(config, ops.device)
    rows = normal(generator, 33, latent_dim + rope_dim)
    cache = padded_view(attention.new_cache(3).random_(generator=generator), 16)
    slots = torch.arange(39, 72, device=ops.device)
    slots[5] = -1
    expected = cache._base.clone()
    expected.flatten(0, 1)[slots[slots >= 0], 16:] = formats.encode(config, rows, scale)[slots >= 0]
    attention.append(cache.view(torch.float8_e4m3fn), *parts(config, rows), slots, scale)
    attention.check()
    assert_same_bits([cache._base], [expected])
    assert_exact_round_trip(attention, rows, scale)


@pytest.mark.parametrize(
    ("cache_format", "value"), [("fp8", 0.25), ("fp8", 1.0), ("fp8", 4.0), ("fp8_block", None)]
)
def test_every_write_path_applies_the_scale(ops, cache_format, value):
    attention = ops.attention(cache_format=cache_format, heads=2)
    config, generator = attention.config, seeded(ops.device)
    scale = formats.new_scale(config, ops.device, value)
    rows, slots = normal(generator, 300, 576), torch.arange(300, device=ops.device)
    fused, at_once, one_by_one = (attention.new_cache(5) for _ in range(3))
    attention.fused_append(
        fused,
        *parts(config, rows),
        slots,
        scale,
        q_rope=normal(generator, 300, 2, 64),
        positions=slots,
        norm_weight=normal(generator, 512),
        inverse_frequencies=normal(generator, 32, dtype=torch.float32),
    )
    attention.append(at_once, *parts(config, rows), slots, scale)
    for row, slot in zip(rows.split(1), slots.split(1), strict=True):
        attention.append(one_by_one, *parts(config, row), slot, scale)
    assert_same_bits([fused, one_by_one], [at_once] * 2)
    assert_same_bits([at_once.flatten(0, 1)[:300]], [formats.encode(config, rows, scale)])

    case = DecodeCase(attention, [1], [300])
    case.cache, case.scale, case.block_table = fused, scale, int32([range(5)], ops.device)
    case.verify()


def test_neither_part_of_a_block_row_clips(ops):
    rows = torch.empty(4, 576, device=ops.device).uniform_(-1, 1, generator=seeded(ops.device))
    rows = torch.cat([rows[:, :512] * 0.1, rows[:, 512:] * 50], 1).bfloat16()
    _, gathered = appended(ops.attention(cache_format="fp8_block"), rows, None)
    assert torch.equal(gathered[:, 512:], rows[:, 512:])
    torch.testing.assert_close(gathered[:, :512], rows[:, :512], rtol=0.07, atol=1e-6)


def test_overflow_saturates_and_nan_stays_nan(ops):
    attention = ops.attention(cache_format="fp8")
    values = torch.tensor([225, -1e30, math.inf, -math.inf, math.nan, 1], device=ops.device)
    scale = formats.new_scale(attention.config, ops.device, 0.5)
    _, gathered = appended(attention, values.repeat(1, 96).bfloat16(), scale)
    expected = gathered.new_tensor([224, -224, 224, -224, math.nan, 1]).repeat(1, 96)
    torch.testing.assert_close(gathered, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.memcheck
@each_format
def test_a_ragged_batch(decoder, cache_format):
    attention = decoder.attention(cache_format=cache_format, heads=decoder.size(16, 5))
    step = ([1, 0, 3, 5, 2, 1, 1], [70, 9, 129, 3, 0, 1, decoder.size(1700, 200)])
    zeroed = DecodeCase(attention, *step, padding=2, unused=0).verify()
    case = DecodeCase(attention, *step, padding=2)
    assert_same_bits(case.verify(), zeroed)

    case.cache = padded_view(case.cache, 16).view(torch.float8_e4m3fn)
    assert_same_bits(case.run(), zeroed)


@each_format
@pytest.mark.parametrize(
    ("heads", "page_size", "latent_dim", "rope_dim", "dtype"),
    [
        (128, 64, 512, 64, torch.bfloat16),
        (20, 1, 512, 64, torch.float16),
        (40, 48, 256, 32, torch.bfloat16),
        (1, 16, 256, 64, torch.bfloat16),
        (8, 7, 512, 0, torch.bfloat16),
        (3, 5, 150, 7, torch.float32),
    ],
    ids=str,
)
def test_sizes(decoder, cache_format, heads, page_size, latent_dim, rope_dim, dtype):
    attention = decoder.attention(
        cache_format=cache_format,
        heads=decoder.size(heads, min(heads, 4)),
        page_size=page_size,
        latent_dim=latent_dim,
        rope_dim=rope_dim,
        dtype=dtype,
    )
    DecodeCase(attention, [1, 3, 1], [page_size + 1, decoder.size(1500, 150), 0]).verify()


@each_format
def test_large_logits(decoder, cache_format):
    attention = decoder.attention(cache_format=cache_format, heads=decoder.size(16, 4))
    case = DecodeCase(attention, [1, 4], [1, decoder.size(4097, 130)], logit_deviation=30)
    assert_same_bits(case.verify(), case.run())


@each_format
def test_a_long_context(decoder, cache_format):
    keys = 131072 if decoder.device == "cuda" or decoder.name == "cpu_decode_generic" else 4096
    attention = decoder.attention(cache_format=cache_format, heads=decoder.size(16, 1))
    DecodeCase(attention, [1], [keys]).verify()


@each_format
def test_every_code_is_read_exactly(decoder, cache_format):
    """Over one key, the output is that key's latent."""
    attention = decoder.attention(cache_format=cache_format, heads=2)
    case = DecodeCase(attention, [1], [1], logit_deviation=0.001)
    codes = torch.arange(512, device=case.device) % 256
    row = case.cache[int(case.block_table[0, 0]), 0]
    row[:512] = codes.masked_fill(codes % 128 == 127, 0)
    if cache_format == "fp8":
        case.scale.fill_(0.25)
    else:
        row[512:528] = formats.as_bytes(torch.tensor([0.25, 1, 0.5, 0.125]))
    out, _ = case.verify()
    assert torch.equal(out.double(), case.exact()[0])


def test_the_scale_may_change_under_a_graph(decoder):
    attention = decoder.attention(cache_format="fp8", heads=decoder.size(16, 4))
    for case in (
        DecodeCase(attention, [1, 2], [decoder.size(900, 90), 70]),
        SparseCase(attention, 2, 70),
    ):
        replay = captured(case.launch, case.device)
        for value in (0.03, 0.25, 0.001):
            case.scale.fill_(value)
            replay()
            case.assert_right()


def test_the_scale_of_a_write_may_change_under_a_graph(ops):
    attention = ops.attention(cache_format="fp8")
    rows, cache = normal(seeded(ops.device), 64, 576), attention.new_cache(1)
    slots, scale = torch.arange(64, device=ops.device), torch.ones((), device=ops.device)
    latent, rope = parts(attention.config, rows)
    replay = captured(lambda: attention.append(cache, latent, rope, slots, scale), ops.device)
    for value in (0.25, 0.01):
        scale.fill_(value)
        replay()
        assert_same_bits([cache[0]], [formats.encode(attention.config, rows, scale)])


@each_format
def test_a_request_in_a_pool_of_100000_pages(decoder, cache_format):
    """The workspace was sized without knowing the pool, and the rest of it is never touched."""
    case = DecodeCase(decoder.attention(cache_format=cache_format, heads=4), [1], [128])
    expected, small = case.verify(), case.cache
    case.cache = small.new_empty(100_000, *small.shape[1:])
    case.cache[-len(small) :] = small
    case.block_table += len(case.cache) - len(small)
    assert_same_bits(case.run(), expected)
