"""`LLM.generate` on Latentia's back ends, against transformers in float32.

On a GPU the engine runs in bfloat16 with decode steps in CUDA graphs; on the CPU, in float32.
"""

import pytest
import torch

from benchmark import assert_benchmark_runs
from checkpoints import (
    ON_GPU,
    assert_log_probabilities,
    assert_within,
    expected_log_probabilities,
    random_prompts,
)
from engine import ENGINE, LATENTIA, OLDEST_RELEASE, ROUNDING, generate
from mla_models import relative_error

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


# The first passes a step's budget, so it continues on its own cached keys beside newer prompts.
MIXED = random_prompts(400, 1, 37, 140, 129)
SHORT = random_prompts(100, 1, 37)  # These take the absorbed form from their first token.
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 2,
    "prompt_lookup_min": 1,
}
MTP = {"method": "mtp", "num_speculative_tokens": 3, "attention_backend": "CUSTOM"}


@pytest.fixture
def assert_agrees(folder):
    def check(result, backends=("LatentiaImpl", "LatentiaPrefillBackend")):
        assert result.backends == set(backends)
        assert_log_probabilities(folder, result)

    return check


def test_chunked_prompts_and_cached_prefixes(folder, assert_agrees):
    result = generate(folder, [MIXED, random_prompts(3, 130, prefix=MIXED[0][:200])])
    assert result.counters["vllm:prefix_cache_hits"] == 2 * 192
    assert_agrees(result)


@pytest.mark.parametrize("drafts", [NGRAM, MTP], ids=["ngram", "mtp"])
def test_speculative_steps(folder, assert_agrees, drafts):
    result = generate(folder, [MIXED], speculative_config=drafts)
    accepted = result.counters["vllm:spec_decode_num_accepted_tokens"]
    assert 0 < accepted < result.counters["vllm:spec_decode_num_draft_tokens"]
    assert_agrees(result)


@pytest.mark.parametrize("cache_dtype", ["fp8", pytest.param("fp8_ds_mla", marks=needs_gpu)])
def test_fp8_cache(folder, cache_dtype):
    result = generate(folder, [SHORT, MIXED], kv_cache_dtype=cache_dtype)
    exact = expected_log_probabilities(folder, result, torch.float32)
    rounded = expected_log_probabilities(folder, result, torch.float32, ROUNDING[cache_dtype])
    own = expected_log_probabilities(folder, result, torch.bfloat16, ROUNDING[cache_dtype])
    out, short = result.log_probabilities, slice(len(SHORT))
    # A long prompt's own keys are attended before they are rounded, so only the size is known.
    assert_within(out, exact, 1.5 * relative_error(own, exact))
    # In float32, a few values near a tie round the other way.
    limit = 1.5 * relative_error(own[short], rounded[short])
    limit = limit if ON_GPU else relative_error(exact[short], rounded[short]) / 20
    print(f"distance from an unrounded cache {relative_error(out[short], exact[short]):.2e}")
    assert_within(out[short], rounded[short], limit)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize(
    "options",
    [{}, {"speculative_config": NGRAM, "cp_kv_cache_interleave_size": 4}],
    ids=["single tokens", "speculative"],
)
def test_context_parallel(folder, assert_agrees, options):
    # One rank holds none of the shortest prompt's keys.
    prompts = random_prompts(1, 37, 60)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    result = generate(folder, [prompts], max_num_batched_tokens=64, **ranks, **options)
    assert not options or result.counters["vllm:spec_decode_num_accepted_tokens"] > 0
    assert_agrees(result)


def test_contexts_in_several_chunks(folder, assert_agrees):
    # 14 contexts share vLLM's 4,096 rows. The shorter have no keys in the second chunk.
    prefix = MIXED[0][:320]
    prompts = random_prompts(*[130] * 10, prefix=prefix) + random_prompts(
        *[131] * 4, prefix=prefix[:64]
    )
    assert_agrees(generate(folder, [[prefix], prompts], max_num_batched_tokens=2048))


@needs_gpu
@pytest.mark.skipif(not OLDEST_RELEASE, reason="later releases have no other runner")
@pytest.mark.parametrize("drafts", [None, MTP], ids=["plain", "mtp"])
def test_second_model_runner(folder, assert_agrees, drafts):
    environment = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
    assert_agrees(generate(folder, [MIXED], environment, speculative_config=drafts))


@needs_gpu
def test_default_compilation(folder, assert_agrees):
    assert_agrees(generate(folder, [MIXED], compilation_config=None))


@pytest.mark.skipif(
    not ON_GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)
@pytest.mark.parametrize(
    ("other", "backends"),
    [
        ({"backend": "FLASHMLA"}, ["FlashMLAImpl", "LatentiaPrefillBackend"]),
        ({"mla_prefill_backend": "FLASH_ATTN"}, ["LatentiaImpl", "FlashAttnPrefillBackend"]),
    ],
    ids=["prefill alone", "decode alone"],
)
def test_beside_one_of_vllms_back_ends(folder, assert_agrees, other, backends):
    assert_agrees(generate(folder, [MIXED], attention_config=LATENTIA | other), backends)


def test_benchmark(folder, tmp_path):
    baseline = {} if ON_GPU else {"attention_config": LATENTIA}  # vLLM's own need a GPU.
    assert_benchmark_runs("vllm", folder, tmp_path / "runs.json", ENGINE, baseline)
