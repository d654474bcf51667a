"""A layer's matrix products: Latentia's kernels for a few tokens on a GPU, and else PyTorch's."""

import torch
from torch import Tensor, nn

from latentia import _core
from latentia._ops.operators import _define

MOST_TOKENS = 16


def project(
    rows: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    norm_weight: Tensor | None = None,
    norm_epsilon: float = 0.0,
) -> list[Tensor]:
    """`linear` of `rows` [T, K] with one or two weights, after any RMS norm, in one launch."""
    if torch.compiler.is_dynamo_compiling():
        traced: list[Tensor] = torch.ops.latentia.project(
            rows, weights, biases, norm_weight, norm_epsilon
        )
        return traced
    if _is_small(rows):
        outs = _new_outputs(rows, weights)
        if _core.project(rows, weights, biases, outs, norm_weight, norm_epsilon):
            return outs
    if norm_weight is not None:
        rows = nn.functional.rms_norm(rows, norm_weight.shape, norm_weight, norm_epsilon)
    return [nn.functional.linear(rows, *each) for each in zip(weights, biases, strict=True)]


def project_heads(rows: Tensor, weights: Tensor, out: Tensor, batch_invariant: bool) -> None:
    """Fills `out` [T, H, N] with each head's `rows` [T, H, K] times its `weights` [H, N, K]."""
    tries = not batch_invariant and _is_small(rows)
    if not (tries and _core.project(rows, [weights], [None], [out], None, 0.0)):
        torch.bmm(rows.transpose(0, 1), weights.mT, out=out.transpose(0, 1))


def _is_small(rows: Tensor) -> bool:
    return rows.is_cuda and rows.shape[0] <= MOST_TOKENS


def _new_outputs(rows: Tensor, weights: list[Tensor], *others: object) -> list[Tensor]:
    return [rows.new_empty(rows.shape[0], weight.shape[0]) for weight in weights]


_define(
    "project(Tensor rows, Tensor[] weights, Tensor?[] biases, Tensor? norm_weight, "
    "float norm_epsilon) -> Tensor[]",
    project,
    _new_outputs,
)
