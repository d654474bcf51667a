"""What `Indexer` and the options of `sparse` refuse, how kernels are chosen, and tracing."""

import pytest
import torch

import latentia as lt
from conformance.cases import SparseCase
from conformance.harness import int32, make_config, make_indexer_config
from conformance.indexer_cases import IndexerCase

V4 = {"heads": 2, "latent_dim": 448, "rope_in_value": True, "cache_format": "fp8_v4"}


def small_case(**fields):
    indexer = lt.Indexer(make_indexer_config(**{"heads": 4, "top_k": 5} | fields), "cpu")
    return IndexerCase(indexer, [1, 2], [70, 9])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("heads", 0),
        ("top_k", 0),
        ("top_k", 2**20 + 1),
        ("top_k", 2.0),
        ("dim", 0),
        ("page_size", 0),
        ("dtype", torch.int8),
        ("cache_format", "fp8_block"),
        ("cache_format", "fp4"),
        ("max_context", 0),
    ],
    ids=str,
)
def test_a_bad_field_is_named(name, value):
    with pytest.raises(lt.Error, match=f"^{name} is"):
        make_indexer_config(**{name: value})


def test_each_class_takes_its_own_config():
    with pytest.raises(lt.Error, match=r"must be a latentia\.IndexerConfig"):
        lt.Indexer(make_config(), "cpu")
    with pytest.raises(lt.Error, match=r"must be a latentia\.Config"):
        lt.Attention(make_indexer_config(), "cpu")


def test_rows_have_the_engines_sizes():
    assert make_indexer_config().cache_row_bytes == 132
    assert make_indexer_config(cache_format="native").cache_row_bytes == 256
    assert make_config(**V4).cache_row_bytes == 584


def test_a_workspace_one_byte_short_is_refused():
    config = make_indexer_config()
    workspace = torch.empty(lt.workspace_bytes(config, "cpu") - 1, dtype=torch.uint8)
    with pytest.raises(lt.Error, match="workspace has"):
        lt.Indexer(config, "cpu", workspace)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q[:, :3], "q has shape"),
        ("q", lambda q: q.half(), "q has dtype float16"),
        ("q", lambda q: q[:1].expand(2**30, -1, -1), "max_tokens is 256"),
        ("weights", lambda weights: weights.bfloat16(), "weights has dtype bfloat16"),
        ("weights", lambda weights: None, "weights is a NoneType"),
        ("keys", lambda keys: keys[..., :128], "keys has shape"),
        ("keys", lambda keys: keys.repeat(1, 1, 2)[..., :132], "a page is stored as a whole"),
        ("out", lambda out: out.long(), "out has dtype int64"),
        ("out", lambda out: out[:1].expand(3, -1), "must not overlap"),
    ],
)
def test_select_names_a_bad_argument(name, change, message):
    case = small_case()
    case.plan()
    arguments = {"q": case.q, "weights": case.weights, "keys": case.keys}
    with pytest.raises(lt.Error, match=message):
        case.indexer.select(**arguments | {name: change(getattr(case, name))})


def test_select_needs_a_good_plan_and_memory_of_its_own():
    case = small_case(top_k=4)
    with pytest.raises(lt.Error, match="call plan first"):
        case.select()
    with pytest.raises(lt.Error, match="ratio is 0"):
        case.indexer.plan(case.q_indptr, case.kv_lens, case.block_table, ratio=0)
    case.out = case.weights.view(torch.int32)
    with pytest.raises(lt.Error, match="out shares"):
        case.launch()


def test_forcing_a_kernel(monkeypatch):
    config = make_indexer_config()

    def kernel(**options):
        chosen = [k.name for k in lt.explain(config, "cpu", **options) if k.verdict == "chosen"]
        indexer = lt.Indexer(config, "cpu", **options)
        assert chosen == [indexer.kernel]
        assert f"{indexer.kernel} is chosen" in indexer.explain()
        return indexer.kernel

    automatic = kernel()
    assert automatic.startswith("cpu_indexer_")
    monkeypatch.setenv("LATENTIA_BACKEND", "reference_decode")
    assert kernel() == automatic
    monkeypatch.setenv("LATENTIA_BACKEND", "reference_indexer")
    assert kernel() == "reference_indexer"
    assert lt.Attention(make_config(), "cpu").decode_kernel.startswith("cpu_")
    monkeypatch.setenv("LATENTIA_INDEXER_BACKEND", "cpu_indexer_generic")
    assert kernel() == "cpu_indexer_generic"
    assert kernel(backend="reference") == "reference_indexer"
    with pytest.raises(lt.Error, match=r"backend is 'fastest'.*reference_indexer"):
        kernel(backend="fastest")


@pytest.mark.parametrize("q_lens", [[1], [2, 9]], ids=["threads share a row", "whole rows"])
def test_the_picks_do_not_depend_on_the_threads(q_lens):
    indexer = lt.Indexer(make_indexer_config(heads=4, top_k=20), "cpu")
    case, before = IndexerCase(indexer, q_lens, [500, 25][: len(q_lens)]), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(case.verify())
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


def test_rope_in_value_is_for_sparse_alone():
    attention = lt.Attention(make_config(**V4), "cpu")
    q, indptr = torch.zeros(1, 2, 512, dtype=torch.bfloat16), int32([0, 1], "cpu")
    for call in (
        lambda: attention.plan(indptr, indptr[1:], indptr[None]),
        lambda: attention.decode(q[..., :448], q[..., 448:], attention.new_cache(1)),
        lambda: attention.prefill(q, q, q[0], q, indptr, indptr),
    ):
        with pytest.raises(lt.Error, match="does not take rope_in_value"):
            call()


@pytest.mark.parametrize("cache_format", ["native", "fp8"])
def test_power_of_two_scales_need_a_format_with_scales(cache_format):
    with pytest.raises(lt.Error, match="power_of_two_scales"):
        make_config(cache_format=cache_format, power_of_two_scales=True)


def test_sparse_names_a_bad_option():
    case = SparseCase(lt.Attention(make_config(**V4), "cpu"), 3, 9)
    cache, indices, lengths = case.cache, case.indices, int32([1, 2, 3], "cpu")
    for options, message in [
        ({"lengths": lengths[:2]}, "lengths has shape"),
        ({"lengths": lengths.long()}, "lengths has dtype"),
        ({"sinks": torch.zeros(3)}, "sinks has shape"),
        ({"max_logits": torch.zeros(3)}, "max_logits has shape"),
        ({"max_logits": case.lse, "lse": case.lse}, "shares"),
        ({"extra": (cache, indices)}, "extra must be"),
        ({"extra": (None, indices, None)}, "extra must be"),
        ({"extra": (cache, None, None)}, "extra's indices is a NoneType"),
        ({"extra": (cache, indices[:2], None)}, "extra's indices has shape"),
        ({"extra": (cache, indices, lengths[:1])}, "extra's lengths has shape"),
        ({"extra": (cache[:, :0], indices, None)}, "extra's cache has pages of no rows"),
        ({"extra": (cache[:, ::2], indices, None)}, "a page is stored as a whole"),
        ({"extra": (cache[..., :528], indices, None)}, "extra's cache has shape"),
    ]:
        with pytest.raises(lt.Error, match=message):
            case.attention.sparse(*case.arguments(), **options)


def test_the_indexer_and_the_options_trace():
    torch.compiler.reset()
    case = small_case()
    case.plan()
    indexer, attention = case.indexer, lt.Attention(make_config(**V4 | {"heads": 4}), "cpu")
    q = torch.randn(3, 4, 512).bfloat16()

    def run(keys, cache):
        indexer.append(keys, case.q[:, 0], case.block_table[0, 0] * 64 + torch.arange(3))
        attention.append(cache, q[:, 0, :448], q[:, 0, 448:], torch.arange(3))
        indices = indexer.select(case.q, case.weights, keys) % 3
        lengths, largest = indices[:, 0] + 1, torch.empty(3, 4)
        options = {"lengths": lengths, "sinks": case.weights[0], "max_logits": largest}
        result = attention.sparse(
            *q.split([448, 64], 2), cache, indices, extra=(cache, indices, None), **options
        )
        return *result, largest, keys

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    results = [call(case.keys.clone(), attention.new_cache(1)) for call in (compiled, run)]
    assert all(map(torch.equal, *results))
