"""The indexer's selection, its cache and its contracts."""

import itertools

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import latentia as lt

from . import formats
from .harness import (
    NAN,
    captured,
    int32,
    make_indexer_config,
    normal,
    padded_view,
    poisoned,
    seeded,
    spaced_pages,
    spread_past_4_gib,
    transposed_view,
)
from .indexer_cases import POISON, ExactCase, IndexerCase, encode_keys, to_pages

INF = float("inf")
FORMATS = ["fp8", "native"]


def shuffled(values, seed=0):
    return values[torch.randperm(len(values), generator=seeded("cpu", seed))]


def small(selector, **fields):
    """Cheap on the CPU, and one of the models' sizes on a GPU."""
    return selector.indexer(**{"heads": 16, "dim": selector.size(128, 16)} | fields)


@pytest.mark.parametrize("cache_format", FORMATS)
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_decodes_drafts_and_prompts_share_a_batch(selector, heads, cache_format):
    top_k, prompt, long = selector.size((2048, 700, 20_000), (16, 9, 100))
    indexer = selector.indexer(heads=heads, top_k=top_k, cache_format=cache_format, max_tokens=2048)
    q_lens = [1, 4, prompt, 0, 2, 1, prompt, 3]
    kv_lens = [long, long // 2 + 1, top_k + prompt // 2, 70, top_k + 1, 0, 3 * top_k + 5, 2]
    for e4m3 in (False, True):
        IndexerCase(indexer, q_lens, kv_lens, padding=2, e4m3=e4m3).verify()


@pytest.mark.memcheck
@pytest.mark.parametrize("cache_format", FORMATS)
@pytest.mark.parametrize("page_size", [1, 2, 3, 16, 48, 64, 256])
def test_any_page_size_as_positions_and_as_slots(selector, page_size, cache_format):
    indexer = small(selector, page_size=page_size, top_k=20, cache_format=cache_format)
    kv_lens = [2 * page_size - 1, 2 * page_size, 2 * page_size + 1, 150]
    for slots in (False, True):
        IndexerCase(indexer, [1, 2, 1, 5], kv_lens, slots=slots).verify()


@pytest.mark.parametrize("top_k", [1, 7, 512, 1000, 2048, 4096])
def test_any_top_k(selector, top_k):
    kv_lens = [top_k - 1, top_k + 2, selector.size(9, 2) * top_k + 3]
    IndexerCase(small(selector, top_k=top_k), [1, 4, 1], kv_lens).verify()


@pytest.mark.parametrize("cache_format", FORMATS)
@pytest.mark.parametrize(
    ("heads", "dim", "dtype"),
    [
        (32, 128, torch.float16),
        (16, 64, torch.bfloat16),
        (20, 48, torch.float16),
        (1, 1, torch.float32),
        (3, 300, torch.float32),
    ],
    ids=str,
)
def test_other_sizes_and_dtypes(selector, heads, dim, dtype, cache_format):
    indexer = selector.indexer(
        heads=heads, dim=dim, dtype=dtype, cache_format=cache_format, top_k=9
    )
    IndexerCase(indexer, [1, 3], [selector.size(3000, 100), 30]).verify()


@pytest.mark.parametrize("ratio", [2, 4, 128])
def test_a_key_may_stand_for_several_tokens(selector, ratio):
    indexer = small(selector, top_k=8, page_size=2)
    IndexerCase(
        indexer,
        [1, 9, 5, 3],
        [40 * ratio - 1, 9 * ratio + 3, ratio + 1, ratio - 1],
        ratio=ratio,
        slots=True,
    ).verify()


def test_at_a_ratio_each_request_equals_its_solo_result(selector):
    """The limit on a request counts tokens, and its row of the table counts keys."""
    capacity = selector.size(4096, 64)
    indexer = small(selector, top_k=capacity // 8, max_context=4 * capacity)
    for total in (capacity - 1, capacity + 1, 4 * capacity):
        keys = [total // 4] * 3 + [total - total // 4 * 3]
        case = IndexerCase(indexer, [3] * 4, [4 * count for count in keys], ratio=4)
        case.block_table = case.block_table[:, : -(-max(keys) // 64)]
        assert_each_request_equals_its_solo_result(case)


def assert_each_request_equals_its_solo_result(case):
    together, bounds = case.verify(), case.q_indptr.tolist()
    for request, (begin, end) in enumerate(itertools.pairwise(bounds)):
        own = slice(request, request + 1)
        case.indexer.plan(
            int32([0, end - begin], case.device),
            case.kv_lens[own],
            case.block_table[own],
            end - begin,
            case.ratio,
        )
        alone = case.indexer.select(case.q[begin:end], case.weights[begin:end], case.keys)
        assert torch.equal(alone, together[begin:end])


@pytest.mark.memcheck
@pytest.mark.parametrize("queries", [1, 2, 3, 4, 5])
def test_each_row_equals_its_solo_result_at_its_own_length(selector, queries):
    kv_lens = [63, 64, selector.size(2049, 200)]
    case = IndexerCase(
        small(selector, top_k=selector.size(2048, 60) if queries % 2 else 32),
        [queries] * 3,
        kv_lens,
    )
    canaries = torch.full(
        (3 * queries + 2, case.config.top_k + 2), POISON, dtype=torch.int32, device=case.device
    )
    case.out = canaries[1:-1, 1:-1]
    together = case.verify()
    case.out.fill_(POISON)
    assert (canaries == POISON).all()
    for row in range(3 * queries):
        request, later = row // queries, queries - 1 - row % queries
        own = slice(request, request + 1)
        case.indexer.plan(
            int32([0, 1], case.device), case.kv_lens[own] - later, case.block_table[own]
        )
        alone = case.indexer.select(case.q[row : row + 1], case.weights[row : row + 1], case.keys)
        assert torch.equal(alone[0], together[row])


def test_a_rows_order_depends_on_neither_the_batch_the_run_nor_the_pages(selector):
    top_k, length = selector.size((2048, 40_000), (30, 300))
    indexer = small(selector, top_k=top_k, max_batch=257, max_tokens=1024)
    alone = IndexerCase(
        indexer, [1], [length], k=(k := normal(seeded(indexer.device), length, indexer.config.dim))
    )
    expected = alone.verify()
    assert torch.equal(alone.run(), expected)
    for seed, (others, q_len) in enumerate(
        selector.size([(2, 1), (63, 2), (256, 1), (1, 600)], [(2, 1), (1, 9)]), 1
    ):
        keys = torch.cat([k[: top_k + 9].repeat(others, 1), k])
        case = IndexerCase(
            indexer, [q_len] * others + [1], [top_k + 9] * others + [length], k=keys, seed=seed
        )
        case.q[-1], case.weights[-1] = alone.q[0], alone.weights[0]
        assert torch.equal(case.run()[-1], expected[0])


@pytest.mark.parametrize("batch", [1, 64])
def test_scores_that_differ_in_their_last_bits(selector, batch):
    """All fall into one bin of any histogram over the leading bits."""
    length, top_k = (32_768, 2048) if batch == 1 else selector.size((32_768, 2048), (100, 20))
    values = torch.cat([shuffled(2**23 + torch.arange(length), seed) for seed in range(batch)])
    ExactCase(small(selector, top_k=top_k), [1] * batch, [length] * batch, values).verify()


SKEWS = {
    "rising": lambda n: torch.arange(n) * 7 - 1000,
    "falling": lambda n: 1000 - torch.arange(n) * 7,
    "all tied": lambda n: torch.full((n,), 5),
    "few levels": lambda n: shuffled(torch.arange(n) % 3 - 1) * 2**20,
    "clustered": lambda n: (
        torch.where(torch.arange(n) // (n // 9) == 7, 2**23, 0) + shuffled(torch.arange(n)) // 4
    ),
    "periodic": lambda n: (torch.arange(n) % 16 == 5) * 2**22 + torch.arange(n) % 1000,
}


@pytest.mark.parametrize("skew", SKEWS)
def test_skewed_scores_give_the_exact_best_and_ties_go_to_the_earlier_key(selector, skew):
    top_k, long, prompt = selector.size((2048, 70_000, 300), (50, 700, 3))
    indexer = small(selector, top_k=top_k, max_tokens=512)
    ExactCase(indexer, [1], [long], SKEWS[skew](long)).verify()
    values = torch.cat([SKEWS[skew](long), SKEWS[skew](long // 3)])
    ExactCase(indexer, [2, prompt], [long, long // 3], values, e4m3=True).verify()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "others",
    [[], [INF] * 9 + [-INF] * 7000, [-0.0] * 4000],
    ids=["zeros", "infinities", "minus zero"],
)
def test_thousands_of_ties_leave_no_gap(selector, others):
    values = torch.tensor(
        [*range(1, 51), *others, *[0] * (8950 - len(others))], dtype=torch.float64
    )
    ExactCase(small(selector, top_k=2048), [1], [9000], shuffled(values)).verify()


@pytest.mark.memcheck
@pytest.mark.parametrize("cache_format", FORMATS)
def test_nan_scores_rank_below_all_others(selector, cache_format):
    length = selector.size(3000, 150)
    values = -1 - shuffled(torch.arange(5 * length)).double().view(5, length)
    values[0, 7] = values[1, ::2] = values[2] = values[3, 40:] = NAN
    values[3, 90:99] = -INF
    indexer = small(selector, cache_format=cache_format)
    case = ExactCase(indexer, [1, 1, 1, 1, 3], [length] * 5, values.flatten())
    case.weights[4, 3] = case.q[5, 2, 1] = NAN
    picked = case.verify()
    assert picked[[2, 4, 5]].sort().values.tolist() == [list(range(64))] * 3


def test_a_query_is_rounded_for_each_token_and_head(selector):
    """It then picks the keys of its e4m3 form, with the scale in the weights."""
    case = IndexerCase(small(selector), [2, 3], [selector.size(5000, 300), 100])
    case.q *= torch.logspace(-20, 10, 16, base=2, device=case.device)[:, None].to(case.q.dtype)
    case.weights /= case.q.float().abs().amax(-1)
    expected = case.verify()
    codes, scales = formats.encode_blocks(case.q, case.config.dim, formats.engines_scale)
    case.q, case.weights = codes.view(torch.float8_e4m3fn), case.weights * scales[..., 0]
    assert torch.equal(case.verify(), expected)


@pytest.mark.memcheck
def test_steps_without_requests_queries_or_keys(selector):
    indexer = small(selector)
    for q_lens, kv_lens, padding in [([], [], 0), ([], [], 3), ([0, 0], [70, 0], 0), ([4], [0], 0)]:
        case = IndexerCase(indexer, q_lens, kv_lens, padding=padding)
        case.verify()
    case.keys, case.block_table = case.keys[:0], case.block_table[:, :0]
    case.verify()


@pytest.mark.memcheck
@pytest.mark.parametrize("length", [40, 200], ids=["within top_k", "past top_k"])
def test_a_bad_request_is_empty_and_reported_and_the_others_are_right(selector, length):
    indexer = small(selector, page_size=16, max_context=1000)

    def assert_only_it_is_bad(case, message):
        case.run()
        case.assert_right(bad=[1])
        with pytest.raises(lt.Error, match=message):
            indexer.check()
        indexer.check()

    for bad_length in (-1, -(2**31), 999, 2**31 - 1):
        case = IndexerCase(indexer, [1, 3, 2], [150, length, 90])
        case.kv_lens[1] = bad_length
        assert_only_it_is_bad(case, f"request 1 has a length of {bad_length} ")
    for column, page in ((0, -1), (length // 16, len(case.keys)), (1, 2**31 - 1)):
        case = IndexerCase(indexer, [1, 3, 2], [150, length, 90], slots=True)
        case.block_table[1, column] = page
        assert_only_it_is_bad(case, f"request 1 has page {page} ")
    assert_only_it_is_bad(IndexerCase(indexer, [1, 3, 2], [150, 1001, 90]), "length of 1001")


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("q_indptr", "ranges"),
    [
        ([0, 2, -1, 4, 6], [(0, 2), (0, 0), (0, 0), (4, 6)]),
        ([0, 2, 3, 4, 2**31 - 1], [(0, 2), (2, 3), (3, 4), (0, 0)]),
        ([0, 3, 2, 5, 6], [(0, 3), (0, 0), (3, 5), (5, 6)]),
        ([0, 6, 2, 3, 5], [(0, 0), (0, 0), (2, 3), (3, 5)]),
    ],
)
def test_a_bad_q_indptr_gives_each_row_one_owner_or_none(selector, q_indptr, ranges):
    case = IndexerCase(small(selector), [2, 1, 1, 2], [150, 70, 90, 200])
    case.q_indptr = int32(q_indptr, case.device)
    case.run()
    case.assert_right(ranges=ranges)
    with pytest.raises(lt.Error, match="in q_indptr"):
        case.indexer.check()


def test_a_graph_follows_metadata_that_changes_in_place(selector):
    long = selector.size(30_000, 300)
    case = IndexerCase(small(selector, top_k=selector.size(512, 20)), [1, 1, 1, 9], [long] * 4)
    case.max_q_len = 1  # It is only a hint.
    replay = captured(case.launch, case.device)
    for bounds, kv_lens in [
        ([0, 1, 2, 3, 12], [long, 5, 70, long]),
        ([0, 9, 9, 10, 10], [long // 2, 0, long, 0]),
        ([0] * 5, [0] * 4),
        ([0, 3, 6, 9, 12], [long] * 4),
    ]:
        case.q_indptr.copy_(int32(bounds, "cpu"))
        case.kv_lens.copy_(int32(kv_lens, "cpu"))
        case.block_table.copy_(case.block_table.roll(1, 0))
        case.out.fill_(POISON)
        replay()
        case.indexer.check()
        case.assert_right()


def test_one_plan_serves_several_layers(selector):
    indexer = small(selector)
    first = IndexerCase(indexer, [1, 3], [selector.size(9000, 200), 100])
    second = IndexerCase(indexer, [1, 3], [selector.size(9000, 200), 100])
    second.q = -second.q
    second.keys = torch.cat([second.keys, second.keys])
    expected = first.verify(), second.verify()
    first.plan()
    for case, picked in zip([first, second] * 2, expected * 2, strict=True):
        case.out.fill_(POISON)
        assert torch.equal(case.select(), picked)


@pytest.mark.memcheck
@pytest.mark.parametrize("cache_format", FORMATS)
def test_every_tensor_has_its_own_strides(selector, cache_format):
    case = IndexerCase(small(selector, cache_format=cache_format), [2, 3], [300, 100], slots=True)
    packed = case.verify()
    case.q, case.weights = transposed_view(padded_view(case.q, 8)), padded_view(case.weights, 3)
    case.out = torch.nn.functional.pad(case.out, (1, 2))[:, 1:-2]
    case.block_table = torch.nn.functional.pad(case.block_table, (1, 2))[:, 1:-2]
    case.keys = spaced_pages(case.keys, 48)
    assert torch.equal(case.run(), packed)


def test_offsets_past_4_gib(selector):
    case = IndexerCase(small(selector), [2], [300])
    packed = case.verify()
    (case.keys,) = spread_past_4_gib(case.keys)
    assert torch.equal(case.run(), packed)


def test_scratch_does_not_grow_with_tokens_times_context(selector):
    config = make_indexer_config(heads=64, top_k=2048, max_tokens=8192, max_context=2**20)
    assert lt.workspace_bytes(config, selector.device) < 8192 * 2**20 * 4 / 32


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "top_k", "q_lens", "kv_lens"),
    [
        (64, 4096, [1], [2**20]),
        (32, 2048, [2, 1, 40], [2**20, 3000, 300_000]),
        (16, 512, [1] * 200, [3000 + 500 * i for i in range(200)]),
        (64, 2048, [8192], [8192]),
        (32, 2048, [1500], [70_000]),
    ],
    ids=["a million", "a million among others", "many requests", "a prompt", "a chunk"],
)
def test_long_contexts(selector, heads, top_k, q_lens, kv_lens):
    if selector.device != "cuda":
        pytest.skip("too slow on the CPU")
    limits = {"max_batch": 256, "max_tokens": 8192, "max_context": 2**20}
    IndexerCase(
        selector.indexer(heads=heads, top_k=top_k, **limits), q_lens, kv_lens, e4m3=True
    ).verify()


@settings(max_examples=25, phases=[Phase.generate])
@given(data=st.data())
def test_random_steps(selector, data):
    fields = {
        "heads": data.draw(st.sampled_from(selector.size([16, 32, 64], [12, 17]))),
        "dim": selector.size(128, data.draw(st.sampled_from([12, 20]))),
        "top_k": data.draw(st.integers(1, selector.size(4096, 60))),
        "dtype": data.draw(st.sampled_from([torch.bfloat16, torch.float16])),
        "cache_format": data.draw(st.sampled_from(FORMATS)),
        "page_size": data.draw(st.sampled_from([1, 2, 5, 16, 48, 64, 100, 256])),
        "max_tokens": 2048,
    }
    if selector.refusal(make_indexer_config(**fields)):
        fields["cache_format"] = "fp8"
    assume(selector.refusal(make_indexer_config(**fields)) is None)
    request = st.tuples(
        st.integers(0, 5) | st.integers(0, selector.size(200, 9)),
        st.integers(0, selector.size(40_000, 300)),
    )
    requests = data.draw(st.lists(request, min_size=1, max_size=selector.size(10, 4)))
    step = selector.indexer(**fields), *zip(*requests, strict=True)
    options = {
        "ratio": data.draw(st.sampled_from([1, 1, 4])),
        "padding": data.draw(st.integers(0, 3)),
        "seed": data.draw(st.integers(0, 1000)),
        "e4m3": data.draw(st.booleans()),
        "slots": data.draw(st.booleans()),
    }
    if levels := data.draw(st.sampled_from([0, 0, 2, 100, 2**23])):
        keys = sum(length // options["ratio"] for _, length in requests)
        values = torch.randint(-levels, levels, (keys,), generator=seeded("cpu", options["seed"]))
        ExactCase(*step, values, **options).verify()
    else:
        IndexerCase(*step, **options).verify()


@pytest.mark.parametrize("cache_format", FORMATS)
@pytest.mark.parametrize("page_size", [1, 2, 48, 64])
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_every_model_size_is_served(device, heads, page_size, cache_format):
    """The other tests skip what a kernel refuses; this one does not."""
    fields = {"heads": heads, "page_size": page_size, "cache_format": cache_format}
    config = make_indexer_config(**fields, top_k=4096, max_context=2**20)
    IndexerCase(lt.Indexer(config, device), [1], [4100]).verify()


@pytest.mark.memcheck
@pytest.mark.parametrize("cache_format", FORMATS)
@pytest.mark.parametrize(
    ("page_size", "dtype"), [(64, torch.bfloat16), (1, torch.float16), (3, torch.bfloat16)], ids=str
)
def test_append_writes_the_engines_bytes_and_no_others(ops, page_size, dtype, cache_format):
    config = make_indexer_config(page_size=page_size, dtype=dtype, cache_format=cache_format)
    indexer = lt.Indexer(config, ops.device, backend=ops.name)
    pages = 200 // page_size
    k = normal(seeded(ops.device), 40, 128, dtype=dtype) * torch.logspace(
        -6, 3, 40, device=ops.device
    )[:, None].to(dtype)
    k[3], k[4], k[5] = 0, 448, 450
    slots = shuffled(torch.arange(pages * page_size))[:40].to(ops.device)
    slots[::7] = -1
    stored = encode_keys(config, k)
    rows = torch.ones(pages * page_size, stored.shape[-1], dtype=stored.dtype, device=ops.device)
    keys = spaced_pages(rows.unflatten(0, (pages, page_size)), 16)
    assert (keys.shape, keys.dtype) == ((new := indexer.new_cache(pages)).shape, new.dtype)
    rows[slots[slots >= 0]] = stored[slots >= 0]
    indexer.append(keys, padded_view(k, 8), slots)
    indexer.check()
    assert torch.equal(keys, to_pages(config, rows.unflatten(0, (pages, page_size))))
    gaps = keys._base[:, -16:]
    assert torch.equal(
        formats.as_bytes(gaps.clone()), formats.as_bytes(poisoned(*gaps.shape, like=gaps))
    )

    indexer.append(keys, k[:1], int32([pages * page_size], ops.device))
    with pytest.raises(lt.Error, match="token 0 has slot"):
        indexer.check()
