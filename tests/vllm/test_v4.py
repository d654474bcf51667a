"""DeepSeek-V4 on Latentia's compressors, indexer and attention, against transformers."""

import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.deepseek_v4 import modeling_deepseek_v4

from checkpoints import (
    ON_GPU,
    TOP_K,
    VOCABULARY,
    assert_sparse_log_probabilities,
    assert_within,
    expected_log_probabilities,
    power_of_two_scale,
    random_prompts,
    round_to_fp8,
)
from engine import OLDEST_RELEASE, generate
from mla_models import relative_error, seed_weights

pytestmark = pytest.mark.skipif(OLDEST_RELEASE, reason="0.26 serves only dense models")

RATIOS = [0, 4, 128, 4]
# transformers saves the other weights under their published names.
RENAMES = {
    "model.": "",
    "embed_tokens": "embed",
    "hc_head.hc": "hc_head",
    "attn.norm": "attn.kv_norm",
}
# The first passes the window, top_k rows and a page, in steps that end inside a group. The second
# completes its first row of 128 tokens as it generates.
PROMPTS = random_prompts(290, 122, 1)
OPTIONS = {"max_num_batched_tokens": 150, "block_size": 256}
if ON_GPU:
    OPTIONS["kv_cache_dtype"] = "bfloat16"


def small_model(ratios):
    config = transformers.DeepseekV4Config(
        architectures=["DeepseekV4ForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=1024 if ON_GPU else 64,
        moe_intermediate_size=128,
        n_routed_experts=16 if ON_GPU else 2,
        num_experts_per_tok=2,
        num_hidden_layers=len(ratios),
        num_attention_heads=16 if ON_GPU else 2,
        o_groups=2,
        q_lora_rank=128,
        o_lora_rank=128,
        index_n_heads=32,
        index_topk=TOP_K,
        compress_ratios=ratios,
        num_hash_layers=0,
        topk_method="noaux_tc",
        max_position_embeddings=4096,
        rope_scaling={"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
        eos_token_id=None,
    )
    model = seed_weights(transformers.AutoModelForCausalLM.from_config(config))
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.zero_()  # Rounding could pick other experts.
    return model


def published_weights(model, folder):
    model.save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for saved, published in RENAMES.items():
        weights = {name.replace(saved, published): weight for name, weight in weights.items()}
    return {name: weight.clone() for name, weight in weights.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a layer for multi-token prediction, which starts from the last token's embedding."""
    path = tmp_path_factory.mktemp("v4")
    model = small_model(RATIOS)
    weights = published_weights(model, path)
    draft = {
        name.removeprefix("layers.0."): weight
        for name, weight in weights.items()
        if name.startswith(("layers.0.", "hc_head", "norm."))
    }
    identity = torch.eye(model.config.hidden_size)
    draft |= {"e_proj.weight": identity, "h_proj.weight": 0 * identity}
    draft |= dict.fromkeys(["enorm.weight", "hnorm.weight"], weights["norm.weight"])
    weights |= {f"mtp.0.{name}": weight.clone() for name, weight in draft.items()}
    safetensors.torch.save_file(weights, path / "model.safetensors", {"format": "pt"})
    return str(path)


def test_chunked_prompts_and_cached_prefixes(folder):
    result = generate(folder, [PROMPTS, random_prompts(9, prefix=PROMPTS[0][:270])], **OPTIONS)
    assert result.backends == {"V4Layer"}
    assert result.counters["vllm:prefix_cache_hits"] == 256
    assert_sparse_log_probabilities(folder, result)


def test_multi_token_prediction(folder):
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "attention_backend": "CUSTOM"}
    # In the GPU's wider model, the selection matters enough only after the long prompt.
    prompts = PROMPTS if ON_GPU else PROMPTS[1:]
    result = generate(folder, [prompts], speculative_config=drafts, **OPTIONS)
    assert result.backends == {"V4Layer"}
    accepted = result.counters["vllm:spec_decode_num_accepted_tokens"]
    assert 0 < accepted < result.counters["vllm:spec_decode_num_draft_tokens"]
    assert_sparse_log_probabilities(folder, result)


def with_rounded_rows(attend):
    """transformers' attention, on what an fp8_v4 cache holds."""

    def call(module, q, rows, same_rows, *arguments, **options):
        latent, rope = rows.split([448, 64], -1)
        blocks = latent.unflatten(-1, (-1, 64))
        latent = round_to_fp8(blocks, power_of_two_scale(blocks, -1)).flatten(-2)
        rows = torch.cat([latent, rope.bfloat16().to(rope.dtype)], -1)
        return attend(module, q, rows, rows, *arguments, **options)

    return call


@pytest.mark.parametrize(
    ("dtype", "cache"), [("bfloat16", "auto")] + [("float32", "fp8")] * (not ON_GPU)
)
def test_fp8_cache(folder, monkeypatch, dtype, cache):
    result = generate(folder, [PROMPTS[1:2]], dtype=dtype, **OPTIONS | {"kv_cache_dtype": cache})
    exact = expected_log_probabilities(folder, result, torch.float32)
    attend = with_rounded_rows(modeling_deepseek_v4.eager_attention_forward)
    monkeypatch.setattr(modeling_deepseek_v4, "eager_attention_forward", attend)
    rounded = expected_log_probabilities(folder, result, torch.float32)
    own = expected_log_probabilities(folder, result, torch.bfloat16)
    # In float32, a few values near a tie round the other way.
    limit = relative_error(exact, rounded) / 20
    if dtype == "bfloat16":
        limit = 1.5 * relative_error(own, rounded)
    assert_within(result.log_probabilities, rounded, limit)


def test_refuses_by_name(folder):
    with pytest.raises(ValueError, match="does not support disable_hybrid_kv_cache_manager"):
        generate(folder, [], disable_hybrid_kv_cache_manager=True, **OPTIONS)
