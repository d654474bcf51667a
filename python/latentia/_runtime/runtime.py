import contextlib
import dataclasses
import functools
import gc
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from latentia._core import Error, PagePool, Window
from latentia._layers.model import Model
from latentia._layers.step import Step
from latentia._layers.window_step import WindowStep
from latentia._ops.attention import Attention
from latentia._ops.config import Config
from latentia._ops.device import DeviceLike
from latentia._ops.indexer import Indexer
from latentia._runtime.executor import Executor, Forward
from latentia._runtime.shapes import GraphShape, Request, WindowRequest, graph_shapes, largest_step
from latentia._runtime.sizing import Budget, CacheSize, divide_budget, require_count

# PyTorch serves tensors of up to 1 MiB from a pool of their own, which large steps hardly touch.
_SMALL_TENSOR_BYTES = 2**20
_SMALL_TENSORS = 32
# It takes memory for a large tensor in multiples of this.
_SEGMENT_BYTES = 2**21


@dataclasses.dataclass(frozen=True)
class _Started:
    executor: Executor
    size: CacheSize
    pool: PagePool
    window_pool: PagePool
    allocations_at_lock: int


def _new_indexer(
    model: Model, config: Config, device: torch.device, backend: str, self_check: bool
) -> Indexer:
    indexer = Indexer(model.indexer_config(config), device, backend=backend)
    if self_check:
        indexer.self_check()
    return indexer


class Runtime:
    """Owns the workspace, the cache, the page pool and the CUDA graphs of a forward function.

    Building it reserves the workspace and checks the kernels. Build the layers on its `step`, call
    `start`, then `run` each step. `form` and `chunk_tokens` are `Step`'s; `options` go to
    `Attention`. `self_check=False` leaves the kernels unchecked. A sparse model's first `Layer`
    gives the step its `Indexer`.
    """

    def __init__(
        self,
        model: Model,
        config: Config,
        device: DeviceLike,
        *,
        form: str = "auto",
        chunk_tokens: int | None = None,
        self_check: bool = True,
        **options: Any,
    ) -> None:
        self.model = model
        self.attention = Attention(config, device, None, **options)
        if self_check:
            self.attention.self_check()
        self._device = self.attention.device
        backend = options.get("backend", "auto")
        new_indexer = functools.partial(
            _new_indexer, model, config, self._device, backend, self_check
        )
        self.window = Window(model.window_reach, config.page_size)
        if not model.window:
            indexer = new_indexer() if form == "sparse" else None
            self.step = Step(self.attention, indexer=indexer, form=form, chunk_tokens=chunk_tokens)
            self.step._offered_indexer = new_indexer
        elif form != "auto" or chunk_tokens is not None:
            raise Error(f"form and chunk_tokens do not apply to {model.name}, which has one form")
        else:
            self.step = WindowStep(model, self.attention, indexer_backend=backend)
            if self_check and self.step.indexer is not None:
                self.step.indexer.self_check()
        self._on_gpu = self._device.type == "cuda"
        self._capture_stream = torch.cuda.Stream(self._device) if self._on_gpu else None
        self._started: _Started | None = None
        self._running = threading.Lock()

    def start(
        self,
        forward: Forward,
        budget: Budget | None = None,
        *,
        batch_buckets: Iterable[int] | None = None,
        draft_length: int = 0,
        timed: bool = False,
        max_output_rows: int | None = None,
    ) -> CacheSize:
        """Measures the largest step, sizes and allocates the cache, captures graphs, and locks.

        `forward` maps `StepInputs` to a tensor with a row for each token. With `max_output_rows`,
        it returns rows for `inputs.output_rows` alone, and a step may choose that many. If this
        raises, nothing is kept and it can be called again. With `timed`, `timings` has each step's
        phases.
        """
        if self._started is not None:
            raise Error("the runtime has started already; close it first")
        if not callable(forward):
            raise Error(f"forward is a {type(forward).__name__}; it must be a function")
        budget = budget or Budget()
        config = self.attention.config
        require_count("max_output_rows", max_output_rows, 1, config.max_tokens)
        workspace = self._workspace_bytes()
        # Refuses bad settings before any work, and tells which pools the trial needs.
        pools = divide_budget(self.model, config, self._device, budget, workspace, 0, workspace)
        if budget.context_parallel != 1:
            raise Error("Runtime keeps all of a request on one rank; context_parallel must be 1")
        if self.model.window and (
            budget.pipeline_parallel != 1 or (budget.layers and budget.draft)
        ):
            raise Error(
                f"{self.model.name}'s layers differ, so Runtime caches all of them or the first "
                "`layers`; it takes no pipeline_parallel, and draft only without layers"
            )
        shapes = graph_shapes(config, batch_buckets, draft_length)

        if self._on_gpu:
            gc.collect()  # Tensors that were freed later would be missing from the measurement.
        with self._on_device():
            before = self._held_bytes()
            activations = self._trial(forward, pools, shapes[:1], timed, max_output_rows)
            taken = workspace + self._held_bytes() - before
            size = divide_budget(
                self.model, config, self._device, budget, workspace, activations, taken
            )
            pages = [pool.pages for pool in size.pools]
            if self.model.window:
                pages = [size.pages, size.window_pages]
            caches = self._allocate(size, pages)
            executor = Executor(self.step, forward, *caches, timed, max_output_rows)
            if self._capture_stream is not None:
                executor.capture(shapes, self._capture_stream)
                self._hold(before + activations + sum(pool.bytes for pool in size.pools))
        page_pools = PagePool(size.pages), PagePool(size.window_pages)
        self._started = _Started(executor, size, *page_pools, self._allocations())
        return size

    def run(
        self, requests: Iterable[Request | WindowRequest], output_rows: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Runs a step without waiting for it. The result is valid until the next step.

        After a start with `max_output_rows`, the result has rows for `output_rows`, which are
        rising indices into the step's tokens. The default is each request's last token.
        """
        executor = self._state.executor
        if not self._running.acquire(blocking=False):
            raise Error("another call is running a step; a Runtime serves one thread at a time")
        try:
            with self._on_device():
                return executor.launch(executor.write(requests, output_rows))
        finally:
            self._running.release()

    def check(self) -> None:
        """Waits, and raises if a kernel has met bad metadata since the last check."""
        if isinstance(self.step, WindowStep):
            self.step.check()
            return
        self.attention.check()
        if self.step.indexer is not None:
            self.step.indexer.check()

    def timings(self) -> list[dict[str, float]]:
        """Waits, and returns the seconds in each phase of each step since the last call."""
        return self._state.executor.timings()

    def close(self) -> None:
        """Gives up the cache and the graphs. The workspace stays, and `start` works again."""
        if self._on_gpu:
            torch.cuda.synchronize(self._device)
        self._started = None

    @property
    def size(self) -> CacheSize:
        return self._state.size

    @property
    def pool(self) -> PagePool:
        return self._state.pool

    @property
    def window_pool(self) -> PagePool:
        """The window's pages, for `window.slide`. A model without a window has none."""
        return self._state.window_pool

    @property
    def caches(self) -> tuple[Any, ...]:
        return self._state.executor.caches

    @property
    def indexer_caches(self) -> tuple[torch.Tensor, ...]:
        return self._state.executor.indexer_caches

    @property
    def graphs(self) -> list[tuple[int, int]]:
        """The batch size and draft length of each captured graph."""
        return [(shape.batch, shape.q_len - 1) for shape in self._state.executor.shapes]

    @property
    def allocations_after_lock(self) -> int:
        """How often PyTorch has asked this GPU for memory since `start`, for anyone."""
        return self._allocations() - self._state.allocations_at_lock

    @property
    def _state(self) -> _Started:
        if self._started is None:
            raise Error("the runtime has not started; call start(forward) first")
        return self._started

    def _workspace_bytes(self) -> int:
        # A WindowStep's workspace includes its indexer's.
        owners = self.attention, self.step, None if self.model.window else self.step.indexer
        return sum(len(owner.workspace) for owner in owners if owner is not None)

    def _trial(
        self,
        forward: Forward,
        size: CacheSize,
        shapes: list[GraphShape],
        timed: bool,
        max_output_rows: int | None,
    ) -> int:
        """What the largest graph and the largest step need, beside the workspace and the cache."""
        requests, pages = largest_step(self.attention.config, self.step.indexer is not None)
        caches = self._allocate(size, [pages] * max(len(size.pools), 2))
        before = self._held_bytes()
        executor = Executor(self.step, forward, *caches, timed, max_output_rows)
        if self._capture_stream is not None:
            executor.capture(shapes, self._capture_stream)
        tokens = sum(len(request.token_ids) for request in requests)
        chosen = None if max_output_rows is None else range(min(tokens, max_output_rows))
        windowed = [WindowRequest(*request, request.pages) for request in requests]
        executor.launch(executor.write(windowed if self.model.window else requests, chosen))
        self.check()
        if not self._on_gpu:
            return 0
        small_tensors = _SMALL_TENSORS * _SMALL_TENSOR_BYTES
        cache_rounding = sum(pool.layers for pool in size.pools) * _SEGMENT_BYTES
        return torch.cuda.memory_reserved(self._device) - before + small_tensors + cache_rounding

    def _allocate(
        self, size: CacheSize, pages: Sequence[int]
    ) -> tuple[tuple[Any, ...], tuple[torch.Tensor, ...]]:
        """`pages` are each pool's; with a window, the compressed pages and the window's."""
        if isinstance(self.step, WindowStep):
            layers = range(size.pools[0].layers)
            return tuple(self.step.new_cache(index, pages[0], pages[1]) for index in layers), ()
        caches = tuple(self.attention.new_cache(pages[0]) for _ in range(size.pools[0].layers))
        page_size, indexer = self.attention.config.page_size, self.step.indexer
        indexer_caches = tuple(
            self._empty(pages[1], page_size, pool.row_bytes).zero_()
            if indexer is None
            else indexer.new_cache(pages[1])
            for pool in size.pools[1:]
            for _ in range(pool.layers)
        )
        return caches, indexer_caches

    def _hold(self, total: int) -> None:
        """Leaves PyTorch's allocator with `total` bytes, so that no step has to ask the driver.

        What is free is one block, which steps of any size can divide.
        """
        missing = total - self._held_bytes() - _SMALL_TENSORS * _SMALL_TENSOR_BYTES
        blocks = [self._empty(_SMALL_TENSOR_BYTES) for _ in range(_SMALL_TENSORS)]
        blocks.append(self._empty(max(missing, 0)))

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._device)

    def _held_bytes(self) -> int:
        """What PyTorch holds of the GPU once it has given back all that it can."""
        if not self._on_gpu:
            return 0
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self._device)

    def _allocations(self) -> int:
        if not self._on_gpu:
            return 0
        return int(torch.cuda.memory_stats(self._device)["num_device_alloc"])

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self._device) if self._on_gpu else contextlib.nullcontext()
