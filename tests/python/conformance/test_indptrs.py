"""Every back end gives the rows of a bad indptr to the requests that docs/attention.md names."""

import itertools
import random

import pytest
import torch

import latentia as lt

from . import oracle
from .cases import DecodeCase, PrefillCase
from .harness import assert_same_bits, int32, poisoned

pytestmark = pytest.mark.memcheck


def owned_rows(indptr, rows):
    """The (request, begin, end) of each request that gets rows, by the documented rule."""
    ranges, claimed, owned = list(itertools.pairwise(indptr)), 0, []
    for request, (begin, end) in enumerate(ranges):
        later = ranges[request + 2 : request + 3]
        overshoots = begin < indptr[-1] and any(begin <= a <= b < end for a, b in later)
        if 0 <= begin <= end <= rows and not overshoots:
            if max(begin, claimed) < end:
                owned.append((request, max(begin, claimed), end))
            claimed = max(claimed, end)
    return owned


def bad_indptrs(rows, requests):
    """One wrong entry in and between the windows of 32 that a warp reads, and then many."""
    draw = random.Random(0)
    right = [0, *sorted(draw.choices(range(rows), k=requests - 1)), rows]
    for entry, value in [(1, rows), (31, rows), (32, rows - 1), (33, 0), (32, -1), (9, rows + 1)]:
        yield [*right[:entry], value, *right[entry + 1 :]]
    for _ in range(3):
        yield [draw.randint(-1, rows + 1) if draw.random() < 0.2 else row for row in right]


def first_invalid(indptr, rows):
    ranges = enumerate(itertools.pairwise(indptr))
    return next(request for request, (a, b) in ranges if not 0 <= a <= b <= rows)


def assert_follows_the_rule(case, indptr, exact_of):
    """`exact_of(request, q_indptr)` is the oracle's result for that request alone."""
    case.q_indptr = int32(indptr, case.device)
    got = case.run()
    with pytest.raises(lt.Error, match=rf"request {first_invalid(indptr, case.tokens)} .*q_indptr"):
        case.attention.check()
    out, lse = oracle.empty_result(*case.out.shape, case.device)
    for request, begin, end in owned_rows(indptr, case.tokens):
        own_out, own_lse = exact_of(request, int32([begin, end], case.device))
        out[begin:end], lse[begin:end] = own_out[begin:end], own_lse[begin:end]
    oracle.assert_right(got, (out, lse), int32([0, case.tokens], "cpu"))


def steps(target):
    """(tokens, kv_lens, indptrs). On a GPU the second has several tiles of queries."""
    yield (
        6,
        [70, 9, 20, 130, 5, 64],
        [[0, 6, 2, 3, 4, 5, 6], [0, 3, 2, 4, 4, 5, 6], [0, 2, *[0] * 5]],
    )
    tokens = target.size(400, 50)
    yield tokens, [10 + request for request in range(40)], bad_indptrs(tokens, 40)


def test_the_rule_serves_the_requests_after_an_entry_that_is_too_large():
    assert owned_rows([0, 6, 2, 3, 4, 5, 6], 6) == [(2, 2, 3), (3, 3, 4), (4, 4, 5), (5, 5, 6)]


def test_decode_follows_the_rule(decoder):
    for tokens, kv_lens, indptrs in steps(decoder):
        attention = decoder.attention(heads=2, max_tokens=tokens)
        case = DecodeCase(attention, [tokens] + [0] * (len(kv_lens) - 1), kv_lens)

        def exact_of(request, q_indptr, case=case):
            own = slice(request, request + 1)
            step = (q_indptr, case.kv_lens[own], case.block_table[own], True, None, None)
            return oracle.decode(case.config, case.q_latent, case.q_rope, case.cache, *step)

        for indptr in indptrs:
            assert_follows_the_rule(case, indptr, exact_of)


def test_prefill_follows_the_rule(prefiller):
    for tokens, kv_lens, indptrs in steps(prefiller):
        attention = prefiller.attention(heads=2, max_tokens=tokens)
        case = PrefillCase(attention, [tokens] + [0] * (len(kv_lens) - 1), kv_lens)

        def exact_of(request, q_indptr, case=case):
            step = (q_indptr, case.kv_indptr[request : request + 2], True)
            return oracle.prefill(case.config, case.q, case.k_nope, case.k_rope, case.v, *step)

        for indptr in indptrs:
            assert_follows_the_rule(case, indptr, exact_of)


def test_gather_follows_the_rule(ops):
    rows, requests = 64, 40
    case = DecodeCase(ops.attention(), [0] * requests, [rows] * requests)
    keys, starts = case.cache[case.block_table[:, 0]], int32([0] * requests, case.device)
    for indptr in bad_indptrs(rows, requests):
        got = poisoned(rows, 576, like=case.cache)
        kv_indptr = int32(indptr, case.device)
        case.attention.gather(case.cache, case.block_table, starts, kv_indptr, *got.split(512, 1))
        with pytest.raises(lt.Error, match=rf"request {first_invalid(indptr, rows)} .*kv_indptr"):
            case.attention.check()
        expected = torch.zeros_like(got)
        for request, begin, end in owned_rows(indptr, rows):
            expected[begin:end] = keys[request, begin - indptr[request] : end - indptr[request]]
        assert_same_bits([got], [expected])
