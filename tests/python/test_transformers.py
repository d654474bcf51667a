"""`patch(model)` against the same model without it."""

import copy

import pytest
import torch
import transformers

import latentia as lt
from latentia.integrations.transformers import MODEL_TYPES, patch
from mla_models import FLOAT32_ERROR, relative_error, seed_weights, small_config

# The cache's older name, which every release of transformers 5 takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PROMPTS = torch.randint(2, 97, (3, 21), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(21) >= torch.tensor([[0], [17], [6]])).long()


def build(architecture="deepseek_v3", **overrides):
    config = small_config(architecture, **overrides)
    return seed_weights(transformers.AutoModelForCausalLM.from_config(config))


def both(architecture="deepseek_v3", **limits):
    model = build(architecture)
    return model, patch(copy.deepcopy(model), **{"page_size": 8, "max_tokens": 64} | limits)


def generate(model, prompts=PROMPTS, attention_mask=LEFT_PADDED, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": 12, "do_sample": False} | options
    return model.generate(prompts, attention_mask=attention_mask, **options)


@pytest.mark.parametrize("architecture", MODEL_TYPES)
def test_same_greedy_tokens_and_logits(architecture):
    expected, out = (
        generate(model, output_logits=True, return_dict_in_generate=True)
        for model in both(architecture)
    )
    assert torch.equal(out.sequences, expected.sequences)
    assert relative_error(torch.stack(out.logits), torch.stack(expected.logits)) < FLOAT32_ERROR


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
def test_ways_to_generate(options):
    expected, out = (generate(model, **options) for model in both(max_tokens=16))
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


@pytest.mark.parametrize("architecture", ["deepseek_v3", "glm4_moe_lite", "minicpm3"])
def test_bfloat16_logits_are_as_close_as_transformers_own(device, architecture, record_property):
    def logits(model):
        # Right padding, then single tokens on the cache.
        mask, tokens = LEFT_PADDED.flip(1).to(device), PROMPTS.to(device)
        results = [model(tokens, mask)]
        for token in tokens.split(1, 1):
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            results.append(model(token, mask, past_key_values=results[-1].past_key_values))
        return torch.cat([result.logits for result in results], 1)[mask.bool()]

    model = build(architecture).to(device)
    expected = logits(model)
    # As from_pretrained does, this leaves the rotary table in float32.
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    own_error = relative_error(logits(model), expected)
    error = relative_error(logits(patch(model, max_tokens=64)), expected)
    record_property("errors", f"patched {error:.2e}, unpatched {own_error:.2e}")
    assert error <= 1.5 * own_error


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


def test_refuses_other_models():
    with pytest.raises(lt.Error, match="model_type is 'llama'"):
        patch(build("llama"))
    with pytest.raises(lt.Error, match="already patched"):
        patch(both()[1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: own.add_module("gate", torch.nn.Linear(2, 2)), r"gate\.weight"),
        (lambda own: own.o_proj.to(torch.float8_e4m3fn), "quantised"),
        (lambda own: own.to("meta"), "use one device"),
        (lambda own: setattr(own, "__class__", type("Own", (type(own),), {})), "remote_code"),
    ],
    ids=["extra weight", "quantised", "two devices", "remote code"],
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
