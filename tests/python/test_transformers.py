"""`patch(model)` against the same model without it."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import latentia as lt
from families import GPU_FAMILIES, build
from latentia.integrations.transformers import MODEL_TYPES, patch
from mla_models import FLOAT32_ERROR, YARN, relative_error

# The cache's older name, which every release of transformers 5 takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PROMPTS = torch.randint(2, 97, (3, 21), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(21) >= torch.tensor([[0], [17], [6]])).long()


def both(architecture="deepseek_v3", overrides=None, **limits):
    model = build(architecture, **overrides or {})
    return model, patch(copy.deepcopy(model), **{"page_size": 8, "max_tokens": 64} | limits)


def generate(model, prompts=PROMPTS, attention_mask=LEFT_PADDED, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": 12, "do_sample": False} | options
    return model.generate(prompts, attention_mask=attention_mask, **options)


def assert_same_generation(models, **options):
    options = {"output_logits": True, "return_dict_in_generate": True} | options
    expected, out = (generate(model, **options) for model in models)
    assert torch.equal(out.sequences, expected.sequences)
    assert relative_error(torch.stack(out.logits), torch.stack(expected.logits)) < FLOAT32_ERROR
    return out


@pytest.mark.parametrize("architecture", [name for name in MODEL_TYPES if name != "deepseek_v4"])
def test_same_greedy_tokens_and_logits(architecture):
    """Sparse models keep 8 keys. The rows start with 21, 4 and 15, so one grows past that."""
    models = both(architecture, max_tokens=32)
    out = assert_same_generation(models, max_new_tokens=8)
    layers = [each for each in models[1].modules() if isinstance(each, lt.Layer)]
    assert len(layers) == lt.Model.from_config(models[1].config).layers
    assert out.past_key_values.layers[layers[0].layer_idx].pages.any()


@pytest.mark.parametrize("architecture", ["glm5_next", "mistral_large4"])
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"use_cache": False}], ids=str)
def test_pooled_keys_and_shared_caches_in_other_ways_to_generate(architecture, options):
    assert_same_generation(both(architecture, max_tokens=32), max_new_tokens=4, **options)


def test_a_cache_of_pooled_keys_is_cropped_within_a_limit():
    layer = both("glm5_next")[1](PROMPTS.repeat(1, 4)).past_key_values.layers[1]
    layer.crop(-60)
    with pytest.raises(lt.Error, match="64 tokens at most"):
        layer.crop(-5)


def test_an_images_positions_have_three_axes():
    positions = torch.randint(50, (3, 3, 21), generator=torch.Generator().manual_seed(0))
    expected, out = (model(PROMPTS, position_ids=positions).logits for model in both("hy_v4_vl"))
    assert relative_error(out, expected) < FLOAT32_ERROR


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("deepseek_v2", {"rope_interleave": False}),
        ("minicpm3", {"rope_interleave": True}),
        ("deepseek_v32", {"indexer_rope_interleave": True, "index_topk_freq": 2}),
        ("youtu", {"mla_use_nope": True, "mla_use_output_gate": True, "index_topk": 4}),
        (
            "deepseek_v3",
            {"rope_parameters": YARN | {"apply_yarn_scaling": False, "llama_4_scaling_beta": 1}},
        ),
    ],
)
def test_fields_that_transformers_ignores_change_nothing(architecture, overrides):
    assert_same_generation(both(architecture, overrides), max_new_tokens=2)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "short_factor": [1.0] * 32,
            "long_factor": [3.0] * 32,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_generates_past_max_position_embeddings(rope):
    overrides = {"max_position_embeddings": 23, "rope_parameters": rope | {"rope_theta": 100.0}}
    assert_same_generation(both("youtu", overrides), max_new_tokens=6)


def test_more_sequences_than_the_default_limit_but_not_than_a_given_one():
    prompts = PROMPTS[:, :2].repeat(100, 1)
    models = both("minicpm3", max_tokens=600)
    assert_same_generation(models, prompts=prompts, attention_mask=None, max_new_tokens=2)
    with pytest.raises(lt.Error, match="3 sequences; max_batch is 2"):
        both(max_batch=2)[1](PROMPTS)
    with pytest.raises(lt.Error, match="21 tokens; max_context is 20"):
        both(max_context=20)[1](PROMPTS)


def test_threads_share_one_model():
    original, model = both("glm_moe_dsa")

    def run(model, row):
        return generate(model, PROMPTS[row % 3, None, row:], None, max_new_tokens=5)

    with ThreadPoolExecutor(3) as pool:
        outs = list(pool.map(run, [model] * 6, range(6)))
    assert all(torch.equal(out, run(original, row)) for row, out in enumerate(outs))


def test_copies_are_patched_and_independent():
    original, model = both("deepseek_v32")
    model(PROMPTS)
    file = io.BytesIO()
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    for other in copies:
        assert_same_generation((original, other), max_new_tokens=2)
        assert other.model.layers[0].self_attn.step is not model.model.layers[0].self_attn.step


def test_continuous_batching_gives_the_same_tokens():
    pytest.importorskip("transformers", "5.27")
    prompts = [PROMPTS[0].tolist(), PROMPTS[1, :5].tolist()]
    options = {
        "generation_config": transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=4, max_batch_tokens=32
        ),
    }
    model = both()[1]
    results = model.generate_batch(prompts, **options).values()
    for prompt, result in zip(prompts, results, strict=True):
        expected = generate(model, torch.tensor([prompt]), None, max_new_tokens=3)
        assert result.generated_tokens == expected[0, -3:].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 8},
        # Drafts that are rejected crop the cache.
        {"prompts": PROMPTS[:1] % 3 + 2, "attention_mask": None, "prompt_lookup_num_tokens": 3},
    ],
    ids=["sampling", "beams", "no cache", "chunks", "drafts"],
)
@pytest.mark.parametrize("architecture", ["deepseek_v3", "glm_moe_dsa"])
def test_ways_to_generate(architecture, options):
    expected, out = (generate(model, **options) for model in both(architecture, max_tokens=16))
    assert torch.equal(out, expected)


def test_second_turn_on_a_kept_cache():
    results = []
    for model in both():
        cache = transformers.DynamicCache()
        first = generate(model, past_key_values=cache)
        # The second message is padded too, which leaves holes in the mask.
        mask = torch.cat([LEFT_PADDED, torch.ones(3, 12).long(), LEFT_PADDED], 1)
        prompts = torch.cat([first, PROMPTS], 1)
        results.append(generate(model, prompts, mask, past_key_values=copy.deepcopy(cache)))
        assert torch.equal(generate(model, prompts, mask, past_key_values=cache), results[-1])
    assert torch.equal(*results)


def logits_of(model, device, columns=21, decodes=6):
    """Right padding, then single tokens on the cache."""
    tokens = torch.randint(2, 97, (3, columns), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(columns) < columns - torch.tensor([[0], [17], [6]])).long()
    mask, tokens = mask.to(device), tokens.to(device)
    results = [model(input_ids=tokens, attention_mask=mask)]
    for token in tokens[:, :decodes].split(1, 1):
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        cache = results[-1].past_key_values
        results.append(model(input_ids=token, attention_mask=mask, past_key_values=cache))
    return torch.cat([result.logits for result in results], 1)[mask.bool()]


def mean_error(out, expected):
    """Over tokens, so that one near-tie among a sparse model's picks does not decide it."""
    return ((out.float() - expected).norm(dim=1) / expected.norm(dim=1)).mean().item()


@pytest.mark.parametrize(
    ("device", "architecture"),
    [("cpu", name) for name in ("deepseek_v3", "minicpm3", "deepseek_v32", "glm_moe_dsa")]
    + [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in GPU_FAMILIES],
)
def test_bfloat16_logits_are_as_close_as_transformers_own(device, architecture, record_property):
    model = build(architecture, top_k=32).to(device)
    shape = (256, 21) if device == "cuda" else (80, 4)
    expected = logits_of(model, device, *shape)
    # As from_pretrained does, this leaves the rotary table in float32.
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    own_error = mean_error(logits_of(model, device, *shape), expected)
    error = mean_error(logits_of(patch(model, max_tokens=512), device, *shape), expected)
    record_property("errors", f"patched {error:.2e}, unpatched {own_error:.2e}")
    assert error <= 1.5 * own_error


def test_autocast_over_float32_weights(device):
    model = build().to(device)
    expected = logits_of(model, device)
    with torch.autocast(device.type, torch.bfloat16):
        own_error = mean_error(logits_of(model, device), expected)
    patch(model, max_tokens=64)
    with torch.autocast(device.type, torch.bfloat16):
        assert mean_error(logits_of(model, device), expected) <= 1.5 * own_error
    assert model.model.layers[0].self_attn.step.attention.config.dtype == torch.bfloat16


@pytest.mark.gpu
def test_layers_on_several_devices():
    """The hooks move each block's inputs, as those of a `device_map` do."""

    def moved(value, device):
        if isinstance(value, tuple):
            return tuple(moved(each, device) for each in value)
        return value.to(device) if torch.is_tensor(value) else value

    # The last layer attends to picks that were made on the other device.
    model = build("glm_moe_dsa", num_hidden_layers=2, indexer_types=["full", "shared"]).bfloat16()
    expected = logits_of(patch(model, max_tokens=64), "cpu")
    block = model.model.layers[1].cuda()
    block.register_forward_pre_hook(
        lambda _, args, kwargs: (moved(args, 0), {k: moved(v, 0) for k, v in kwargs.items()}),
        with_kwargs=True,
    )
    block.register_forward_hook(lambda _, args, out: moved(out, "cpu"))
    assert mean_error(logits_of(model, "cpu"), expected.float()) < 0.02
    assert block.self_attn.step.attention.device.type == "cuda"


def test_fp8_block_cache_is_smaller_and_close():
    original, model = both(cache_format="fp8_block")
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    expected, out = generate(original, **options), generate(model, **options)
    assert out.past_key_values.layers[0].pages[0, 0, 0].nbytes == 656
    # e4m3 rounds a value by up to one part in 16.
    assert FLOAT32_ERROR < relative_error(out.logits[0], expected.logits[0]) < 1 / 16
    with pytest.raises(lt.Error, match="use 'fp8_block'"):
        both(cache_format="fp8")


def test_keeps_the_weights_and_their_names():
    model = build()
    before = {name: weight.data_ptr() for name, weight in model.state_dict().items()}
    after = patch(model, max_tokens=64).state_dict()
    assert {name: weight.data_ptr() for name, weight in after.items()} == before


def test_refuses_what_would_differ_from_the_unpatched_model(monkeypatch):
    with pytest.raises(lt.Error, match="latent_dim comes from the model"):
        both(latent_dim=256)
    crossed = {"no_rope_layers": [1] * 4, "kv_source_layers": [0, 1, 0, 1]}
    with pytest.raises(lt.Error, match="transformers gives it that of layer 1"):
        both("mistral_large4", crossed)
    model = build("hy_v4")
    monkeypatch.setattr("latentia.integrations.transformers.transformers.__version__", "5.17.0")
    with pytest.raises(lt.Error, match=r"hy_v4 needs transformers 5\.27"):
        patch(model)


def test_refuses_other_models():
    with pytest.raises(lt.Error, match="llama does not use MLA"):
        patch(build("llama"))
    with pytest.raises(lt.Error, match=r"window \(sliding_window\)"):
        patch(build(sliding_window=8))
    with pytest.raises(lt.Error, match="already patched"):
        patch(both()[1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: own.add_module("gate", torch.nn.Linear(2, 2)), "attention has gate"),
        (lambda own: delattr(own, "q_a_layernorm"), "attention lacks q_a_layernorm"),
        (lambda own: setattr(own, "forward", print), "forward replaced"),
        (lambda own: setattr(own, "__class__", type("Own", (type(own),), {})), "remote_code"),
    ],
    ids=["extra weight", "missing norm", "own forward", "remote code"],
)
def test_refuses_other_attention_and_leaves_the_model_whole(change, cause):
    model = build()
    change(model.model.layers[1].self_attn)
    with pytest.raises(lt.Error, match=cause):
        patch(model, max_tokens=64)
    assert not any(isinstance(module, lt.Layer) for module in model.modules())


def test_refuses_calls_it_would_get_wrong():
    original, model = both()
    with pytest.raises(lt.Error, match="StaticCache is not supported"):
        generate(model, cache_implementation="static")
    with pytest.raises(lt.Error, match="output_attentions"):
        model(PROMPTS, output_attentions=True)
    with pytest.raises(lt.Error, match=r"attention_mask must be \[3, 21\]"):
        model(PROMPTS, torch.ones(3, 1, 21, 21))
    with pytest.raises(lt.Error, match="is_causal is False"):
        model(PROMPTS, is_causal=False)
    with pytest.raises(lt.Error, match="packed"):
        model(PROMPTS[:1], cu_seq_lens_q=torch.tensor([0, 7, 21]))
    with pytest.raises(lt.Error, match="packed"):
        model(PROMPTS, position_ids=torch.arange(21)[None] % 7, use_cache=False)
    with pytest.raises(lt.Error, match="filled by another model"):
        model(PROMPTS, past_key_values=original(PROMPTS).past_key_values)

    cache = model(PROMPTS, LEFT_PADDED).past_key_values
    with pytest.raises(lt.Error, match="mask that the cache was filled under"):
        model(PROMPTS, past_key_values=cache)
    with pytest.raises(lt.Error, match="filled by a patched model"):
        original(PROMPTS, past_key_values=cache)
    with pytest.raises(lt.Error, match="no backward pass"):
        model.requires_grad_()(PROMPTS).logits.sum().backward()
