"""A sparse model on Latentia's indexer and attention, against transformers."""

import pytest
import torch

from checkpoints import (
    ON_GPU,
    assert_sparse_log_probabilities,
    assert_within,
    expected_log_probabilities,
    random_prompts,
    save_checkpoint,
)
from engine import OLDEST_RELEASE, ROUNDING, generate
from mla_models import relative_error

pytestmark = pytest.mark.skipif(OLDEST_RELEASE, reason="0.26 serves only dense models")

# The first takes two steps. The last passes top_k keys only as it generates.
PROMPTS = random_prompts(36, 14)
OPTIONS = {"max_num_batched_tokens": 32, "block_size": 16}


def test_chunked_prompts_and_cached_prefixes(sparse_folder):
    rounds = [PROMPTS, random_prompts(3, prefix=PROMPTS[0][:32])]
    result = generate(sparse_folder, rounds, **OPTIONS)
    assert result.backends == {"SparseImpl"}
    assert result.counters["vllm:prefix_cache_hits"] == 32
    assert_sparse_log_probabilities(sparse_folder, result)


def test_layers_that_reuse_a_selection(tmp_path):
    save_checkpoint(tmp_path, "glm_moe_dsa")
    result = generate(str(tmp_path), [PROMPTS[:1]], **OPTIONS)
    assert result.backends == {"SparseImpl"}
    assert_sparse_log_probabilities(tmp_path, result)


def test_multi_token_prediction(sparse_folder):
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "attention_backend": "CUSTOM"}
    result = generate(sparse_folder, [PROMPTS[1:]], speculative_config=drafts, **OPTIONS)
    assert result.backends == {"SparseImpl"}
    assert result.counters["vllm:spec_decode_num_draft_tokens"] > 0
    assert_sparse_log_probabilities(sparse_folder, result)


@pytest.mark.parametrize("cache_dtype", ["fp8"] + ["fp8_ds_mla"] * ON_GPU)
def test_fp8_cache(sparse_folder, cache_dtype):
    # In bfloat16 a few picks change by chance, and one request is too few to even that out.
    prompts = PROMPTS[1:] + (random_prompts(*range(6, 20, 2)) if ON_GPU else [])
    result = generate(sparse_folder, [prompts], kv_cache_dtype=cache_dtype, **OPTIONS)
    rounded, own = (
        expected_log_probabilities(sparse_folder, result, dtype, ROUNDING[cache_dtype])
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert_within(result.log_probabilities, rounded, 1.5 * relative_error(own, rounded))


def test_refuses_by_name(sparse_folder):
    attention = {"backend": "CUSTOM", "indexer_kv_dtype": "bf16"}
    with pytest.raises(ValueError, match="does not support indexer_kv_dtype other than fp8"):
        generate(sparse_folder, [], attention_config=attention)
