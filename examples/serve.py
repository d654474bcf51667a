"""Serves several prompts with continuous batching and shared prefixes.

The model is a small stack of MLA layers with random weights, so its tokens mean nothing.
"""

import dataclasses
from collections import deque

import torch

import latentia as lt

VOCABULARY, LAYERS = 1000, 2


@dataclasses.dataclass
class Sequence:
    tokens: list[int]  # The prompt, and then what has been generated.
    length: int  # It is finished at this many tokens.
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0


def start(device: str, dtype: torch.dtype) -> lt.Runtime:
    model = dataclasses.replace(lt.Model.from_config("deepseek-v2-lite"), heads=4, hidden_size=256)
    config = model.config(dtype=dtype, page_size=16, max_batch=4, max_tokens=64, max_context=256)
    runtime = lt.Runtime(model, config, device)
    layers = [lt.Layer(model, runtime.step) for _ in range(LAYERS)]
    embedding, head = torch.randn(2, VOCABULARY, model.hidden_size, dtype=dtype, device=device)

    def forward(inputs: lt.StepInputs) -> torch.Tensor:
        hidden = embedding[inputs.token_ids]
        for layer, cache in zip(layers, inputs.caches, strict=True):
            hidden = hidden + layer(hidden, cache)
        return hidden[inputs.output_rows] @ head.T

    runtime.start(forward, lt.Budget(cache_bytes=2**21, layers=LAYERS), max_output_rows=4)
    return runtime


def serve(runtime: lt.Runtime, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    config, pool = runtime.attention.config, runtime.pool
    sequences = [Sequence([*prompt], len(prompt) + new_tokens) for prompt in prompts]
    waiting, running = deque(sequences), list[Sequence]()
    while waiting or running:
        # A request enters with all the pages that it will need, so none is ever evicted.
        backlog = sum(len(one.tokens) - one.cached for one in running)
        if waiting and len(running) < config.max_batch and backlog < config.max_tokens:
            one = waiting[0]
            # The prompt's last token is always computed, since it gives the first output.
            keys = lt.prefix_keys(one.tokens[:-1], config.page_size)
            try:
                one.pages, shared = pool.allocate(-(-one.length // config.page_size), keys)
            except lt.PoolFull:
                if not running:
                    raise
            else:
                one.cached = shared * config.page_size
                running.append(waiting.popleft())

        # Decodes and chunks of prompts share a step. Only the newest request can be cut short.
        step, room = [], config.max_tokens
        for one in running:
            step.append(lt.Request(one.pages, one.cached, one.tokens[one.cached :][:room]))
            room -= len(step[-1].token_ids)
        choices = runtime.run(step).argmax(1).tolist()

        for one, request, choice in zip(running, step, choices, strict=True):
            one.cached += len(request.token_ids)
            if one.cached // config.page_size > request.cached // config.page_size:
                keys = lt.prefix_keys(one.tokens[: one.cached], config.page_size)
                for page, key in zip(one.pages, keys, strict=False):
                    pool.publish(page, key)
            if one.cached == len(one.tokens):
                one.tokens.append(choice)
            if len(one.tokens) == one.length:
                pool.release(one.pages)
        running = [one for one in running if len(one.tokens) < one.length]
    return [one.tokens[-new_tokens:] for one in sequences]


if __name__ == "__main__":
    runtime = start("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16)
    system = list(range(100))
    for tokens in serve(runtime, [[*system, *[user] * user] for user in range(1, 7)], 8):
        print(*tokens)
    print(f"At most {runtime.pool.peak_used} pages were in use.")
