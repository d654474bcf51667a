"""Replay of a model with a window: one layer of each kind, all on the same input."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentia import _core
from latentia._layers.layer import Layer
from latentia._layers.model import Model
from latentia._layers.window_step import LayerCache, WindowStep, layer_kind
from latentia._ops.config import Config
from latentia._runtime.executor import Executor, Forward, StepInputs
from latentia._runtime.sizing import Budget, divide_budget, free_memory
from latentia._tools.cache_values import cache_values, whole_rows
from latentia._tools.replay.check import FP8_SCALE, Verdict, _worst_error, judge_picks
from latentia._tools.replay.engine import Replay, _randomise
from latentia._tools.replay.measures import StepWork
from latentia._tools.replay.window_reference import WindowReference

SCOPE = (
    "One attention layer of each kind on one rank, with random weights. Per-step times and rates "
    "cover their attention and compression; they are not a model's throughput."
)


@dataclasses.dataclass(frozen=True)
class WindowSample:
    request: int
    position: int
    output: Tensor
    pages: Tensor
    picks: Tensor | None
    rows: dict[int, tuple[Tensor, Tensor]]
    """For each layer that compresses, the numbers and the bytes of a row from each page."""


def one_of_each_kind(model: Model) -> Model:
    """The model cut down to its first layer of each kind."""
    if not model.compress_ratios:
        return model  # Its layer is refused later, with the reason.
    firsts = {layer_kind(model, index): index for index in reversed(range(model.layers))}
    indices = sorted(firsts.values())
    return dataclasses.replace(
        model,
        layers=len(indices),
        total_layers=len(indices),
        draft_layers=0,
        layer_kinds=tuple(model.layer_kinds[index] for index in indices),
        compress_ratios=tuple(model.compress_ratios[index] for index in indices),
        indexer_layers=int("indexed" in firsts),
    )


def default_budget(
    trace: _core.Trace, model: Model, config: Config, device: torch.device
) -> Budget:
    """Room for a full batch's windows and all the trace's requests, up to half of what is free."""
    most = free_memory(device) // 2
    size = divide_budget(one_of_each_kind(model), config, device, Budget(cache_bytes=most), 0, 0)
    lengths = [length for length in trace.cached_lengths() if length <= config.max_context]
    pages = sum(-(-length // config.page_size) for length in lengths)
    window = sum(pool.bytes for pool in size.pools if pool.page_rows == config.page_size)
    # Sizing gives the windows at most half.
    wanted = window + max(window, pages * config.page_size * size.bytes_per_token)
    return Budget(cache_bytes=min(wanted, most))


class WindowReplay(Replay):
    def run(self, on_progress: Callable[[int], None] = lambda _finished: None) -> dict[str, Any]:
        return super().run(on_progress) | {"scope": SCOPE}

    @property
    def _step(self) -> WindowStep:
        assert isinstance(self.runtime.step, WindowStep)
        return self.runtime.step

    def _cut_down(self, model: Model) -> tuple[Model, list[str], int]:
        model = one_of_each_kind(model)
        return model, [], model.layers

    def _build_layers(self, generator: torch.Generator, scale: Tensor | None) -> Forward:
        model = self._model
        self.layers = layers = [
            Layer(model, self._step, index=index) for index in range(model.layers)
        ]
        for layer in layers:
            _randomise(layer, generator)
        self._embedding = embedding = self._new_embedding(generator)

        def forward(inputs: StepInputs) -> Tensor:
            hidden = embedding.index_select(0, inputs.token_ids)
            pairs = zip(layers, inputs.caches, strict=True)
            return torch.stack([layer(hidden, cache, scale) for layer, cache in pairs], 1)

        return forward

    def _sample(
        self, probe: _core.Probe, output: Tensor, shape: _core.StepShape, forms: list[str]
    ) -> WindowSample:
        return _take_sample(probe, output, self._executor)

    def _measure(self, shape: _core.StepShape, forms: list[str]) -> StepWork:
        self._kernels |= {self.runtime.attention.sparse_kernel, self._executor.indexer_kernel}
        return _step_work(self._step, shape)

    def _judge(self, samples: list[WindowSample]) -> list[Verdict]:
        references = [
            WindowReference(self._step.model, index, layer.state_dict(), self._embedding)
            for index, layer in enumerate(self.layers)
        ]
        return [
            _judge(sample, references, self._config, self._trace, self._embedding)
            for sample in samples
        ]

    def _setup(self) -> dict[str, Any]:
        return super()._setup() | {"ratios": list(self._step.model.compress_ratios)}

    def _served(self) -> dict[str, Any]:
        served, pool = super()._served(), self.runtime.window_pool
        served["pages"]["leaked"] += pool.used
        served["pages"] |= {"window_total": pool.pages, "window_peak": pool.peak_used}
        return served


def _step_work(step: WindowStep, shape: _core.StepShape) -> StepWork:
    """The least traffic and the useful arithmetic of all the layers' attention."""
    model, config = step.model, step.attention.config
    q_lens, kv_lens = np.array(shape.q_lens), np.array(shape.kv_lens)
    seen = np.repeat(kv_lens - q_lens.cumsum(), q_lens) + np.arange(1, shape.tokens + 1)
    pairs = model.layers * np.minimum(seen, model.window).sum()
    rows = model.layers * np.minimum(kv_lens, model.window + q_lens - 1).sum()
    for index, ratio in enumerate(model.compress_ratios):
        if ratio == 0:
            continue
        is_indexed = layer_kind(model, index) == "indexed"
        most = (model.indexer_top_k if is_indexed else config.max_context) // ratio
        pairs += np.minimum(seen // ratio, most).sum()
        rows += np.minimum(kv_lens // ratio, q_lens * most).sum()
    values = 2 * config.heads * model.value_dim  # A token's query and output.
    traffic = model.layers * shape.tokens * values * config.dtype.itemsize
    return StepWork(
        decode_only=shape.max_q_len == 1,
        tokens=shape.tokens,
        bytes=traffic + int(rows) * config.cache_row_bytes,
        flops=2 * values * int(pairs),
    )


def _take_sample(probe: _core.Probe, output: Tensor, executor: Executor) -> WindowSample:
    """Copies to the host without waiting."""
    step = executor.step
    assert isinstance(step, WindowStep)
    config, device = step.attention.config, step.attention.device

    def kept(tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True, copy=True)

    pages = executor.block_table[probe.batch_row, : probe.position // config.page_size + 1]
    caches: Sequence[Any] = executor.caches
    rows = {}
    for index, ratio in enumerate(step.model.compress_ratios):
        cache: LayerCache = caches[index]
        if cache.rows is not None and (count := (probe.position + 1) // ratio):
            page_rows = config.page_size // ratio
            columns = torch.arange(len(pages), device=device)
            numbers = (columns * page_rows + (columns + probe.request) % page_rows).clamp(
                max=count - 1
            )
            stored = whole_rows(
                cache.rows, config, pages[numbers // page_rows], numbers % page_rows
            )
            rows[index] = kept(numbers), kept(stored)
    picks = None if step.indexer is None else kept(step._words["indexed"][probe.token_row])
    outputs = kept(output[probe.token_row]), kept(pages)
    return WindowSample(probe.request, probe.position, *outputs, picks, rows)


def _judge(
    sample: WindowSample,
    references: Sequence[WindowReference],
    config: Config,
    trace: _core.Trace,
    embedding: Tensor,
) -> Verdict:
    token_ids = torch.empty(sample.position + 1, dtype=torch.int32)
    trace.write_token_ids(sample.request, len(embedding), token_ids)
    token_ids = token_ids.to(embedding.device).long()
    output_errors, cache_errors, pick_error = [], [0.0], None
    for index, (reference, output) in enumerate(zip(references, sample.output, strict=True)):
        picked = None
        if reference.kind == "indexed" and sample.picks is not None:
            scores, page_rows = (
                reference.index_scores(token_ids),
                config.page_size // reference.ratio,
            )
            # Entries past the rows that the token sees mean nothing.
            picked, pick_error = judge_picks(
                sample.picks[: len(scores)], sample.pages, page_rows, scores
            )
        output_errors.append(_worst_error(output, reference.last_output(token_ids, picked)))
        if index in sample.rows:
            numbers, stored = sample.rows[index]
            wanted = reference.compressed_rows(token_ids, numbers.to(embedding.device))
            cache_errors.append(_worst_error(cache_values(stored, config, FP8_SCALE), wanted))
    return Verdict(
        line=trace.line(sample.request),
        position=sample.position,
        output_error=max(output_errors),
        cache_rows=sum(len(numbers) for numbers, _ in sample.rows.values()),
        cache_error=max(cache_errors),
        pick_error=pick_error,
    )
