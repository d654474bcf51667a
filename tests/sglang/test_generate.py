"""`Engine.generate` on Latentia's back end, against transformers in float32.

On a GPU the engine runs in bfloat16 with its CUDA graphs; on the CPU, in float32.
"""

import dataclasses
import functools
import json
import shutil

import pytest
import torch

import checkpoints
from benchmark import assert_benchmark_runs
from checkpoints import (
    ON_GPU,
    assert_log_probabilities,
    assert_sparse_log_probabilities,
    assert_within,
    expected_log_probabilities,
    power_of_two_scale,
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
EAGER_PROMPTS = {"disable_prefill_cuda_graph": True}  # In a graph, every prompt runs absorbed.
EAGER = {"disable_cuda_graph": True, "disable_overlap_schedule": True}
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.mark.parametrize(
    ("environment", "options", "cached"),
    [
        ({}, {}, 192),
        (EXPAND, EAGER_PROMPTS | {"page_size": 1, "enable_mixed_chunk": True}, 200),
        (EXPAND | {"SGLANG_MAX_KV_CHUNK_CAPACITY": "256"}, EAGER | {"page_size": 16}, 192),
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
    assert_within(result.log_probabilities, exact, 1.5 * relative_error(own, exact))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        pytest.param("deepseek_v32", {}, id="deepseek_v32"),
        pytest.param("glm_moe_dsa", {}, id="glm_moe_dsa"),
        pytest.param("deepseek_v32", EAGER, id="without graphs", marks=needs_gpu),
    ],
)
def test_sparse_model(tmp_path, monkeypatch, architecture, options):
    result = generate_sparse(tmp_path, monkeypatch, architecture, **options)
    assert_sparse_log_probabilities(tmp_path, result)


@needs_gpu
def test_sparse_fp8_cache(tmp_path, monkeypatch):
    result = generate_sparse(tmp_path, monkeypatch, "deepseek_v32", kv_cache_dtype="fp8_e4m3")
    rounded = expected_log_probabilities(tmp_path, result, torch.float32, "blocks")
    own = expected_log_probabilities(tmp_path, result, torch.bfloat16, "blocks")
    assert_within(result.log_probabilities, rounded, 1.5 * relative_error(own, rounded))


def generate_sparse(folder, monkeypatch, architecture, **options):
    """Also makes transformers' indexer round as this model's does in SGLang."""
    if ON_GPU:
        scale = functools.partial(scale_on_gpu, architecture)
        monkeypatch.setattr(checkpoints, "power_of_two_scale", scale)
    save_checkpoint(folder, architecture)
    # Outside a graph, the first round runs expanded, since no prompt passes top_k. The second
    # takes two steps.
    prompts = random_prompts(150, 20)
    rounds = [random_prompts(3, 12), prompts, random_prompts(3, prefix=prompts[0][:64])]
    result = generate(str(folder), rounds, chunked_prefill_size=128, **options)
    assert result.details[-1]["cached_tokens"] == 64
    return result


def scale_on_gpu(architecture, values, axis):
    """SGLang's CUDA kernels round a scale to a power of two only for V3.2's queries."""
    if architecture == "deepseek_v32" and axis == -1:
        return power_of_two_scale(values, axis)
    return values.float().abs().amax(axis, True) / 448


def test_benchmark(folder, tmp_path):
    baseline = {} if ON_GPU else {"attention_backend": "triton"}
    options = ENGINE | {"page_size": 16}
    assert_benchmark_runs("sglang", folder, tmp_path / "runs.json", options, baseline)
