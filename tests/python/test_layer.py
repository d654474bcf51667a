"""`Layer` against transformers' attention modules on the same weights."""

import functools

import pytest
import torch

import latentia as lt
from conformance import formats
from conformance.cases import random_tree, words
from mla_models import (
    ARCHITECTURES,
    FLOAT32_ERROR,
    GPU,
    Batch,
    Oracle,
    relative_error,
    small_config,
)


@functools.cache
def small_oracle(architecture="deepseek_v3", device="cpu"):
    return Oracle(small_config(architecture), device)


def check_prompt_then_decode(oracle, dtype, form, chunks):
    prompt = sum(chunks)
    hidden = oracle.hidden(prompt + 32)
    at_once = Batch(oracle.layer(dtype, form=form, max_tokens=prompt), [hidden])
    oracle.assert_agrees(hidden, at_once.step(prompt), slice(prompt))

    layer = oracle.layer(dtype, form=form, max_tokens=max(chunks), chunk_tokens=max(chunks))
    batch = Batch(layer, [hidden])
    out = torch.cat([batch.step(tokens) for tokens in chunks])
    oracle.assert_agrees(hidden, out, slice(prompt))
    out = torch.cat([batch.decode(1) for _ in range(32)])
    oracle.assert_agrees(hidden, out, slice(prompt, None))
    layer.step.attention.check()


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_agrees_with_transformers(architecture, dtype, form):
    check_prompt_then_decode(small_oracle(architecture), dtype, form, [40, 1, 33, 17])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "heads", "hidden_size", "q_lora_rank"),
    [
        ("deepseek_v3", 128, 7168, 1536),
        ("minicpm3", 40, 2560, 768),
        ("glm4_moe_lite", 20, 2048, 768),
    ],
)
def test_agrees_with_transformers_at_full_size(architecture, heads, hidden_size, q_lora_rank):
    config = small_config(architecture, heads, hidden_size=hidden_size, q_lora_rank=q_lora_rank)
    oracle = Oracle(config, "cuda")
    for form in ("auto", "absorbed", "expanded"):
        check_prompt_then_decode(oracle, torch.bfloat16, form, [512, 1, 400, 87])


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("form", ["absorbed", "expanded"])
@pytest.mark.parametrize("cache_format", formats.FP8_FORMATS)
def test_an_fp8_cache_equals_a_native_one_that_holds_the_same_values(
    cache_format, form, device, monkeypatch
):
    oracle = small_oracle(device=device)
    dtype, limit = (torch.float32, FLOAT32_ERROR) if device == "cpu" else (torch.bfloat16, 0.01)
    hiddens = [oracle.hidden(70), oracle.hidden(9)]
    fp8, native = (
        Batch(
            oracle.layer(dtype, form=form, max_tokens=48, chunk_tokens=48, cache_format=name),
            hiddens,
        )
        for name in (cache_format, "native")
    )
    config, attention = fp8.layer.step.attention.config, native.layer.step.attention
    write = attention.fused_append

    def write_and_round(cache, latent, rope, slots, scale, **steps):
        write(cache, latent, rope, slots, **steps)
        stored = formats.encode(config, torch.cat([latent, rope], 1), fp8.scale)
        cache.flatten(0, 1)[slots] = formats.real_values(config, stored, fp8.scale).to(dtype)

    monkeypatch.setattr(attention, "fused_append", write_and_round)
    outs = [
        torch.cat([batch.step(40, 2), batch.step(29, 4), batch.decode(1, 3)])
        for batch in (fp8, native)
    ]
    assert relative_error(*outs) <= limit


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)],
)
def test_each_token_of_a_tree_continues_its_own_path(device, dtype):
    """The second request has too many new tokens for a tree, and so is a chain."""
    oracle = small_oracle(device=device)
    hidden, chain, masks = oracle.hidden(20 + 12 + 1), oracle.hidden(70), random_tree(12, 0)
    batch = Batch(oracle.layer(dtype), [hidden, chain])
    batch.step(20, 5)
    out = batch.decode(12, 65, tree_mask=words(masks + [0] * 65, device))
    oracle.assert_agrees(chain, out[12:], slice(5, None))
    for mask in masks[-4:]:
        path = [token for token in range(12) if mask >> token & 1]
        sequence = torch.cat([hidden[:20], hidden[20:][path]])
        oracle.assert_agrees(sequence, out[path], slice(20, None))

    starts, accepted = batch.table.new_tensor([20]), words([mask], device)
    batch.layer.step.attention.keep_accepted(batch.cache, batch.table[:1], starts, accepted)
    batch.hiddens[0] = torch.cat([sequence, hidden[-1:]]).to(dtype)
    batch.kv_lens[0] = len(sequence)
    oracle.assert_agrees(batch.hiddens[0], batch.decode(1, 0), slice(-1, None))


def test_rotary_can_be_half_split_or_absent():
    half_split = Oracle(small_config("deepseek_v3", rope_interleave=False))
    assert half_split.model.rotary_style == "half_split"
    check_prompt_then_decode(half_split, torch.float32, "auto", [20, 9])

    oracle = Oracle(small_config("youtu"))
    oracle.model = lt.Model.from_config(oracle.attention.config.to_dict() | {"mla_use_nope": True})
    hidden = oracle.hidden(20)
    out = Batch(oracle.layer(torch.float32), [hidden]).step(20)
    assert relative_error(out, oracle(hidden, positions=torch.zeros(20))) < FLOAT32_ERROR


def test_takes_the_callers_positions():
    oracle = small_oracle()
    hidden, positions = oracle.hidden(20), torch.arange(20) * 3
    out = Batch(oracle.layer(torch.float32), [hidden]).step(20, positions=positions)
    assert relative_error(out, oracle(hidden, positions=positions)) < FLOAT32_ERROR


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (1, 3, 0, 2, 4), (3, 4, 0, 2, 1)])
def test_mixed_batch_in_any_order(device, order):
    oracle = small_oracle(device=device)
    scale = 1 if device == "cpu" else 8  # A GPU needs more work to repay the added launches.
    requests = [
        (300, 1, "absorbed"),
        (0, 300 * scale, "expanded"),
        (200, 5, "absorbed"),
        (60, 350 * scale, "expanded"),
        (7, 0, "absorbed"),
    ]
    contexts, q_lens, forms = zip(*(requests[index] for index in order), strict=True)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    layer = oracle.layer(dtype, max_tokens=sum(q_lens), chunk_tokens=sum(q_lens))
    hiddens = [oracle.hidden(old + new) for old, new in zip(contexts, q_lens, strict=True)]
    batch = Batch(layer, hiddens)
    batch.step(*contexts)
    outs = batch.step(*q_lens).split(q_lens)
    assert layer.step.forms == list(forms)
    for hidden, out, context in zip(hiddens, outs, contexts, strict=True):
        if len(out):
            oracle.assert_agrees(hidden, out, slice(context, None))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("contexts", [(0, 5, 300), (300, 0, 5, 300)])
def test_requests_without_keys_in_a_later_chunk(device, contexts):
    oracle = small_oracle(device=device)
    hiddens = [oracle.hidden(context + 7) for context in contexts]
    outs = []
    for chunk_tokens in (128, 1024):
        layer = oracle.layer(
            torch.bfloat16, form="expanded", max_tokens=128, chunk_tokens=chunk_tokens
        )
        batch = Batch(layer, hiddens)
        for _ in range(5):
            batch.step(*(context // 5 for context in contexts))
        layer.step.workspace.fill_(255)
        outs.append(batch.step(*[7] * len(contexts)).split(7))
    for hidden, chunked, whole in zip(hiddens, *outs, strict=True):
        assert relative_error(chunked, whole) < 0.005
        oracle.assert_agrees(hidden, chunked, slice(-7, None))


def test_tensor_parallel_ranks_add_up():
    oracle = small_oracle("deepseek_v2")
    hidden = oracle.hidden(30)
    layers = [oracle.layer(torch.float32, tensor_parallel=2, rank=rank) for rank in range(2)]
    oracle.assert_agrees(hidden, sum(Batch(layer, [hidden]).step(30) for layer in layers))


def test_loads_whole_or_sharded_weights_inside_another_module():
    oracle = small_oracle()
    sharded = oracle.layer(torch.float32, tensor_parallel=2, rank=1)
    for source in (oracle.attention, sharded):
        layer = lt.Layer(oracle.model, sharded.step, rank=1)
        weights = torch.nn.ModuleDict({"self_attn": source}).state_dict()
        torch.nn.ModuleDict({"self_attn": layer}).load_state_dict(weights)
        torch.testing.assert_close(layer.state_dict(), sharded.state_dict(), rtol=0, atol=0)


def test_shares_the_weights_it_is_given():
    oracle = Oracle(small_config("deepseek_v3"))
    own = oracle.layer(torch.float32).state_dict()
    for name, weight in oracle.attention.state_dict().items():
        assert own[name].data_ptr() == weight.data_ptr()


@pytest.mark.parametrize(
    ("name", "weight", "message"),
    [
        ("o_proj.weight", torch.zeros(128, 512, dtype=torch.float8_e4m3fn), "quantised"),
        ("o_proj.weight_scale_inv", torch.ones(1, 4), "quantised"),
        ("g_proj.weight", torch.ones(512, 128), "g_proj.weight is a weight that"),
        ("indexer.wk.weight", torch.ones(128, 128), "does not implement"),
    ],
)
def test_refuses_weights_it_would_have_to_ignore(name, weight, message):
    layer = small_oracle().layer(torch.float32)
    with pytest.raises(lt.Error, match=message):
        layer.load_state_dict({name: weight}, strict=False)


def test_refuses_models_with_more_in_their_layer_unless_told_to_ignore_it():
    oracle = small_oracle()
    step, fields = oracle.layer(torch.float32).step, oracle.attention.config.to_dict()
    model = lt.Model.from_config(fields | {"softcap": 50, "mla_use_output_gate": True})
    with pytest.raises(lt.Error, match="soft-caps"):
        lt.Layer(model, step)
    plain = lt.Layer(model, step, ignore_extras=True)
    assert plain.state_dict().keys() == oracle.attention.state_dict().keys()


def test_refuses_what_does_not_fit():
    oracle = small_oracle()
    layer = oracle.layer(torch.float32)
    with pytest.raises(lt.Error, match="the step's latent_dim is 512"):
        lt.Layer(small_oracle("minicpm3").model, layer.step)
    with pytest.raises(lt.Error, match="rank is 1"):
        lt.Layer(oracle.model, layer.step, rank=1)
    with pytest.raises(lt.Error, match=r"(?s)Missing key.*o_proj"):
        lt.Layer(oracle.model, layer.step, weights={})

    batch = Batch(layer, [oracle.hidden(4)])
    with pytest.raises(lt.Error, match="no plan"):
        layer(torch.zeros(4, 128), batch.cache)
    batch.step(4)
    with pytest.raises(lt.Error, match="3 tokens; the step was planned for 4"):
        layer(torch.zeros(3, 128), batch.cache)
    with pytest.raises(lt.Error, match=r"hidden is torch.float32 \[1, 4, 128\]"):
        layer(torch.zeros(1, 4, 128), batch.cache)
