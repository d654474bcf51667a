"""`Layer`s with gates, scales, sinks and indexers, against the models that have them."""

import copy
import dataclasses
import functools
import io

import pytest
import torch

import latentia as lt
from families import build
from latentia.integrations.transformers import MODEL_TYPES
from mla_models import (
    FLOAT32_ERROR,
    GPU,
    Batch,
    Oracle,
    new_step,
    relative_error,
    seed_weights,
    small_config,
)

TOKENS = 40
LIMITS = {"max_batch": 4, "max_tokens": 64, "page_size": 8, "dtype": torch.float32}


@dataclasses.dataclass
class Recorded:
    """What one of a transformers model's attention modules got and gave, for one request."""

    weights: dict
    hidden: torch.Tensor
    embeddings: tuple | None
    out: torch.Tensor
    picks: torch.Tensor | None = None


@functools.cache
def record(architecture, tokens=TOKENS):
    source, records, picks = build(architecture), {}, {}

    def keep(module, args, kwargs, out):
        index, embeddings = module.layer_idx, kwargs.get("position_embeddings")
        hidden = kwargs["hidden_states"][0]
        records[index] = Recorded(
            module.state_dict(), hidden, embeddings, out[0][0], picks.get(index)
        )

    for module in source.modules():
        if hasattr(module, "kv_b_proj"):
            module.register_forward_hook(keep, with_kwargs=True)
        elif hasattr(module, "wq_b"):
            module.register_forward_hook(lambda own, _, out: picks.update({own.layer_idx: out[0]}))
    source(input_ids=torch.randint(2, 97, (1, tokens)))
    return lt.Model.from_config(source.config), records


def make_layer(model, weights=None, index=None, device="cpu", form="auto", rank=None, **config):
    attention = lt.Attention(model.config(layer=index, **LIMITS | config), device)
    step = new_step(model, attention, form=form)
    return lt.Layer(model, step, index=index, weights=weights, rank=rank)


@pytest.mark.parametrize("architecture", [name for name in MODEL_TYPES if name != "deepseek_v4"])
def test_every_layer_of_every_model(architecture):
    """Each layer has a step of its own here, so picks are handed on as between pipeline stages."""
    model, records = record(architecture)
    batches = {}
    for index, recorded in records.items():
        torch.manual_seed(0)  # The layers share one block table.
        batches[index] = Batch(make_layer(model, recorded.weights, index), [recorded.hidden])
        if model.cache_sources:
            batches[index].cache = batches[model.cache_sources[index]].cache

    done = 0
    for tokens, on_device in [(5, False), (2, True), (22, False), (1, True), (7, True), (3, False)]:
        rows, picks = slice(done, done + tokens), None
        for index, batch in batches.items():
            step, hidden, more = batch.layer.step, batch.take([tokens]), dict(batch.more)
            if on_device:
                step.plan_decode(*batch.device_lengths([tokens]), batch.table, tokens=tokens)
            else:
                step.plan([tokens], batch.kv_lens, batch.table)
            if not batch.layer.has_indexer:
                step.picks = picks
            if model.learned_rotary:
                more["rotation"] = [table[0, rows, :32] for table in records[index].embeddings]
            out = batch.layer(hidden, batch.cache, **more)
            assert relative_error(out, records[index].out[rows]) < FLOAT32_ERROR
            picks = step.picks
        done += tokens


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("architecture", ["deepseek_v32", "glm_moe_dsa"])
def test_the_indexer_has_its_own_rotary_style(architecture, device, dtype):
    model, records = record(architecture, 64)
    expected = [set(row) & set(range(at + 1)) for at, row in enumerate(records[0].picks.tolist())]

    def misses(model):
        """Of each token, how many picks differ."""
        layer = make_layer(model, records[0].weights, device=device, dtype=dtype)
        batch = Batch(layer, [records[0].hidden.to(device)])
        batch.table = batch.table.sort().values  # Slots are then positions.
        batch.step(64)
        picked = [set(row) - {-1} for row in layer.step.picks.tolist()]
        assert list(map(len, picked)) == list(map(len, expected))
        return [len(right - found) for found, right in zip(picked, expected, strict=True)]

    # Of the 448 picks past the eighth token, rounding changes those that are nearly tied.
    assert sum(misses(model)) <= (0 if dtype == torch.float32 else 20)
    other = {"half_split": "interleaved", "interleaved": "half_split"}[model.indexer_rotary_style]
    wrong = misses(dataclasses.replace(model, indexer_rotary_style=other))
    assert not any(wrong[:8])
    assert sum(count > 0 for count in wrong) > 40


@pytest.mark.parametrize("form", ["absorbed", "expanded", "sparse"])
@pytest.mark.parametrize("architecture", ["hy_v4", "glm5_next"])
def test_short_requests_attend_densely_beside_sparse_ones(architecture, form):
    model, records = record(architecture)
    recorded = next(iter(records.values()))
    batch = Batch(make_layer(model, recorded.weights, form=form), [recorded.hidden] * 4)
    batch.step(2, 19, 0, 6)
    out = batch.step(6, 1, 5, 3)
    assert batch.layer.step.forms == [form, "sparse", form, "sparse"]
    expected = recorded.out[[*range(2, 8), 19, *range(5), *range(6, 9)]]
    assert relative_error(out, expected) < FLOAT32_ERROR

    # A request without tokens and two rows of padding, as a CUDA graph's step has them.
    hidden = torch.cat([batch.take([4, 0, 1, 3]), torch.randn(2, 128)])
    batch.layer.step.plan_decode(*batch.device_lengths([4, 0, 1, 3]), batch.table, tokens=10)
    out = batch.layer(hidden, batch.cache, **batch.more)
    assert relative_error(out[:8], recorded.out[[8, 9, 10, 11, 5, 9, 10, 11]]) < FLOAT32_ERROR
    assert not out[8:].any()
    assert relative_error(batch.step(4, 4, 0, 0)[4:], recorded.out[20:24]) < FLOAT32_ERROR


@pytest.mark.parametrize("architecture", ["hy_v4", "axk2", "bailing_hybrid"])
def test_ranks_divide_gates_and_sinks_and_keep_the_whole_indexer(architecture):
    model, records = record(architecture)
    recorded = next(iter(records.values()))
    layers = [make_layer(model, recorded.weights, tensor_parallel=2, rank=rank) for rank in (0, 1)]
    out = sum(Batch(layer, [recorded.hidden]).step(TOKENS) for layer in layers)
    assert relative_error(out, recorded.out) < FLOAT32_ERROR


def test_loads_the_names_of_published_checkpoints():
    model, records = record("hy_v4")
    renamed = dict(records[0].weights)
    renamed["linear_gate.weight"] = renamed.pop("gate_proj.weight")
    renamed["learnable_sink_param"] = renamed.pop("sinks")
    torch.testing.assert_close(
        dict(make_layer(model, renamed).state_dict()), dict(records[0].weights)
    )


@pytest.mark.parametrize("architecture", ["hy_v4", "glm5_next"])
def test_a_sparse_layer_compiles_and_is_copied(architecture):
    torch.compiler.reset()
    model, records = record(architecture)
    recorded, file = next(iter(records.values())), io.BytesIO()
    torch.save(copy.deepcopy(make_layer(model, recorded.weights)), file)
    layer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    batch = Batch(layer, [recorded.hidden])
    outs = [batch.step(20)]
    layer.compile(fullgraph=True, backend="aot_eager")
    outs += [batch.decode(3), batch.decode(3)]
    assert relative_error(torch.cat(outs), recorded.out[:26]) < FLOAT32_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("cache_format", ["native", "fp8_block"])
@pytest.mark.parametrize("architecture", ["deepseek_v32", "hy_v4"])
def test_a_graph_replays_a_sparse_layer(architecture, cache_format):
    model, records = record(architecture)
    options = {"device": "cuda", "dtype": torch.bfloat16, "cache_format": cache_format}
    layer = make_layer(model, records[0].weights, **options)
    batch = Batch(layer, [records[0].hidden.cuda()] * 2)
    batch.step(20, 3)
    hidden = batch.take([1, 1])
    q_indptr, kv_lens = batch.device_lengths([1, 1])

    def decode():
        layer.step.plan_decode(q_indptr, kv_lens, batch.table, tokens=2)
        return layer(hidden, batch.cache, **batch.more)

    decode()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode()
    for _ in range(8):
        hidden.copy_(batch.take([1, 1]))
        kv_lens += 1
        graph.replay()
        assert torch.equal(out, decode())
    layer.step.attention.check()
    layer.step.indexer.check()


def test_refuses_what_a_sparse_layer_would_get_wrong():
    model, records = record("glm_moe_dsa")
    layer = make_layer(model)
    step, batch = layer.step, Batch(layer, [records[0].hidden])
    with pytest.raises(lt.Error, match="sparse, but the step has no indexer"):
        lt.Layer(model, lt.Step(step.attention))
    with pytest.raises(lt.Error, match="has top_k 8; the model needs 16"):
        lt.Layer(dataclasses.replace(model, indexer_top_k=16), step)
    with pytest.raises(lt.Error, match="tree_mask is not supported with an indexer"):
        batch.decode(2, tree_mask=torch.tensor([1, 2]))
    step.plan([20], [20], batch.table)
    with pytest.raises(lt.Error, match="takes its indexer_cache"):
        layer(records[0].hidden[:20], batch.cache)
    with pytest.raises(lt.Error, match="no layer with an indexer has run"):
        lt.Layer(model, step, index=1)(records[0].hidden[:20], batch.cache)


def test_refuses_to_go_without_learned_frequencies_or_a_pools_state():
    model, records = record("mistral_large4")
    with pytest.raises(lt.Error, match="pass rotation="):
        Batch(make_layer(model), [records[0].hidden]).step(3)
    with pytest.raises(lt.Error, match=r"model\.config\(layer=1\)"):
        lt.Layer(model, make_layer(model).step, index=1)
    batch = Batch(make_layer(record("glm5_next")[0]), [records[0].hidden])
    del batch.more["indexer_state"]
    with pytest.raises(lt.Error, match="indexer_state must be"):
        batch.step(3)


def unrotated_attention(layer, model, hidden):
    """The layer's formulas in float64, for a model with a query latent and no rotary embedding."""
    weights = {name: weight.double() for name, weight in layer.state_dict().items()}

    def project(name, values):
        return values @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def normalise(name, values):
        if f"{name}.weight" not in weights:
            return values
        size = (values.square().mean(1, keepdim=True) + model.norm_epsilon).sqrt()
        return values / size * weights[f"{name}.weight"]

    hidden, shape = hidden.double(), (len(hidden), model.heads, -1)
    q = project("q_b_proj", normalise("q_a_layernorm", project("q_a_proj", hidden))).view(shape)
    latent, shared = project("kv_a_proj_with_mqa", hidden).split([512, 64], 1)
    own, v = project("kv_b_proj", normalise("kv_a_layernorm", latent)).view(shape).split(128, 2)
    k = torch.cat([own, shared[:, None].expand(shape)], 2)
    scores = torch.einsum("qhd,khd->hqk", q, k) * model.softmax_scale
    scores += torch.full_like(scores[0], -torch.inf).triu(1)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(2), v).flatten(1)
    if "g_proj.weight" in weights:
        out *= project("g_proj", hidden).sigmoid()
    return project("o_proj", out)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_kimi_k3s_gate(device):
    model = lt.Model.from_config("kimi-k3")
    dtype, limit = torch.bfloat16, 0.02  # Some ten roundings, each by 0.002 on average.
    if device == "cpu":
        model = dataclasses.replace(model, heads=3, hidden_size=64, q_lora_rank=32)
        dtype, limit = torch.float32, FLOAT32_ERROR
    hidden = torch.randn(TOKENS, model.hidden_size, device=device).bfloat16()
    for form in ("absorbed", "expanded"):
        layer = seed_weights(make_layer(model, device=device, form=form, dtype=dtype))
        assert layer.g_proj.weight.shape == (model.heads * 128, model.hidden_size)
        batch = Batch(layer, [hidden])
        out = torch.cat([batch.step(TOKENS - 2), batch.decode(2)])
        assert relative_error(out, unrotated_attention(layer, model, hidden)) < limit


def test_a_converted_model_has_a_query_bias_and_no_latent_norms():
    fields = {"qk_latent_layernorm": False, "attention_bias": True, "query_pre_attn_scalar": 64}
    model = lt.Model.from_config(small_config("youtu").to_dict() | fields | {"mla_use_nope": True})
    layer, hidden = seed_weights(make_layer(model)), torch.randn(9, 128)
    vectors = {name for name, weight in layer.state_dict().items() if weight.dim() == 1}
    assert (vectors, model.softmax_scale) == ({"q_b_proj.bias", "kv_a_proj_with_mqa.bias"}, 1 / 8)
    expected = unrotated_attention(layer, model, hidden)
    assert relative_error(Batch(layer, [hidden]).step(9), expected) < FLOAT32_ERROR


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {"rope_type": "longrope", "short_factor": [1.5] * 32, "long_factor": [4.0] * 32},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_frequencies_follow_each_requests_own_length(rope):
    rope = rope | {"rope_theta": 100.0, "factor": 4.0}
    oracle = Oracle(small_config("youtu", max_position_embeddings=16, rope_parameters=rope))
    hiddens = [oracle.hidden(tokens) for tokens in (16, 17, 40)]
    outs = Batch(oracle.layer(torch.float32, max_context=64), hiddens).step(16, 17, 40)
    for hidden, out in zip(hiddens, outs.split([16, 17, 40]), strict=True):
        oracle.assert_agrees(hidden, out)
