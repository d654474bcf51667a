"""The step of a model whose layers attend to a window and to compressed rows: DeepSeek-V4."""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentia import _core
from latentia._core import Error
from latentia._layers.model import Model
from latentia._layers.step import Step, _host_lengths
from latentia._layers.step_buffers import _check_workspace
from latentia._ops.attention import Attention, workspace_bytes
from latentia._ops.compressor import Compressor, list_compressed, list_window, rotate
from latentia._ops.config import Config, IndexerConfig, zeroed_cache
from latentia._ops.device import DeviceLike
from latentia._ops.indexer import Indexer
from latentia._ops.operators import _define, _owners, new_handle

_BUFFER_ALIGNMENT = 256
_PAGE_ALIGNMENT = 16


class LayerCache(NamedTuple):
    """One layer's caches. A layer without a compressor, or without an indexer, has None for theirs.

    `window_table` names the pages of the window and of the states, and `block_table` the others.
    """

    window: Tensor
    rows: Tensor | None = None
    state: Tensor | None = None
    indexer_keys: Tensor | None = None
    indexer_state: Tensor | None = None


class _Rows(NamedTuple):
    """One kind of layer's results of `list_compressed`."""

    new_slots: Tensor
    slots: Tensor
    lengths: Tensor


@dataclasses.dataclass(frozen=True)
class _Plan:
    tokens: int
    places: Tensor
    positions: Tensor
    window: Tensor
    window_lengths: Tensor
    rows: dict[str, _Rows]
    selects: bool
    """False if no request has more rows than the indexer keeps."""


def layer_kind(model: Model, index: int) -> str:
    """One of "window", "dense" and "indexed"."""
    if model.compress_ratios[index] == 0:
        return "window"
    return "indexed" if model.layer_kinds[index : index + 1] == ("mla_with_indexer",) else "dense"


def _ratios(model: Model) -> dict[str, int]:
    kinds = {layer_kind(model, index): ratio for index, ratio in enumerate(model.compress_ratios)}
    return {kind: ratio for kind, ratio in kinds.items() if ratio}


def _buffer_shapes(model: Model, config: Config, device: DeviceLike) -> dict[str, tuple[int, ...]]:
    """In words of four bytes."""
    tokens = config.max_tokens
    shapes: dict[str, tuple[int, ...]] = {
        "slots": (tokens, 2),
        "lse": (tokens, config.heads),
        "window": (tokens, model.window_reach),
    }
    shapes |= dict.fromkeys(("requests", "places", "window_slots", "window_lengths"), (tokens,))
    for kind, ratio in _ratios(model).items():
        seen = model.indexer_top_k if kind == "indexed" else config.max_context
        shapes[kind] = tokens, max(seen // ratio, 1)
        shapes[f"{kind}_new_slots"] = shapes[f"{kind}_lengths"] = (tokens,)
    if model.indexer_layers:
        shapes["indexer"] = (-(-workspace_bytes(model.indexer_config(config), device) // 4),)
    return shapes


def _padded_bytes(shape: tuple[int, ...]) -> int:
    return -(-4 * math.prod(shape) // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT


def _compressed_cache(
    config: Config | IndexerConfig, pages: int, page_rows: int, device: torch.device
) -> Tensor:
    """Pages of a single 584-byte row are padded, so that kernels can load 16 bytes at a time."""
    _core.require_pages(pages, page_rows)
    like = zeroed_cache(config, 0, device)
    width, padding = like.shape[2], -page_rows * config.cache_row_bytes % _PAGE_ALIGNMENT
    memory = like.new_zeros(pages, page_rows * width + padding // like.element_size())
    return memory[:, : page_rows * width].view(pages, page_rows, width)


class WindowStep(Step):
    """The `Step` of DeepSeek-V4. It has the model's indexer and compressors, and lists the slots
    that each token attends to.

    `workspace` is the caller's uint8 tensor of `WindowStep.workspace_bytes`. `indexer_backend`
    names a back end or a kernel for the indexer.
    """

    # Buffers made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def __init__(
        self,
        model: Model,
        attention: Attention,
        *,
        workspace: Tensor | None = None,
        indexer_backend: str = "auto",
    ) -> None:
        # Step's own buffers are for the absorbed and expanded forms, which this model lacks.
        config, device = attention.config, attention.device
        size = self.workspace_bytes(model, config, device)
        if workspace is None:
            workspace = torch.empty(size, dtype=torch.uint8, device=device)
        _check_workspace(workspace, size, device)
        self.model, self.attention, self.on_phase = model, attention, None
        self._ratios = _ratios(model)
        self._workspace, self._words, start = workspace, {}, 0
        for name, shape in _buffer_shapes(model, config, device).items():
            memory = workspace[start : start + 4 * math.prod(shape)]
            self._words[name] = memory.view(torch.int32).view(shape)
            start += _padded_bytes(shape)

        self._compressors = [Compressor(config, device)]
        self.indexer = None
        if model.indexer_layers:
            memory = self._words["indexer"].view(torch.uint8)
            self.indexer = Indexer(model.indexer_config(config), device, memory, indexer_backend)
            self._compressors.append(Compressor(self.indexer.config, device))
        costs = _core.measured_form_costs(device)
        self._planner = _core.StepPlanner(config, costs, _core.Form.absorbed, config.max_tokens)
        self._plan = None  # It stays so: no form's plan applies here.
        self._window_plan: _Plan | None = None
        self._indexer_backend = indexer_backend
        self._turn = threading.RLock()
        self._planners = _core.Planners()
        self._handle = new_handle(self)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has a workspace of its own, and neither a plan nor an `on_phase` hook."""
        rebuild = functools.partial(WindowStep, indexer_backend=self._indexer_backend)
        return rebuild, (self.model, self.attention)

    @staticmethod
    def workspace_bytes(model: Model, config: Config, device: DeviceLike) -> int:
        """What the step reserves, its indexer included, beside its `Attention`'s workspace."""
        _core.require_windowed(model, config)
        return sum(map(_padded_bytes, _buffer_shapes(model, config, device).values()))

    @property
    def workspace(self) -> Tensor:
        return self._workspace

    @property
    def chunk_tokens(self) -> int:
        return 0

    def new_cache(self, index: int, pages: int, window_pages: int | None = None) -> LayerCache:
        """Zeroed caches for layer `index`. By default the window has as many pages as the rest."""
        model, config, device = self.model, self.attention.config, self.attention.device
        model.config(layer=index)  # It refuses an index that is no layer's.
        window = self.attention.new_cache(pages if window_pages is None else window_pages)
        if (kind := layer_kind(model, index)) == "window":
            return LayerCache(window)
        page_rows = config.page_size // model.compress_ratios[index]
        parts: list[tuple[Config | IndexerConfig, int]] = [(config, model.value_dim)]
        if self.indexer is not None and kind == "indexed":
            # Groups that overlap have twice the channels.
            parts = [(config, 2 * model.value_dim), (self.indexer.config, 2 * model.indexer_dim)]
        caches = []
        for own, channels in parts:
            caches.append(_compressed_cache(own, pages, page_rows, device))
            caches.append(window.new_zeros(*window.shape[:2], 2 * channels, dtype=config.dtype))
        return LayerCache(window, *caches)

    def plan(  # type: ignore[override]
        self,
        q_lens: Iterable[int] | Tensor,
        kv_lens: Iterable[int] | Tensor,
        block_table: Tensor,
        *,
        window_table: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> None:
        """Plans any mix of prompts and decodes from lengths on the host, without synchronising.

        `window_table` [B, N] has the page of position p in column p // page_size % N. Only the
        pages of the new tokens, and of the `model.window_reach - 1` before them, are read. The
        default is `block_table`. `positions` [T] rotate the tokens, in place of their own.
        """
        device = self.attention.device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Error("plan reads the host, so no CUDA graph can capture it; use plan_decode")
        q_lens, kv_lens = _host_lengths(q_lens, "q_lens"), _host_lengths(kv_lens, "kv_lens")
        self._planner.plan(q_lens, kv_lens)  # It refuses a step that is past the limits.
        self._check_table(block_table, kv_lens)
        values = [0, *itertools.accumulate(q_lens), *kv_lens]
        # A copy from pageable memory may wait for the stream.
        host = torch.tensor(
            values, dtype=torch.int32, device="cpu", pin_memory=device.type != "cpu"
        )
        arrays = host.to(device, non_blocking=True).split_with_sizes((len(q_lens) + 1, len(q_lens)))
        sizes = sum(q_lens), max(q_lens, default=0), max(kv_lens, default=0)
        self._plan_lists((arrays[0], arrays[1], block_table), window_table, positions, *sizes)

    def plan_decode(  # type: ignore[override]
        self,
        q_indptr: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        *,
        tokens: int,
        max_q_len: int = 1,
        window_table: Tensor | None = None,
        tree_mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> None:
        """As `plan`, but on the device alone, so that a CUDA graph can capture it.

        `tokens` counts the rows that the layers will get; those that no request owns are padding.
        """
        config = self.attention.config
        if not (isinstance(tokens, int) and 0 <= tokens <= config.max_tokens):
            raise Error(
                f"tokens is {tokens!r}; it must be from 0 to max_tokens, {config.max_tokens}"
            )
        if tree_mask is not None:
            raise Error("tree_mask is not supported with compressed rows; drafts must be a chain")
        batch = q_indptr, kv_lens, block_table
        self._plan_lists(batch, window_table, positions, tokens, max_q_len, config.max_context)

    def check(self) -> None:
        """Synchronise, and raise if a kernel has met bad metadata since the last check."""
        errors = []
        for part in filter(None, (self.attention, self.indexer, *self._compressors)):
            try:
                part.check()
            except Error as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _plan_lists(
        self,
        batch: tuple[Tensor, Tensor, Tensor],
        window_table: Tensor | None,
        positions: Tensor | None,
        tokens: int,
        max_q_len: int,
        longest: int,
    ) -> None:
        model, config = self.model, self.attention.config
        if config.batch_invariant:
            longest = config.max_context  # The lists must not depend on the rest of the batch.
        words = {name: buffer[:tokens] for name, buffer in self._words.items()}
        requests, places, block_table = words["requests"], words["places"], batch[2]
        with self._turn:
            self._window_plan = None
            self._planners.add_this_thread()
            slots = words["slots"].view(torch.int64)[:, 0]
            self.attention.locate(*batch, places, slots, requests=requests)
            if window_table is None:
                window_table = block_table
            _check_window_table(window_table, block_table)
            window, window_lengths = words["window"], words["window_lengths"]
            list_window(requests, places, window_table, config.page_size, window, window_lengths)
            words["window_slots"].copy_(window[:, 0])
            if model.window < window.shape[1]:
                window_lengths.clamp_(max=model.window)
            rows = {}
            for kind, ratio in self._ratios.items():
                lists = (
                    words[kind] if kind == "indexed" else words[kind][:, : longest // ratio or 1]
                )
                rows[kind] = _Rows(words[f"{kind}_new_slots"], lists, words[f"{kind}_lengths"])
                list_compressed(requests, places, block_table, config.page_size, ratio, *rows[kind])
            selects = longest > model.indexer_top_k
            if self.indexer is not None and selects:
                self.indexer.plan(*batch, max_q_len, model.indexer_pool)
            turned = places if positions is None else positions
            self._window_plan = _Plan(tokens, places, turned, window, window_lengths, rows, selects)

    def _planned(self) -> Any:
        if self._window_plan is None:
            raise Error("the step has no plan; call plan or plan_decode before the layers")
        return self._window_plan

    def _attend_window(
        self,
        projected: list[Tensor],
        caches: list[Tensor],
        weights: list[Tensor],
        scale: Tensor | None,
        epsilons: list[float],
        rotary_scale: float,
    ) -> Tensor:
        """All of a layer between its input and output projections. It overwrites `projected`.

        Each list has the entries of a window, then those of any compressor, then any indexer's:

        - `projected`: q and the row; values and gates; values, gates, q and the heads' weights.
        - `caches`: the tensors of a `LayerCache`.
        - `weights`: frequencies, sinks and the norm's weight; position bias and norm; the same.
        - `epsilons`: of the query's norm and the row's; the compressor's; the indexer's.
        """
        if torch.compiler.is_dynamo_compiling():
            traced: Tensor = torch.ops.latentia.window_attention(
                self._handle, projected, caches, weights, scale, epsilons, rotary_scale
            )
            return traced
        with self._turn:
            self._planners.require_own_plan("Step")
            plan, attention = self._planned(), self.attention
            (q, row), (frequencies, sinks, norm_weight) = projected[:2], weights[:3]
            if len(q) != plan.tokens:
                raise Error(f"hidden has {len(q)} tokens; the step was planned for {plan.tokens}")
            self._enter("attention")
            turn: dict[str, Any] = {
                "inverse_frequencies": frequencies,
                "rotary_scale": rotary_scale,
            }
            rotate(q, plan.positions, norm_epsilon=epsilons[0], **turn)
            norm: dict[str, Any] = {"norm_epsilon": epsilons[1], "norm_weight": norm_weight}
            rotate(row[:, None], plan.positions, **norm, **turn)
            parts = attention.config.latent_dim, attention.config.rope_dim
            latent, rope = row.split_with_sizes(parts, 1)
            slots = self._words["window_slots"][: plan.tokens]
            attention.append(caches[0], latent, rope, slots, scale)

            extra = None
            if compressors := len(caches) // 2:
                rows = plan.rows["indexed" if compressors == 2 else "dense"]
                extra = caches[1], rows.slots, rows.lengths
                for index, compressor in enumerate(self._compressors[:compressors]):
                    cache, state = caches[1 + 2 * index :][:2]
                    values, gates = projected[2 + 2 * index :][:2]
                    position_bias, norm_weight = weights[3 + 2 * index :][:2]
                    compressor.compress(
                        cache,
                        state,
                        values,
                        gates,
                        None if index else scale,
                        position_bias=position_bias,
                        positions=plan.places,
                        window=plan.window,
                        new_slots=rows.new_slots,
                        norm_epsilon=epsilons[2 + index],
                        norm_weight=norm_weight,
                        **turn,
                    )
                if self.indexer is not None and compressors == 2 and plan.selects:
                    self._enter("indexer")
                    queries, head_weights = projected[6:]
                    rotate(queries, plan.positions, **turn)
                    self.indexer.select(queries, head_weights, caches[3], True, rows.slots)
                    self._enter("attention")

            q_latent, q_rope = q.split_with_sizes(parts, 2)
            out, _ = attention.sparse(
                q_latent,
                q_rope,
                caches[0],
                plan.window[:, : self.model.window],
                scale,
                lse=self._words["lse"][: plan.tokens].view(torch.float32),
                lengths=plan.window_lengths,
                sinks=sinks,
                extra=extra,
            )
            return rotate(out, plan.positions, inverse=True, **turn)


def _check_window_table(window_table: Tensor, block_table: Tensor) -> None:
    if not isinstance(window_table, Tensor):
        raise Error(f"window_table is a {type(window_table).__name__}; it must be a tensor")
    found = window_table.dtype, window_table.device, window_table.shape[:-1]
    if found != (torch.int32, block_table.device, block_table.shape[:1]):
        raise Error(
            f"window_table is {found[0]} {list(window_table.shape)} on {found[1]}; "
            f"it must be torch.int32 [{len(block_table)}, N] on {block_table.device}"
        )


# One operator for all that depends on the plan, so that a new plan needs no new compilation.
_define(
    "window_attention(SymInt handle, Tensor(a!)[] projected, Tensor(b!)[] caches, "
    "Tensor[] weights, Tensor? scale, float[] epsilons, float rotary_scale) -> Tensor",
    lambda handle, *arguments: _owners[handle]._attend_window(*arguments),
    lambda handle, projected, *arguments: projected[0].new_empty(projected[0].shape),
)
