"""With batch_invariant, a request has the same bits wherever and however it runs."""

import pytest
import torch

from . import oracle
from .cases import DecodeCase, PrefillCase, SparseCase
from .harness import assert_same_bits, captured

LIMITS = {"batch_invariant": True, "max_batch": 257, "max_tokens": 4096}


def placements(target):
    """Batch sizes, positions, and whether to run in a graph."""
    for requests in target.size([3, 64, 257], [3, 9]):
        for position in (0, requests // 2, requests - 1):
            yield requests, position, position == requests // 2


def rows_of(case, position, in_graph):
    case.poison_outputs()
    (captured(case.launch, case.device) if in_graph else case.launch)()
    rows = oracle.row_ranges(case.q_indptr)[position]
    return case.out[rows], case.lse[rows]


@pytest.mark.parametrize(
    ("queries", "cache_format", "page_size"),
    [(1, "native", 64), (5, "native", 3), (2, "fp8", 16), (3, "fp8_block", 64)],
)
def test_decode(decoder, queries, cache_format, page_size):
    attention = decoder.attention(
        heads=decoder.size(16, 2), cache_format=cache_format, page_size=page_size, **LIMITS
    )
    tree = queries > 2
    alone = DecodeCase(attention, [queries], [decoder.size(5000, 1100)], tree=tree)
    expected = alone.verify()
    pages = alone.block_table.shape[1]
    for requests, position, in_graph in placements(decoder):
        q_lens = [1 + n % 3 for n in range(requests)]
        kv_lens = [n * 37 % decoder.size(1000, 90) for n in range(requests)]
        q_lens[position], kv_lens[position] = queries, 0
        case = DecodeCase(
            attention, q_lens, kv_lens, table_width=pages + requests, seed=requests, tree=tree
        )
        rows = oracle.row_ranges(case.q_indptr)[position]
        case.q_latent[rows], case.q_rope[rows] = alone.q_latent, alone.q_rope
        if tree:
            case.tree_mask[rows] = alone.tree_mask
        case.kv_lens[position] = alone.kv_lens[0]
        case.cache = torch.cat([case.cache, alone.cache.flip(0)])
        case.block_table[position, :pages] = len(case.cache) - 1 - alone.block_table[0]
        assert_same_bits(rows_of(case, position, in_graph), expected)
    attention.check()


def test_sparse(decoder):
    attention = decoder.attention(heads=decoder.size(16, 2), **LIMITS)
    tokens = decoder.size(300, 4)
    case = SparseCase(attention, tokens, decoder.size(2048, 1100), gaps=0.1)
    whole = case.run()
    for rows in (slice(0, 1), slice(tokens - 3, tokens), slice(1, tokens // 2)):
        part = attention.sparse(
            case.q_latent[rows], case.q_rope[rows], case.cache, case.indices[rows]
        )
        assert_same_bits(part, [tensor[rows] for tensor in whole])


@pytest.mark.parametrize("queries", [9, 140])
def test_prefill(prefiller, queries):
    attention = prefiller.attention(heads=prefiller.size(2, 1), **LIMITS)
    keys = prefiller.size(5000, 1100 if queries < 100 else 150)
    alone = PrefillCase(attention, [queries], [keys])
    expected = alone.verify()
    for requests, position, in_graph in placements(prefiller):
        q_lens = [n % 13 for n in range(requests)]
        kv_lens = [n * 37 % 190 for n in range(requests)]
        q_lens[position], kv_lens[position] = queries, keys
        case = PrefillCase(attention, q_lens, kv_lens, seed=requests)
        own = oracle.row_ranges(case.kv_indptr)[position]
        case.q[oracle.row_ranges(case.q_indptr)[position]] = alone.q
        case.k_nope[own], case.k_rope[own], case.v[own] = alone.k_nope, alone.k_rope, alone.v
        assert_same_bits(rows_of(case, position, in_graph), expected)
