import dataclasses
import importlib
import json
import pickle

import pytest
import torch

import latentia as lt

PLAIN = {
    "model_type": "deepseek_v3",
    "hidden_size": 64,
    "max_position_embeddings": 163840,
    "num_nextn_predict_layers": 0,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def read(**changes):
    return lt.Model.from_config(PLAIN | changes)


@pytest.mark.parametrize(
    ("name", "heads", "layers", "scale", "bytes_per_token"),
    [
        ("DeepSeek-V3", 128, 61, 0.135234, 70272),
        ("deepseek-v3.2", 128, 61, 0.135234, 70272),
        ("deepseek-v2-lite", 16, 27, 0.114721, 31104),
        ("kimi-k2.5", 64, 61, 0.144680, 70272),
        ("kimi-k3", 96, 24, 192**-0.5, 27648),
        ("glm-5", 64, 78, 1 / 16, 89856),
        ("glm-5.2", 64, 78, 1 / 16, 89856),
        ("glm-4.7-flash", 20, 47, 1 / 16, 54144),
        ("mistral-small-4", 32, 36, 0.194969, 23040),
    ],
)
def test_presets(name, heads, layers, scale, bytes_per_token):
    model = lt.Model.from_config(name)
    assert name.lower() in lt.Model.presets()
    assert (model.heads, model.layers) == (heads, layers)
    assert model.softmax_scale == pytest.approx(scale, abs=1e-6)
    assert model.cache_bytes_per_token() == bytes_per_token


def test_tensor_parallelism_divides_heads_and_keywords_override():
    model = lt.Model.from_config("deepseek-v3")
    config = model.config(tensor_parallel=8, page_size=32)
    assert config == lt.Config(heads=16, softmax_scale=model.softmax_scale, page_size=32)
    assert model.cache_bytes_per_token("fp8") == 61 * 576
    assert model.cache_bytes_per_token(cache_format="fp8_block") == 61 * 656
    with pytest.raises(lt.Error, match="tensor_parallel is 3; it must divide the model's 128"):
        model.config(tensor_parallel=3)


def test_every_kind_of_source_gives_the_same_model(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(PLAIN, indent=1), encoding="utf-8-sig", newline="\r\n")
    misleading = PLAIN | {"head_dim": 7, "num_key_value_heads": 1, "rms_norm_eps": 0.5}
    misleading["time_step_limit"] = (0.0, float("inf"))
    for source in (path, str(path), tmp_path, {"text_config": PLAIN}, misleading):
        assert lt.Model.from_config(source) == read()
    assert pickle.loads(pickle.dumps(read())) == read()
    assert read(torch_dtype=torch.float16).config().dtype == torch.float16


def test_both_spellings_of_yarn_agree():
    yarn = {"factor": 40, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
    old = read(rope_theta=500, rope_scaling=yarn | {"type": "yarn"})
    new = read(rope_parameters=yarn | {"rope_type": "yarn", "rope_theta": 500})
    assert old == new
    assert old.softmax_scale == pytest.approx(0.135234, abs=1e-6)


def test_hybrid_draft_and_indexer_layers_are_counted_apart():
    numbered = read(linear_attn_config={"full_attn_layers": [4, 8]}, num_nextn_predict_layers=1)
    typed = read(layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 2)
    assert (numbered.layers, numbered.total_layers, numbered.draft_layers) == (2, 8, 1)
    assert dataclasses.replace(numbered, draft_layers=0) == typed
    assert read(index_head_dim=128).indexer_layers == 8
    assert read(index_head_dim=128, indexer_types=["full", "shared"] * 4).indexer_layers == 4
    assert read(index_head_dim=128, index_topk_pattern="FSSSFSSS").indexer_layers == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lora_rank": None, "model_type": "llama"}, "no kv_lora_rank, so llama does not"),
        ({"hybrid_mla_kv_lora_rank": 512}, "differ in their sizes"),
        ({"gated_mla": True, "gating_type": "rows"}, 'gating_type is "rows"'),
        ({"v_head_dim": None}, "v_head_dim is missing"),
        ({"num_attention_heads": "4"}, 'num_attention_heads is "4"; it must be a whole number'),
        ({"num_hidden_layers": 10**30}, "num_hidden_layers is 1e"),
        ({"qk_rope_head_dim": 63}, "qk_rope_head_dim is 63; it must be even"),
        ({"rope_scaling": {"type": "yarn", "factor": 0}}, "rope_scaling.factor is 0"),
        ({"layer_types": ["full_attention"]}, "an entry for each of 8 layers"),
        ({"layer_types": ["linear_attention"] * 8}, "none of the config's layers"),
        ({"linear_attn_config": {"full_attn_layers": [0]}}, "counted from 1"),
    ],
)
def test_bad_fields_are_refused_with_the_cause(changes, message):
    with pytest.raises(lt.Error, match=message):
        read(**changes)


def test_bad_sources_are_refused_with_the_cause(tmp_path):
    (tmp_path / "damaged.json").write_bytes(b'{\n"a": "\xff"}')
    for source, message in [
        (tmp_path / "damaged.json", "damaged.json: the config is not valid JSON.*line 2"),
        (tmp_path, "cannot read .*config.json"),
        ("deepseek-v9", "not a file, a folder or a preset .*deepseek-v3"),
        (7, "source is a int"),
    ]:
        with pytest.raises(lt.Error, match=message):
            lt.Model.from_config(source)


def test_what_only_a_layer_needs_is_not_refused_here():
    assert read().layer_refusal is None
    assert read(mla_use_output_gate=True).output_gate == "channel"
    assert "axial" in read(rope_scaling={"type": "axial", "factor": 2}).layer_refusal
    assert read(mla_use_nope=True).rotary_style == "none"
    assert read(model_type="minicpm3").rotary_style == "half_split"


STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 512}
LONGROPE = {key: [1 + i / 4 for i in range(16)] for key in ("short_factor", "long_factor")}


@pytest.mark.parametrize(
    ("family", "prefix", "rope"),
    [
        ("deepseek_v3", "DeepseekV3", None),
        ("deepseek_v3", "DeepseekV3", {"rope_type": "linear", "factor": 4.0}),
        ("deepseek_v3", "DeepseekV3", STRETCHED | {"rope_type": "yarn", "truncate": False}),
        (
            "deepseek_v2",
            "DeepseekV2",
            STRETCHED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.707},
        ),
        (
            "youtu",
            "Youtu",
            STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        ),
        ("youtu", "Youtu", {"rope_type": "dynamic", "factor": 4.0}),
        ("youtu", "Youtu", {"rope_type": "proportional", "partial_rotary_factor": 0.25}),
        (
            "minicpm3",
            "MiniCPM3",
            STRETCHED | LONGROPE | {"rope_type": "longrope"},
        ),
    ],
)
def test_agrees_with_transformers(family, prefix, rope):
    pytest.importorskip("transformers")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    changes = {"rope_parameters": dict(rope), "max_position_embeddings": 4096} if rope else {}
    config = getattr(module, f"{prefix}Config")(**changes)
    rotary = getattr(module, f"{prefix}RotaryEmbedding")(config)
    with torch.device("meta"):
        attention = getattr(module, f"{prefix}Attention")(config, 0)

    model = lt.Model.from_config(config)
    assert model.inverse_frequencies == pytest.approx(rotary.inv_freq.tolist(), rel=2e-6)
    assert model.rotary_scale == pytest.approx(rotary.attention_scaling)
    assert model.softmax_scale == pytest.approx(attention.scaling)
    assert model.norm_epsilon == attention.kv_a_layernorm.variance_epsilon
    assert model.heads * model.value_dim == attention.o_proj.in_features


def test_newer_ways_to_name_the_layers():
    assert read(layer_types=["indexed_attention"] * 8, index_head_dim=128).indexer_layers == 8
    hybrid = read(model_type="bailing_hybrid", layer_group_size=3)
    assert [layer for layer, kind in enumerate(hybrid.layer_kinds) if kind == "mla"] == [2, 5]
    assert hybrid.output_gate == "head"
    assert read(kv_source_layers=list(range(8))).layers == 8
    assert read(kv_source_layers=[0, 0, 2, 2, 4, 4, 6, 6]).cache_bytes_per_token() == 4 * 1152
    with pytest.raises(lt.Error, match="windows"):
        read(model_type="dots3_note_text")


def test_yarn_without_its_correction_of_magnitudes():
    yarn = {"type": "yarn", "factor": 128, "mscale_all_dim": 1}
    corrected = read(qk_nope_head_dim=64, rope_scaling=yarn)
    plain = read(qk_nope_head_dim=64, rope_scaling=yarn | {"apply_yarn_scaling": False})
    assert corrected.softmax_scale == pytest.approx(0.194969, abs=1e-6)
    assert (plain.softmax_scale, plain.rotary_scale) == (pytest.approx(0.088388, abs=1e-6), 1)
    assert plain.inverse_frequencies == corrected.inverse_frequencies


def test_what_a_model_type_implies():
    hy, hy_vl, mistral = (
        lt.Model.from_config({"model_type": name})
        for name in ("hy_v4", "hy_v4_vl", "mistral_large4")
    )
    assert (hy.rotary_style, hy.sinks, hy.norm_epsilon) == ("interleaved", True, 1e-6)
    assert (hy_vl.output_gate, hy_vl.sinks, hy_vl.norm_epsilon) == ("channel", True, 1e-5)
    assert (mistral.learned_query_scaling, mistral.norm_epsilon) == (True, 1e-5)
    assert mistral.cache_bytes_per_token() == 54 * 1152 + 18 * 1024
    assert read(model_type="deepseek_v2", rope_interleave=False).rotary_style == "interleaved"
    assert read(model_type="minicpm3", rope_interleave=True).rotary_style == "half_split"


def test_publishers_fields_for_gates_and_sinks():
    bare = read(model_type="hy_v4", gated_mla=False, gating_type="headwise", learnable_sink=False)
    assert (bare.output_gate, bare.sinks) == ("none", False)
    assert read(model_type="hy_v4", gating_type="headwise").output_gate == "head"
    assert read(gated_attention_proj_granularity_type="element_wise").output_gate == "channel"


def test_a_config_that_leaves_its_sizes_to_its_family():
    language = {"model_type": "deepseek_v2", "num_attention_heads": 16, "q_lora_rank": None}
    model = lt.Model.from_config({"model_type": "deepseek_vl_v2", "language_config": language})
    assert (model.latent_dim, model.rope_dim, model.nope_dim, model.value_dim) == (
        512,
        64,
        128,
        128,
    )
    assert model.q_lora_rank is None
    with pytest.raises(lt.Error, match="use_mla is false"):
        lt.Model.from_config({"language_config": language | {"use_mla": False}})
    unnamed = read(model_type="other", max_position_embeddings=None, model_max_length=1048576)
    assert unnamed.max_context == 1048576


def test_pooled_keys_and_shared_caches_are_sized_as_such():
    def bytes_per_token(model):
        budget = lt.Budget(cache_bytes=2**30)
        return lt.size_cache(model, model.config(), "cpu", budget).bytes_per_token

    assert bytes_per_token(lt.Model.from_config({"model_type": "glm5_next"})) == 11440
    assert bytes_per_token(read(kv_source_layers=[0, 0, 0, 3, 3, 3, 6, 6])) == 3 * 1152


@pytest.mark.parametrize(
    "field",
    [
        {"sliding_window": 4096},
        {"attention_chunk_size": 8192},
        {"attn_logit_softcapping": 50.0},
        {"param_sink_number": 128},
        {"is_causal": False},
        {"attn_post_proj_norm": True},
        {"gated_attention": True},
        {"use_mla_scaling_factor": True},
        {"partial_rotary_factor": 0.5},
        {"index_topk": 2048},
        {"dsa_config": {"index_head_dim": 64, "index_num_heads": 16, "index_topk": 2048}},
    ],
    ids=lambda field: next(iter(field)),
)
def test_fields_that_a_layer_cannot_honour_are_named(field):
    assert next(iter(field)) in read(**field).layer_refusal
