"""Decode time and cache memory of a transformers model, patched and not.

The model has Youtu-LLM-2B's architecture, with random weights.
"""

import argparse
import statistics
import time

import torch
from transformers import YoutuConfig, YoutuModel

from latentia.integrations.transformers import patch


@torch.inference_mode()
def measure(model: YoutuModel, context: int, steps: int) -> str:
    tokens = torch.randint(model.config.vocab_size, (1, context), device="cuda")
    before = torch.cuda.memory_allocated()
    cache = model(tokens, use_cache=True).past_key_values
    seconds = []
    for _ in range(steps):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model(tokens[:, :1], past_key_values=cache)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    held, peak = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    return (
        f"{statistics.median(seconds) * 1e3:6.1f} ms a token, "
        f"cache {held / 2**20:.0f} MiB, peak in a step {peak / 2**20:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[8192, 32768])
    parser.add_argument("--steps", type=int, default=7)
    arguments = parser.parse_args()

    with torch.device("cuda"):
        model = YoutuModel(YoutuConfig()).bfloat16().eval()
    measure(model, 1, 1)  # cuBLAS's workspace is not the cache's memory.
    for name in ("unpatched", "patched"):
        if name == "patched":
            patch(model)
        for context in arguments.contexts:
            print(f"{name:9} {context:6} tokens: {measure(model, context, arguments.steps)}")


if __name__ == "__main__":
    main()
