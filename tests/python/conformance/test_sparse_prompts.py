"""Sparse attention over prompts with few heads, where Hopper unites neighbouring tokens' lists.

It does so from 512 tokens on, with a 16-bit cache and up to 32 heads.
"""

import pytest
import torch

import latentia as lt

from . import support
from .cases import SparseCase
from .harness import (
    NAN,
    Target,
    assert_same_bits,
    captured,
    count_differences,
    int32,
    padded_view,
    transposed_view,
)
from .test_sparse_options import V4


@pytest.fixture
def target(device):
    return Target("auto", "sparse", device.type)


class PromptCase(SparseCase):
    """As from an indexer: a list names no key twice, and shares half of them with its neighbour."""

    def random_list(self, top_k, page_size, gaps=0.0, unused=NAN):
        slots = (2 * top_k // page_size + 3) * page_size
        indices = torch.rand(self.tokens, 2 * top_k, generator=self.draws).argsort()[:, :top_k] + 1
        indices[torch.rand(self.tokens, top_k, generator=self.draws) < gaps] = -1
        is_unused = torch.ones(slots, dtype=torch.bool)
        is_unused[indices[indices >= 0]] = False
        cache = self.random_cache(is_unused.view(-1, page_size), unused)
        return cache, int32(indices.contiguous(), self.device)


def prompt(target, fields, top_k, tokens=515, **inputs):
    """On the CPU it has the last few tokens and keys only."""
    attention = target.attention(max_tokens=tokens, **fields)
    if support.chip_of(target.device) == support.HOPPER and not attention.config.batch_invariant:
        assert attention.sparse_kernel in ("hopper_decode_16", "hopper_decode_32")
    tokens, top_k = target.size((tokens, top_k), (16 + tokens % 8, min(top_k, 20)))
    return PromptCase(attention, tokens, top_k, **inputs)


@pytest.mark.parametrize("heads", [1, 5, 8, 12, 16, 20, 32])
def test_any_head_count_and_a_last_group_of_any_size(target, heads):
    for tokens, top_k in [(512, 128), (513, 1), (517, 333), (519, 63)]:
        prompt(target, {"heads": heads}, top_k, tokens, gaps=0.1).verify()


@pytest.mark.parametrize(("heads", "top_k"), [(8, 2048), (8, 2049), (20, 2048), (32, 4100)])
def test_more_entries_than_the_scratch_holds_at_once(target, heads, top_k):
    case = prompt(target, {"heads": heads}, top_k, 2257)
    case.add_lengths()
    case.add_max_logits()
    case.verify()


@pytest.mark.parametrize(
    "fields",
    [{"dtype": torch.float16}, {"rope_dim": 0}, {"page_size": 1}, {"force_splits": 3}, V4],
    ids=["float16", "no rotary part", "pages of 1", "forced splits", "v4"],
)
def test_other_rows(target, fields):
    prompt(target, {"heads": 16} | fields, 300, gaps=0.1).verify()


@pytest.mark.parametrize("heads", [8, 20])
def test_a_neighbours_key_changes_nothing_however_large_its_logit(target, heads):
    case = prompt(target, {"heads": heads}, 200, logit_deviation=30)
    case.add_max_logits()
    case.verify()


@pytest.mark.parametrize("heads", [pytest.param(8, marks=pytest.mark.memcheck), 32])
def test_a_slot_counts_as_often_as_one_token_lists_it(target, heads):
    case = prompt(target, {"heads": heads}, 70, logit_deviation=0.3)
    case.indices[1, 5] = case.indices[1, 2]
    case.indices[9] = case.indices[9, 0].item()
    case.indices[-1, -1] = case.indices[-1, 0]
    case.indices[10:14] = case.indices[14]  # Equal lists of different tokens repeat nothing.
    case.verify()


@pytest.mark.memcheck
def test_negative_slots_are_skipped_and_those_outside_the_cache_are_reported(target):
    case = prompt(target, {"heads": 8}, 70)
    case.indices[:8] = case.indices[-1] = -1
    case.indices[9, 1:] = -(2**31)
    case.indices[10, ::2] = -7
    _, lse = case.verify()
    assert lse[:8].isneginf().all()
    token = case.tokens - 3
    for slot in (len(case.cache) * 64, 2**31 - 1):
        case.indices[token:-1, 7] = slot
        case.run()
        case.assert_right()
        with pytest.raises(lt.Error, match=f"token {token} has slot {slot}"):
            case.attention.check()


@pytest.mark.parametrize(
    "fields",
    [
        {"heads": 16},
        pytest.param({"heads": 8} | V4, marks=pytest.mark.memcheck),
        {"heads": 32} | V4,
    ],
    ids=["v3", "v4", "v4 with 32 heads"],
)
def test_every_option_with_equal_slots_in_both_caches(target, fields):
    case = prompt(target, fields, 64, gaps=0.1)
    case.add_lengths([[0, 1, 63, 64, 65, 2**31 - 1, -1][n % 7] for n in range(case.tokens)])
    case.add_extra(target.size(70, 9), 2, gaps=0.1, cut=True)
    case.add_sinks()
    case.add_max_logits()
    packed = case.verify()
    case.q_latent, case.q_rope = transposed_view(case.q_latent), padded_view(case.q_rope, 24)
    case.out, case.lse = padded_view(case.out, 40), transposed_view(case.lse)
    case.indices = torch.nn.functional.pad(case.indices, (1, 1))[:, 1:-1]
    assert_same_bits(case.run(), packed)


def test_a_graph_follows_the_lists_and_repeats_its_bits(target):
    case = prompt(target, {"heads": 16}, 512)
    case.add_lengths([512] * case.tokens)
    replay = captured(case.launch, case.device)
    for length in (512, 0, 7):
        case.indices.copy_(case.indices.roll(1, 0))
        case.options["lengths"][1:] = length
        case.poison_outputs()
        replay()
        case.assert_right()
        first = case.out.clone(), case.lse.clone()
        assert sum(count_differences(case.run(), first) for _ in range(target.size(20, 1))) == 0


@pytest.mark.parametrize("heads", [8, 32])
def test_with_batch_invariance_the_neighbours_change_no_bit(target, heads):
    case = prompt(target, {"heads": heads, "batch_invariant": True}, 300, gaps=0.1)
    whole = case.verify()
    for rows in (slice(0, 1), slice(5, 12), slice(1, None)):
        queries = case.q_latent[rows], case.q_rope[rows]
        part = case.attention.sparse(*queries, case.cache, case.indices[rows])
        assert_same_bits(part, [tensor[rows] for tensor in whole])
