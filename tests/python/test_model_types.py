"""`Model` against transformers' own classes for every MLA type, and the table in the docs."""

import importlib
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import latentia as lt
from families import require
from latentia.integrations.transformers import MODEL_TYPES, patch

TYPES = [name for name in MODEL_TYPES if name != "deepseek_v4"]
OLD_YARN = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 0.707,
}
# The spellings of publishers' files, where transformers writes another or fills in the rest.
PUBLISHED = {
    "axk2": {"rope_scaling": OLD_YARN},
    "bailing_hybrid": {"layer_group_size": 5, "model_max_length": 131072, "rope_theta": 600000},
    "deepseek_v2": {"q_lora_rank": None, "rope_scaling": OLD_YARN, "rope_theta": 10000},
    "deepseek_v3": {"rope_scaling": OLD_YARN, "num_nextn_predict_layers": 0},
    "deepseek_v32": {"rope_scaling": OLD_YARN, "torch_dtype": "bfloat16"},
    "glm5_next": {"text_config": {"index_kpool": 4, "index_topk_freq": 2, "rms_norm_eps": 1e-4}},
    "glm_moe_dsa": {"index_topk_freq": 4, "index_skip_topk_offset": 3, "head_dim": 192},
    "hy_v4": {"rope_theta": 10000000, "rope_scaling": None},
    "hy_v4_vl": {"text_config": {"rope_theta": 10000000}},
    "kimi_k25": {"text_config": {"model_type": "kimi_k2", "num_attention_heads": 64}},
    "kimi_linear": {
        "model_max_length": 524288,
        "num_hidden_layers": 5,
        "linear_attn_config": {"full_attn_layers": [4, 5], "kda_layers": [1, 2, 3]},
    },
    "longcat_flash": {"num_layers": 14, "mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    "mistral_large4": {
        "text_config": {"no_rope_layer_interval": 3, "index_topk_pattern": "FSF" * 24}
    },
    "sarvam_mla": {"head_dim": 576, "rope_scaling": OLD_YARN | {"type": "deepseek_yarn"}},
}


def source_classes(config):
    kind = {"sarvam_mla": "deepseek_v3"}.get(config.model_type, config.model_type)
    kind = kind.removesuffix("_text")
    source = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    own = {name: each for name, each in vars(source).items() if "Vision" not in name}
    attention = next(each for each in own.values() if hasattr(each, "expand_kv"))
    return attention, next((own[name] for name in own if name.endswith("RotaryEmbedding")), None)


def assert_describes(model, config):
    attention_class, rotary_class = source_classes(config)
    types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    assert [kind != "other" for kind in model.layer_kinds] == [
        t != "linear_attention" for t in types
    ]
    assert model.max_context == config.max_position_embeddings
    if rotary_class is None:
        assert model.rotary_style == "none"
    else:
        rotary = rotary_class(config)
        assert model.inverse_frequencies == pytest.approx(rotary.inv_freq.tolist(), rel=2e-6)
        assert model.rotary_scale == pytest.approx(rotary.attention_scaling)

    for index in [index for index, kind in enumerate(model.layer_kinds) if kind != "other"][:6]:
        with torch.device("meta"):
            own = attention_class(config, index)
        sizes, indexer = model.config(layer=index), getattr(own, "indexer", None)
        assert sizes.softmax_scale == pytest.approx(own.scaling)
        assert (sizes.heads, sizes.latent_dim) == (own.num_heads, own.kv_lora_rank)
        assert (sizes.nope_dim, sizes.rope_dim) == (own.qk_nope_head_dim, own.qk_rope_head_dim)
        assert own.o_proj.weight.shape == (model.hidden_size, sizes.heads * sizes.value_dim)
        assert model.q_lora_rank == getattr(config, "q_lora_rank", None)
        assert model.norm_epsilon == own.kv_a_layernorm.variance_epsilon
        assert model.query_scale == pytest.approx(getattr(own, "mla_scale_q_lora", 1))
        assert model.sinks == hasattr(own, "sinks")
        assert (model.layer_kinds[index] == "mla_with_indexer") == (indexer is not None)
        if indexer is not None:
            assert (model.indexer_heads, model.indexer_dim) == (indexer.n_heads, indexer.head_dim)
            assert model.indexer_top_k == indexer.index_topk
            assert model.indexer_pool == getattr(indexer, "index_kpool", 1)
            assert model.indexer_norm_epsilon == indexer.k_norm.eps


@pytest.mark.parametrize("architecture", TYPES)
def test_reads_configs_as_transformers_does(architecture, tmp_path):
    pytest.importorskip("transformers", "5.27")
    for fields in ({}, PUBLISHED.get(architecture, {"rope_theta": 500000})):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": architecture} | fields))
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        model = lt.Model.from_config(tmp_path)
        assert model == lt.Model.from_config(config)
        assert model.layer_refusal is None
        assert_describes(model, config.get_text_config())


def test_the_list_of_types_lacks_none_of_transformers():
    models = Path(transformers.__file__).parent / "models"
    with_mla = {
        path.parent.name
        for path in models.glob("*/configuration_*.py")
        if b"kv_lora_rank" in path.read_bytes()
    }
    assert with_mla - set(MODEL_TYPES) <= {"dots3_note"}


def test_the_table_in_the_docs():
    """test_layer_parts.py, test_transformers.py and test_v4_*.py run every type in MODEL_TYPES."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    table = page[page.index("| `model_type` |") :].partition("\n\n")[0]
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\| (Yes|No) \| (Yes|No) \| (Yes|No) \|", table, re.M)
    assert len(rows) == table.count("\n") - 1
    assert {name for name, _, _, patched in rows if patched == "Yes"} == set(MODEL_TYPES)
    for name, read, layered, _ in rows:
        if read == "No":
            assert layered == "No"
            with pytest.raises(lt.Error, match="not supported"):
                lt.Model.from_config({"model_type": name})
        else:
            model = lt.Model.from_config("kimi-k3" if name == "kimi_k3" else {"model_type": name})
            assert (model.layer_refusal is None) == (layered == "Yes")


def test_patch_refuses_window_layers_with_the_reason():
    require("dots3_note")
    config = transformers.AutoConfig.for_model("dots3_note_text", num_hidden_layers=3)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    with pytest.raises(lt.Error, match="windows, at other sizes"):
        patch(model)
