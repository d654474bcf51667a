"""Reading DeepSeek-V4's config, and sizing its caches."""

import dataclasses
import json

import pytest
import torch

import latentia as lt
from latentia._tools import cli
from v4_models import config_for, modeling, step_for, transformers

PUBLISHED = {
    "model_type": "deepseek_v4",
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}


def read(**changes):
    return lt.Model.from_config(PUBLISHED | changes)


def test_presets():
    flash, pro = (lt.Model.from_config(f"DeepSeek-V4-{name}") for name in ("Flash", "Pro"))
    assert flash == dataclasses.replace(read(), name="deepseek-v4-flash")
    assert (flash.heads, flash.layers, flash.indexer_layers, flash.window) == (64, 43, 21, 128)
    assert (pro.heads, pro.layers, pro.indexer_layers, pro.output_groups) == (128, 61, 30, 16)
    config = flash.config(8, cache_format="fp8_v4")
    assert (config.heads, config.cache_row_bytes, config.page_size) == (8, 584, 128)
    assert config.rope_in_value
    assert config.softmax_scale == pytest.approx(512**-0.5)
    assert (flash.indexer_config(config).top_k, pro.indexer_config(config).top_k) == (512, 1024)
    assert flash.cache_bytes_per_token() == 21 * 1024 // 4 + 20 * 1024 // 128
    assert [flash.window_pages(128, tokens) for tokens in (1, 2, 3, 8192)] == [2, 2, 3, 66]


@pytest.mark.parametrize("fields", [PUBLISHED, {}], ids=["published", "defaults"])
def test_both_spellings_agree_with_transformers(fields):
    fields = json.loads(json.dumps(fields)) | {"model_type": "deepseek_v4"}
    model = lt.Model.from_config(fields)
    config = transformers.DeepseekV4Config.from_dict(fields)
    assert lt.Model.from_config(config) == model
    ratios = [config.compress_rates.get(kind, 0) for kind in config.layer_types]
    assert model.compress_ratios == (*ratios, 0)
    rotary = modeling.DeepseekV4RotaryEmbedding(config)
    torch.testing.assert_close(torch.tensor(model.inverse_frequencies), rotary.compress_inv_freq)
    torch.testing.assert_close(torch.tensor(model.window_inverse_frequencies), rotary.main_inv_freq)
    assert model.rotary_scale == rotary.compress_attention_scaling == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compress_ratios": [0, 4]}, "an entry for each of 43 layers"),
        ({"compress_ratios": [2] * 43}, "a list of 0, 4 and 128"),
        ({"layer_types": ["full_attention"] * 43}, 'layer 0 has the type "full_attention"'),
        ({"qk_rope_head_dim": 63}, "an even part of head_dim"),
        ({"o_groups": 7}, "a divisor of num_attention_heads"),
        ({"num_key_value_heads": 2}, "num_key_value_heads is 2"),
    ],
)
def test_bad_fields_are_refused_with_the_cause(changes, message):
    with pytest.raises(lt.Error, match=message):
        read(**changes)


def test_v41_has_rows_but_no_layer():
    text = PUBLISHED | {"model_type": "deepseek_v41_text", "compress_ratios": [2] * 43}
    model = lt.Model.from_config({"model_type": "deepseek_v41", "text_config": text})
    config = model.config(cache_format="fp8_v4", max_tokens=4)
    assert config.cache_row_bytes == 584
    attention = lt.Attention(config, "cpu")
    for call in (
        lambda: lt.Layer(model, lt.Step(attention)),
        lambda: lt.WindowStep(model, attention),
        lambda: lt.size_cache(model, config, "cpu"),
    ):
        with pytest.raises(lt.Error, match="no reference to test"):
            call()


@pytest.mark.parametrize("cache_format", ["native", "fp8_v4"])
@pytest.mark.parametrize("options", [{}, {"average_length": 600}, {"pool_ratios": (3, 1)}])
def test_the_size_is_what_the_caches_take(options, cache_format):
    cpu = torch.device("cpu")
    step = step_for(config_for(cpu), cpu, cache_format=cache_format)
    budget = lt.Budget(cache_bytes=3_000_000, **options)
    size = lt.size_cache(step.model, step.attention.config, cpu, budget)
    caches = [step.new_cache(index, size.pages, size.window_pages) for index in range(3)]
    tensors = [tensor for cache in caches for tensor in cache if tensor is not None]
    taken = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert taken == sum(pool.bytes for pool in size.pools) == 3_000_000 - size.unused_bytes
    assert size.workspace_bytes == len(step.workspace) + len(step.attention.workspace)
    assert size.window_pages >= step.model.window_pages(128, 512) + 2 * (size.requests - 1)
    assert size.requests >= 1
    assert size.unused_bytes < 128 * size.bytes_per_token


def test_size_command(capsys):
    arguments = ["size", "deepseek-v4-flash", "--device", "cpu", "--cache-format", "fp8_v4"]
    assert cli.main([*arguments, "--cache-size", "40GiB", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["bytes_per_token"] == -(-(21 * 32 * (584 + 132) + 20 * 592) // 128)
    assert report["window_pages"] == 66 + 2 * 255
    assert cli.main([*arguments, "--cache-size", "40GiB"]) == 0
    assert "compressed_128" in capsys.readouterr().out
