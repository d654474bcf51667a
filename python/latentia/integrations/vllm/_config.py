"""Latentia's `Config` for a layer of a vLLM engine."""

from typing import Any

import torch
from vllm.config import VllmConfig

from latentia._ops.config import Config, IndexerConfig
from latentia.integrations.vllm._workspace import Reservation, reserve

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
OLDEST_CHIP = 8  # The major compute capability.


def layer_config(layer: Any, vllm_config: VllmConfig) -> Config:
    """`layer` is any of vLLM's objects that hold an MLA layer's sizes."""
    return Config(
        heads=layer.num_heads,
        softmax_scale=layer.scale,
        latent_dim=layer.kv_lora_rank,
        rope_dim=layer.qk_rope_head_dim,
        nope_dim=layer.qk_nope_head_dim,
        value_dim=layer.v_head_dim,
        dtype=vllm_config.model_config.dtype,
        **step_limits(vllm_config),
    )


def step_limits(vllm_config: VllmConfig) -> dict[str, Any]:
    scheduler = vllm_config.scheduler_config
    # A step is padded up to the size of its graph, with requests and with tokens.
    padded = vllm_config.compilation_config.max_cudagraph_capture_size or 0
    return {
        "max_batch": max(scheduler.max_num_seqs, padded),
        "max_tokens": max(scheduler.max_num_batched_tokens, padded),
        # Drafts and warm-up steps pass max_model_len. The block table still bounds a length.
        "max_context": vllm_config.model_config.max_model_len + scheduler.max_num_batched_tokens,
    }


def reserve_workspaces(config: Config | IndexerConfig, vllm_config: VllmConfig) -> Reservation:
    """Each micro-batch has a metadata builder, and a draft model has as many again."""
    drafts = vllm_config.speculative_config
    models = 2 if drafts and not drafts.method.startswith(("ngram", "suffix")) else 1
    builders = models * max(1, vllm_config.parallel_config.num_ubatches)
    return reserve(config, vllm_config.device_config.device, builders)


def selects_latentia(vllm_config: VllmConfig) -> bool:
    """Whether the attention back end is ours, and not another plug-in's under the same name."""
    backend = vllm_config.attention_config.backend
    return backend is not None and backend.get_path().startswith("latentia.")
