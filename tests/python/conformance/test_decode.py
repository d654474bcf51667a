"""Decode is right at every shape."""

import itertools

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from .cases import DecodeCase, SparseCase
from .formats import FORMATS
from .harness import assert_same_bits, count_differences, make_config

LATENT_SIZES = [(512, 64), (256, 64), (256, 32), (512, 0)]


@pytest.mark.memcheck
@pytest.mark.parametrize("causal", [True, False])
def test_a_ragged_batch(decoder, causal):
    q_lens, kv_lens = [1, 0, 3, 5, 2, 1], [70, 9, 129, 3, 0, decoder.size(700, 200)]
    DecodeCase(decoder.attention(), q_lens, kv_lens, causal=causal, padding=2).verify()


@pytest.mark.parametrize("heads", [1, 5, 8, 12, 20, 33, 40, 64, 96, 128, 255, 256])
def test_head_counts(decoder, heads):
    attention = decoder.attention(heads=heads, max_tokens=16)
    kv_lens = decoder.size([1, 300, 2049], [3, 66])
    for queries in (1, 3):
        DecodeCase(attention, [queries] * len(kv_lens), kv_lens).verify()


@pytest.mark.parametrize(
    "page_size", [1, 7, 16, 32, pytest.param(48, marks=pytest.mark.memcheck), 64, 128, 256]
)
def test_page_sizes(decoder, page_size):
    attention = decoder.attention(page_size=page_size, heads=decoder.size(16, 4))
    edges = [page_size - 1, page_size, page_size + 1, 3 * page_size]
    DecodeCase(attention, [1] * 4, edges, table_width=3).verify()
    DecodeCase(attention, [2, 1], [decoder.size(3001, 301), 130]).verify()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(("latent_dim", "rope_dim"), LATENT_SIZES)
def test_latent_sizes(decoder, latent_dim, rope_dim, dtype):
    for page_size in (64, 5):
        attention = decoder.attention(
            heads=decoder.size(20, 5),
            latent_dim=latent_dim,
            rope_dim=rope_dim,
            dtype=dtype,
            page_size=page_size,
        )
        DecodeCase(attention, [1, 4, 1], [65, decoder.size(1500, 150), 0], padding=1).verify()


def test_float32_and_odd_sizes(decoder):
    attention = decoder.attention(dtype=torch.float32, heads=3, latent_dim=50, rope_dim=6)
    DecodeCase(attention, [2, 1], [70, 131]).verify()


@pytest.mark.parametrize("queries", range(1, 9))
def test_speculative_steps(decoder, queries):
    case = DecodeCase(decoder.attention(), [queries] * 2, [66, 66])
    case.plan()
    out, lse = case.decode()
    assert out is case.out
    assert lse is case.lse
    case.assert_right()


def test_queries_up_to_the_step_limit(decoder):
    limit = decoder.size(8192, 96)
    attention = decoder.attention(heads=decoder.size(16, 3), max_tokens=limit)
    DecodeCase(attention, [limit], [limit + 5]).verify()
    q_lens = [0, limit // 2 - 3, 1, 0, limit // 2, 2]
    DecodeCase(attention, q_lens, [4, limit // 2 + 70, 1, 0, limit // 4, 90]).verify()


def test_the_longest_context(decoder):
    longest = decoder.size(163840, 4096)
    attention = decoder.attention(max_context=longest, heads=decoder.size(16, 2))
    DecodeCase(attention, [2, 1], [longest, 1]).verify()


def test_the_largest_batch(decoder):
    requests = decoder.size(1100, 70)
    attention = decoder.attention(heads=5, max_batch=requests, max_tokens=requests)
    DecodeCase(attention, [1] * requests, [n % 67 * (n % 3) for n in range(requests)]).verify()


@pytest.mark.parametrize("heads", [8, 16, 64])
def test_large_logits_give_the_same_right_bits(decoder, heads):
    queries = decoder.size([1, 127, 129, 1000], [1, 3])
    shapes = list(itertools.product(queries, [0, 1, decoder.size(4097, 130)]))
    q_lens, kv_lens = [q for q, _ in shapes], [q + cached for q, cached in shapes]
    attention = decoder.attention(heads=heads, max_tokens=sum(q_lens))
    case = DecodeCase(attention, q_lens, kv_lens, logit_deviation=30)
    first = case.verify()
    assert count_differences(case.run(), first) == 0


@pytest.mark.parametrize("splits", [1, 2, pytest.param(5, marks=pytest.mark.memcheck), 300])
def test_forced_splits(decoder, splits):
    attention = decoder.attention(force_splits=splits, max_batch=5, max_tokens=12)
    q_lens, kv_lens = [1, 5, 1, 2, 3], [0, 130, 1, decoder.size(2500, 200), 2]
    case = DecodeCase(attention, q_lens, kv_lens, logit_deviation=10)
    assert_same_bits(case.verify(), case.run())


@pytest.mark.parametrize("latent_dim", [512, 256])
def test_any_number_of_parts_is_merged(decoder, latent_dim):
    """A GPU merges in another way from 3, 4, 5, 8, 9, 16, 32, 64, 128 and 257 parts on."""
    fields = {"heads": 7, "latent_dim": latent_dim, "max_batch": 2, "max_tokens": 4}
    kv_lens = [decoder.size(20_000, 200), 70]
    for splits in decoder.size([3, 4, 6, 7, 8, 15, 16, 31, 32, 50, 64, 100, 128, 256, 257], [3]):
        attention = decoder.attention(force_splits=splits, **fields)
        DecodeCase(attention, [3, 1], kv_lens, logit_deviation=3).verify()


@settings(max_examples=30, phases=[Phase.generate])
@given(data=st.data())
def test_random_batches(decoder, data):
    latent_dim, rope_dim = data.draw(st.sampled_from(LATENT_SIZES))
    fields = {
        "heads": data.draw(st.integers(1, decoder.size(140, 9))),
        "latent_dim": latent_dim,
        "rope_dim": rope_dim,
        "dtype": data.draw(st.sampled_from([torch.bfloat16, torch.float16])),
        "page_size": data.draw(st.sampled_from([1, 3, 8, 16, 24, 32, 64, 100, 128, 192])),
        "force_splits": data.draw(st.sampled_from([0, 0, 1, 3])),
        "cache_format": data.draw(st.sampled_from(FORMATS)),
        "batch_invariant": data.draw(st.booleans()),
        "max_tokens": 100,
    }
    if data.draw(st.integers(0, 3)) == 3:
        # Few draws of sizes and format would reach the kernels that take this option up.
        fields |= {"fp8_products": True, "cache_format": "fp8", "latent_dim": 512, "rope_dim": 64}
    if decoder.refusal(make_config(**fields)):
        fields |= {"cache_format": "native", "dtype": torch.bfloat16, "fp8_products": False}
    request = st.tuples(st.integers(0, 9), st.integers(0, decoder.size(5000, 200)))
    requests = data.draw(st.lists(request, min_size=1, max_size=decoder.size(10, 4)))
    assume(decoder.refusal(make_config(**fields)) is None)
    attention = decoder.attention(**fields)
    inputs = {
        "logit_deviation": data.draw(st.sampled_from([0.1, 1.5, 20])),
        "seed": data.draw(st.integers(0, 1000)),
    }
    mask = data.draw(st.sampled_from(["causal", "tree", "none", "sparse"]))
    if mask == "sparse":
        gaps = data.draw(st.sampled_from([0, 0.2, 0.99]))
        SparseCase(attention, *requests[0], gaps=gaps, **inputs).verify()
    else:
        masks = {"causal": mask != "none", "tree": mask == "tree"}
        padding = data.draw(st.integers(0, 3))
        if data.draw(st.booleans()):
            # Long enough that a GPU gains from stacking.
            prefix = data.draw(st.integers(0, decoder.size(60_000, 200)))
            requests = [(queries, prefix + keys) for queries, keys in requests]
            fork = st.tuples(st.integers(0, len(requests) - 1), st.integers(0, 2 * prefix))
            inputs["forks"] = {index: data.draw(fork) for index in range(1, len(requests))}
        DecodeCase(
            attention, *zip(*requests, strict=True), padding=padding, **masks, **inputs
        ).verify()
