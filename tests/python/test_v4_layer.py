"""DeepSeek-V4's layer, against transformers."""

import itertools

import pytest
import torch

import latentia as lt
from v4_models import (
    KINDS,
    config_for,
    dtype_for,
    error_of,
    expected,
    layer_for,
    lowered,
    reference_layer,
    step_for,
)

CPU = torch.device("cpu")
# Past the window, past two rows at ratio 128, and past top_k at ratio 4.
PROMPT, DECODES = 300, 32
every_kind = pytest.mark.parametrize("kind", KINDS)


class Case:
    def __init__(self, kind, device, changes=None, **limits):
        self.device, self.dtype = device, dtype_for(device)
        config = config_for(device, **changes or {})
        self.reference = reference_layer(config, KINDS[kind], device)
        self.step = step_for(config, device, **limits)
        self.layer = layer_for(self.reference, self.step)

    def hidden(self, tokens):
        size = self.step.model.hidden_size
        return torch.randn(tokens, size).to(self.device, self.dtype)

    def table(self, *rows):
        return torch.tensor(rows, dtype=torch.int32, device=self.device)

    def cache(self, pages, window_pages=None):
        cache = self.layer.new_cache(pages, window_pages)
        for tensor in filter(torch.is_tensor, cache):
            poison(tensor)
        return cache

    def run(self, hidden, ends, cache, table, **options):
        """One request's tokens from `ends[0]` on, with a step up to each later end."""
        outputs = []
        for start, end in itertools.pairwise(ends):
            self.step.plan([end - start], [end], table, **options)
            outputs.append(self.layer(hidden[start:end], cache))
        self.step.check()
        return torch.cat(outputs)

    def assert_right(self, found, hidden, first_position=0):
        """For the request's last tokens. In bfloat16 the bound is transformers' own error."""
        rows = slice(-len(found), None)
        exact = expected(self.reference, hidden.float(), first_position)[rows]
        bound = 1e-5
        if self.dtype != torch.float32:
            own = expected(lowered(self.reference, self.dtype), hidden, first_position)
            bound = 1.5 * error_of(own[rows], exact)
        assert error_of(found, exact) <= bound

    def assert_same(self, found, wanted):
        """Products of other shapes round differently, and that can change a token's picks."""
        errors = (found - wanted).float().norm(dim=1) / wanted.float().norm(dim=1)
        if self.dtype == torch.float32:
            assert errors.max() < 1e-5
        else:
            assert errors.isfinite().all()
            assert (errors > 0.02).sum() <= len(errors) // 20


def poison(tensor):
    tensor.fill_(255 if tensor.dtype == torch.uint8 else torch.nan)


@every_kind
@pytest.mark.parametrize("chunks", [(), (3, 4, 5, 127, 129)], ids=["at_once", "in_chunks"])
def test_agrees_with_transformers(kind, chunks, device):
    case = Case(kind, device)
    hidden = case.hidden(PROMPT + DECODES)
    ends = 0, *chunks, *range(PROMPT, len(hidden) + 1)
    found = case.run(hidden, ends, case.cache(4), case.table([2, 0, 3]))
    case.assert_right(found, hidden)
    if device.type == "cpu" or kind != "indexed":  # A few tokens' picks are too noisy a measure.
        case.assert_right(found[PROMPT:], hidden)


@every_kind
def test_other_windows_and_ratios(kind):
    rates = {"compressed_sparse_attention": 3, "heavily_compressed_attention": 10}
    changes = {"sliding_window": 5, "compress_rates": rates, "index_topk": 4}
    case = Case(kind, CPU, changes, page_size=30)
    hidden = case.hidden(70)
    found = case.run(hidden, (0, 29, 31, 69, 70), case.cache(3), case.table([1, 2, 0]))
    case.assert_right(found, hidden)


@every_kind
@pytest.mark.parametrize("position", [3, 70_000])
def test_each_kind_rotates_with_its_own_frequencies(kind, position, device):
    case = Case(kind, device)
    hidden = case.hidden(140)
    case.step.plan([140], [140], case.table([0, 1]), positions=case.table(*range(140)) + position)
    found = case.layer(hidden, case.cache(2))
    if device.type == "cuda":
        case.assert_right(found, hidden, position)
    else:
        # The float32 frequencies may differ in their last bit, which the position multiplies.
        exact = expected(case.reference, hidden, position)
        assert error_of(found, exact) < 1e-5 + 3e-8 * position


@every_kind
def test_a_prefix_hit_needs_only_shared_pages(kind, device):
    case = Case(kind, device)
    first, second = case.hidden(300), case.hidden(400)
    second[:256] = first[:256]
    cache = case.cache(5, 6)
    case.run(first, (0, 300), cache, case.table([0, 1, 2]), window_table=case.table([0, 1, 2]))
    for name, tensor in cache._asdict().items():
        if tensor is not None:
            poison(tensor[2:])
            if name not in ("rows", "indexer_keys"):
                poison(tensor[0])

    ends, window_table = (256, 259, 260, 261, 383, 385, 400), case.table([-1, 1, 4, 5])
    found = case.run(second, ends, cache, case.table([0, 1, 3, 4]), window_table=window_table)
    cold = case.run(second, (0, *ends), case.cache(4), case.table([0, 1, 2, 3]))
    assert torch.equal(found, cold[256:])
    case.assert_right(cold, second)


@every_kind
def test_rejected_drafts_leave_no_trace_in_a_ring_of_pages(kind, device):
    case = Case(kind, device)
    hidden, table = case.hidden(400), case.table([0, 1, 2, 3])
    ring = case.table([2, 0, 1][: case.step.model.window_pages(128, 100)])
    cache, clean = case.cache(4, 3), case.cache(4)
    ends = 0, 100, 126, 129, 200, 255, 257, 330, 383, 400
    for start, end in itertools.pairwise(ends):
        drafts = torch.cat([hidden[:start], case.hidden(9)])
        case.run(drafts, (start, start + 9), cache, table, window_table=ring)
        found = case.run(hidden, (start, end), cache, table, window_table=ring)
        assert torch.equal(found, case.run(hidden, (start, end), clean, table))


@pytest.mark.parametrize("keys", [127, 129, 512])
def test_each_request_of_a_batch_gets_its_solo_result(keys, device):
    """The requests' keys total one less than a step's 128 tokens, one more, and four times that."""
    case = Case("indexed", device, max_tokens=128, max_context=2048)
    lengths = [4 * (keys - 75) + 3, 4 * 40, 4 * 35 + 1]
    q_lens, cache = [61, 1, 60], case.cache(48)
    table = case.table(*(range(row, 48, 3) for row in range(3)))
    hiddens, solo = [case.hidden(length) for length in lengths], []
    for row, (hidden, count) in enumerate(zip(hiddens, q_lens, strict=True)):
        ends = *range(0, len(hidden) - count, 128), len(hidden) - count, len(hidden)
        solo.append(case.run(hidden, ends, cache, table[row : row + 1])[-count:])
    case.step._words["indexed"].fill_(2**31 - 1)
    case.step.plan(q_lens, lengths, table)
    new = torch.cat([hidden[-count:] for hidden, count in zip(hiddens, q_lens, strict=True)])
    case.assert_same(case.layer(new, cache), torch.cat(solo))
    case.step.check()


@every_kind
@pytest.mark.parametrize("cache_format", ["native", "fp8_v4"])
def test_a_step_planned_on_the_device_and_captured(kind, cache_format, device):
    case = Case(kind, device, cache_format=cache_format)
    hidden, table = case.hidden(262), case.table([1, 2, 0], [-1, -1, -1])
    cache = case.cache(3)
    wanted = case.run(hidden, (0, *range(250, 263, 2)), case.cache(3), table[:1])
    case.run(hidden, (0, 250), cache, table[:1])
    q_indptr, kv_lens, new = case.table(0, 0, 0), case.table(0, 0), case.hidden(4)

    def decode():
        case.step.plan_decode(q_indptr, kv_lens, table, tokens=4, max_q_len=2)
        return case.layer(new, cache)

    out = decode()
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = decode()
    q_indptr[1:] = 2
    found = []
    for end in range(252, 263, 2):
        kv_lens[0], new[:2] = end, hidden[end - 2 : end]
        if device.type == "cuda":
            graph.replay()
        else:
            out = decode()
        found.append(out[:2].clone())
        assert not out[2:].any()
    case.step.check()
    errors = (torch.cat(found) - wanted[250:]).float().norm(dim=1) / wanted[250:].float().norm(
        dim=1
    )
    assert errors.max() < 1e-5 if device.type == "cpu" else errors.sort()[0][-2] < 0.02
    if cache_format == "fp8_v4":
        # e4m3 moves a value by up to 1/16, and rounded keys change some of the indexer's picks.
        bound = 1 / 8 if kind == "indexed" else 1 / 16
        assert error_of(wanted, expected(case.reference, hidden.float())) < bound


@pytest.mark.parametrize("ranks", [2, 4], ids=["a_group_each", "half_a_group_each"])
def test_ranks_sum_to_the_whole(ranks, device):
    case = Case("dense", device)
    hidden, table = case.hidden(140), case.table([0, 1])
    step = step_for(case.reference.config, device, ranks)
    step.plan([140], [140], table)
    layers = [layer_for(case.reference, step, rank=rank) for rank in range(ranks)]
    case.assert_right(sum(layer(hidden, layer.new_cache(2)).float() for layer in layers), hidden)


def test_loads_the_published_names_and_fp8_weights():
    case = Case("indexed", CPU)
    names = {
        "wq_a.weight": "q_a_proj.weight",
        "q_norm.weight": "q_a_norm.weight",
        "wq_b.weight": "q_b_proj.weight",
        "wkv.weight": "kv_proj.weight",
        "kv_norm.weight": "kv_norm.weight",
        "wo_a.weight": "o_a_proj.weight",
        "wo_b.weight": "o_b_proj.weight",
        "attn_sink": "sinks",
        "indexer.wq_b.weight": "compressor.indexer.q_b_proj.weight",
        "indexer.weights_proj.weight": "compressor.indexer.scorer.weights_proj.weight",
    }
    for published, own in (
        ("compressor", "compressor"),
        ("indexer.compressor", "compressor.indexer"),
    ):
        names[f"{published}.wkv.weight"] = f"{own}.kv_proj.weight"
        names[f"{published}.wgate.weight"] = f"{own}.gate_proj.weight"
        names[f"{published}.norm.weight"] = f"{own}.kv_norm.weight"
        names[f"{published}.ape"] = f"{own}.position_bias"
    own = case.layer.state_dict()
    weights = {published: own[name] for published, name in names.items()}
    weights["wkv.weight"] = (own["kv_proj.weight"] * 8).to(torch.float8_e4m3fn)
    weights["wkv.scale"] = torch.full((1, 1), 127 - 3, dtype=torch.uint8)
    loaded = lt.Layer(case.step.model, case.step, index=1, weights=weights).state_dict()
    own["kv_proj.weight"] = weights["wkv.weight"].float() / 8
    torch.testing.assert_close(loaded, own, rtol=0, atol=0)


def test_compiles_whole():
    case = Case("indexed", CPU)
    hidden, table = case.hidden(150), case.table([0, 1])
    case.layer = torch.compile(case.layer, fullgraph=True, backend="aot_eager")
    case.assert_right(case.run(hidden, (0, 75, 150), case.cache(2), table), hidden)


@pytest.mark.parametrize("window_table", [[-1, 1], [9, 1], [0]], ids=["freed", "outside", "narrow"])
def test_a_missing_window_page_is_reported(window_table, device):
    case = Case("dense", device)
    options = {"window_table": case.table(window_table)}
    with pytest.raises(lt.Error, match="slot"):
        case.run(
            case.hidden(200), (130, 200), case.layer.new_cache(2), case.table([0, 1]), **options
        )
    case.step.check()


def test_misuse_is_refused_with_the_cause():
    case = Case("indexed", CPU)
    model, step, table = case.step.model, case.step, case.table([0])
    hidden, lengths = case.hidden(1), case.table(1)
    step.plan([1], [1], table)
    for call, message in (
        (lambda: case.layer(hidden, step.attention.new_cache(1)), "must be a LayerCache"),
        (
            lambda: case.layer(hidden, step.new_cache(2, 1)),
            "must have window, rows, state, indexer",
        ),
        (lambda: lt.Layer(model, lt.Step(step.attention)), "must be WindowStep"),
        (lambda: lt.Layer(model, step, index=4), "layer is 4"),
        (lambda: step_for(case.reference.config, CPU, page_size=64), "multiple of 128"),
        (lambda: lt.WindowStep(lt.Model.from_config("glm-5"), step.attention), "has no window"),
        (lambda: step.plan([1], [129], table), "has pages for 128 keys"),
        (lambda: step.plan([1], [1], table, window_table=table.long()), "window_table is"),
        (lambda: step.plan_decode(table, lengths, table, tokens=1, tree_mask=lengths), "a chain"),
    ):
        with pytest.raises(lt.Error, match=message):
            call()
