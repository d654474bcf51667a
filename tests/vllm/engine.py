"""Runs vLLM on a small checkpoint."""

import importlib.metadata
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from checkpoints import CACHE_SCALE, ON_GPU, VOCABULARY

OLDEST_RELEASE = importlib.metadata.version("vllm").startswith("0.26.")
# How the release's kernels round each type of cache.
ROUNDING = {"fp8": "fp8", "fp8_ds_mla": "blocks" if OLDEST_RELEASE else "power-of-two blocks"}
NEW_TOKENS = 24 if ON_GPU else 12
LATENTIA = {"backend": "CUSTOM", "mla_prefill_backend": "CUSTOM"}
ENGINE = {
    "attention_config": LATENTIA,
    "dtype": "bfloat16" if ON_GPU else "float32",
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
    "max_model_len": 512,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 2**26,
    "gpu_memory_utilization": 0.002,  # Only what must be free at the start.
    "enforce_eager": not ON_GPU,
}
if ON_GPU:
    ENGINE["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
else:
    ENGINE["block_size"] = 16


@dataclass
class Result:
    prompts: list
    tokens: list
    log_probabilities: torch.Tensor  # [requests, new tokens, vocabulary]
    counters: dict
    backends: set


def generate(folder, rounds, environment=(), **options):
    """`LLM.generate` for each list of prompts, in one engine."""
    return in_new_process(_generate, folder, rounds, environment, options)


def in_new_process(function, *arguments):
    """An engine cannot be torn down well enough for another to follow it."""
    context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
    context.set_forkserver_preload([__name__, "vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _generate(folder, rounds, environment, options):
    os.environ.update(environment)
    from vllm import LLM, SamplingParams  # Slow, and the tests' own process has no use for it.

    _load_cache_scale()
    llm = LLM(folder, **ENGINE | options)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=VOCABULARY)
    requests = []
    for prompts in rounds:
        requests += llm.generate(
            [{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False
        )
    outputs = [request.outputs[0] for request in requests]
    rows = [[[step[i].logprob for i in range(VOCABULARY)] for step in o.logprobs] for o in outputs]
    result = Result(
        prompts=[request.prompt_token_ids for request in requests],
        tokens=[list(output.token_ids) for output in outputs],
        log_probabilities=torch.tensor(rows),
        counters={m.name: m.value for m in llm.get_metrics() if hasattr(m, "value")},
        backends=set.union(*llm.collective_rpc(_check_backends)),
    )
    llm.llm_engine.engine_core.shutdown()
    return result


def _layers(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, "impl")]


def _load_cache_scale():
    """It comes with the weights, since a graph captured at a scale of 1 never divides by it."""
    from vllm.model_executor.layers.attention.mla_attention import MLAAttention

    process = MLAAttention.process_weights_after_loading

    def process_and_scale(layer, *arguments):
        process(layer, *arguments)
        layer._k_scale.fill_(CACHE_SCALE)
        layer._k_scale_float = CACHE_SCALE

    MLAAttention.process_weights_after_loading = process_and_scale


def _check_backends(worker):
    """Their class names. Raises if a kernel met bad metadata, in a warm-up or a capture too."""
    for groups in worker.model_runner.attn_groups:
        for builder in (builder for group in groups for builder in group.metadata_builders):
            for owner in (builder, getattr(builder, "_prefill_backend", None)):
                for name in ("attention", "kernels"):
                    if hasattr(owner, name):
                        getattr(owner, name).check()
    for layer in _layers(worker):
        if layer.kv_cache_dtype == "fp8":
            assert layer._k_scale == layer._k_scale_float == CACHE_SCALE
    parts = [part for layer in _layers(worker) for part in (layer.impl, layer.prefill_backend)]
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        if hasattr(layer, "swa_cache_layer"):  # DeepSeek-V4's layers run the kernels themselves.
            layer.kernels.check()
            parts.append(layer)
    return {type(part).__name__ for part in parts if part is not None}
