"""Runs SGLang's engine on a small checkpoint."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from checkpoints import ON_GPU, VOCABULARY

NEW_TOKENS = 12
ENGINE = {
    "attention_backend": "latentia",
    "dtype": "bfloat16" if ON_GPU else "float32",
    "skip_tokenizer_init": True,
    "context_length": 640,
    "max_running_requests": 8,
    "max_total_tokens": 4096,
    "chunked_prefill_size": 256,
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "watchdog_timeout": 1800,
}
SLOW_IMPORTS = [
    "sglang.srt.entrypoints.engine",
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.models.registry",
]
if not ON_GPU:
    ENGINE |= {"device": "cpu", "disable_cuda_graph": True, "disable_overlap_schedule": True}


@dataclass
class Result:
    prompts: list
    tokens: list
    log_probabilities: torch.Tensor  # [requests, new tokens, vocabulary]
    details: list  # SGLang's `meta_info` of each request.


def generate(folder, rounds, environment=(), **options):
    """`Engine.generate` for each list of prompts, in one engine."""
    return in_new_process(_generate, folder, rounds, environment, options)


def in_new_process(function, *arguments):
    """An engine that fails to start kills the process that built it."""
    context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
    context.set_forkserver_preload([__name__, *SLOW_IMPORTS])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def import_sglang():
    """It is slow, and the tests' own process has no use for it."""
    import sglang

    if not ON_GPU:  # A spawned scheduler would import everything again.
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda method, force: None
    return sglang


def _generate(folder, rounds, environment, options):
    os.environ.update(environment)
    sglang = import_sglang()
    engine = sglang.Engine(model_path=folder, **ENGINE | options)
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    outputs = []
    try:
        for prompts in rounds:
            outputs += engine.generate(
                input_ids=prompts,
                sampling_params=sampling,
                return_logprob=True,
                top_logprobs_num=VOCABULARY,
            )
    finally:
        engine.shutdown()
    details = [output["meta_info"] for output in outputs]
    rows = [
        [[entry[0] for entry in sorted(step, key=lambda entry: entry[1])] for step in steps]
        for steps in (each["output_top_logprobs"] for each in details)
    ]
    return Result(
        prompts=[prompt for prompts in rounds for prompt in prompts],
        tokens=[output["output_ids"] for output in outputs],
        log_probabilities=torch.tensor(rows),
        details=details,
    )
