"""Keeps sampled outputs and cache rows during a replay, and compares them with float64 after it."""

import math
from dataclasses import dataclass

import torch

from latentia import _core
from latentia._ops.config import Config
from latentia._tools.cache_values import cache_values
from latentia._tools.replay.reference import ReferenceLayer

# Relative error, by the layer's dtype. An output has been rounded to it about ten times, and
# softmax multiplies the errors of its scores. Rotary angles are float32 whatever the dtype.
_TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.005, torch.float32: 0.005}
# The reference does not quantise. e4m3 moves a value by up to 1/16, as a key and as a value.
_FP8_TOLERANCE = 2 / 16

FP8_SCALE = 2**-5
"""Of the "fp8" cache. Rows have unit variance, so this saturates at 14 deviations."""


@dataclass(frozen=True)
class Sample:
    request: int
    position: int
    output: torch.Tensor
    row_positions: torch.Tensor
    rows: torch.Tensor


@dataclass(frozen=True)
class Verdict:
    line: int
    position: int
    output_error: float
    cache_rows: int
    cache_error: float
    """That of the worst row."""


def tolerance_for(config: Config) -> float:
    return _TOLERANCES[config.dtype] if config.cache_format == "native" else _FP8_TOLERANCE


def take_sample(
    probe: _core.Probe, output: torch.Tensor, cache: torch.Tensor, block_table: torch.Tensor
) -> Sample:
    """Copies to the host without waiting.

    One wrong page hardly moves a long request's output, so a row of each page is kept too.
    """
    page_size = cache.shape[1]
    pages = block_table[probe.batch_row, : probe.position // page_size + 1]
    index = torch.arange(len(pages), device=cache.device)
    positions = (index * page_size + (index + probe.request) % page_size).clamp(max=probe.position)
    kept = output[probe.token_row], positions, cache[pages, positions % page_size]
    copies = (tensor.to("cpu", non_blocking=True, copy=True) for tensor in kept)
    return Sample(probe.request, probe.position, *copies)


def judge(
    sample: Sample,
    config: Config,
    trace: _core.Trace,
    reference: ReferenceLayer,
    embedding: torch.Tensor,
) -> Verdict:
    device = embedding.device
    token_ids = torch.empty(sample.position + 1, dtype=torch.int32)
    trace.write_token_ids(sample.request, len(embedding), token_ids)
    token_ids, positions = token_ids.to(device).long(), sample.row_positions.to(device)
    return Verdict(
        line=trace.line(sample.request),
        position=sample.position,
        output_error=_worst_error(sample.output, reference.last_output(token_ids)),
        cache_rows=len(positions),
        cache_error=_worst_error(
            cache_values(sample.rows, config, FP8_SCALE),
            reference.cache_rows(token_ids[positions], positions),
        ),
    )


def _worst_error(rows: torch.Tensor, expected: torch.Tensor) -> float:
    errors = (rows.to(expected) - expected).norm(dim=-1) / expected.norm(dim=-1)
    worst = errors.max().item()
    return math.inf if math.isnan(worst) else worst
