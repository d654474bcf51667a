"""`fp8_products`. A kernel that does not take it up is held to the exact bounds.

Unless a test says otherwise the queries are e4m3 values, so only the weights' rounding remains.
"""

import pytest
import torch

import latentia as lt

from . import formats, oracle
from .cases import DecodeCase, SparseCase
from .harness import (
    assert_same_bits,
    captured,
    make_config,
    padded_view,
    spaced_pages,
    transposed_view,
)
from .test_shared_prefixes import grouped_case, verify_stacked

PRODUCTS = {"cache_format": "fp8", "fp8_products": True}
LARGEST_CODE = 0x7E  # 448, which the cases' scale makes 13.44.
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
split_and_not = pytest.mark.parametrize("splits", [0, 1], ids=["split", "unsplit"])


def attention_of(decoder, heads=40, **fields):
    return decoder.attention(heads=decoder.size(heads, min(heads, 3)), **PRODUCTS, **fields)


def stored_row(case, key):
    """Of the first request, as a view of the cache."""
    page, slot = divmod(key, case.config.page_size)
    return case.cache[int(case.block_table[0, page]), slot]


def shift_values(case):
    """Latents with a mean of 1, which averaging many keys does not cancel."""
    rows = case.normal(*case.cache.shape)
    rows[..., :512] += 1
    case.cache = formats.encode(case.config, rows, case.scale)


@pytest.mark.parametrize("cache_format", ["native", "fp8_block", "fp8_v4"])
def test_other_cache_formats_refuse_it(cache_format):
    with pytest.raises(lt.Error, match=f"fp8_products is set, but cache_format is '{cache_format}"):
        make_config(cache_format=cache_format, fp8_products=True)


@pytest.mark.memcheck
@each_dtype
@pytest.mark.parametrize("mask", ["causal", "tree", "none"])
def test_a_ragged_batch_with_garbage_past_its_lengths(decoder, mask, dtype):
    attention = attention_of(decoder, dtype=dtype)
    step = [1, 0, 3, 5, 2, 1, 8, 1], [70, 9, 129, 3, 0, 1, 67, decoder.size(1700, 200)]
    options = {"causal": mask != "none", "tree": mask == "tree", "padding": 2}
    zeroed = DecodeCase(attention, *step, **options, unused=0).verify()
    for garbage in (formats.NAN_BYTE, LARGEST_CODE):
        assert_same_bits(DecodeCase(attention, *step, **options, unused=garbage).verify(), zeroed)


def test_a_score_whose_terms_all_share_a_sign(decoder):
    """A query that equals a key is the worst case for tensor cores that truncate as they add."""
    case = DecodeCase(attention_of(decoder, 64), [1], [200])
    key = stored_row(case, 150).view(torch.float8_e4m3fn).to(case.q_latent.dtype) / 32
    case.q_latent[:], case.q_rope[:] = key[:512], key[512:]
    case.run()
    out, lse = case.exact()
    torch.testing.assert_close(case.lse.double(), lse, rtol=0.02, atol=0)
    assert (case.out - out).norm() <= oracle.PROMISED_ERROR * out.norm()


def test_steps_without_keys_or_tokens(decoder):
    attention = attention_of(decoder)
    DecodeCase(attention, [1, 2], [0, 0]).verify()
    DecodeCase(attention, [0, 0], [70, 0], padding=2).verify()


@pytest.mark.parametrize("heads", [1, 16, 33, 64, 96, 128, 255])
def test_head_counts_and_draft_chains(decoder, heads):
    attention = attention_of(decoder, heads, max_tokens=16)
    kv_lens = decoder.size([1, 300, 2049], [3, 66])
    for queries in (1, 2, 5):
        DecodeCase(attention, [queries] * len(kv_lens), kv_lens).verify()


@pytest.mark.parametrize("tree", [False, True])
def test_drafts_that_hide_whole_tiles_from_some_rows(decoder, tree):
    attention = attention_of(decoder, 5)
    DecodeCase(attention, [64, 150, 9], [100, 150, 132], tree=tree, logit_deviation=4).verify()


@pytest.mark.parametrize(
    "page_size", [1, 7, 16, pytest.param(48, marks=pytest.mark.memcheck), 64, 100, 256]
)
def test_page_sizes(decoder, page_size):
    attention = attention_of(decoder, page_size=page_size)
    edges = [page_size - 1, page_size, page_size + 1, 3 * page_size]
    DecodeCase(attention, [1] * 4, edges, table_width=3).verify()
    DecodeCase(attention, [4, 1], [decoder.size(3001, 301), 130]).verify()


@pytest.mark.memcheck
def test_strides_change_no_bit(decoder):
    case = DecodeCase(attention_of(decoder), [3, 1], [decoder.size(900, 90), 130])
    expected, cache = case.verify(), case.cache
    case.q_latent, case.q_rope = padded_view(case.q_latent, 8), transposed_view(case.q_rope)
    case.out, case.lse = transposed_view(case.out), transposed_view(case.lse)
    for case.cache in (spaced_pages(cache, 576), padded_view(cache, 16)):
        assert_same_bits(case.run(), expected)


@pytest.mark.parametrize("splits", [1, 2, pytest.param(5, marks=pytest.mark.memcheck), 300])
def test_forced_splits(decoder, splits):
    attention = attention_of(decoder, force_splits=splits, max_batch=5, max_tokens=12)
    case = DecodeCase(attention, [1, 5, 1, 2, 3], [0, 130, 1, decoder.size(2500, 200), 2])
    assert_same_bits(case.verify(), case.run())


@pytest.mark.parametrize("deviation", [0.1, 10, 30])
def test_e4m3_queries_lose_nothing_at_any_spread_of_logits(decoder, deviation):
    kv_lens = [1, 70, decoder.size(4097, 130)]
    DecodeCase(attention_of(decoder), [1, 2, 4], kv_lens, logit_deviation=deviation).verify()


@each_dtype
def test_any_queries_are_within_the_stated_bound(decoder, dtype):
    attention, kv_lens = attention_of(decoder, 16, dtype=dtype), [2, 70, decoder.size(8192, 130)]
    DecodeCase(attention, [1, 2, 8], kv_lens, logit_deviation=3.5, e4m3_queries=False).verify()


@each_dtype
def test_queries_are_rounded_to_nearest_and_only_with_the_option(decoder, dtype):
    step, options = ([2, 4], [70, decoder.size(2000, 130)]), {"logit_deviation": 3.5}
    case = DecodeCase(attention_of(decoder, dtype=dtype), *step, **options, e4m3_queries=False)
    result = case.verify()
    fields = {"heads": case.config.heads, "cache_format": "fp8", "dtype": dtype}
    default = DecodeCase(decoder.attention(**fields), *step, **options).verify()
    if case.runs_fp8_products():
        rounded = DecodeCase(case.attention, *step, **options)
        oracle.assert_right(result, rounded.exact(), case.q_indptr, **rounded.limits())
    else:
        assert_same_bits(result, default)


def test_a_large_query_costs_its_neighbours_no_precision(decoder):
    case = DecodeCase(attention_of(decoder, 16), [4], [200], logit_deviation=3.5)
    case.q_latent[1] *= 2**14
    case.q_rope[1] *= 2**14
    case.run()
    case.assert_right(unspecified=[1])


@each_dtype
def test_the_scale_may_change_under_a_graph(decoder, dtype):
    """The queries shrink as the keys grow, and pass both ends of e4m3's range."""
    case = DecodeCase(attention_of(decoder, dtype=dtype), [1, 4], [decoder.size(900, 90), 70])
    replay = captured(case.launch, case.device)
    for factor in (1, 2**-10, 2**18):
        case.scale *= factor
        case.q_latent /= factor
        case.q_rope /= factor
        case.poison_outputs()
        replay()
        case.assert_right()


def test_every_code_is_read_exactly(decoder):
    """Over one key, the output is that key's latent."""
    case = DecodeCase(attention_of(decoder), [1], [1], logit_deviation=0.001)
    codes = torch.arange(512, device=case.device) % 256
    stored_row(case, 0)[:512] = codes.masked_fill(codes % 128 == 127, 0)
    case.scale.fill_(0.25)
    out, _ = case.run()
    assert torch.equal(out.double(), case.exact()[0])


@split_and_not
def test_one_needle_in_a_long_context_is_found(decoder, splits):
    keys = decoder.size(131_072, 1024)
    attention = attention_of(decoder, 128, force_splits=splits, max_batch=1, max_tokens=2)
    case = DecodeCase(attention, [2], [keys], causal=False, logit_deviation=0.5)
    # The last channel adds 22 to the needle's logit alone.
    case.q_rope[..., -1] = 12
    for needle in (0, keys // 3, keys - 1):
        case.cache[..., -1] = 0
        row = stored_row(case, needle)
        row[-1] = LARGEST_CODE
        out, _ = case.verify()
        value = formats.real_values(case.config, row, case.scale)[:512]
        assert (out - value).norm(dim=-1).max() <= 0.005 * value.norm()


@split_and_not
@pytest.mark.parametrize("deviation", [0, 0.1])
def test_flat_attention_over_a_long_context_keeps_the_mean(decoder, deviation, splits):
    """A sum kept in the tensor cores' own precision would stop growing."""
    attention = attention_of(decoder, 128, force_splits=splits, max_batch=1, max_tokens=2)
    case = DecodeCase(attention, [2], [decoder.size(131_072, 1024)], logit_deviation=deviation)
    shift_values(case)
    limits = case.limits() | {"limit": oracle.PROMISED_ERROR}
    oracle.assert_right(case.run(), case.exact(), case.q_indptr, **limits)


@split_and_not
def test_a_sink_does_not_flush_the_other_weights(decoder, splits):
    """Beside the sink's weight every other is below e4m3's range, and they make all the output."""
    attention = attention_of(decoder, 64, force_splits=splits, max_batch=1, max_tokens=2)
    case = DecodeCase(attention, [2], [decoder.size(32_768, 4096)])
    shift_values(case)
    case.q_latent.zero_()
    case.q_rope[..., -1] = 8  # The sink's logit is 14.5 above the others.
    case.cache[..., -1] = 0
    stored_row(case, 0).zero_()[-1] = LARGEST_CODE
    case.verify()


@pytest.mark.parametrize("queries", [1, 5])
def test_batch_invariance(decoder, queries):
    attention = attention_of(decoder, batch_invariant=True)
    q_lens, kv_lens = [queries, 3, 0, 1, 8], [decoder.size(5000, 1100), 70, 9, 0, 900]
    case = DecodeCase(attention, q_lens, kv_lens, e4m3_queries=False)
    in_batch = case.verify()
    case.q_indptr, case.max_q_len = case.q_indptr[:2], queries
    case.kv_lens, case.block_table = case.kv_lens[:1], case.block_table[:1]
    assert_same_bits([part[:queries] for part in case.run()], [part[:queries] for part in in_batch])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batch_invariance_holds_across_tile_sizes(device):
    config = make_config(heads=16 if device == "cuda" else 2, batch_invariant=True, **PRODUCTS)
    case = DecodeCase(lt.Attention(config, device), [1, 1], [1100, 70], e4m3_queries=False)
    expected = case.verify()
    for case.max_q_len in (2, 4, 8, 12, 16):
        assert_same_bits(case.run(), expected)


@pytest.mark.memcheck
def test_shared_prefixes(decoder):
    verify_stacked(grouped_case(decoder, attention_of(decoder, 16)))


def test_shared_prefixes_among_requests_with_drafts(decoder):
    q_lens = [4, 1, 0, 3, 2, 9, 1, 2]
    grouped_case(decoder, attention_of(decoder, 16), q_lens, tree=True).verify()


def test_sparse_attention_stays_exact(lister):
    SparseCase(attention_of(lister, 64), 3, 130, logit_deviation=3.5).verify()


def test_the_self_check_passes(decoder):
    checks = attention_of(decoder, 16).self_check()
    assert [check.failure for check in checks if check.operation == "decode"] == [""]


def test_explain_says_whether_it_takes_effect(decoder):
    case = DecodeCase(attention_of(decoder), [1], [1])
    case.plan()
    (report,) = (one for one in decoder.reports(case.config) if one.verdict == "chosen")
    if case.runs_fp8_products():
        assert report.error_bound == oracle.FP8_PRODUCTS_ERROR
        assert report.reason.endswith("it runs FP8 products")
    else:
        assert report.error_bound == oracle.PROMISED_ERROR
        assert report.reason.endswith("it stays exact with fp8_products")
