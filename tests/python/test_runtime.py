import dataclasses
import re
import runpy
from pathlib import Path

import pytest
import torch

import latentia as lt

MODEL = dataclasses.replace(
    lt.Model.from_config("deepseek-v2-lite"),
    heads=2,
    hidden_size=64,
    layers=2,
    total_layers=2,
    layer_kinds=("mla", "mla"),
)
SPARSE = dataclasses.replace(MODEL, indexer_dim=128, layer_kinds=("mla_with_indexer", "mla"))
LIMITS = {"page_size": 16, "max_batch": 8, "max_tokens": 48, "max_context": 512}
PAGE_BYTES = 16 * 2 * 1152


class Network:
    """Two layers over an embedding. It keeps the page count of every cache that it is given."""

    def __init__(self, device, model=MODEL, **limits):
        config = model.config(**LIMITS | limits)
        self.runtime = lt.Runtime(model, config, device)
        torch.manual_seed(0)
        self.layers = [lt.Layer(MODEL, self.runtime.step) for _ in range(2)]
        self.embedding = torch.randn(100, MODEL.hidden_size).to(device, config.dtype)
        self.pools_seen = []

    def __call__(self, inputs):
        self.pools_seen.append([len(cache) for cache in inputs.caches + inputs.indexer_caches])
        hidden = self.embedding[inputs.token_ids]
        for layer, cache in zip(self.layers, inputs.caches, strict=True):
            hidden = layer(hidden, cache)
        return hidden if inputs.output_rows is None else hidden[inputs.output_rows]

    def start(self, pages=32, **options):
        return self.runtime.start(self, lt.Budget(cache_bytes=pages * PAGE_BYTES), **options)


def test_decode_and_draft_steps_agree_with_the_whole_prompt(device):
    network = Network(device)
    network.start(draft_length=2, timed=True)
    runtime = network.runtime
    prompts = [[(7 * request + 3 * index) % 100 for index in range(20)] for request in range(3)]
    expected = []
    for prompt in prompts:
        pages, _ = runtime.pool.allocate(2)
        expected.append(runtime.run([lt.Request(pages, 0, prompt)]).clone())

    tables = [runtime.pool.allocate(2)[0] for _ in prompts]
    calls = len(network.pools_seen)
    for start, end in [(0, 14), (14, 15), (15, 18), (18, 20)]:
        step = [lt.Request(tables[i], start, prompts[i][start:end]) for i in range(3)]
        found = runtime.run(step).float()
        wanted = torch.cat([rows[start:end] for rows in expected]).float()
        assert (found - wanted).norm() < 0.02 * wanted.norm()

    runtime.attention.check()
    assert len(network.pools_seen) - calls == (1 if device.type == "cuda" else 4)
    assert runtime.allocations_after_lock == 0
    timings = runtime.timings()
    assert len(timings) == 7
    assert all(seconds["attention"] > 0 and seconds["projection"] > 0 for seconds in timings)


GLM = dataclasses.replace(
    lt.Model.from_config("glm-5.2"),
    heads=8,
    hidden_size=64,
    q_lora_rank=32,
    indexer_top_k=12,
    layers=2,
    total_layers=2,
    indexer_layers=1,
    layer_kinds=("mla_with_indexer", "mla"),
)


def sparse_runtime(device, cache_format="native", **options):
    config = GLM.config(cache_format=cache_format, **LIMITS | {"max_context": 64})
    runtime = lt.Runtime(GLM, config, device, self_check=False)
    torch.manual_seed(0)
    picking, reusing = (lt.Layer(GLM, runtime.step, index=index, **options) for index in (0, 1))
    embedding = torch.randn(100, GLM.hidden_size).to(device, config.dtype)

    def forward(inputs):
        keys = inputs.indexer_caches[0] if picking.has_indexer else None
        hidden = embedding[inputs.token_ids]
        picked = picking(hidden, inputs.caches[0], indexer_cache=keys)
        return picked + reusing(hidden, inputs.caches[1])

    runtime.start(forward, lt.Budget(cache_bytes=2**19), batch_buckets=[2, 4], draft_length=2)
    return runtime


@pytest.mark.parametrize("cache_format", ["native", "fp8_block"])
def test_shared_pages_and_graphs_carry_the_indexers_keys(device, cache_format):
    runtime, prompt = sparse_runtime(device, cache_format), list(range(44))
    planned = lt.size_cache(GLM, runtime.attention.config, device, lt.Budget(cache_bytes=2**19))
    assert planned.workspace_bytes == runtime.size.workspace_bytes
    assert [cache.nbytes for cache in runtime.indexer_caches] == [planned.pools[1].bytes]

    expected = runtime.run([lt.Request([0, 1, 2], 0, prompt)]).float().clone()
    found = [
        runtime.run([lt.Request([0, 1, 5], start, prompt[start:end])]).float().clone()
        for start, end in [(32, 40), (40, 41), (41, 44)]
    ]
    errors = (torch.cat(found) - expected[32:]).norm(dim=1) / expected[32:].norm(dim=1)
    # A product of another shape may round otherwise, and so swap two keys that nearly tie.
    assert (errors > 0.02).sum() <= 1
    runtime.check()
    assert runtime.allocations_after_lock == 0

    runtime.indexer_caches[0][:2] = runtime.indexer_caches[0][[1, 0]]
    misled = runtime.run([lt.Request([0, 1, 5], 41, prompt[41:])]).float()
    assert (misled - expected[41:]).norm() > 0.1 * expected[41:].norm()


def test_layers_that_leave_the_indexer_out_get_a_dense_step():
    runtime = sparse_runtime("cpu", ignore_extras=True)
    assert runtime.run([lt.Request([0, 1], 0, range(30))]).isfinite().all()
    assert runtime.step.indexer is None
    assert runtime.indexer_caches[0].dtype == torch.uint8


def test_the_kernels_are_checked_once_unless_told_not_to(monkeypatch):
    checked = []
    monkeypatch.setattr(lt.Attention, "self_check", lambda attention: checked.append(attention))
    network = Network("cpu")
    network.start()
    lt.Runtime(MODEL, MODEL.config(**LIMITS), "cpu", self_check=False)
    assert checked == [network.runtime.attention]


@pytest.mark.parametrize("self_check", [True, False])
def test_the_indexer_is_checked_once_unless_told_not_to(monkeypatch, self_check):
    checked = []
    monkeypatch.setattr(lt.Attention, "self_check", lambda attention: [])
    monkeypatch.setattr(lt.Indexer, "self_check", lambda indexer: checked.append(indexer))
    runtime = lt.Runtime(GLM, GLM.config(**LIMITS), "cpu", self_check=self_check)
    for index in (0, 1):
        lt.Layer(GLM, runtime.step, index=index)
    assert checked == [runtime.step.indexer] * self_check


def test_the_trial_follows_the_step_limit_and_ratios_shape_only_the_real_cache():
    trials = []
    for max_context, ratios in [(512, []), (4096, []), (512, [1, 1])]:
        network = Network("cpu", SPARSE, max_context=max_context)
        budget = lt.Budget(cache_bytes=40 * PAGE_BYTES, pool_ratios=ratios)
        network.runtime.start(network, budget)
        network.runtime.run([lt.Request([0], 0, [1])])
        trial, real = network.pools_seen
        trials.append(trial)
        assert real == ([20, 20, 180] if ratios else [36, 36, 36])
    # A page of context, three for a chunk of 41 tokens, and one for each of seven decodes.
    assert trials == [[11, 11, 11]] * 3


def test_the_trial_is_the_largest_step_at_the_longest_context():
    network, seen = Network("cpu"), []

    def forward(inputs):
        seen.append((len(inputs.token_ids), len(inputs.kv_lens), inputs.kv_lens.max().item()))
        return network(inputs)

    network.runtime.start(forward, lt.Budget(cache_bytes=PAGE_BYTES))
    assert seen == [(48, 8, 512)]


def test_each_skipped_shape_gets_a_warning(device):
    network = Network(device)
    with pytest.warns(lt.SkippedWarmUp) as caught:
        network.start(batch_buckets=[2, 8, 9], draft_length=6)
    assert [str(warning.message) for warning in caught] == [
        "no warm-up for batch size 9, draft length 0: max_batch is 8",
        "no warm-up for batch size 8, draft length 6: it has 56 tokens; max_tokens is 48",
        "no warm-up for batch size 9, draft length 6: max_batch is 8",
    ]
    assert network.runtime.graphs == ([(2, 0), (8, 0), (2, 6)] if device.type == "cuda" else [])


def test_a_failed_start_changes_no_setting_and_can_be_repeated(device):
    network = Network(device, SPARSE)
    ratios, buckets = [3.0, 1.0], [4, 1]
    budget = lt.Budget(cache_bytes=40 * PAGE_BYTES, pool_ratios=ratios)
    hook = network.runtime.step.on_phase

    def broken(inputs):
        raise KeyError("in forward")

    with pytest.raises(KeyError):
        network.runtime.start(broken, budget, batch_buckets=buckets, timed=True)
    with pytest.raises(lt.Error, match="the minimum is"):
        network.runtime.start(network, lt.Budget(total_bytes=1000))
    with pytest.raises(lt.Error, match="has not started"):
        network.runtime.run([])
    assert (ratios, buckets, budget.pool_ratios) == ([3.0, 1.0], [4, 1], (3.0, 1.0))
    assert network.runtime.step.on_phase is hook
    assert network.runtime.start(network, budget, batch_buckets=buckets).pages == 30


def test_a_full_pool_can_be_recovered_from():
    network = Network("cpu")
    network.start(pages=4)
    pool = network.runtime.pool
    first, _ = pool.allocate(3)
    pool.publish(first[0], -5)
    with pytest.raises(lt.PoolFull, match="2 pages are needed and 1 of 4"):
        pool.allocate(3, [-5])
    assert issubclass(lt.PoolFull, lt.Error)
    pool.release(first)
    pages, shared = pool.allocate(4, [-5])
    assert (sorted(pages), pages[0], shared) == ([0, 1, 2, 3], first[0], 1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ([([0], 10, [1] * 7)], "request 0 has 17 tokens but pages for 16"),
        ([([0], 0, [1]), ([32], 0, [1])], "request 1 lists page 32 of a cache of 32"),
        ([([0], 0, [1])] * 9, "request 8 passes max_batch"),
        ([([0] * 4, 0, [1] * 49)], "past max_tokens"),
        ([([0] * 40, 512, [1])], "max_context is 512"),
        ([([0], 0, "text")], "32-bit integers"),
        ([([3], 0, [1, 2, 3]), ([1], 0, [1]), ([3], 2, [1])], "0 and 2 .* row 2 of page 3"),
        ([([2], 0, [1]), ([2], 0, [1])], "requests 0 and 1 would both write row 0 of page 2"),
        ([([4, 4], 0, [1] * 17)], "two tokens of request 0 would both write"),
    ],
)
def test_a_bad_step_is_refused_before_it_runs(step, message):
    network = Network("cpu")
    network.start()
    with pytest.raises(lt.Error, match=message):
        network.runtime.run([lt.Request(*request) for request in step])
    assert not any(cache.any() for cache in network.runtime.caches)


@pytest.mark.parametrize(
    "requests",
    [lt.Request([0], 0, [1]), [([0], 0, [1])], [{"pages": [0]}], [None], None, 3, "text"],
)
def test_a_step_must_be_a_list_of_requests(requests):
    network = Network("cpu")
    network.start()
    with pytest.raises(lt.Error, match=r"must be a list of latentia\.Request"):
        network.runtime.run(requests)


def test_forward_may_return_chosen_rows(device):
    whole, chosen = Network(device), Network(device)
    whole.start(batch_buckets=[4], draft_length=1)
    chosen.start(batch_buckets=[4], draft_length=1, max_output_rows=3)
    prompts = [lt.Request([0], 0, [1, 2, 3]), lt.Request([1], 0, []), lt.Request([2], 0, [4, 5])]
    drafts = [lt.Request([0], 3, [6, 7]), lt.Request([2], 2, [8])]
    for step, rows, expected in [
        (prompts, None, [2, 4]),
        (prompts, [0, 1, 3], [0, 1, 3]),
        (drafts, None, [1, 2]),
        (drafts, [0], [0]),
        (drafts, [], []),
    ]:
        assert torch.equal(chosen.runtime.run(step, rows), whole.runtime.run(step)[expected])

    for rows, message in [
        ([0, 1, 2, 3], "4 output rows; max_output_rows is 3"),
        ([5], "holds 5"),
        ([-1], "holds -1"),
        ([1, 1], "must rise"),
        ([0.5], "sequence of 32-bit integers"),
    ]:
        with pytest.raises(lt.Error, match=message):
            chosen.runtime.run(prompts, rows)
    with pytest.raises(lt.Error, match="pass max_output_rows to start"):
        whole.runtime.run(prompts, [0])


def test_a_prefix_key_names_a_page_and_all_before_it():
    tokens = list(range(14))
    keys = lt.prefix_keys(tokens, 4)
    assert len(set(keys)) == 3
    assert lt.prefix_keys(torch.tensor(tokens[:11]), 4) == keys[:2]
    assert lt.prefix_keys(tokens[4:], 4, parent=keys[0]) == keys[1:]
    assert not {*keys} & {*lt.prefix_keys([9, *tokens[1:]], 4), *lt.prefix_keys(tokens, 4, -1)}


def test_the_example_serves_a_batch_as_it_serves_each_prompt_alone():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "serve.py"))
    prompts = [[*range(70), *[user] * 9 * user] for user in range(6)]

    def fresh_runtime():
        torch.manual_seed(0)
        return example["start"]("cpu", torch.float32)

    runtime = fresh_runtime()
    together = example["serve"](runtime, prompts, 6)
    assert runtime.pool.used == 0
    assert runtime.pool.peak_used < 4 * 5  # Unshared, four requests hold five pages each or more.
    for index in (1, 5):
        assert example["serve"](fresh_runtime(), [prompts[index]], 6) == [together[index]]


def test_the_step_limit_changes_the_workspace_and_not_the_cache():
    model = lt.Model.from_config("deepseek-v3")
    small, large = (
        lt.size_cache(model, model.config(8, max_tokens=limit), "cpu", lt.Budget(cache_bytes=2**30))
        for limit in (512, 8192)
    )
    assert (small.bytes_per_token, small.pages) == (70272, 238)
    assert small.pools == large.pools
    assert small.workspace_bytes < large.workspace_bytes


def test_the_stated_minimum_is_enough():
    config = MODEL.config(**LIMITS)
    with pytest.raises(lt.Error, match="too small") as caught:
        lt.size_cache(MODEL, config, "cpu", lt.Budget(total_bytes=1))
    minimum = int(re.search(r"minimum is (\d+)", str(caught.value))[1])
    network = Network("cpu")
    assert network.runtime.start(network, lt.Budget(total_bytes=minimum)).pages == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"memory_fraction": 90},
        {"memory_fraction": float("nan")},
        {"memory_fraction": 0.5, "cache_bytes": 1},
        {"total_bytes": 1.5},
        {"average_length": 0},
        {"pool_ratios": 1},
    ],
)
def test_a_bad_budget_is_refused_by_name(fields):
    with pytest.raises(lt.Error, match=next(iter(fields))):
        lt.Budget(**fields)
