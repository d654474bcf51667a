"""Attention of each token to its own list of slots."""

import math

import pytest
import torch

import latentia as lt

from .cases import DecodeCase, SparseCase
from .formats import FORMATS
from .harness import (
    assert_same_bits,
    captured,
    padded_view,
    spread_past_4_gib,
    transposed_view,
)


@pytest.mark.parametrize("cache_format", FORMATS)
def test_any_top_k(decoder, cache_format):
    attention = decoder.attention(cache_format=cache_format, heads=decoder.size(16, 3))
    for top_k in (0, 1, 63, 65, *decoder.size([128, 2048, 5001], [1100])):
        SparseCase(attention, 2, top_k).verify()


@pytest.mark.parametrize(
    ("heads", "page_size", "latent_dim", "rope_dim", "dtype", "cache_format"),
    [
        (1, 1, 512, 64, torch.bfloat16, "native"),
        (20, 48, 256, 32, torch.float16, "native"),
        (8, 5, 512, 0, torch.bfloat16, "native"),
        (40, 7, 512, 64, torch.float16, "fp8"),
        (64, 16, 256, 64, torch.bfloat16, "fp8_block"),
        (128, 64, 512, 64, torch.bfloat16, "fp8_block"),
        (255, 64, 512, 64, torch.bfloat16, "native"),
    ],
    ids=str,
)
def test_sizes(decoder, heads, page_size, latent_dim, rope_dim, dtype, cache_format):
    attention = decoder.attention(
        heads=heads,
        page_size=page_size,
        latent_dim=latent_dim,
        rope_dim=rope_dim,
        dtype=dtype,
        cache_format=cache_format,
        max_tokens=8,
    )
    SparseCase(attention, decoder.size(5, 2), decoder.size(700, 20), gaps=0.1).verify()


def test_batches_from_none_to_the_step_limit(decoder):
    limit = decoder.size(4096, 70)
    attention = decoder.attention(
        heads=decoder.size(16, 2), max_tokens=limit, max_batch=1, max_context=8
    )
    for tokens in (0, 1, *decoder.size([131, 133], []), limit):
        SparseCase(attention, tokens, decoder.size(130, 9), gaps=0.1).verify()


@pytest.mark.memcheck
@pytest.mark.parametrize("cache_format", FORMATS)
def test_negative_slots_are_skipped_and_unused_ones_do_not_matter(decoder, cache_format):
    attention = decoder.attention(cache_format=cache_format, heads=decoder.size(16, 3))
    top_k = decoder.size(1000, 300)
    results = []
    for unused in (0, float("nan")):
        case = SparseCase(attention, 5, top_k, unused=unused, logit_deviation=10)
        case.indices[0] = -1
        case.indices[1, :-1] = -(2**31)
        case.indices[2, 3:] = -7
        case.indices[3, 10 : top_k - 10] = -1
        case.indices[4, ::2] = -1
        results.append(case.verify())
    assert_same_bits(*results)
    assert results[0][1][0].isneginf().all()


def test_a_slot_counts_as_often_as_it_is_listed(decoder):
    case = SparseCase(decoder.attention(heads=3), 2, 70)
    out, lse = case.exact()
    case.indices = case.indices.repeat(1, 2)
    case.run()
    case.assert_right((out, lse + math.log(2)))


@pytest.mark.memcheck
def test_a_slot_outside_the_cache_is_skipped_and_reported(decoder):
    case = SparseCase(decoder.attention(heads=3), 4, 130)
    for slot in (len(case.cache) * 64, 2**31 - 1):
        case.indices[2:, 77] = slot
        case.run()
        case.assert_right()
        with pytest.raises(lt.Error, match=f"token 2 has slot {slot}"):
            case.attention.check()
    case.cache = case.cache[:0]
    case.indices.fill_(-1)
    case.verify()


@pytest.mark.memcheck
def test_every_tensor_has_its_own_strides(decoder):
    case = SparseCase(decoder.attention(heads=5), 3, 133, gaps=0.1)
    packed = case.verify()
    case.q_latent, case.q_rope = transposed_view(case.q_latent), padded_view(case.q_rope, 24)
    case.out, case.lse = padded_view(case.out, 40), transposed_view(case.lse)
    case.indices = torch.nn.functional.pad(case.indices, (1, 1))[:, 1:-1]
    case.cache = transposed_view(padded_view(case.cache, 8))
    assert_same_bits(case.run(), packed)


def test_offsets_past_4_gib(decoder):
    case = SparseCase(decoder.attention(heads=2), 2, 70)
    packed = case.verify()
    (case.cache,) = spread_past_4_gib(case.cache)
    assert_same_bits(case.run(), packed)


def test_a_graph_follows_lists_that_change_in_place(decoder):
    case = SparseCase(decoder.attention(heads=3), 3, decoder.size(2048, 100))
    replay = captured(case.launch, case.device)
    for kept in (2048, 70, 0):
        case.indices.copy_(case.indices.roll(1, 0))
        case.indices[1:, kept:] = -1
        case.poison_outputs()
        replay()
        case.assert_right()


@pytest.mark.parametrize("splits", [0, 3])
def test_it_leaves_the_plan_alone(decoder, splits):
    attention = decoder.attention(heads=4, force_splits=splits)
    decode = DecodeCase(attention, [1, 3], [decoder.size(4000, 100), 70])
    sparse = SparseCase(attention, 2, decoder.size(2048, 100))
    expected = sparse.verify(), decode.verify()
    for _ in range(2):
        decode.poison_outputs()
        sparse.launch()
        decode.decode()
    assert_same_bits((sparse.out, sparse.lse, decode.out, decode.lse), sum(expected, ()))
