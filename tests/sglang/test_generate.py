"""`Engine.generate` on Latentia's back end, against transformers in float32.

On a GPU the engine runs in bfloat16 with its CUDA graphs; on the CPU, in float32.
"""

import dataclasses
import json
import shutil

import pytest
import torch

from benchmark import assert_benchmark_runs
from checkpoints import (
    ON_GPU,
    assert_log_probabilities,
    assert_sparse_log_probabilities,
    expected_log_probabilities,
    random_prompts,
    save_checkpoint,
)
from engine import ENGINE, generate
from mla_models import relative_error

# The first passes a step's budget, so it continues on its own cached keys beside newer prompts.
MIXED = random_prompts(300, 1, 37, 70)
DRAFTS = {
    "speculative_algorithm": "STANDALONE",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
EXPAND = {"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "1"}


@pytest.mark.parametrize(
    ("environment", "options", "cached"),
    [
        ({}, {}, 192),
        (EXPAND, {"page_size": 1, "enable_mixed_chunk": True}, 200),
        (EXPAND | {"SGLANG_MAX_KV_CHUNK_CAPACITY": "256"}, {"page_size": 16}, 192),
    ],
    ids=["absorbed", "expanded at once", "expanded in chunks"],
)
def test_chunked_prompts_and_cached_prefixes(folder, environment, options, cached):
    rounds = [MIXED, random_prompts(3, 30, prefix=MIXED[0][:200])]
    result = generate(folder, rounds, environment, **options)
    assert [each["cached_tokens"] for each in result.details[-2:]] == [cached] * 2
    assert_log_probabilities(folder, result)


def test_speculative_steps(folder, tmp_path):
    draft = shutil.copytree(folder, tmp_path / "draft")
    config = json.loads((draft / "config.json").read_text())
    # SGLang would take a DeepSeek-V3 draft for its prediction layer, which always has experts.
    config["architectures"] = ["DeepseekV2ForCausalLM"]
    (draft / "config.json").write_text(json.dumps(config))
    prompts = random_prompts(2, 5, 37, 70)
    result = generate(folder, [prompts], speculative_draft_model_path=str(draft), **DRAFTS)
    assert_log_probabilities(folder, result)

    # A wrong draft would only cost steps, so they are counted. It never sees the first token.
    shifted = dataclasses.replace(result, prompts=[prompt[1:] for prompt in prompts])
    drafted = expected_log_probabilities(folder, shifted, torch.float32).argmax(2)
    right = drafted == torch.tensor(result.tokens)
    assert 0 < right.sum() < right.numel()
    steps = [each["spec_verify_ct"] for each in result.details]
    assert steps == pytest.approx([count_steps(row) for row in right], abs=2 * ON_GPU)


def count_steps(right):
    """The first token comes from the prompt. A step then adds its right drafts and one more."""
    steps, done = 0, 1
    while done < len(right):
        done += 1 + int(right[done : done + DRAFTS["speculative_num_steps"]].cumprod(0).sum())
        steps += 1
    return steps


def test_fp8_cache(folder):
    result = generate(folder, [MIXED], kv_cache_dtype="fp8_e4m3")
    exact = expected_log_probabilities(folder, result, torch.float32)
    own = expected_log_probabilities(folder, result, torch.bfloat16, "fp8", scale=1)
    # A prompt's own keys are attended before they are rounded, so only the size is known.
    assert relative_error(result.log_probabilities, exact) <= 1.5 * relative_error(own, exact)


@pytest.mark.parametrize("architecture", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_model(tmp_path, architecture):
    save_checkpoint(tmp_path, architecture)
    # The first round runs expanded, since no prompt passes top_k. The second takes two steps.
    prompts = random_prompts(150, 20)
    rounds = [random_prompts(3, 12), prompts, random_prompts(3, prefix=prompts[0][:64])]
    result = generate(str(tmp_path), rounds, chunked_prefill_size=128)
    assert result.details[-1]["cached_tokens"] == 64
    assert_sparse_log_probabilities(tmp_path, result)


def test_benchmark(folder, tmp_path):
    baseline = {} if ON_GPU else {"attention_backend": "triton"}
    options = ENGINE | {"page_size": 16}
    assert_benchmark_runs("sglang", folder, tmp_path / "runs.json", options, baseline)
