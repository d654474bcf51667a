"""Compares a sample of a kernel's output with attention in float64."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

TOLERANCE = 0.005
# FP8 products are checked on queries that are e4m3 values, where only the weights are rounded.
FP8_WEIGHTS_TOLERANCE = 0.04


class Mismatch(Exception):
    """A kernel's output is not that of float64 attention."""


@dataclass(frozen=True)
class Sample:
    """The right result for some tokens and heads of one request."""

    request: int
    tokens: Tensor
    heads: Tensor
    out: Tensor
    lse: Tensor


def pick_indices(count: int, size: int, *always: int) -> list[int]:
    """Up to `size` of `count` indices, among them the first, the last and `always`."""
    chosen = {0, count - 1, *always}
    return sorted(
        chosen | set(random.Random(0).sample(range(count), min(count, size - len(chosen))))
    )


def exact_attention(
    queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Operands are ``[heads or 1, rows, size]``. The output and the LSE have their rows first."""
    shape = queries.shape[:2]
    queries, keys, values = (operand.double().squeeze(0) for operand in (queries, keys, values))
    scores = (queries @ keys.mT * scale).masked_fill_(hidden, -math.inf)
    out = scores.softmax(-1).nan_to_num_(0) @ values  # A row without keys is zero.
    return out.view(*shape, -1).transpose(0, 1), scores.logsumexp(-1).view(shape).T


def worst_error(kernel: str, out: Tensor, samples: Iterable[Sample], tolerance: float) -> float:
    """The largest relative error of a sampled token. Past the tolerance it is a `Mismatch`."""
    if out.isnan().any():
        raise Mismatch(f"{kernel} left NaN in its output")
    worst = 0.0
    for sample in samples:
        difference = out[sample.tokens, sample.heads] - sample.out
        scale = sample.out.norm(dim=(1, 2)).clamp(min=1e-30)
        error = float((difference.norm(dim=(1, 2)) / scale).max())
        if not error <= tolerance:
            raise Mismatch(
                f"{kernel} has a relative error of {error:.3g} in request {sample.request}; "
                f"the limit is {tolerance}"
            )
        worst = max(worst, error)
    return worst


def check_lse(
    kernel: str, lse: Tensor, samples: Iterable[Sample], fp8_products: bool = False
) -> None:
    # FP8 tensor cores truncate as they add, which shrinks a score whose terms share a sign.
    relative, absolute = (2e-2, 2e-2) if fp8_products else (1e-4, 2e-3)
    if lse.isnan().any():
        raise Mismatch(f"{kernel} left NaN in its LSE")
    for sample in samples:
        found = lse[sample.tokens, sample.heads].double()
        if not torch.allclose(found, sample.lse, rtol=relative, atol=absolute):
            raise Mismatch(f"{kernel} has a wrong LSE in request {sample.request}")
