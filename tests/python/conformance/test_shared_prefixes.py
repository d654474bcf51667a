"""Requests that start with the same pages, with and without `shared_prefixes`."""

import random
import re

import pytest
import torch

import latentia as lt

from .cases import DecodeCase
from .formats import FORMATS
from .harness import NAN, assert_same_bits, captured, int32, padded_view, transposed_view
from .support import STACKING


def is_stacked(case):
    """Whether the plan stacks rows, which a decode that was captured without the flag reports."""
    case.shared_prefixes = False
    case.plan()
    replay = captured(case.decode, case.device)
    case.shared_prefixes = True
    case.plan()
    replay()
    try:
        case.attention.check()
    except lt.Error as error:
        if "shared_prefixes" not in str(error):
            raise
        return True
    return False


def verify_stacked(case):
    """The cases are large enough that every kernel that can stack them does."""
    result = case.verify()
    kernel = case.attention.decode_kernel
    if case.device.type == "cuda":
        fits = re.fullmatch(STACKING, kernel) and case.config.heads <= int(
            kernel.rpartition("_")[2]
        )
        assert is_stacked(case) == bool(fits)
    return result


def grouped_case(decoder, attention, q_lens=None, groups=2, prefix=18_100, **options):
    """Groups take turns in the batch. The first request ends with its prefix."""
    q_lens = q_lens or [1] * decoder.size(16, 4)
    prefix = decoder.size(prefix, 70)
    own = [index * 37 % decoder.size(300, 40) for index in range(len(q_lens))]
    forks = {index: (index % groups, prefix) for index in range(groups, len(q_lens))}
    return DecodeCase(attention, q_lens, [prefix + keys for keys in own], forks=forks, **options)


@pytest.mark.parametrize("heads", [1, 7, 16, 20, 32])
def test_groups_in_any_order(decoder, heads):
    case = grouped_case(decoder, decoder.attention(heads=heads), padding=2)
    assert_same_bits(verify_stacked(case), case.run())


def test_requests_that_fill_a_unit(decoder):
    attention = decoder.attention(heads=decoder.size(64, 9))
    grouped_case(decoder, attention, groups=1).verify()


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cache_format", FORMATS)
def test_cache_formats(decoder, cache_format, dtype):
    attention = decoder.attention(cache_format=cache_format, dtype=dtype)
    verify_stacked(grouped_case(decoder, attention))


@pytest.mark.parametrize(("page_size", "latent_dim"), [(1, 512), (16, 256), (100, 512), (256, 512)])
def test_page_and_latent_sizes(decoder, page_size, latent_dim):
    attention = decoder.attention(page_size=page_size, latent_dim=latent_dim)
    verify_stacked(grouped_case(decoder, attention, groups=1))


@pytest.mark.parametrize("mask", ["causal", "tree", "none"])
def test_drafts_and_requests_without_tokens(decoder, mask):
    q_lens = [4, 1, 0, 3, 2, 9, 1, 2] * decoder.size(3, 1)
    masks = {"causal": mask != "none", "tree": mask == "tree"}
    verify_stacked(grouped_case(decoder, decoder.attention(heads=8), q_lens, **masks))


@pytest.mark.parametrize("tree", [False, True])
def test_new_tokens_in_shared_pages_stay_masked(decoder, tree):
    keys, batch = decoder.size(16_384, 128), decoder.size(12, 3)
    forks = dict.fromkeys(range(1, batch), (0, keys))
    step = [4] * batch, [keys] * batch
    case = DecodeCase(decoder.attention(heads=4), *step, forks=forks, tree=tree, logit_deviation=5)
    verify_stacked(case)


def test_rollouts_under_one_system_prompt(decoder):
    """The first request shares only a page, which must not hold the others back."""
    system, task, batch = decoder.size((1000, 9000, 25), (64, 128, 7))
    forks = {1: (0, 64)} | dict.fromkeys((2, 3), (1, system))
    forks |= {index: (1 + (index - 1) % 3, system + task) for index in range(4, batch)}
    kv_lens = [system + task + 11 * index for index in range(batch)]
    verify_stacked(DecodeCase(decoder.attention(), [1] * batch, kv_lens, forks=forks))


def test_a_deep_tree_of_forks(decoder):
    draw, batch, keys = random.Random(0), decoder.size(48, 5), decoder.size(16_000, 150)
    forks = {i: (draw.randrange(i), keys - draw.randrange(keys // 4)) for i in range(1, batch)}
    verify_stacked(DecodeCase(decoder.attention(), [1] * batch, [keys] * batch, forks=forks))


def test_a_large_batch(decoder):
    batch = decoder.size(700, 40)
    attention = decoder.attention(heads=4, max_batch=batch, max_tokens=batch)
    verify_stacked(grouped_case(decoder, attention, [1] * batch, groups=3, prefix=600))


def test_pages_that_meet_again_after_a_fork_are_not_shared(decoder):
    case = grouped_case(decoder, decoder.attention(page_size=16))
    case.block_table[2, decoder.size(300, 2)] = case.block_table[1, 0]
    verify_stacked(case)


def test_without_the_flag_or_without_sharing_the_plan_is_plain(decoder):
    case = grouped_case(decoder, decoder.attention(), prefix=30_000)
    case.shared_prefixes = False
    case.verify()
    case = DecodeCase(case.attention, [1] * 4, [decoder.size(9000, 70)] * 4)
    expected = case.verify()
    case.shared_prefixes = True
    assert_same_bits(case.verify(), expected)


def test_batch_invariance_keeps_every_bit(decoder):
    case = grouped_case(decoder, decoder.attention(batch_invariant=True))
    result = case.verify()
    case.shared_prefixes = False
    assert_same_bits(case.run(), result)


def test_strides_and_nan_in_a_neighbours_queries(decoder):
    case = grouped_case(decoder, decoder.attention())
    case.q_latent, case.q_rope = padded_view(case.q_latent, 8), transposed_view(case.q_rope)
    case.out, case.lse = transposed_view(case.out), transposed_view(case.lse)
    case.block_table = case.block_table.repeat(1, 2)[:, : case.block_table.shape[1]]
    expected = verify_stacked(case)
    case.q_latent[0] = NAN
    assert_same_bits([part[1:] for part in case.run()], [part[1:] for part in expected])


def test_a_graph_follows_the_sharing(decoder):
    batch, keys = decoder.size((16, 19_200), (4, 128))
    case = DecodeCase(decoder.attention(), [1] * batch, [keys] * batch, forks={})
    own = case.block_table.clone()
    replay = captured(case.launch, case.device)
    for groups, live in [(1, batch), (batch, batch), (2, batch - 1), (3, 0), (2, batch)]:
        pages = keys // 64 - groups % 4
        case.block_table.copy_(own)
        case.block_table[:, :pages] = own[torch.arange(batch) % groups, :pages]
        case.q_indptr.copy_(torch.arange(batch + 1).clamp(max=live))
        case.poison_outputs()
        replay()
        case.assert_right()
    case.attention.check()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "fault", ["own page", "shared page", "negative page", "length", "q_indptr", "few queries"]
)
def test_bad_metadata(decoder, fault):
    case = grouped_case(decoder, decoder.attention(page_size=16), unused=0)
    exact, batch = case.exact(), len(case.kv_lens)
    culprit, unspecified = 3, [3]
    if fault == "own page":
        case.block_table[3, (int(case.kv_lens[3]) - 1) // 16] = 2**31 - 1
    elif fault in ("shared page", "negative page"):
        case.block_table[1::2, 2] = len(case.cache) if fault == "shared page" else -1
        culprit, unspecified = 1, range(1, batch, 2)
    elif fault == "length":
        case.kv_lens[3] = 2**31 - 1
    elif fault == "q_indptr":
        case.q_indptr[-1] = -4
        culprit, unspecified = batch - 1, [batch - 1]
    else:
        names = "q_latent", "q_rope", "out", "lse"
        past_the_end = case.out[-1].fill_(7)
        for name in names:
            setattr(case, name, getattr(case, name)[:-1])
        exact, culprit, unspecified = [part[:-1] for part in exact], batch - 1, []
    case.run()
    with pytest.raises(lt.Error, match=rf"request {culprit}\b"):
        case.attention.check()
    case.q_indptr = int32(range(len(case.out) + 1), case.device)
    case.assert_right(exact, unspecified)
    assert fault != "few queries" or (past_the_end == 7).all()
