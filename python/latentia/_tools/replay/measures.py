"""From each step's lengths and times to the figures of the report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from latentia import _core
from latentia._ops.config import Config


class StepWork(NamedTuple):
    decode_only: bool
    tokens: int
    bytes: int
    flops: int


def _visible_pairs(queries: int, length: int, top_k: int) -> int:
    """Query-key pairs under the causal mask, if no query sees more than `top_k` keys."""
    capped = min(max(length - top_k, 0), queries)
    queries, length = queries - capped, length - capped
    return capped * top_k + queries * length - queries * (queries - 1) // 2


def step_work(config: Config, shape: _core.StepShape, forms: Sequence[str], top_k: int) -> StepWork:
    """The least traffic and the useful arithmetic. With no `forms`, no request is expanded.

    A dense model's `top_k` is its longest context.
    """
    # Values in a query row and an output row. Each meets one key value in a multiply-add.
    absorbed = 2 * config.latent_dim + config.rope_dim
    expanded = config.nope_dim + config.rope_dim + config.value_dim
    if shape.max_q_len == 1 and "expanded" not in forms:
        keys = int(np.minimum(shape.kv_lens, top_k).sum())
        row_values, products = shape.tokens * absorbed, keys * absorbed
    else:
        keys = row_values = products = 0
        for index, (queries, length) in enumerate(zip(shape.q_lens, shape.kv_lens, strict=True)):
            width = expanded if forms and forms[index] == "expanded" else absorbed
            keys += min(length, queries * top_k)
            row_values += queries * width
            products += _visible_pairs(queries, length, top_k) * width
    return StepWork(
        decode_only=shape.max_q_len == 1,
        tokens=shape.tokens,
        bytes=keys * config.cache_row_bytes + row_values * config.heads * config.dtype.itemsize,
        flops=2 * config.heads * products,
    )


def summarise(steps: Sequence[tuple[StepWork, dict[str, float]]]) -> dict[str, Any] | None:
    if not steps:
        return None
    attention = np.array([seconds["attention"] for _, seconds in steps])
    total = float(attention.sum())
    tokens = sum(work.tokens for work, _ in steps)
    indexer = np.array([seconds.get("indexer", 0.0) for _, seconds in steps])
    return {
        "steps": len(steps),
        "tokens": tokens,
        "attention_seconds": total,
        "up_projection_seconds": sum(seconds["up_projection"] for _, seconds in steps),
        "projection_seconds": sum(seconds["projection"] for _, seconds in steps),
        "attention_median_microseconds": float(np.median(attention)) * 1e6,
        "attention_p99_microseconds": float(np.percentile(attention, 99)) * 1e6,
        "attention_tokens_per_second": tokens / total,
        "attention_gigabytes_per_second": sum(work.bytes for work, _ in steps) / total / 1e9,
        "attention_tflops": sum(work.flops for work, _ in steps) / total / 1e12,
        "indexer_seconds": float(indexer.sum()),
        "indexer_median_microseconds": float(np.median(indexer)) * 1e6,
        "indexer_p99_microseconds": float(np.percentile(indexer, 99)) * 1e6,
    }
