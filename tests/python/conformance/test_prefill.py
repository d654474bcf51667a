"""Prefill is right at every shape, and keeps the same promises as decode."""

import contextlib
import itertools

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import latentia as lt

from . import oracle
from .busy_gpu import half_the_gpu_held
from .cases import DecodeCase, PrefillCase
from .harness import (
    assert_same_bits,
    captured,
    count_differences,
    int32,
    make_config,
    padded_view,
    poisoned,
    spread_past_4_gib,
    transposed_view,
)

HEAD_SIZES = {
    "192/128": {"nope_dim": 128, "rope_dim": 64, "value_dim": 128},
    "256/256": {"nope_dim": 192, "rope_dim": 64, "value_dim": 256},
    "128/128": {"nope_dim": 64, "rope_dim": 64, "value_dim": 128, "latent_dim": 256},
    "96/64": {"nope_dim": 64, "rope_dim": 32, "value_dim": 64, "latent_dim": 256},
}


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.memcheck), torch.float16], ids=str
)
@pytest.mark.parametrize("sizes", HEAD_SIZES)
def test_a_ragged_batch(prefiller, sizes, dtype, causal):
    attention = prefiller.attention(
        heads=prefiller.size(5, 2), dtype=dtype, max_tokens=1024, **HEAD_SIZES[sizes]
    )
    long = prefiller.size(300, 70)
    q_lens, kv_lens = [1, 0, long, 40, 3, 65], [70, 9, long + 31, 25, 0, 65]
    PrefillCase(attention, q_lens, kv_lens, causal=causal, padding=3).verify()


def test_no_rotary_part(prefiller):
    attention = prefiller.attention(heads=3, rope_dim=0)
    PrefillCase(attention, [70, 2], [90, 140]).verify()


def test_float32_and_odd_sizes(prefiller):
    sizes = {"nope_dim": 21, "rope_dim": 6, "value_dim": 35}
    attention = prefiller.attention(heads=3, dtype=torch.float32, **sizes)
    PrefillCase(attention, [70, 2], [90, 140]).verify()


@pytest.mark.parametrize("heads", [1, 5, 12, 20, 40, 96, 128, 256])
def test_head_counts(prefiller, heads):
    q_lens, kv_lens = prefiller.size(([1, 3, 200], [300, 3, 257]), ([1, 3], [40, 5]))
    PrefillCase(prefiller.attention(heads=heads), q_lens, kv_lens).verify()


def test_queries_up_to_the_step_limit(prefiller):
    limit = prefiller.size(8192, 260)
    attention = prefiller.attention(heads=prefiller.size(4, 1), max_tokens=limit)
    PrefillCase(attention, [limit], [limit]).verify()


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
def test_few_queries_over_a_long_context(prefiller, causal):
    attention = prefiller.attention(heads=prefiller.size(8, 1))
    long = prefiller.size(65536, 2000)
    PrefillCase(attention, [16], [long], causal=causal).verify()
    PrefillCase(attention, [1, 7, 2], [0, long // 3, 5], causal=causal, padding=1).verify()


def test_the_largest_batch(prefiller):
    requests = prefiller.size(1100, 70)
    attention = prefiller.attention(heads=2, max_batch=requests, max_tokens=2 * requests)
    q_lens, kv_lens = [n % 4 for n in range(requests)], [n % 67 for n in range(requests)]
    PrefillCase(attention, q_lens, kv_lens).verify()


@pytest.mark.parametrize("heads", [8, 16, 64])
def test_large_logits_give_the_same_right_bits(prefiller, heads):
    attention = prefiller.attention(heads=heads, max_tokens=1000)
    queries = prefiller.size([1, 127, 129, 1000], [1, 17])
    for q_len, cached in itertools.product(queries, [0, 1, prefiller.size(4097, 130)]):
        case = PrefillCase(attention, [q_len], [q_len + cached], logit_deviation=30)
        first = case.verify()
        runs = range(prefiller.size(200, 1))
        assert sum(count_differences(case.run(), first) for _ in runs) == 0


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "padding"),
    [([], [], 0), ([], [], 3), ([0, 0], [5, 70], 0), ([4], [0], 0)],
    ids=["no requests", "only padding", "no queries", "no keys"],
)
def test_zero_sizes(prefiller, q_lens, kv_lens, padding):
    PrefillCase(prefiller.attention(), q_lens, kv_lens, padding=padding).verify()


def test_nan_in_one_request_stays_there(prefiller):
    case = PrefillCase(prefiller.attention(heads=3), [5, 2, 70], [13, 20, 75])
    clean = case.verify()
    case.poison_keys(slice(13, 33))
    case.q[5:7] = float("nan")
    others = [*range(5), *range(7, 77)]
    assert_same_bits([part[others] for part in case.run()], [part[others] for part in clean])


@pytest.mark.memcheck
def test_every_tensor_has_its_own_strides(prefiller):
    case = PrefillCase(prefiller.attention(heads=3), [70, 2], [90, 140], padding=1)
    packed = case.verify()
    projected = torch.cat([case.k_nope, case.v], -1)
    case.k_nope, case.v = projected[..., :128], projected[..., 128:]
    case.k_rope = padded_view(case.k_rope, 512)
    case.q = transposed_view(case.q)
    case.lse = transposed_view(case.lse)
    case.out = padded_view(case.out, 40)
    assert_same_bits(case.run(), packed)
    assert case.out._base[..., :40].isnan().all()

    case.k_nope, case.out = transposed_view(case.k_nope), transposed_view(case.out)
    case.q = padded_view(case.q, 8)
    case.lse = poisoned(*case.lse.shape, 3, like=case.lse)[..., 1]
    assert_same_bits(case.run(), packed)
    assert case.lse._base[..., ::2].isnan().all()


def test_keys_shared_by_the_heads_are_read_through_their_zero_stride(prefiller):
    case = PrefillCase(prefiller.attention(heads=3), [20, 2], [30, 70])
    case.k_nope = case.k_nope[:, :1].expand_as(case.k_nope)
    case.v = case.v[:, :1].expand_as(case.v)
    case.verify()


def test_offsets_past_4_gib(prefiller):
    case = PrefillCase(prefiller.attention(heads=2), [4, 5], [13, 20])
    packed = case.verify()
    case.k_nope, case.k_rope, case.v, case.q, case.out = spread_past_4_gib(
        case.k_nope, case.k_rope, case.v, case.q, case.out
    )
    assert_same_bits(case.run(), packed)


def test_a_graph_follows_lengths_that_change_in_place(prefiller):
    keys = prefiller.size(3000, 200)
    case = PrefillCase(prefiller.attention(heads=3), [50, 50, 50], [keys, 0, 0])
    replay = captured(case.launch, case.device)
    for q_indptr, kv_indptr in [
        ([0, 5, 75, 150], [0, 5, 90, keys]),
        ([0, 1, 2, 2], [0, keys - 1, keys, keys]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([0, 150, 150, 150], [0, 150, 150, 150]),
    ]:
        case.q_indptr.copy_(int32(q_indptr, case.device))
        case.kv_indptr.copy_(int32(kv_indptr, case.device))
        case.poison_outputs()
        replay()
        case.assert_right()
    case.attention.check()


def test_the_first_prefill_needs_nothing_that_decode_did_not_reserve(prefiller):
    attention = prefiller.attention(heads=prefiller.size(16, 2))
    decode = DecodeCase(attention, [1, 1], [prefiller.size(4000, 70), 9])
    decode.verify()
    replay_decode = captured(decode.decode, decode.device)
    prefill = PrefillCase(attention, [17], [17 + prefiller.size(4096, 300)])
    captured(prefill.launch, prefill.device)()
    prefill.assert_right()
    decode.poison_outputs()
    replay_decode()  # The prefill has left the plan alone.
    decode.assert_right()


def test_long_prefills_finish_on_a_busy_gpu(prefiller):
    long = prefiller.size(4096, 100)
    attention = prefiller.attention(heads=prefiller.size(16, 2), max_tokens=long)
    for q_len, kv_len in [(long, long), (17, 4 * long)]:
        case = PrefillCase(attention, [q_len], [kv_len])
        first = case.verify()
        case.poison_outputs()
        with prefiller.size(half_the_gpu_held, contextlib.nullcontext)():
            for _ in range(3):
                case.launch()
        assert_same_bits((case.out, case.lse), first)


def test_chunks_of_context_merge_to_the_whole(prefiller):
    """The short requests have no keys in the later chunks."""
    attention = prefiller.attention(heads=prefiller.size(16, 4))
    contexts, queries, chunk = [0, 5, 300], 7, 128
    whole = PrefillCase(attention, [queries] * 3, [n + queries for n in contexts])
    keys = [torch.arange(rows.start, rows.stop) for rows in oracle.row_ranges(whole.kv_indptr)]

    def attend_to(pieces, causal):
        part = PrefillCase(attention, [queries] * 3, [len(p) for p in pieces], causal=causal)
        rows = torch.cat(pieces).to(whole.device)
        part.q = whole.q
        part.k_nope, part.k_rope, part.v = whole.k_nope[rows], whole.k_rope[rows], whole.v[rows]
        return part.run()

    result = attend_to([own[-queries:] for own in keys], causal=True)
    for start in range(0, max(contexts), chunk):
        pieces = [own[:-queries][start : start + chunk] for own in keys]
        result = lt.merge(*result, *attend_to(pieces, causal=False))
    oracle.assert_right(result, whole.exact(), whole.q_indptr)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("name", "values", "culprit", "unspecified"),
    [
        ("q_indptr", [0, 3, 2, 6], 1, [2]),
        ("q_indptr", [0, 2, 4, 0], 2, [4, 5]),
        ("q_indptr", [0, 2, 4, 2**31 - 1], 2, [4, 5]),
        ("q_indptr", [-5, 2, 4, 6], 0, [0, 1]),
        ("kv_indptr", [0, 70, 60, 400], 1, [2, 3]),
        ("kv_indptr", [0, 70, 270, 401], 2, [4, 5]),
        ("kv_indptr", [-(2**31), 70, 270, 400], 0, [0, 1]),
    ],
    ids=str,
)
def test_a_bad_indptr(prefiller, name, values, culprit, unspecified):
    case = PrefillCase(prefiller.attention(heads=4), [2, 2, 2], [70, 200, 130])
    good = getattr(case, name)
    setattr(case, name, int32(values, case.device))
    result = case.run()
    with pytest.raises(lt.Error, match=rf"request {culprit}\b.* {name}"):
        case.attention.check()
    getattr(case, name).clamp_(0, int(good[-1]))
    oracle.assert_right(result, case.exact(), case.q_indptr, unspecified)
    setattr(case, name, good)
    case.verify()


@pytest.mark.memcheck
def test_rows_between_good_requests_are_written(prefiller):
    case = PrefillCase(prefiller.attention(heads=4), [2, 1, 1, 2], [70, 9, 9, 130])
    case.q_indptr[2] = -1
    case.run()
    with pytest.raises(lt.Error, match=r"request 1\b"):
        case.attention.check()
    case.q_indptr[2] = 3
    case.assert_right(unspecified=[2, 3])


@settings(max_examples=25, phases=[Phase.generate])
@given(data=st.data())
def test_random_batches(prefiller, data):
    fields = HEAD_SIZES[data.draw(st.sampled_from(list(HEAD_SIZES)))] | {
        "heads": data.draw(st.integers(1, prefiller.size(40, 3))),
        "dtype": data.draw(st.sampled_from([torch.bfloat16, torch.float16])),
        "batch_invariant": data.draw(st.booleans()),
        "max_tokens": 5000,
    }
    assume(prefiller.refusal(make_config(**fields)) is None)
    request = st.tuples(
        st.integers(0, prefiller.size(600, 70)), st.integers(0, prefiller.size(3000, 150))
    )
    requests = data.draw(st.lists(request, min_size=1, max_size=prefiller.size(8, 3)))
    PrefillCase(
        prefiller.attention(**fields),
        *zip(*requests, strict=True),
        causal=data.draw(st.booleans()),
        padding=data.draw(st.integers(0, 3)),
        logit_deviation=data.draw(st.sampled_from([0.1, 1.5, 20])),
        seed=data.draw(st.integers(0, 1000)),
    ).verify()
