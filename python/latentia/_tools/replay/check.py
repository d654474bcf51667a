"""Keeps sampled outputs and cache rows during a replay, and compares them with float64 after it."""

import math
from dataclasses import dataclass

import torch

from latentia import _core
from latentia._ops.config import Config
from latentia._tools.cache_values import cache_values, whole_rows
from latentia._tools.replay.reference import ReferenceLayer

# Relative error, by the layer's dtype. An output has been rounded to it about ten times, and
# softmax multiplies the errors of its scores. Rotary angles are float32 whatever the dtype.
_TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.005, torch.float32: 0.005}
# The reference does not quantise. e4m3 moves a value by up to 1/16, as a key and as a value.
_FP8_TOLERANCE = 2 / 16
# FP8 products move a query's values as far.
_FP8_PRODUCTS_ALLOWANCE = 1 / 16

# A pick is wrong by the errors of two scores, each the worst among thousands.
_PICK_TOLERANCE_FACTOR = 3

FP8_SCALE = 2**-5
"""Of the "fp8" cache. Rows have unit variance, so this saturates at 14 deviations."""


@dataclass(frozen=True)
class Sample:
    request: int
    position: int
    output: torch.Tensor
    row_positions: torch.Tensor
    rows: torch.Tensor
    pages: torch.Tensor
    picks: torch.Tensor | None = None
    """The slots that the indexer picked, if the token took the sparse form."""


@dataclass(frozen=True)
class Verdict:
    line: int
    position: int
    output_error: float
    cache_rows: int
    cache_error: float
    """That of the worst row."""
    pick_error: float | None
    """How far the best key that was left out scores above the worst that was picked."""


def _cache_tolerance(config: Config) -> float:
    return _TOLERANCES[config.dtype] if config.cache_format == "native" else _FP8_TOLERANCE


def tolerance_for(config: Config) -> float:
    return _cache_tolerance(config) + _FP8_PRODUCTS_ALLOWANCE * config.fp8_products


def pick_tolerance_for(config: Config) -> float:
    return _PICK_TOLERANCE_FACTOR * _cache_tolerance(config)


def take_sample(
    probe: _core.Probe,
    output: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    picks: torch.Tensor | None,
    config: Config,
) -> Sample:
    """Copies to the host without waiting.

    One wrong page hardly moves a long request's output, so a row of each page is kept too.
    """
    page_size = cache.shape[1]
    pages = block_table[probe.batch_row, : probe.position // page_size + 1]
    index = torch.arange(len(pages), device=cache.device)
    positions = (index * page_size + (index + probe.request) % page_size).clamp(max=probe.position)
    rows = whole_rows(cache, config, pages, positions % page_size)
    kept = [output[probe.token_row], positions, rows, pages]
    kept += [] if picks is None else [picks]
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
    picked, pick_error = None, None
    if sample.picks is not None:
        scores = reference.index_scores(token_ids)
        picked, pick_error = judge_picks(sample.picks, sample.pages, config.page_size, scores)
    return Verdict(
        line=trace.line(sample.request),
        position=sample.position,
        output_error=_worst_error(sample.output, reference.last_output(token_ids, picked)),
        cache_rows=len(positions),
        cache_error=_worst_error(
            cache_values(sample.rows, config, FP8_SCALE),
            reference.cache_rows(token_ids[positions], positions),
        ),
        pick_error=pick_error,
    )


def judge_picks(
    listed: torch.Tensor, pages: torch.Tensor, page_size: int, scores: torch.Tensor
) -> tuple[torch.Tensor, float]:
    """Marks the picked keys. Rounding may swap keys of nearly equal score, and no others."""
    slots = pages.long()[:, None] * page_size + torch.arange(page_size)
    picks = listed[listed >= 0].long()
    picked = torch.isin(slots.flatten()[: len(scores)], picks).to(scores.device)
    # Too few picks, one that is repeated, or one that the token may not see.
    if not len(picks) == picked.sum().item() == min(len(listed), len(scores)):
        return picked, math.inf
    if picked.all():
        return picked, 0.0
    return picked, max((scores[~picked].max() - scores[picked].min()).item(), 0.0)


def _worst_error(rows: torch.Tensor, expected: torch.Tensor) -> float:
    errors = (rows.to(expected) - expected).norm(dim=-1) / expected.norm(dim=-1)
    worst = errors.max().item()
    return math.inf if math.isnan(worst) else worst
