"""Writing to the paged cache and reading it back."""

import pytest
import torch

import latentia as lt

from .cases import DecodeCase, indptr
from .harness import (
    assert_same_bits,
    captured,
    int32,
    normal,
    padded_view,
    poisoned,
    seeded,
    transposed_view,
)


def random_cache(attention, pages):
    """Every value is a canary."""
    return attention.new_cache(pages).normal_(generator=seeded(attention.device, 1))


def random_rows(attention, tokens):
    """The two parts as slices of whole rows."""
    config = attention.config
    sizes = [config.latent_dim, config.rope_dim]
    return normal(seeded(attention.device), tokens, sum(sizes), dtype=config.dtype).split(sizes, 1)


def with_rows(cache, latent, rope, slots):
    expected = cache.clone(memory_format=torch.contiguous_format)
    rows = expected.flatten(0, 1)
    stored = (slots >= 0) & (slots < len(rows))
    rows[slots[stored]] = torch.cat([latent, rope], 1)[stored]
    return expected


@pytest.mark.memcheck
@pytest.mark.parametrize("slot_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("page", [1, 2], ids=["a middle page", "the last page"])
def test_append_changes_no_other_byte(ops, page, slot_type):
    attention = ops.attention()
    cache = random_cache(attention, 3)
    latent, rope = random_rows(attention, 33)
    slots = torch.arange(33, dtype=slot_type, device=ops.device) + page * 64 + 31
    expected = with_rows(cache, latent, rope, slots)
    attention.append(cache, latent, rope, slots)
    attention.check()
    assert_same_bits([cache], [expected])


@pytest.mark.parametrize(
    ("latent_dim", "rope_dim", "page_size", "dtype"),
    [
        (512, 64, 1, torch.bfloat16),
        (256, 64, 48, torch.float16),
        (256, 32, 16, torch.bfloat16),
        (512, 0, 256, torch.bfloat16),
    ],
)
def test_append_at_other_sizes_and_strides(ops, latent_dim, rope_dim, page_size, dtype):
    attention = ops.attention(
        latent_dim=latent_dim, rope_dim=rope_dim, page_size=page_size, dtype=dtype
    )
    cache = padded_view(random_cache(attention, 600 // page_size), 8)
    latent, rope = random_rows(attention, 300)
    slots = torch.randperm(len(cache) * page_size, generator=seeded("cpu"))[:300].to(ops.device)
    slots[::7] = -1
    expected = with_rows(cache, latent, rope, slots)
    attention.append(cache, latent.contiguous(), rope, slots)
    attention.append(cache, latent[:0], rope[:0], slots[:0])
    attention.check()
    assert_same_bits([cache], [expected])
    assert cache._base[..., :8].isnan().all()


@pytest.mark.memcheck
@pytest.mark.parametrize("slot", [128, 2**32 + 5, 2**63 - 1])
def test_a_slot_outside_the_cache(ops, slot):
    attention = ops.attention()
    cache = random_cache(attention, 2)
    latent, rope = random_rows(attention, 4)
    slots = torch.tensor([3, -(2**40), slot, 127], device=ops.device)
    expected = with_rows(cache, latent, rope, slots)
    attention.append(cache, latent, rope, slots)
    with pytest.raises(lt.Error, match="token 2 has slot"):
        attention.check()
    assert_same_bits([cache], [expected])


def test_append_and_gather_past_4_gib_in_a_graph(ops):
    attention = ops.attention()
    latent, rope = random_rows(attention, 64)
    last = 2**32 // (64 * 1152) + 1
    cache = latent.new_empty(last + 1, 64, 576)
    slots = torch.full((64,), -1, device=ops.device)
    table, starts = int32([[0]], ops.device), int32([0], ops.device)
    rows, gathered = int32([0, 64], ops.device), poisoned(64, 576, like=cache)

    def step():
        attention.append(cache, latent, rope, slots)
        attention.gather(cache, table, starts, rows, *gathered.split([512, 64], 1))

    replay = captured(step, ops.device)
    slots.copy_(torch.arange(64) + last * 64)
    table.fill_(last)
    replay()
    attention.check()
    assert_same_bits([cache[last], gathered], [torch.cat([latent, rope], 1)] * 2)


def exact_rotation(values, angles, style, scale):
    if style == "none":
        return values.double()
    pairs = (
        values.unflatten(-1, (-1, 2))
        if style == "interleaved"
        else values.unflatten(-1, (2, -1)).mT
    )
    turns = torch.polar(torch.full_like(angles, scale), angles)
    rotated = torch.view_as_real(torch.view_as_complex(pairs.double().contiguous()) * turns)
    return (rotated if style == "interleaved" else rotated.mT).flatten(-2)


@pytest.mark.memcheck
@pytest.mark.parametrize("style", ["interleaved", "half_split", "none"])
@pytest.mark.parametrize(
    ("latent_dim", "rope_dim", "heads", "dtype"),
    [(512, 64, 16, torch.bfloat16), (256, 32, 5, torch.float16)],
)
def test_fused_append(ops, style, latent_dim, rope_dim, heads, dtype):
    attention = ops.attention(latent_dim=latent_dim, rope_dim=rope_dim, heads=heads, dtype=dtype)
    cache, generator = random_cache(attention, 2), seeded(ops.device, 2)
    latent, rope = random_rows(attention, 6)
    q_rope = transposed_view(normal(generator, 6, heads, rope_dim, dtype=dtype))
    weight = normal(generator, latent_dim, dtype=dtype)
    positions = torch.tensor([0, 1, 77, 4096, 163839, 5], device=ops.device)
    slots = int32([5, 64, -1, 127, 0, 9], ops.device)
    frequencies = 10000 ** -(torch.arange(0, rope_dim, 2, device=ops.device) / rope_dim)

    angles = (positions[:, None] * frequencies).double()  # Models round the angle to float32.
    exact = [
        torch.nn.functional.rms_norm(latent.double(), [latent_dim], weight.double(), eps=0.01),
        exact_rotation(rope, angles, style, 1.25),
        exact_rotation(q_rope, angles[:, None], style, 1.25),
    ]
    before = cache.clone()
    captured(
        lambda: attention.fused_append(
            cache,
            latent,
            rope,
            slots,
            q_rope=q_rope,
            positions=positions,
            norm_weight=weight,
            inverse_frequencies=None if style == "none" else frequencies,
            norm_epsilon=0.01,
            rotary_scale=1.25,
            rotary_style=style,
        ),
        ops.device,
    )()
    attention.check()
    two_roundings = 1.01 * torch.finfo(dtype).eps
    for got, wanted in zip([latent, rope, q_rope], exact, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=two_roundings, atol=1e-5)
    assert_same_bits([cache], [with_rows(before, latent, rope, slots)])


def gather(case, starts, counts):
    """Returns the gathered rows and the right ones; three more rows belong to no request."""
    config = case.config
    rows = poisoned(sum(counts) + 3, case.cache.shape[-1], like=case.cache)
    parts = rows.split([config.latent_dim, config.rope_dim], 1)
    ranges = (int32(starts, case.device), indptr(counts, case.device))
    case.attention.gather(case.cache, case.block_table, *ranges, *parts)
    contexts = case.cache[case.block_table.clamp(0, len(case.cache) - 1)].flatten(1, 2)
    pieces = [keys[at : at + n] for keys, at, n in zip(contexts, starts, counts, strict=True)]
    return rows, torch.cat([*pieces, torch.zeros_like(rows[:3])])


@pytest.mark.memcheck
@pytest.mark.parametrize(("page_size", "rope_dim"), [(64, 64), (1, 64), (48, 0)])
def test_gather(ops, page_size, rope_dim):
    attention = ops.attention(page_size=page_size, rope_dim=rope_dim)
    case = DecodeCase(attention, [0] * 4, [300, 0, 5, 130])
    rows, expected = gather(case, starts=[128, 128, 0, 63], counts=[172, 0, 5, 2])
    attention.check()
    assert_same_bits([rows], [expected])


@pytest.mark.memcheck
@pytest.mark.parametrize(("page", "start"), [(-1, 0), (2**31 - 1, 0), (1, -10), (1, 2**31 - 1)])
def test_gather_with_a_bad_page_or_start(ops, page, start):
    case = DecodeCase(ops.attention(), [0] * 3, [70, 70, 70])
    case.block_table[1, 0] = page
    rows, expected = gather(case, starts=[0, start, 60], counts=[10, 10, 10])
    with pytest.raises(lt.Error, match=r"request 1\b"):
        case.attention.check()
    assert_same_bits([rows[:10], rows[20:]], [expected[:10], expected[-13:]])
    assert not rows.isnan().any()
