"""transformers' DeepSeek-V4, patched and not."""

import copy

import pytest
import torch

import latentia as lt
from latentia.integrations.transformers import patch
from v4_models import config_for, dtype_for, error_of, randomise, transformers

CPU = torch.device("cpu")


def model_for(device, dtype=torch.float32):
    torch.manual_seed(0)
    model = transformers.DeepseekV4ForCausalLM(
        config_for(device, eos_token_id=None, pad_token_id=0)
    )
    for layer in model.model.layers:
        randomise(layer.self_attn)
    # As from_pretrained does, this leaves the rest in float32.
    for name, weight in model.named_parameters():
        if not any(part in name.split(".") for part in model._keep_in_fp32_modules_strict):
            weight.data = weight.data.bfloat16().to(dtype)
    return model.to(device).eval()


@pytest.fixture(scope="module")
def models():
    model = model_for(CPU)
    return model, patch(copy.deepcopy(model), max_tokens=200)


def prompts(*lengths, device=CPU):
    torch.manual_seed(1)
    ids = torch.randint(1, 97, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def test_greedy_tokens_are_the_same(models):
    options = {"max_new_tokens": 32, "output_logits": True, "return_dict_in_generate": True}
    wanted, found = (model.generate(**prompts(370, 110), **options) for model in models)
    assert torch.equal(found.sequences, wanted.sequences)
    assert error_of(torch.stack(found.logits), torch.stack(wanted.logits)) < 1e-5


def test_beams_are_the_same(models):
    options = {"max_new_tokens": 6, "num_beams": 2, "num_return_sequences": 2}
    wanted, found = (model.generate(**prompts(126), **options) for model in models)
    assert torch.equal(found, wanted)


@torch.no_grad()
def test_a_cache_can_be_continued_and_cropped(models):
    model, patched = models
    ids = prompts(700)["input_ids"]
    wanted = model(ids, use_cache=False).logits
    assert error_of(patched(ids, use_cache=False).logits, wanted) < 1e-5
    cache, start = transformers.DynamicCache(config=model.config), 0
    for end in (3, 450, 451, 514, 700):
        if start:
            patched(ids[:, :64], cache=cache)
            cache.crop(-64)
        assert error_of(patched(ids[:, start:end], cache=cache).logits, wanted[:, start:end]) < 1e-5
        start = end
    with pytest.raises(lt.Error, match="cropped by 64 tokens at most"):
        cache.crop(-65)


@pytest.mark.gpu
@torch.no_grad()
def test_the_error_in_bfloat16_is_near_that_of_transformers():
    device = torch.device("cuda")
    ids = prompts(332, device=device)["input_ids"]
    exact, own = (
        model_for(device, dtype)(ids).logits for dtype in (torch.float32, dtype_for(device))
    )
    patched = patch(model_for(device, dtype_for(device)))
    cache = transformers.DynamicCache(config=patched.config)
    found = [patched(part, cache=cache).logits for part in ids.split([129, 171, *[1] * 32], 1)]
    assert error_of(torch.cat(found, 1), exact) <= 1.5 * error_of(own, exact)


def test_what_would_be_wrong_is_refused(models):
    model, patched = models
    inputs = prompts(8)
    inputs["attention_mask"][0, 3] = 0
    with pytest.raises(lt.Error, match="padding between tokens"):
        patched(**inputs)
    hooked = copy.deepcopy(model)
    hooked.model.layers[1].self_attn.compressor.register_forward_hook(lambda *_: None)
    with pytest.raises(lt.Error, match="compressor is replaced, hooked"):
        patch(hooked)
