"""A small seeded transformers model of each MLA type, with that type's own head sizes."""

import pytest
import transformers

from latentia.integrations.transformers import MODEL_TYPES, _why_unknown
from mla_models import YARN, seed_weights, small_config

# No GPU kernel takes A.X-K2's latent of 128.
GPU_FAMILIES = [name for name in MODEL_TYPES if name not in ("axk2", "deepseek_v4")]

_HYBRID = {"linear_head_dim": 16, "linear_num_heads": 2}
_SHARING = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
_TEXT_FIELDS = {
    "axk2": {"index_n_heads": 16},
    "bailing_hybrid": {"layer_group_size": 2, "head_dim": 16, "q_lora_rank": None},
    "deepseek_v32": {"rope_parameters": YARN, "index_n_heads": 64},
    "glm5_next": _HYBRID
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
        "indexer_types": ["full", "full", "shared"],
        "index_kpool": 4,
    },
    "glm_moe_dsa": _SHARING,
    "hy_v4": _SHARING | {"attn_implementation": "eager"},
    "hy_v4_vl": _SHARING | {"attn_implementation": "eager"},
    "kimi_linear": _HYBRID
    | {"layer_types": ["linear_attention", "full_attention"], "q_lora_rank": None},
    # Every token goes to every expert, so that rounding cannot change the routing.
    "longcat_flash": {
        "num_layers": 1,
        "ffn_hidden_size": 64,
        "expert_ffn_hidden_size": 16,
        "n_routed_experts": 2,
        "zero_expert_num": 1,
        "moe_topk": 3,
    },
    "mistral4": {
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5},
    },
    # Layers 1 and 3 do not rotate. Layer 2 reuses a cache, and layer 3 both a cache and picks.
    "mistral_large4": {
        "num_hidden_layers": 4,
        "q_lora_rank": None,
        "no_rope_layers": [1, 0, 1, 0],
        "kv_source_layers": [0, 1, 0, 1],
        "indexer_types": ["full", "shared", "full", "shared"],
    },
}
_TEXT_TYPES = {
    "glm5_next": "glm5_next_text",
    "hy_v4_vl": "hy_v4_vl_text",
    "kimi_k25": "deepseek_v3",
    "mistral_large4": "mistral_large4_text",
}
_VISION_SIZES = {
    "depth": 1,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "projection_intermediate_size": 32,
    "out_hidden_size": 128,
    "num_heads": 2,
    "num_attention_heads": 2,
    "head_dim": 16,
}


def require(architecture):
    if architecture not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {architecture}")
    if architecture in MODEL_TYPES and (reason := _why_unknown(architecture)):
        pytest.skip(reason)


def family_config(architecture, top_k=8, **overrides):
    require(architecture)
    text_type = _TEXT_TYPES.get(architecture, architecture)
    known = transformers.AutoConfig.for_model(text_type).to_dict()
    fields = _TEXT_FIELDS.get(architecture, {}) | overrides
    layers = fields.get("num_hidden_layers", 2)
    fields = {"first_k_dense_replace": layers} | fields
    if "mlp_layer_types" in known:
        fields["mlp_layer_types"] = ["dense"] * layers
    if "index_topk" in known:
        fields["index_topk"] = top_k
    text = small_config(text_type, **fields)
    if architecture not in _TEXT_TYPES:
        return text
    vision = transformers.AutoConfig.for_model(architecture).vision_config
    for name, size in _VISION_SIZES.items():
        if hasattr(vision, name):
            setattr(vision, name, size)
    return transformers.AutoConfig.for_model(
        architecture,
        text_config=text,
        vision_config=vision,
        attn_implementation=text._attn_implementation,
    )


def build(architecture="deepseek_v3", **overrides):
    config = family_config(architecture, **overrides)
    if architecture == "mistral4":  # transformers 5.27 has no automatic class for it.
        return seed_weights(transformers.Mistral4ForCausalLM(config))
    if architecture in _TEXT_TYPES:
        return seed_weights(transformers.AutoModelForImageTextToText.from_config(config))
    return seed_weights(transformers.AutoModelForCausalLM.from_config(config))
