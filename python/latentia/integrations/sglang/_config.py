"""Latentia's configs for an SGLang model runner, and what the back end refuses."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import get_cuda_graph_max_batch_size
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_schedule, get_spec

from latentia._core import Error
from latentia._ops.config import Config

_CHAIN_ALGORITHMS = ("NONE", "EAGLE", "EAGLE3", "STANDALONE")


def mla_layers(runner: Any) -> list[Any]:
    return [module for module in runner.model.modules() if hasattr(module, "attn_mqa")]


def attention_config(runner: Any) -> Config:
    """Raises with every option that the back end would otherwise ignore."""
    layers = mla_layers(runner)
    if not runner.use_mla_backend or not layers:
        raise Error(
            f"{type(runner.model).__name__} has no MLA layer that Latentia serves; "
            "a draft model of another kind needs its own --speculative-draft-attention-backend"
        )
    found = [*_refused_options(runner), *(x for layer in layers for x in _refused_parts(layer))]
    if found:
        raise Error(f"Latentia's back end does not support {', '.join(dict.fromkeys(found))}")
    config, *others = {_layer_config(layer, runner) for layer in layers}
    if others:
        raise Error(f"the MLA layers of one model must be alike: {config}, {others[0]}")
    return config


def _refused_options(runner: Any) -> Iterator[str]:
    parallel, memory, execution, drafts = get_parallel(), get_memory(), get_exec(), get_spec()
    algorithm = runner.spec_algorithm.name
    options = {
        "--dcp-size": parallel.dcp_size > 1,
        "--enable-prefill-cp": parallel.enable_prefill_cp,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "--enable-dsa-cache-layer-split": parallel.enable_dsa_cache_layer_split,
        "--enable-unified-memory": runner.runner_ids.is_translating,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-deterministic-inference": execution.deterministic.enable_deterministic_inference,
        "--dllm-algorithm": execution.dllm.dllm_algorithm,
        "full CUDA graphs for prefill": execution.graph.cuda_graph_config.prefill.backend == "full",
        f"--speculative-algorithm {algorithm}": algorithm not in _CHAIN_ALGORITHMS,
        "--speculative-eagle-topk above 1": (drafts.speculative_eagle_topk or 1) > 1,
        "--enable-multi-layer-eagle": drafts.enable_multi_layer_eagle,
        "SGLANG_RAGGED_VERIFY_MODE": envs.SGLANG_RAGGED_VERIFY_MODE.get() == "compact",
        f"--kv-cache-dtype {runner.kv_cache_dtype} in a {runner.dtype} model": (
            runner.kv_cache_dtype not in (runner.dtype, torch.float8_e4m3fn)
        ),
    }
    return (name for name, given in options.items() if given)


def _refused_parts(layer: Any) -> Iterator[str]:
    core = layer.attn_mqa
    parts = {
        "a logit cap": core.logit_cap,
        "a sliding window": core.sliding_window_size > 0,
        "non-causal attention": core.attn_type != AttentionType.DECODER,
        "attention sinks": getattr(layer, "learnable_sink_param", None) is not None,
        "DSA token sharding": getattr(layer, "attn_mqa_for_dsa_token_shard", None) is not None,
    }
    return (name for name, present in parts.items() if present)


def _layer_config(layer: Any, runner: Any) -> Config:
    requests, schedule = runner.req_to_token_pool, get_schedule()
    max_context = requests.req_to_token.shape[1]
    max_batch = get_cuda_graph_max_batch_size(len(requests.req_to_token))
    prompts = schedule.chunked_prefill_size or 0
    if prompts <= 0:  # One prompt may pass max_prefill_tokens.
        prompts = max(schedule.max_prefill_tokens, max_context)
    drafts = get_spec().speculative_num_draft_tokens or 1
    config = Config(
        heads=layer.attn_mqa.tp_q_head_num,
        softmax_scale=layer.attn_mqa.scaling,
        latent_dim=layer.kv_lora_rank,
        rope_dim=layer.qk_rope_head_dim,
        nope_dim=layer.qk_nope_head_dim,
        value_dim=layer.v_head_dim,
        dtype=runner.dtype,
        cache_format=_cache_format(layer, runner),
        page_size=runner.page_size,
        max_batch=max_batch,
        # Prompts are padded for graphs and for data parallelism, and decodes may share their step.
        max_tokens=max(prompts, schedule.max_prefill_tokens) + max_batch * drafts,
        max_context=max_context,
    )
    cache = runner.token_to_kv_pool.layer_router.layer(layer.attn_mqa.layer_id).key()
    if (row_bytes := cache[0].nbytes) != config.cache_row_bytes:
        raise Error(
            f"SGLang's cache has rows of {row_bytes} bytes; "
            f"Latentia's {config.cache_format} format has {config.cache_row_bytes}"
        )
    return config


def _cache_format(layer: Any, runner: Any) -> str:
    if runner.kv_cache_dtype == runner.dtype:
        return "native"
    if not getattr(runner.token_to_kv_pool, "dsa_kv_cache_store_fp8", False):
        return "fp8"
    if runner.dtype != torch.bfloat16:  # SGLang copies the rotary part unconverted.
        raise Error(f"a sparse model's FP8 cache needs bfloat16, and this one is {runner.dtype}")
    return "fp8_block"
