"""Tree masks, and keeping the accepted path."""

import gc

import pytest
import torch

import latentia as lt

from .cases import DecodeCase, random_tree, words
from .formats import FORMATS
from .harness import assert_same_bits, captured, int32


@pytest.mark.memcheck
@pytest.mark.parametrize("cache_format", FORMATS)
def test_a_ragged_batch(decoder, cache_format):
    """The longest has too many tokens for a tree, and one has fewer keys than tokens."""
    attention = decoder.attention(heads=decoder.size(5, 1), cache_format=cache_format)
    q_lens, kv_lens = [7, 1, 0, 64, 65, 9, 3], [decoder.size(900, 90), 5, 9, 64, 70, 4, 0]
    DecodeCase(attention, q_lens, kv_lens, tree=True, padding=2, logit_deviation=4).verify()


@pytest.mark.parametrize(("heads", "splits"), [(16, 0), (20, 3), (128, 64)])
def test_trees_across_tile_and_split_borders(decoder, heads, splits):
    attention = decoder.attention(
        heads=decoder.size(heads, 2), force_splits=splits, max_batch=5, max_tokens=160
    )
    q_lens = decoder.size([64, 33, 2, 17, 40], [20, 33, 2, 5])
    kv_lens = decoder.size([96, 129, 65, 264, 2068], [58, 129, 65, 18])
    DecodeCase(attention, q_lens, kv_lens, tree=True, logit_deviation=4).verify()


def test_any_words_narrow_the_causal_mask(decoder):
    """A token need not see itself, and bits for later tokens change nothing."""
    case = DecodeCase(decoder.attention(heads=4), [4, 4], [4, 70])
    chain = case.verify()
    case.tree_mask = words([2**64 - 1] * 8, case.device)
    assert_same_bits(case.verify(), chain)
    case.tree_mask = words([0, 0b1101, 0b1000, 0b0110] * 2, case.device)
    _, lse = case.verify()
    assert lse[[0, 2]].isneginf().all()


def test_a_graph_follows_masks_that_change_in_place(decoder):
    case = DecodeCase(decoder.attention(heads=4), [9], [70], tree=True, logit_deviation=4)
    replay = captured(case.launch, case.device)
    for seed in range(3):
        case.tree_mask.copy_(words(random_tree(9, seed), case.device))
        replay()
        case.assert_right()
    case.tree_mask = None  # The next plan forgets the tree.
    case.verify()


def test_the_plan_keeps_its_mask_alive(decoder):
    case = DecodeCase(decoder.attention(heads=4), [9], [70], tree=True)
    step = (case.q_indptr, case.kv_lens, case.block_table)
    case.attention.plan(*step, tree_mask=case.tree_mask.clone())
    gc.collect(0)
    _reusing_freed_memory = [torch.zeros_like(case.tree_mask) for _ in range(4)]
    case.decode()
    case.assert_right()


def with_paths_kept(case, starts, paths):
    page_size, expected = case.config.page_size, case.cache.clone()

    def slots(pages, keys):
        return [pages[key // page_size] * page_size + key % page_size for key in keys]

    for pages, start, path in zip(case.block_table.tolist(), starts, paths, strict=True):
        kept = case.cache.flatten(0, 1)[slots(pages, [start + token for token in path])]
        expected.flatten(0, 1)[slots(pages, range(start, start + len(path)))] = kept
    return expected


def keeping(case, starts, paths):
    accepted = words([sum(1 << token for token in path) for path in paths], case.device)
    arguments = (case.cache, case.block_table, int32(starts, case.device), accepted)
    return lambda: case.attention.keep_accepted(*arguments)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("cache_format", "latent_dim", "page_size"),
    [("native", 512, 64), ("fp8", 512, 1), ("fp8_block", 512, 16), ("fp8_block", 256, 5)],
)
def test_keep_accepted_moves_the_path_and_no_other_byte(ops, cache_format, latent_dim, page_size):
    attention = ops.attention(cache_format=cache_format, latent_dim=latent_dim, page_size=page_size)
    case = DecodeCase(attention, [0] * 5, [124, 0, 64, 70, 9])
    starts, paths = [60, -1, 0, 6, 3], [[0, 2, 3, 9, 63], [], range(1, 64), range(64), [5]]
    expected = with_paths_kept(case, starts, paths)
    captured(keeping(case, starts, paths), ops.device)()
    attention.check()
    assert_same_bits([case.cache], [expected])

    case.block_table = case.block_table[:0]
    keeping(case, [], [])()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("page", "start"), [(-1, 62), (2**31 - 1, 62), (1, -1), (1, 190), (1, 2**31 - 1)]
)
def test_keep_accepted_leaves_a_bad_request_alone(ops, page, start):
    case = DecodeCase(ops.attention(), [0] * 3, [70, 70, 70])
    case.block_table[1, 1] = page
    starts, path = [62, start, 0], [1, 3]
    expected = with_paths_kept(case, starts, [path, [], path])
    keeping(case, starts, [path] * 3)()
    with pytest.raises(lt.Error, match=r"request 1\b"):
        case.attention.check()
    assert_same_bits([case.cache], [expected])


def test_the_kept_path_is_the_chain_that_its_last_token_saw(ops):
    case = DecodeCase(ops.attention(heads=4), [12], [70], tree=True, logit_deviation=4)
    in_tree = [part[-1:] for part in case.exact()]
    path = [token for token in range(12) if int(case.tree_mask[-1]) >> token & 1]
    keeping(case, [58], [path])()
    after = DecodeCase(case.attention, [1], [58 + len(path)])
    after.q_latent, after.q_rope = case.q_latent[-1:], case.q_rope[-1:]
    after.cache, after.block_table = case.cache, case.block_table
    after.run()
    after.assert_right(in_tree)
