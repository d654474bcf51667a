"""The accuracy bound at the edges of its range: very many keys, and values far apart."""

import pytest
import torch

from . import formats, oracle
from .cases import DecodeCase, PrefillCase, SparseCase
from .formats import FORMATS, FP8_FORMATS
from .test_prefill import HEAD_SIZES
from .test_sparse_options import ROWS

MILLION = 2**20
# Errors that all have one sign show most where the weights are alike and the values share a mean.
LOGIT_DEVIATION, VALUE_MEAN = 0.3, 2
# The GPU's kernels set their sums aside every 2**17 keys, and a later maximum must scale those too.
DOMINANT_KEYS = {
    "a sink": {"keys": 32_768, "place": 0, "logit": 18, "value": 0.02},
    "a late key": {"keys": 3 * 2**17 + 64, "place": 0.8, "logit": 13, "value": 0.2},
}
DTYPES = [torch.bfloat16, torch.float16]
HALF_WEIGHTS = [*((name, torch.bfloat16) for name in FP8_FORMATS), ("native", torch.float16)]


def make_dominant(config, q_rope, k_rope, values, *, place, logit, value, count=1):
    """Some keys get a logit that far above the others, through the first rotary channel."""
    first, channel = int(place * len(k_rope)), 7.68  # Every cache format holds this closely.
    key = slice(first, first + count)
    k_rope[:, 0] = 0
    k_rope[key, 0] = channel
    q_rope[..., 0] = logit / (channel * config.softmax_scale)
    values[key] *= value


def assert_within_the_bound(case, exact):
    oracle.assert_right((case.out, case.lse), exact, case.q_indptr, limit=oracle.PROMISED_ERROR)


def store(case, rows):
    """Replaces the keys of a decode's only request, and returns its pages."""
    config = case.config
    pages = case.block_table[0, : len(rows) // config.page_size]
    case.cache[pages] = formats.encode(config, rows, case.scale).unflatten(0, (len(pages), -1))
    return pages


def verify_in_one_piece(decoder, fields, keys, **dominant):
    """Through decode, and through sparse with a list of the same keys."""
    attention = decoder.attention(
        heads=decoder.size(16, 2), max_context=MILLION, max_tokens=1, force_splits=1, **fields
    )
    config = attention.config
    case = DecodeCase(attention, [1], [keys], logit_deviation=LOGIT_DEVIATION)
    rows = case.normal(keys, config.latent_dim + config.rope_dim)
    latent, rope = rows.split([config.latent_dim, config.rope_dim], 1)
    latent += VALUE_MEAN
    if dominant:
        make_dominant(config, case.q_rope, rope, latent, **dominant)
    pages = store(case, rows)
    exact = case.exact()
    case.run()
    assert_within_the_bound(case, exact)

    offsets = torch.arange(config.page_size, dtype=torch.int32, device=case.device)
    slots = (pages[:, None] * config.page_size + offsets).view(1, -1)
    case.poison_outputs()
    inputs = case.q_latent, case.q_rope, case.cache, slots, case.scale
    attention.sparse(*inputs, out=case.out, lse=case.lse)
    attention.check()
    assert_within_the_bound(case, exact)


def verify_prefill(case, **dominant):
    config = case.config
    case.v += VALUE_MEAN
    if dominant:
        make_dominant(config, case.q[..., config.nope_dim :], case.k_rope, case.v, **dominant)
    case.run()
    case.attention.check()
    assert_within_the_bound(case, case.exact())


def verify_prefill_in_one_piece(prefiller, fields, keys, **dominant):
    attention = prefiller.attention(heads=1, max_context=MILLION, batch_invariant=True, **fields)
    case = PrefillCase(attention, [prefiller.size(70, 2)], [keys], logit_deviation=LOGIT_DEVIATION)
    verify_prefill(case, **dominant)


def sized(target, dominant):
    fields = DOMINANT_KEYS[dominant]
    return fields | {"keys": target.size(fields["keys"], 512)}


@pytest.mark.parametrize("cache_format", FORMATS)
def test_a_million_keys_in_one_piece(decoder, cache_format):
    verify_in_one_piece(decoder, {"cache_format": cache_format}, decoder.size(MILLION, 1024))


@pytest.mark.parametrize("sizes", HEAD_SIZES)
def test_a_million_keys_in_one_piece_of_prefill(prefiller, sizes):
    verify_prefill_in_one_piece(prefiller, HEAD_SIZES[sizes], prefiller.size(MILLION, 1024))


@pytest.mark.parametrize("excess", [0, 1, 40, 64])
def test_prefill_that_ends_where_the_sums_are_set_aside(prefiller, excess):
    """The causal mask hides the last `excess` keys from the first rows."""
    verify_prefill_in_one_piece(prefiller, {}, prefiller.size(2**17, 128) + excess)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("short_requests", [0, 99])
def test_split_prefill_whose_pieces_set_their_sums_aside(prefiller, short_requests, dtype):
    """The short requests leave room for few pieces, so each of the long one's is long too."""
    keys = prefiller.size(5 * 2**17 + 200, 512)
    attention = prefiller.attention(heads=1, dtype=dtype, max_context=MILLION, max_batch=100)
    q_lens, kv_lens = [2] + [1] * short_requests, [keys] + [3] * short_requests
    case = PrefillCase(attention, q_lens, kv_lens, logit_deviation=LOGIT_DEVIATION)
    verify_prefill(case, place=0.7, logit=13, value=0.2)


@pytest.mark.parametrize("dominant", DOMINANT_KEYS)
@pytest.mark.parametrize(
    ("cache_format", "dtype"),
    [*((name, torch.bfloat16) for name in FORMATS), ("native", torch.float16)],
    ids=str,
)
def test_one_key_does_not_drown_the_others(decoder, cache_format, dtype, dominant):
    fields = {"cache_format": cache_format, "dtype": dtype}
    verify_in_one_piece(decoder, fields, **sized(decoder, dominant))


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("logits", [(100, 50, 0, -50, -100), (0, -100, 0, -12.5, 12.5)], ids=str)
@pytest.mark.parametrize(("cache_format", "dtype"), HALF_WEIGHTS, ids=str)
def test_logits_that_fall_far_and_rise_again(decoder, cache_format, dtype, logits, heads):
    """Hopper's float16 weights take a new reference every 8,192 keys, which may be a lower one."""
    run = decoder.size(8192, 64)
    fields = {"cache_format": cache_format, "dtype": dtype, "force_splits": 1}
    attention = decoder.attention(heads=decoder.size(heads, 2), max_context=5 * run, **fields)
    case = DecodeCase(attention, [1], [5 * run], logit_deviation=LOGIT_DEVIATION)
    rows = case.normal(5 * run, 576) + VALUE_MEAN
    rows[:, 512] = torch.tensor(logits, device=case.device).repeat_interleave(run) / 12.5
    case.q_rope[..., 0] = 12.5 / attention.config.softmax_scale
    store(case, rows)
    case.run()
    assert_within_the_bound(case, case.exact())


@pytest.mark.parametrize(("count", "logit"), [(1, 20.5), (8, 18.5)])
def test_sinks_flush_only_the_keys_near_them(decoder, count, logit):
    """In float16 the other weights can be zero beside the sinks'. They make up 6% of the output."""
    keys = decoder.size(2**19, 512)
    sink = {"keys": keys, "place": 0, "logit": logit, "value": 0.01, "count": count}
    verify_in_one_piece(decoder, {"cache_format": "fp8"}, **sink)


@pytest.mark.parametrize("dominant", DOMINANT_KEYS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_key_does_not_drown_the_others_in_prefill(prefiller, dtype, dominant):
    verify_prefill_in_one_piece(prefiller, {"dtype": dtype}, **sized(prefiller, dominant))


@pytest.mark.parametrize("cache_format", FP8_FORMATS)
def test_a_query_channel_far_above_the_others(decoder, cache_format):
    case = DecodeCase(decoder.attention(heads=3, cache_format=cache_format), [1], [256])
    rows = case.normal(256, 576)
    rows[:, 5], case.q_latent[..., 5] = 0, 2.0**26
    store(case, rows)
    case.verify()


def test_a_block_scale_far_above_the_others(decoder):
    case = DecodeCase(decoder.attention(heads=3, cache_format="fp8_block"), [1], [256])
    rows = case.normal(256, 576)
    case.q_latent.zero_()
    make_dominant(
        case.config, case.q_rope, rows[:, 512:], rows[:, :512], place=0, logit=-40, value=2.0**15
    )
    store(case, rows)
    case.verify()


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**60])
def test_v4s_scales_at_both_ends(lister, factor):
    """`append` writes no scale under 2**-22. The larger values get scales near 2**54."""
    case = SparseCase(lister.attention(heads=3, **ROWS["v4 fp8"]), 2, 130)
    rows = case.normal(*case.cache.shape[:2], 512) * factor
    case.cache = formats.to_pages(case.config, formats.encode(case.config, rows))
    case.q_latent /= factor
    case.q_rope /= factor
    case.verify()
