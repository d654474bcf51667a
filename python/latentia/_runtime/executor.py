"""Runs steps over one set of caches, with the host a few steps ahead of the device."""

import contextlib
import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from latentia import _core
from latentia._core import Error
from latentia._layers.phase_timer import PhaseTimer
from latentia._layers.step import Step
from latentia._layers.window_step import WindowStep
from latentia._runtime.shapes import GraphShape, Request, WindowRequest

# Enough to hide the planning of a prompt's step behind shorter steps.
_STEPS_IN_FLIGHT = 4


@dataclass(frozen=True, kw_only=True)
class StepInputs:
    """What a forward function gets. The step is already planned; tensors are int32 on the device.

    Under a graph the batch is padded: requests of length 0, tokens with id 0 and slot -1, and
    output rows that name token 0.
    """

    token_ids: torch.Tensor
    """[T]: the requests' new tokens, one request after another."""
    positions: torch.Tensor
    """[T]: each token's position in its request."""
    slots: torch.Tensor
    """[T]: where each token is cached, as page * page_size + offset."""
    q_indptr: torch.Tensor
    """[B + 1]: request b has the tokens from `q_indptr[b]` to `q_indptr[b + 1]`."""
    kv_lens: torch.Tensor
    """[B]: each request's length, the new tokens included."""
    block_table: torch.Tensor
    """[B, W]: each request's pages. Entries past its length mean nothing."""
    caches: tuple[Any, ...]
    """One for each MLA layer: a tensor, or a `LayerCache` in a model with a window."""
    indexer_caches: tuple[torch.Tensor, ...]
    """One for each layer with an indexer, as `Indexer.new_cache` makes them. If no `Layer` runs
    the indexer, they are uint8 [pages, page_size, row bytes]."""
    output_rows: torch.Tensor | None = None
    """The tokens for which `forward` must return a row. None stands for all of them."""
    window_table: torch.Tensor | None = None
    """[B, N], in a model with a window: each request's ring of window pages."""

    def _places(self) -> dict[str, Any]:
        """What a plan takes beside the lengths and the block table."""
        if self.window_table is None:
            return {"positions": self.positions, "slots": self.slots}
        return {"window_table": self.window_table}


Forward = Callable[[StepInputs], torch.Tensor]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    timer: PhaseTimer | None
    kernels: tuple[str, str | None]


@dataclass
class _Lane:
    """What a step in flight has to itself."""

    host: torch.Tensor
    finished: torch.cuda.Event | None
    timer: PhaseTimer | None
    graphs: dict[GraphShape, _Graph] = field(default_factory=dict)
    unread: PhaseTimer | None = None


class Executor:
    def __init__(
        self,
        step: Step,
        forward: Forward,
        caches: tuple[Any, ...],
        indexer_caches: tuple[torch.Tensor, ...],
        timed: bool,
        max_output_rows: int | None,
    ) -> None:
        self.step = step
        self.caches, self.indexer_caches = caches, indexer_caches
        reach = step.model.window_reach if isinstance(step, WindowStep) else 0
        self.layout = layout = _core.StepLayout(step.attention.config, reach)
        self.graph_steps = 0
        # Those of the latest step.
        self.decode_kernel, self.indexer_kernel = self._planned_kernels()
        self._forward = forward
        self._max_output_rows = max_output_rows
        self._device = device = step.attention.device
        self._buffer = torch.zeros(layout.size, dtype=torch.int32, device=device)
        self.block_table = self._buffer[layout.block_table :].view(-1, layout.table_width)
        on_gpu = device.type == "cuda"
        self._lanes = deque(
            _Lane(
                host=torch.zeros(layout.size, dtype=torch.int32, device="cpu", pin_memory=on_gpu),
                finished=torch.cuda.Event() if on_gpu else None,
                timer=PhaseTimer(device) if timed else None,
            )
            for _ in range(_STEPS_IN_FLIGHT if on_gpu else 1)
        )
        self._timings: list[dict[str, float]] = []
        self.shapes: list[GraphShape] = []
        self._graph_pool = torch.cuda.graph_pool_handle() if on_gpu else None
        self._graph_output: torch.Tensor | None = None

    def next_buffer(self) -> torch.Tensor:
        """Where to write the next step. It waits only for the step that last used the buffer."""
        self._drain(self._lanes[0])
        return self._lanes[0].host

    def write(
        self, requests: Iterable[Request | WindowRequest], output_rows: Sequence[int] | None = None
    ) -> _core.StepShape:
        paged, window_pages = self.caches[:1] + self.indexer_caches[:1], None
        if self.layout.window_width:
            paged = tuple(cache.rows for cache in self.caches if cache.rows is not None)
            window_pages = len(self.caches[0].window)
        pages = min(map(len, paged), default=(2**31 - 1) // self.step.attention.config.page_size)
        limits = self._max_output_rows, window_pages
        return self.layout.write(pages, requests, self.next_buffer(), output_rows, *limits)

    @torch.no_grad()
    def launch(self, shape: _core.StepShape) -> torch.Tensor:
        """Runs the step that is in `next_buffer()`."""
        lane = self._lanes[0]
        self._lanes.rotate(-1)
        try:
            self._upload(lane, shape)
            padded = self._graph_for(shape)
            if padded is None:
                return self._run_eagerly(lane, shape)
            graph, lane.unread, (self.decode_kernel, self.indexer_kernel) = lane.graphs[padded]
            graph.replay()
            self.graph_steps += 1
            assert self._graph_output is not None
            every_row = self._max_output_rows is None
            return self._graph_output[: shape.tokens if every_row else shape.outputs]
        finally:
            if lane.finished is not None:
                lane.finished.record()

    def timings(self) -> list[dict[str, float]]:
        for lane in self._lanes:
            self._drain(lane)
        timings, self._timings = self._timings, []
        return timings

    @torch.no_grad()
    def capture(self, shapes: Iterable[GraphShape], stream: torch.cuda.Stream) -> None:
        """Warms up and captures each shape, the largest first, on a step of padding alone."""
        self._upload(self._lanes[0], self.write([]))
        for shape in shapes:
            try:
                self._capture(shape, stream)
            except torch.cuda.OutOfMemoryError:
                shape.warn_skipped("the device is out of memory")
            else:
                self.shapes = sorted([*self.shapes, shape])
        torch.cuda.synchronize(self._device)

    def _capture(self, shape: GraphShape, stream: torch.cuda.Stream) -> None:
        outputs = min(shape.tokens, self._max_output_rows or shape.tokens)
        inputs = self._inputs(shape.batch, shape.tokens, outputs)

        def plan() -> None:
            self.step.plan_decode(
                inputs.q_indptr,
                inputs.kv_lens,
                inputs.block_table,
                tokens=shape.tokens,
                max_q_len=shape.q_len,
                **inputs._places(),
            )

        warm = self._plan_and_forward(plan, inputs, None)
        if self._graph_output is None:
            # With one output for all graphs, their memory is that of the largest.
            self._graph_output = torch.empty_like(warm, memory_format=torch.contiguous_format)
        output = self._graph_output[:outputs]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            if not self.shapes:
                # Libraries set up a workspace for each stream on first use.
                output.copy_(self._plan_and_forward(plan, inputs, None))
                stream.synchronize()
            captured = None
            for lane in self._lanes:
                # A replay overwrites its graph's timing events, so timed lanes cannot share one.
                if captured is None or lane.timer is not None:
                    timer = None if lane.timer is None else PhaseTimer(self._device)
                    graph = torch.cuda.CUDAGraph()
                    with self._capturing(graph):
                        output.copy_(self._plan_and_forward(plan, inputs, timer))
                    captured = _Graph(graph, timer, self._planned_kernels())
                lane.graphs[shape] = captured

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Not `torch.cuda.graph`, which empties the allocator's cache each time."""
        with contextlib.ExitStack() as stack:
            # The collector could destroy someone's old graph, which would spoil the capture.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            yield

    def _planned_kernels(self) -> tuple[str, str | None]:
        indexer = self.step.indexer
        return self.step.attention.decode_kernel, None if indexer is None else indexer.kernel

    def _graph_for(self, shape: _core.StepShape) -> GraphShape | None:
        q_len, batch = shape.max_q_len, shape.batch
        return next((fit for fit in self.shapes if fit.q_len >= q_len and fit.batch >= batch), None)

    def _run_eagerly(self, lane: _Lane, shape: _core.StepShape) -> torch.Tensor:
        inputs = self._inputs(shape.batch, shape.tokens, shape.outputs)

        def plan() -> None:
            self.step.plan(
                shape.q_lens,
                shape.kv_lens,
                inputs.block_table,
                **inputs._places(),
            )

        output = self._plan_and_forward(plan, inputs, lane.timer)
        lane.unread = lane.timer
        self.decode_kernel, self.indexer_kernel = self._planned_kernels()
        return output

    def _plan_and_forward(
        self, plan: Callable[[], None], inputs: StepInputs, timer: PhaseTimer | None
    ) -> torch.Tensor:
        with self._timed_by(timer):
            plan()
            if timer is not None:
                timer(None)
            output = self._forward(inputs)
        name = "token_ids" if inputs.output_rows is None else "output_rows"
        if not isinstance(output, torch.Tensor) or output.shape[:1] != getattr(inputs, name).shape:
            raise Error(f"forward must return one tensor with a row for each of inputs.{name}")
        return output

    @contextlib.contextmanager
    def _timed_by(self, timer: PhaseTimer | None) -> Iterator[None]:
        own_hook = self.step.on_phase
        if timer is not None:
            timer.reset()
            timer("attention")  # Planning counts as attention.
            self.step.on_phase = timer
        try:
            yield
        finally:
            self.step.on_phase = own_hook

    def _upload(self, lane: _Lane, shape: _core.StepShape) -> None:
        rows = shape.batch if shape.new_table else 0
        end = self.layout.block_table + rows * self.layout.table_width
        self._buffer[:end].copy_(lane.host[:end], non_blocking=True)

    def _drain(self, lane: _Lane) -> None:
        if lane.finished is not None:
            lane.finished.synchronize()
        if lane.unread is not None:
            self._timings.append(lane.unread.seconds())
            lane.unread = None

    def _inputs(self, batch: int, tokens: int, outputs: int) -> StepInputs:
        buffer, layout = self._buffer, self.layout
        chosen = buffer.narrow(0, layout.output_rows, outputs)
        width = layout.window_width
        rings = buffer.narrow(0, layout.window_table, batch * width).view(batch, width)
        return StepInputs(
            window_table=rings if width else None,
            token_ids=buffer.narrow(0, layout.token_ids, tokens),
            positions=buffer.narrow(0, layout.positions, tokens),
            slots=buffer.narrow(0, layout.slots, tokens),
            q_indptr=buffer.narrow(0, layout.q_indptr, batch + 1),
            kv_lens=buffer.narrow(0, layout.kv_lens, batch),
            block_table=self.block_table[:batch],
            caches=self.caches,
            indexer_caches=self.indexer_caches,
            output_rows=None if self._max_output_rows is None else chosen,
        )
