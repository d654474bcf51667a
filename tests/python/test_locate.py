"""Each token is cached in its own request's pages, or nowhere."""

import functools
import itertools
import random

import pytest
import torch

import latentia as lt
from mla_models import Oracle, small_config

PAGE = 4
CONFIG = lt.Config(
    heads=1, softmax_scale=1, page_size=PAGE, max_batch=300, max_tokens=8, max_context=100
)


@pytest.fixture(scope="module")
def attention(device):
    return lt.Attention(CONFIG, device)


def locate(attention, q_indptr, kv_lens, table, tokens, **options):
    """Each token's request, position and slot."""
    int32 = functools.partial(torch.tensor, dtype=torch.int32, device=attention.device)
    requests, positions = int32([[99] * tokens] * 2)
    slots, batch = positions.long(), (int32(q_indptr), int32(kv_lens), int32(table))
    attention.locate(*batch, positions, slots, requests=requests, **options)
    return list(zip(requests.tolist(), positions.tolist(), slots.tolist(), strict=True))


NOWHERE = (-1, 0, -1)


@pytest.mark.parametrize(("rank", "ranks", "interleave"), [(0, 1, 1), (1, 3, 1), (2, 3, 5)])
@pytest.mark.parametrize("batch", [1, 7, 300])
def test_ragged_batches(attention, batch, rank, ranks, interleave):
    draw = random.Random(batch)
    q_lens = [draw.choice([0, 1, 1, 9]) for _ in range(batch)]
    kv_lens = [draw.randint(q_len, 40) for q_len in q_lens]
    table = [[draw.randrange(2**31) for _ in range(10)] for _ in q_lens]
    expected = []
    for request, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True)):
        held = [key for key in range(kv_len) if key // interleave % ranks == rank]
        slots = [page * PAGE + row for page in table[request] for row in range(PAGE)]
        slot_of = dict(zip(held, slots, strict=False))
        expected += [(request, key, slot_of.get(key, -1)) for key in range(kv_len - q_len, kv_len)]
    q_indptr = [0, *itertools.accumulate(q_lens)]
    share = {"rank": rank, "ranks": ranks, "interleave": interleave}
    found = locate(attention, q_indptr, kv_lens, table, len(expected) + 2, **share)
    assert found == [*expected, NOWHERE, NOWHERE]
    attention.check()


def test_a_position_in_a_tree_is_its_depth(attention):
    words = [0b0001, 0b0011, 0b0101, 0b1101] + [0] * 65  # The long request is a chain.
    tree_mask = torch.tensor(words, device=attention.device)
    found = locate(attention, [0, 4, 69], [9, 65], [range(17)] * 2, 69, tree_mask=tree_mask)
    assert found[:4] == [(0, 5, 5), (0, 6, 6), (0, 6, 7), (0, 7, 8)]
    assert found[4:] == [(1, key, key) for key in range(65)]


@pytest.mark.parametrize(
    ("q_indptr", "kv_lens", "owners", "fault"),
    [
        ([2, 3], [10], [-1, -1, 0], None),
        ([0, 3], [2], [-1, 0, 0], None),
        ([0, 2, -1, 4, 6], [10] * 4, [0, 0, -1, -1, 3, 3], "request 1 ends at row -1"),
        ([0, 6, 2, 3, 4, 5, 6], [10] * 6, [-1, -1, 2, 3, 4, 5], "request 1 ends at row 2"),
        ([0, 3, 2, 6], [10] * 3, [0, 0, 0, -1, -1, -1], "request 1 ends at row 2"),
        ([0, 1, 9], [10] * 2, [0, -1, -1], "request 1 ends at row 9"),
        ([0, 2, 3], [13, 10], [-1, -1, 1], "request 0 has a length of 13"),
        ([0, 2, 3], [10, -(2**31)], [0, 0, -1], "request 1 has a length of -2147483648"),
    ],
)
def test_bad_metadata_sends_no_token_to_another_request(
    attention, q_indptr, kv_lens, owners, fault
):
    table = [range(3 * request, 3 * request + 3) for request in range(len(kv_lens))]
    found = locate(attention, q_indptr, kv_lens, table, len(owners))
    for token, (owner, place) in enumerate(zip(owners, found, strict=True)):
        key = kv_lens[owner] - q_indptr[owner + 1] + token
        assert place == (NOWHERE if owner < 0 else (owner, key, 12 * owner + key))
    if fault is None:
        return attention.check()
    with pytest.raises(lt.Error, match=fault):
        attention.check()


def test_a_negative_page_gives_no_slot(attention):
    assert locate(attention, [0, 2], [5], [[7, -3]], 2) == [(0, 3, 31), (0, 4, -1)]
    with pytest.raises(lt.Error, match="request 0 has page -3"):
        attention.check()


@pytest.mark.parametrize(
    ("q_indptr", "written"),
    [([2, 3], [[0, 9]]), ([0, 2, -1, 4, 6], [[0, 8], [0, 9], [3, 8], [3, 9]])],
)
def test_a_layer_caches_only_the_tokens_of_good_requests(device, q_indptr, written):
    oracle = Oracle(small_config("deepseek_v3", heads=2), device.type)
    layer, batch = oracle.layer(torch.bfloat16), len(q_indptr) - 1
    cache = layer.step.attention.new_cache(batch)
    int32 = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    table = int32(range(batch))[:, None]
    layer.step.plan_decode(int32(q_indptr), int32([10] * batch), table, tokens=q_indptr[-1])
    layer(oracle.hidden(q_indptr[-1]).bfloat16(), cache)
    assert cache.any(2).nonzero().tolist() == written
