"""Lengths, sinks, a second cache, the largest logit, and DeepSeek-V4's rows."""

import dataclasses

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import latentia as lt

from . import formats, oracle
from .cases import DecodeCase, SparseCase
from .formats import SPARSE_FORMATS
from .harness import (
    NAN,
    assert_same_bits,
    captured,
    int32,
    make_config,
    normal,
    poisoned,
    seeded,
    spaced_pages,
    spread_past_4_gib,
    transposed_view,
)

INF = float("inf")
V4 = {"latent_dim": 448, "rope_in_value": True}
ROWS = {
    "native": {},
    "fp8": {"cache_format": "fp8"},
    "fp8_block": {"cache_format": "fp8_block"},
    "v4 native": V4,
    "v4 fp8": V4 | {"cache_format": "fp8_v4"},
}
OPTIONS = ("lengths", "sinks", "extra", "max_logits")


def with_every_option(attention, tokens, top_k, extra_k, extra_page_size=2, **inputs):
    case = SparseCase(attention, tokens, top_k, gaps=0.1, **inputs)
    case.add_lengths()
    case.add_extra(extra_k, extra_page_size, gaps=0.1, cut=True)
    case.add_sinks()
    case.add_max_logits()
    return case


@pytest.mark.memcheck
@pytest.mark.parametrize("rows", ROWS)
def test_only_the_leading_indices_count(lister, rows):
    top_k = lister.size(700, 130)
    case = SparseCase(
        lister.attention(["lengths"], heads=lister.size(16, 2), **ROWS[rows]), 9, top_k
    )
    case.add_lengths([0, 1, 63, 64, 65, top_k, top_k + 1, 2**31 - 1, -(2**31)])
    _, lse = case.verify()
    assert lse[[0, -1]].isneginf().all()


@pytest.mark.parametrize("splits", [0, 3])
@pytest.mark.parametrize("rows", ["native", "v4 fp8"])
def test_a_sink_scales_the_output_and_leaves_the_lse(lister, rows, splits):
    attention = lister.attention(["sinks"], heads=7, force_splits=splits, **ROWS[rows])
    case = SparseCase(attention, 3, lister.size(1000, 70))
    case.indices[1] = -1
    plain, lse = case.verify()
    case.options["sinks"] = torch.tensor([-INF, INF, 0, 6, 9, -200, 200], device=case.device)
    case.run()
    exact = case.exact()
    case.assert_right((exact[0].float().double(), exact[1]))  # A share of exp(-200) is no float32.
    assert_same_bits([case.out[:, 0], case.lse], [plain[:, 0], lse])
    assert not case.out[:, 1].any()


@pytest.mark.memcheck
@pytest.mark.parametrize("rows", ROWS)
def test_one_softmax_spans_both_caches(lister, rows):
    attention = lister.attention(["extra", "lengths"], heads=lister.size(16, 2), **ROWS[rows])
    for top_k, extra_k, page_size in [
        (128, lister.size(512, 70), 2),
        (3, 5, 1),
        (0, 70, 64),
        (70, 0, 48),
    ]:
        case = SparseCase(attention, 4, top_k, gaps=0.1)
        case.add_extra(extra_k, page_size, gaps=0.1)
        case.verify()
    case = SparseCase(attention, 5, 128)
    case.add_lengths([0, 0, 128, 1, 65])
    case.add_extra(100, 64, lengths=[0, 100, 0, 1, 63])
    case.verify()


@pytest.mark.memcheck
def test_a_slot_outside_the_second_cache_is_skipped_and_reported(lister):
    case = SparseCase(lister.attention(["extra"], heads=3), 3, 200)
    case.add_extra(9, 2)
    cache, indices, _ = case.options["extra"]
    indices[1:, 4] = slot = 2 * len(cache)  # It would lie within the first cache.
    case.run()
    case.assert_right()
    with pytest.raises(lt.Error, match=f"token 1 has slot {slot} "):
        case.attention.check()


@pytest.mark.parametrize("splits", [0, 3])
@pytest.mark.parametrize("deviation", [0.05, 1.5, 30])
def test_the_largest_logit_meets_flash_mlas_tolerance(lister, deviation, splits):
    attention = lister.attention(["max_logits"], heads=lister.size(64, 3), force_splits=splits)
    case = SparseCase(attention, 3, lister.size(2048, 200), gaps=0.2, logit_deviation=deviation)
    case.indices[1] = -1
    plain = case.verify()
    case.max_logits = transposed_view(poisoned(*case.lse.shape, like=case.lse))
    assert_same_bits(case.verify(), plain)
    exact = oracle.sparse(case.config, *case.arguments())[2].float()
    torch.testing.assert_close(case.max_logits, exact, atol=1e-6, rtol=3e-5)


@pytest.mark.parametrize("splits", [0, 3])
def test_an_empty_row_can_have_flash_mlas_lse(lister, splits):
    attention = lister.attention(["empty_lse"], heads=3, force_splits=splits)
    case = SparseCase(attention, 3, 200)
    case.indices[1] = -1
    out, lse = case.verify()
    attention._native.use_positive_empty_lse()
    assert_same_bits(case.run(), (out, lse.masked_fill(lse.isneginf(), INF)))


@pytest.mark.parametrize("splits", [0, 3])
def test_an_empty_row_of_a_decode_can_have_flash_mlas_lse(decoder, splits):
    attention = decoder.attention(["empty_lse"], heads=3, force_splits=splits)
    case = DecodeCase(attention, [1, 3, 2], [0, 2, 300], padding=2)
    out, lse = case.verify()
    attention._native.use_positive_empty_lse()
    assert_same_bits(case.run(), (out, lse.masked_fill(lse.isneginf(), INF)))


@pytest.mark.parametrize("rows", ["v4 native", "v4 fp8"])
@pytest.mark.parametrize("heads", [1, 8, 20, 64, 128])
def test_v4_at_any_head_count_in_decodes_and_prompts(lister, heads, rows):
    attention = lister.attention(OPTIONS, heads=heads, max_tokens=600, **ROWS[rows])
    for tokens in lister.size([1, 5, 600], [2]):
        with_every_option(attention, tokens, *lister.size((128, 512), (5, 9))).verify()


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [1, 2, 64])
def test_v4_pages_have_any_stride(lister, page_size):
    attention = lister.attention(OPTIONS, heads=3, page_size=page_size, **ROWS["v4 fp8"])
    case = with_every_option(attention, 3, 70, 30)
    packed = case.verify()
    extra_cache, *extra_list = case.options["extra"]
    # The engines pad a page to a multiple of 576 bytes.
    case.cache = spaced_pages(case.cache, -page_size * 584 % 576)
    case.options["extra"] = spaced_pages(extra_cache, -2 * 584 % 576), *extra_list
    assert_same_bits(case.run(), packed)


def test_a_second_cache_past_4_gib(lister):
    case = with_every_option(lister.attention(OPTIONS, heads=2, **V4), 2, 9, 70)
    packed = case.verify()
    cache, *extra_list = case.options["extra"]
    case.options["extra"] = *spread_past_4_gib(cache), *extra_list
    assert_same_bits(case.run(), packed)


@pytest.mark.parametrize("rows", ["fp8_block", "v4 native", "v4 fp8"])
def test_a_token_has_the_same_bits_in_any_batch(lister, rows):
    tokens = lister.size(257, 5)
    fields = {"heads": lister.size(16, 2), "max_tokens": tokens, "batch_invariant": True}
    attention = lister.attention(OPTIONS, **fields, **ROWS[rows])
    case = with_every_option(attention, tokens, 128, lister.size(1024, 70))
    together = case.verify()
    cache, indices, lengths = case.options["extra"]
    for own in (slice(0, 1), slice(2, 5), slice(tokens - 1, tokens)):
        queries = case.q_latent[own], case.q_rope[own]
        options = case.options | {
            "lengths": case.options["lengths"][own],
            "extra": (cache, indices[own], lengths[own]),
        }
        alone = attention.sparse(*queries, case.cache, case.indices[own], **options)
        assert_same_bits(alone, [part[own] for part in together])


def test_a_graph_follows_lengths_and_sinks_that_change_in_place(lister):
    attention = lister.attention(OPTIONS, heads=3, **ROWS["v4 fp8"])
    top_k = lister.size(1024, 70)
    case = SparseCase(attention, 3, 128)
    case.add_lengths([128] * 3)
    case.add_extra(top_k, 64, lengths=[top_k] * 3)
    case.add_sinks()
    replay = captured(case.launch, case.device)
    for window, extra in [
        ([1, 128, 0], [0, top_k, 0]),
        ([0, 0, 70], [top_k, 1, 65]),
        ([128] * 3, [top_k] * 3),
    ]:
        case.options["lengths"].copy_(int32(window, "cpu"))
        case.options["extra"][2].copy_(int32(extra, "cpu"))
        case.options["sinks"].sub_(1)
        case.poison_outputs()
        replay()
        case.assert_right()


@settings(max_examples=20, phases=[Phase.generate])
@given(data=st.data())
def test_random_options(lister, data):
    fields = ROWS[data.draw(st.sampled_from(list(ROWS)))] | {
        "heads": data.draw(st.integers(1, lister.size(140, 5))),
        "dtype": data.draw(st.sampled_from([torch.bfloat16, torch.float16])),
        "page_size": data.draw(st.sampled_from([1, 2, 7, 64, 256])),
        "force_splits": data.draw(st.sampled_from([0, 0, 1, 3])),
        "batch_invariant": data.draw(st.booleans()),
    }
    if lister.refusal(make_config(**fields)):
        fields |= {"cache_format": "native", "dtype": torch.bfloat16}
    assume(lister.refusal(make_config(**fields)) is None)
    options = data.draw(st.sets(st.sampled_from(OPTIONS)))
    options -= set(lister.lacks(make_config(**fields), options))
    top_k = st.integers(0, lister.size(2500, 150))
    case = SparseCase(
        lister.attention(**fields),
        data.draw(st.integers(1, lister.size(200, 3))),
        data.draw(top_k),
        gaps=data.draw(st.sampled_from([0, 0.2, 0.99])),
        logit_deviation=data.draw(
            st.sampled_from([0.1, 1.5, 20] if "sinks" not in options else [0.1, 1.5])
        ),
        seed=data.draw(st.integers(0, 1000)),
    )
    if "lengths" in options:
        case.add_lengths()
    if "extra" in options:
        page_size = data.draw(st.sampled_from([1, 2, 48, 64]))
        case.add_extra(data.draw(top_k), page_size, gaps=0.1, cut="lengths" in options)
    if "sinks" in options:
        case.add_sinks()
    if "max_logits" in options:
        case.add_max_logits()
    case.verify()


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("rows", ROWS)
def test_every_option_is_served(device, rows, batch_invariant):
    """The other tests skip what a kernel refuses; this one does not."""
    config = make_config(heads=4, batch_invariant=batch_invariant, **ROWS[rows])
    with_every_option(lt.Attention(config, device), 3, 70, 40).verify()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("cache_format", SPARSE_FORMATS)
def test_the_cpu_takes_the_options_at_any_size(backend, cache_format):
    sizes = {"heads": 3, "latent_dim": 70, "rope_dim": 7, "dtype": torch.float32, "page_size": 3}
    attention = lt.Attention(
        make_config(**sizes, cache_format=cache_format), "cpu", backend=backend
    )
    DecodeCase(attention, [1, 2], [70, 9]).verify()
    config = dataclasses.replace(attention.config, rope_in_value=True)
    with_every_option(lt.Attention(config, "cpu", backend=backend), 3, 70, 40).verify()


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "fields",
    [
        ROWS["v4 fp8"],
        ROWS["v4 fp8"] | {"page_size": 2},
        ROWS["v4 fp8"] | {"page_size": 1},
        {"cache_format": "fp8_block", "power_of_two_scales": True},
    ],
    ids=["v4", "v4 in pages of 2", "v4 in pages of 1", "power_of_two_scales"],
)
def test_the_engines_bytes_are_written_gathered_and_moved(ops, fields, dtype):
    attention = lt.Attention(
        config := make_config(dtype=dtype, **fields), ops.device, backend=ops.name
    )
    pages, parts = 128 // config.page_size, [config.latent_dim, config.rope_dim]
    magnitudes = torch.logspace(-6, 3, 70, device=ops.device)[:, None].to(dtype)
    values = normal(seeded(ops.device), 70, sum(parts), dtype=dtype) * magnitudes
    values[3], values[4], values[5], values[60, 64:128] = 0, 448, 450, 1e-3
    table = torch.arange(pages, dtype=torch.int32, device=ops.device).flip(0)[None]
    slots = (
        table.T * config.page_size + torch.arange(config.page_size, device=ops.device)
    ).flatten()

    rows = torch.full_like(attention.new_cache(pages), 1)
    cache = spaced_pages(rows, 48)
    attention.append(cache, *values.split(parts, 1), slots[:70])
    rows.flatten(0, 1)[slots[:70]] = stored = formats.encode(config, values)
    assert torch.equal(cache, formats.to_pages(config, rows))

    gathered = torch.full_like(values, NAN)
    starts = int32([0], ops.device)
    attention.gather(cache, table, starts, int32([0, 70], ops.device), *gathered.split(parts, 1))
    assert torch.equal(gathered, formats.real_values(config, stored).float().to(dtype))

    attention.keep_accepted(cache, table, starts + 62, torch.tensor([0b101010], device=ops.device))
    rows.flatten(0, 1)[slots[62:65]] = stored[[63, 65, 67]]
    attention.check()
    assert torch.equal(cache, formats.to_pages(config, rows))
    assert (cache._base[:, -48:] == formats.NAN_BYTE).all()
