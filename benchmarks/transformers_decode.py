"""Decode time and cache memory of a transformers model on a GPU, patched and not.

The model has Youtu-LLM-2B's architecture, with seeded weights.
"""

import argparse
import itertools
import statistics
import time

import torch
from transformers import Cache, YoutuConfig, YoutuModel

from latentia.integrations.transformers import patch

# transformers' attention function, and whether PyTorch may use cuDNN for it.
UNPATCHED = {"sdpa": ("sdpa", True), "sdpa, no cuDNN": ("sdpa", False), "eager": ("eager", True)}
PATCHED = {"patched": ("sdpa", True)}


def choose_attention(model: YoutuModel, implementation: str, cudnn: bool) -> None:
    model.set_attn_implementation(implementation)
    torch.backends.cuda.enable_cudnn_sdp(cudnn)


def fill_cache(model: YoutuModel, batch: int, context: int) -> Cache:
    choose_attention(model, "sdpa", True)
    prompt = torch.randint(model.config.vocab_size, (1, context), device=model.device)
    cache: Cache = model(prompt, use_cache=True).past_key_values
    cache.batch_repeat_interleave(batch)
    return cache


def time_steps(model: YoutuModel, cache: Cache, batch: int, steps: int) -> str:
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device=model.device)
    seconds = []
    for _ in range(steps):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model(tokens, past_key_values=cache)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    more = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return f"{statistics.median(seconds) * 1e3:6.1f} ms a step, {more / 2**20:.0f} MiB more in it"


@torch.inference_mode()
def measure(
    model: YoutuModel, forms: dict[str, tuple[str, bool]], batch: int, context: int, steps: int
) -> None:
    cache = fill_cache(model, batch, context)
    label = f"{batch:2} x {context:6} tokens:"
    for name, settings in forms.items():
        choose_attention(model, *settings)
        print(f"{label} {name:14} {time_steps(model, cache, batch, steps)}", flush=True)
    with_cache = torch.cuda.memory_allocated()
    del cache
    print(f"{label} cache {(with_cache - torch.cuda.memory_allocated()) / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[8192, 32768])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = YoutuModel(YoutuConfig()).bfloat16().eval()
    for forms in (UNPATCHED, PATCHED):
        if forms is PATCHED:
            patch(model)
        for batch, context in itertools.product(arguments.batches, arguments.contexts):
            measure(model, forms, batch, context, arguments.steps)


if __name__ == "__main__":
    main()
