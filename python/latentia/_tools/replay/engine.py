import dataclasses
import gc
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from latentia import _core
from latentia._core import Error
from latentia._layers.layer import Layer
from latentia._layers.model import Model
from latentia._layers.parts import without_extras
from latentia._ops.config import Config
from latentia._runtime.executor import Forward, StepInputs
from latentia._runtime.runtime import Runtime
from latentia._runtime.sizing import Budget, divide_budget, free_memory
from latentia._tools.replay.check import (
    FP8_SCALE,
    Sample,
    Verdict,
    judge,
    pick_tolerance_for,
    take_sample,
    tolerance_for,
)
from latentia._tools.replay.measures import StepWork, step_work, summarise
from latentia._tools.replay.reference import ReferenceLayer

REPORT_VERSION = 1
SCOPE = (
    "One attention layer on one rank, with random weights. Per-step times and rates cover "
    "attention alone; they are not a model's throughput."
)
_VOCABULARY = 4096


def _replayed(model: Model) -> tuple[Model, list[str]]:
    """The model with the parts that the float64 layer has too, and what that leaves out."""
    model, left_out = without_extras(model)
    if not (model.indexer_layers and model.indexer_heads and model.indexer_top_k):
        return dataclasses.replace(model, indexer_dim=0, indexer_layers=0), left_out
    if model.indexer_pool > 1:
        left_out.append("its indexer pools its keys")
    return dataclasses.replace(model, indexer_pool=1), left_out


def default_budget(
    trace: _core.Trace, model: Model, config: Config, device: torch.device
) -> Budget:
    """Room for every request of the trace, up to half of the free memory."""
    model, token_bytes = _replayed(model)[0], config.cache_row_bytes
    if model.indexer_layers:
        token_bytes += model.indexer_config(config).cache_row_bytes
    most, page_bytes = free_memory(device) // 2, config.page_size * token_bytes
    lengths = [length for length in trace.cached_lengths() if length <= config.max_context]
    sizes = [-(-length // config.page_size) * page_bytes for length in lengths]
    wanted = sum(size for size in sizes if size <= most)
    return Budget(cache_bytes=min(max(wanted, page_bytes), most))


def _needed_context(
    trace: _core.Trace, model: Model, config: Config, device: torch.device, budget: Budget
) -> int:
    """The longest request that may fit. Start-up runs that context, so it should be no longer."""
    try:
        pool_tokens = divide_budget(model, config, device, budget, 0, 0).tokens
    except Error:
        return 1  # Start-up will refuse this budget too, and knows the true minimum.
    limit = min(config.max_context, pool_tokens)
    return max((length for length in trace.cached_lengths() if length <= limit), default=1)


def _randomise(layer: Layer, generator: torch.Generator) -> None:
    """Keeps activations at unit variance, so that softmax is far from uniform."""
    for name, weight in layer.named_parameters():
        if weight.dim() == 2:
            weight.normal_(0, weight.shape[1] ** -0.5, generator=generator)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.1, generator=generator)


class Replay:
    """Starts a runtime with one layer when built; `run` serves the trace once."""

    def __init__(
        self,
        trace: _core.Trace,
        model: Model,
        config: Config,
        device: torch.device,
        budget: Budget,
        *,
        samples: int,
        seed: int = 0,
        form: str = "auto",
        backend: str = "auto",
    ) -> None:
        started = time.perf_counter()
        if model.hidden_size == 0:
            raise Error(f"{model.name}'s config has no hidden_size, which a layer needs")
        model, self._left_out, layers = self._cut_down(model)
        budget, context_limit = dataclasses.replace(budget, layers=layers), config.max_context
        needed = _needed_context(trace, model, config, device, budget)
        config = dataclasses.replace(config, max_context=needed)
        self._trace, self._model, self._config, self._device = trace, model, config, device
        self._form = form
        self._kernels: set[str | None] = set()
        self.runtime = Runtime(model, config, device, form=form, backend=backend)
        generator = torch.Generator(device).manual_seed(seed)
        scale = torch.full((1,), FP8_SCALE, device=device) if config.cache_format == "fp8" else None
        forward = self._build_layers(generator, scale)

        workspace = self.runtime._workspace_bytes()
        if device.type == "cuda":
            gc.collect()
            self._outside_bytes = self.runtime._held_bytes() - workspace
            self._outside_tensors = torch.cuda.memory_allocated(device) - workspace
        self.runtime.start(forward, budget, timed=True)
        self._executor = self.runtime._state.executor
        self._scheduler = _core.Scheduler(
            trace,
            self._executor.layout,
            self.runtime.pool,
            _VOCABULARY,
            samples,
            seed,
            context_limit,
            self.runtime.window_pool if model.window else None,
        )
        self.skipped = self._scheduler.skipped
        self._start_up_seconds = time.perf_counter() - started

    def _cut_down(self, model: Model) -> tuple[Model, list[str], int]:
        """The model to serve, what that leaves out, and how many of its layers are cached."""
        return *_replayed(model), 1

    def _build_layers(self, generator: torch.Generator, scale: torch.Tensor | None) -> Forward:
        model, config, device = self._model, self._config, self._device
        kind = "mla_with_indexer" if model.indexer_layers else None
        index = model.layer_kinds.index(kind) if kind in model.layer_kinds else None
        self.layer = layer = Layer(model, self.runtime.step, index=index)
        _randomise(layer, generator)
        self._embedding = embedding = self._new_embedding(generator)

        step, top_k = self.runtime.step, model.indexer_top_k if layer.has_indexer else 0
        # A graph's picks lie in memory that the next graph reuses, so the check gets a copy.
        self._picks = picks = torch.empty(
            config.max_tokens, top_k, dtype=torch.int32, device=device
        )

        def forward(inputs: StepInputs) -> torch.Tensor:
            hidden = embedding.index_select(0, inputs.token_ids)
            if not top_k:
                return layer.forward(hidden, inputs.caches[0], scale)
            out = layer.forward(
                hidden, inputs.caches[0], scale, indexer_cache=inputs.indexer_caches[0]
            )
            if step.picks is not None:
                picks[: len(step.picks)] = step.picks
            return out

        return forward

    def _new_embedding(self, generator: torch.Generator) -> torch.Tensor:
        shape, dtype = (_VOCABULARY, self._model.hidden_size), self._config.dtype
        return torch.randn(shape, generator=generator, device=self._device, dtype=dtype)

    def run(self, on_progress: Callable[[int], None] = lambda _finished: None) -> dict[str, Any]:
        """Returns the report. `on_progress` gets the number of finished requests."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
        started = time.perf_counter()
        with self.runtime._on_device():
            work, samples = self._serve(on_progress)
        steps = list(zip(work, self.runtime.timings(), strict=True))
        serving_seconds = time.perf_counter() - started
        self.runtime.check()

        report = {
            "version": REPORT_VERSION,
            "scope": SCOPE,
            "setup": self._setup(),
            **self._served(),
            "steps": {
                "all": summarise(steps),
                "decode": summarise([step for step in steps if step[0].decode_only]),
                "with_prompts": summarise([step for step in steps if not step[0].decode_only]),
                "from_graphs": self._executor.graph_steps,
            },
            "memory": self._memory() if on_gpu else None,
        }
        del self._executor
        self.runtime.close()  # The check may need the memory.
        started = time.perf_counter()
        report["check"] = self._check(samples)
        report["wall_seconds"] = {
            "start_up": self._start_up_seconds,
            "serving": serving_seconds,
            "check": time.perf_counter() - started,
        }
        return report

    def _serve(self, on_progress: Callable[[int], None]) -> tuple[list[StepWork], list[Sample]]:
        executor, scheduler = self._executor, self._scheduler
        work, samples = [], []
        while step := scheduler.next(executor.next_buffer()):
            shape, graph_steps = step.shape, executor.graph_steps
            output = executor.launch(shape)
            forms = executor.step.forms if executor.graph_steps == graph_steps else []
            samples += [self._sample(probe, output, shape, forms) for probe in step.probes]
            del output  # Or two steps' outputs would be alive at once.
            work.append(self._measure(shape, forms))
            if shape.new_table:
                on_progress(scheduler.totals.requests)
        on_progress(scheduler.totals.requests)
        return work, samples

    def _sample(
        self, probe: _core.Probe, output: torch.Tensor, shape: _core.StepShape, forms: list[str]
    ) -> Any:
        executor = self._executor
        picks = None if executor.step.indexer is None else self._picks_of(probe, shape, forms)
        cache, table = executor.caches[0], executor.block_table
        return take_sample(probe, output, cache, table, picks, self._config)

    def _measure(self, shape: _core.StepShape, forms: list[str]) -> StepWork:
        """It also notes the kernels that the step used."""
        executor, attention, indexer = (
            self._executor,
            self.runtime.attention,
            self.runtime.step.indexer,
        )
        used = set(forms) or {"absorbed" if indexer is None else "sparse"}
        if "expanded" in used:
            self._kernels.add(attention.prefill_kernel)
        if "absorbed" in used:
            self._kernels.add(executor.decode_kernel)
        if "sparse" in used:
            self._kernels |= {attention.sparse_kernel, executor.indexer_kernel}
        top_k = self._config.max_context if indexer is None else indexer.config.top_k
        return step_work(self._config, shape, forms, top_k)

    def _judge(self, samples: list[Any]) -> list[Verdict]:
        reference = ReferenceLayer(self._model, self.layer.state_dict(), self._embedding)
        return [
            judge(sample, self._config, self._trace, reference, self._embedding)
            for sample in samples
        ]

    def _picks_of(
        self, probe: _core.Probe, shape: _core.StepShape, forms: list[str]
    ) -> torch.Tensor | None:
        """Only the sparse form's tokens have picks. In a graph, which has no `forms`, all do."""
        if forms and forms[probe.batch_row] != "sparse":
            return None
        earlier = zip(shape.q_lens, forms[: probe.batch_row], strict=False)
        return self._picks[probe.token_row - sum(n for n, form in earlier if form != "sparse")]

    def _setup(self) -> dict[str, Any]:
        model, config, device = self._model, self._config, self._device
        indexer = self.runtime.step.indexer
        return {
            "model": model.name,
            "left_out": self._left_out,
            "top_k": None if indexer is None else indexer.config.top_k,
            "tensor_parallel": model.heads // config.heads,
            "heads": config.heads,
            "dtype": str(config.dtype).removeprefix("torch."),
            "cache_format": config.cache_format,
            "fp8_products": config.fp8_products,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "form": self._form,
            "kernels": sorted(filter(None, self._kernels)),
            "page_size": config.page_size,
            "max_batch": config.max_batch,
            "max_tokens": config.max_tokens,
            "max_context": config.max_context,
        }

    def _served(self) -> dict[str, Any]:
        totals, pool = self._scheduler.totals, self.runtime.pool
        return {
            "requests": {
                "served": totals.requests,
                "prompt_tokens": totals.prompt_tokens,
                "output_tokens": totals.output_tokens,
                "prefix_hit_tokens": totals.shared_tokens,
                "prefix_hit_rate": totals.shared_tokens / max(totals.prompt_tokens, 1),
            },
            "pages": {"total": pool.pages, "peak": pool.peak_used, "leaked": pool.used},
        }

    def _memory(self) -> dict[str, int]:
        """What the process held before the start, weights included, is outside the budget."""
        size, device = self.runtime.size, self._device
        return {
            "workspace_bytes": size.workspace_bytes,
            "activation_bytes": size.activation_bytes,
            "cache_bytes": sum(pool.bytes for pool in size.pools),
            "estimated_peak_bytes": size.budget_bytes - size.unused_bytes,
            "measured_peak_bytes": torch.cuda.max_memory_reserved(device) - self._outside_bytes,
            "peak_tensor_bytes": torch.cuda.max_memory_allocated(device) - self._outside_tensors,
            "allocations_after_lock": self.runtime.allocations_after_lock,
        }

    def _check(self, samples: list[Sample]) -> dict[str, Any]:
        verdicts = self._judge(samples)
        tolerance, pick_tolerance = tolerance_for(self._config), pick_tolerance_for(self._config)
        pick_errors = [one.pick_error for one in verdicts if one.pick_error is not None]

        def finite(error: float) -> float | None:
            return error if math.isfinite(error) else None

        mismatches = [
            {
                "line": verdict.line,
                "position": verdict.position,
                "output_error": finite(verdict.output_error),
                "cache_error": finite(verdict.cache_error),
                "pick_error": finite(verdict.pick_error or 0),
            }
            for verdict in verdicts
            if max(verdict.output_error, verdict.cache_error) > tolerance
            or (verdict.pick_error or 0) > pick_tolerance
        ]
        return {
            "passed": not mismatches,
            "outputs": len(verdicts),
            "cache_rows": sum(verdict.cache_rows for verdict in verdicts),
            "tolerance": tolerance,
            "worst_output_error": finite(max((one.output_error for one in verdicts), default=0)),
            "worst_cache_error": finite(max((one.cache_error for one in verdicts), default=0)),
            "selections": len(pick_errors),
            "pick_tolerance": pick_tolerance,
            "worst_pick_error": finite(max(pick_errors, default=0)),
            "mismatches": mismatches,
        }
