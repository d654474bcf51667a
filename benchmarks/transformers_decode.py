"""Decode time and cache memory of a transformers model on a GPU, patched and not.

The model has Youtu-LLM-2B's architecture, with seeded weights.
"""

import argparse
import statistics
import time

import torch
from transformers import Cache, YoutuConfig, YoutuModel

from latentia.integrations.transformers import patch


def fill_cache(model: YoutuModel, batch: int, context: int) -> Cache:
    prompt = torch.randint(model.config.vocab_size, (1, context), device=model.device)
    cache: Cache = model(prompt, use_cache=True).past_key_values
    cache.batch_repeat_interleave(batch)
    return cache


@torch.inference_mode()
def measure(model: YoutuModel, batch: int, context: int, steps: int) -> str:
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device=model.device)
    before = torch.cuda.memory_allocated()
    cache = fill_cache(model, batch, context)
    seconds = []
    for _ in range(steps):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model(tokens, past_key_values=cache)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    held, peak = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    return (
        f"{statistics.median(seconds) * 1e3:6.1f} ms a step, "
        f"cache {held / 2**20:.0f} MiB, peak in a step {peak / 2**20:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[8192, 32768])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--steps", type=int, default=7)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = YoutuModel(YoutuConfig()).bfloat16().eval()
    measure(model, 1, 1, 1)  # cuBLAS's workspace is not the cache's memory.
    for name in ("unpatched", "patched"):
        if name == "patched":
            patch(model)
        for batch in arguments.batches:
            for context in arguments.contexts:
                result = measure(model, batch, context, arguments.steps)
                print(f"{name:9} {batch:2} x {context:6} tokens: {result}", flush=True)


if __name__ == "__main__":
    main()
