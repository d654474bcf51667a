import array
import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from latentia import _core
from latentia._core import Error
from latentia._layers.forms import AbsorbedForm, ExpandedForm, PhaseHook, SparseForm
from latentia._layers.picker import IndexerInputs, Picker, keys_pool
from latentia._layers.step_buffers import StepBuffers
from latentia._ops.attention import Attention
from latentia._ops.indexer import Indexer
from latentia._ops.operators import new_handle


@dataclass(frozen=True)
class _Plan:
    tokens: int
    positions: torch.Tensor
    slots: torch.Tensor
    # Each form with its tokens: a slice where they are adjacent, else their indices.
    parts: list[tuple[AbsorbedForm | ExpandedForm, slice | torch.Tensor]]
    # The q_indptr, kv_lens and block_table of all the requests.
    requests: tuple[torch.Tensor, torch.Tensor, torch.Tensor]
    picker: Picker | None
    host: _core.StepPlan | None = None

    @property
    def batch(self) -> int:
        return self.requests[1].shape[0]


def _host_lengths(lengths: Iterable[int] | torch.Tensor, name: str) -> list[int]:
    if isinstance(lengths, torch.Tensor):
        if not lengths.is_cpu:
            raise Error(f"{name} is on {lengths.device}; pass a list, or use plan_decode")
        lengths = lengths.tolist()
    try:
        return array.array("q", lengths).tolist()
    except (TypeError, OverflowError) as error:
        raise Error(f"{name} must be a sequence of integers: {error}") from None


class Step:
    """The plan and the scratch memory of one step, which all the layers of a model share.

    `form` is "auto", or forces "absorbed" or "expanded". `chunk_tokens` is how many keys the
    expanded form works on at a time. `workspace` is the caller's uint8 tensor of
    `step_workspace_bytes`, which the `Attention` does not use.

    A sparse model's step has an `indexer`. Requests past its `top_k` then take the "sparse" form,
    and so do all others if `form` names it.

    `shared_prefixes` is that of `Attention.plan`. Turn it off if requests never share pages.
    """

    def __init__(
        self,
        attention: Attention,
        *,
        indexer: Indexer | None = None,
        form: str = "auto",
        chunk_tokens: int | None = None,
        workspace: torch.Tensor | None = None,
        shared_prefixes: bool = True,
    ) -> None:
        self._rebuild = functools.partial(
            Step, form=form, chunk_tokens=chunk_tokens, shared_prefixes=shared_prefixes
        )
        self._shared_prefixes = shared_prefixes
        if form not in ("auto", "absorbed", "expanded") and (form != "sparse" or indexer is None):
            raise Error(f"form is {form!r}; it must be 'auto', 'absorbed' or 'expanded'")
        config, device = attention.config, attention.device
        can_expand = attention.prefill_kernel is not None
        if form == "expanded" and not can_expand:
            raise Error(f"form is 'expanded', but no prefill kernel runs:\n{attention.explain()}")
        # The choice of form, and the cuts between chunks, depend on the rest of the batch.
        if form == "auto" and (config.batch_invariant or not can_expand):
            form = "sparse" if indexer and config.batch_invariant else "absorbed"

        self.attention = attention
        self.indexer = indexer
        self._pool = 1 if indexer is None else keys_pool(attention, indexer)
        self.on_phase: PhaseHook | None = None
        """Called with a phase's name as a layer enters it, and with None as the layer ends."""
        self._buffers = StepBuffers(config, device, chunk_tokens, workspace)
        self._planner = _core.StepPlanner(
            config,
            _core.measured_form_costs(device),
            None if form == "auto" else _core.Form[form],
            self.chunk_tokens,
            None if indexer is None else indexer.config.top_k * self._pool,
        )
        self._plan: _Plan | None = None
        # A Runtime's offer, which the first sparse layer takes up. Other layers need a dense step.
        self._offered_indexer: Callable[[], Indexer] | None = None
        # Held while a call uses the plan or the buffers.
        self._turn = threading.RLock()
        self._planners = _core.Planners()
        self._handle = new_handle(self)
        _core.load_projections(device)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has a workspace of its own, and neither a plan nor an `on_phase` hook."""
        return _copied_step, (self._rebuild, self.attention, self.indexer)

    @property
    def chunk_tokens(self) -> int:
        return self._buffers.chunk_tokens

    @property
    def workspace(self) -> torch.Tensor:
        return self._buffers.workspace

    @property
    def forms(self) -> list[str]:
        """The form that `plan` chose for each request; empty after `plan_decode`."""
        host = self._plan.host if self._plan else None
        return [form.name for form in host.forms] if host else []

    @property
    def picks(self) -> torch.Tensor | None:
        """The slots that the latest indexer picked in this plan, for the sparse form's tokens.

        They are int32, and -1 where a token has fewer. Layers without an indexer attend to them.
        Set them to hand them on from another step, such as an earlier pipeline stage's.
        """
        return self._plan.picker.picks if self._plan and self._plan.picker else None

    @picks.setter
    def picks(self, picks: torch.Tensor | None) -> None:
        if (picker := self._planned().picker) is not None:
            picker.picks = picks
        elif picks is not None:
            raise Error("picks were given, but the step's plan has no sparse request")

    def plan(
        self,
        q_lens: Iterable[int] | torch.Tensor,
        kv_lens: Iterable[int] | torch.Tensor,
        block_table: torch.Tensor,
        *,
        positions: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
    ) -> None:
        """Plans any mix of prompts and decodes from lengths on the host, without synchronising.

        `kv_lens` include the new tokens. `block_table` [B, W] is int32 on the device. `positions`
        and `slots` [T] follow from those unless given.
        """
        attention = self.attention
        if attention.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Error("plan reads the host, so no CUDA graph can capture it; use plan_decode")
        q_lens, kv_lens = _host_lengths(q_lens, "q_lens"), _host_lengths(kv_lens, "kv_lens")
        host = self._planner.plan(q_lens, kv_lens)
        self._check_table(block_table, kv_lens)
        with self._turn:
            self._forget_plan()
            arrays = self._upload(host)
            all_indptr, all_lens, absorbed, expanded, q_indptr, absorbed_lens, *more = arrays
            sparse, sparse_indptr, sparse_lens, *chunks = more
            parts: list[tuple[AbsorbedForm | ExpandedForm, slice | torch.Tensor]] = []
            if len(absorbed):
                self._plan_absorbed(q_indptr, absorbed_lens, block_table, host.max_q_len, None)
                absorb = AbsorbedForm(attention, self._buffers, len(absorbed))
                parts.append((absorb, host.absorbed_slice or absorbed.long()))
            if len(expanded):
                expand = ExpandedForm(
                    attention, self._buffers, host.chunks, iter(chunks), block_table
                )
                parts.append((expand, host.expanded_slice or expanded.long()))
            tokens = sum(q_lens)
            places = self._locate(all_indptr, all_lens, block_table, tokens, None, positions, slots)
            requests, picker = (all_indptr, all_lens, block_table), None
            if self.indexer is not None and len(sparse):
                longest, rows = host.sparse_max_q_len, host.sparse_slice or sparse.long()
                self.indexer.plan(sparse_indptr, sparse_lens, block_table, longest, self._pool)
                _, keys = self._places(requests, tokens)
                picker = Picker(self.indexer, self._pool, rows, keys, places[1])
                parts.append((SparseForm(attention, self._buffers, picker), rows))
            self._plan = _Plan(tokens, *places, parts, requests, picker, host)

    def plan_decode(
        self,
        q_indptr: torch.Tensor,
        kv_lens: torch.Tensor,
        block_table: torch.Tensor,
        *,
        tokens: int,
        max_q_len: int = 1,
        tree_mask: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
    ) -> None:
        """Plans the absorbed form on the device alone, so that a CUDA graph can capture it.

        The tensors are those of `Attention.plan`. `tokens` counts the rows that the layers will
        get; those that no request owns are padding, and are not cached. With a `tree_mask`,
        a token's position follows from its depth in the tree. With an indexer, every request takes
        the sparse form.
        """
        limit = self.attention.config.max_tokens
        if not (isinstance(tokens, int) and 0 <= tokens <= limit):
            raise Error(f"tokens is {tokens!r}; it must be from 0 to max_tokens, {limit}")
        if self.indexer is not None and tree_mask is not None:
            raise Error("tree_mask is not supported with an indexer; verify drafts as a chain")
        with self._turn:
            if self.indexer is None:
                self._plan_absorbed(q_indptr, kv_lens, block_table, max_q_len, tree_mask)
            else:
                self.indexer.plan(q_indptr, kv_lens, block_table, max_q_len, self._pool)
            self._forget_plan()
            if tree_mask is not None and len(tree_mask) < tokens:
                raise Error(f"tree_mask has {len(tree_mask)} words; it must have {tokens}")
            places = self._locate(
                q_indptr, kv_lens, block_table, tokens, tree_mask, positions, slots
            )
            requests, picker = (q_indptr, kv_lens, block_table), None
            if self.indexer is None:
                form = AbsorbedForm(self.attention, self._buffers, tokens)
            else:
                _, keys = self._places(requests, tokens)
                picker = Picker(self.indexer, self._pool, slice(None), keys, places[1])
                form = SparseForm(self.attention, self._buffers, picker)
            self._plan = _Plan(tokens, *places, [(form, slice(None))], requests, picker)

    def _plan_absorbed(
        self,
        q_indptr: torch.Tensor,
        kv_lens: torch.Tensor,
        block_table: torch.Tensor,
        max_q_len: int,
        tree_mask: torch.Tensor | None,
    ) -> None:
        # The flag adds a launch to each layer, which one request alone can be spared.
        several = isinstance(kv_lens, torch.Tensor) and kv_lens.numel() > 1
        shares = self._shared_prefixes and several
        batch = q_indptr, kv_lens, block_table
        self.attention.plan(*batch, max_q_len, tree_mask=tree_mask, shared_prefixes=shares)

    def _take_offered_indexer(self) -> None:
        if self.indexer is None and self._offered_indexer is not None:
            indexer = self._offered_indexer()
            twin = self._rebuild(self.attention, indexer=indexer, workspace=self.workspace)
            self.indexer, self._pool, self._planner = indexer, twin._pool, twin._planner
            self._plan = None

    def _planned(self) -> _Plan:
        if self._plan is None:
            raise Error("the step has no plan; call plan or plan_decode before the layers")
        return self._plan

    def _places(
        self, requests: tuple[torch.Tensor, torch.Tensor, torch.Tensor], tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's request, and its place among that request's keys. Padding has 0 and -1."""
        owners, keys = requests[0].new_empty(tokens), requests[0].new_empty(tokens)
        slots = torch.empty_like(keys, dtype=torch.int64)
        self.attention.locate(*requests, keys, slots, requests=owners)
        return owners.clamp(min=0), keys.masked_fill(owners < 0, -1)

    def _forget_plan(self) -> None:
        self._plan = None
        self._planners.add_this_thread()

    def _enter(self, phase: str | None) -> None:
        if self.on_phase is not None:
            self.on_phase(phase)

    def _check_table(self, block_table: torch.Tensor, kv_lens: list[int]) -> None:
        device, page_size = self.attention.device, self.attention.config.page_size
        if not isinstance(block_table, torch.Tensor):
            raise Error(f"block_table is a {type(block_table).__name__}; it must be a tensor")
        found = block_table.dtype, block_table.device, block_table.shape[:-1]
        if found != (torch.int32, device, (len(kv_lens),)):
            raise Error(
                f"block_table is {block_table.dtype} {list(block_table.shape)} on {found[1]}; "
                f"it must be torch.int32 [{len(kv_lens)}, W] on {device}"
            )
        longest, room = max(kv_lens, default=0), block_table.shape[1] * page_size
        if longest > room:
            raise Error(
                f"kv_lens[{kv_lens.index(longest)}] is {longest}; "
                f"a row of block_table has pages for {room} keys"
            )

    def _upload(self, host: _core.StepPlan) -> tuple[torch.Tensor, ...]:
        packed, sizes = host.pack_arrays()
        values = torch.frombuffer(packed, dtype=torch.int32)
        if self.attention.device.type == "cuda":
            # A copy from pageable memory may wait for the stream.
            values = values.pin_memory().to(self.attention.device, non_blocking=True)
        return values.split_with_sizes(sizes)

    def _locate(
        self,
        q_indptr: torch.Tensor,
        kv_lens: torch.Tensor,
        block_table: torch.Tensor,
        tokens: int,
        tree_mask: torch.Tensor | None,
        positions: torch.Tensor | None,
        slots: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Finds whichever of `positions` and `slots` the caller has not given."""
        if positions is not None and slots is not None:
            return positions, slots
        found = self._buffers.positions[:tokens], self._buffers.slots[:tokens]
        self.attention.locate(q_indptr, kv_lens, block_table, *found, tree_mask=tree_mask)
        return found[0] if positions is None else positions, found[1] if slots is None else slots

    def _attend(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        cache: torch.Tensor,
        scale: torch.Tensor | None,
        up_weight: torch.Tensor,
        norm_weight: torch.Tensor | None,
        inverse_frequencies: torch.Tensor | None,
        norm_epsilon: float,
        rotary_scale: float,
        rotary_style: str,
        sinks: torch.Tensor | None,
        *indexer_inputs: Any,
    ) -> torch.Tensor:
        """All of a layer between its input and output projections. Overwrites `q` and `kv`.

        Without a `norm_weight`, both are already normalised and rotated. Without `kv`, an earlier
        layer has written the cache. `indexer_inputs` are those of `IndexerInputs`, or all None.
        """
        if torch.compiler.is_dynamo_compiling():
            weights = up_weight, norm_weight, inverse_frequencies
            numbers = norm_epsilon, rotary_scale, rotary_style
            traced: torch.Tensor = torch.ops.latentia.layer_attention(
                self._handle, q, kv, cache, scale, *weights, *numbers, sinks, *indexer_inputs
            )
            return traced
        with self._turn:
            self._planners.require_own_plan("Step")
            plan, config = self._planned(), self.attention.config
            if q.shape[0] != plan.tokens:
                raise Error(
                    f"hidden has {q.shape[0]} tokens; the step was planned for {plan.tokens}"
                )
            if self.indexer is not None:
                self._pick(self.indexer, plan.picker, IndexerInputs(*indexer_inputs))
            self._enter("attention")
            if kv is not None:
                latent, rope = kv.split_with_sizes((config.latent_dim, config.rope_dim), 1)
                if norm_weight is None:
                    self.attention.append(cache, latent, rope, plan.slots, scale)
                else:
                    self.attention.fused_append(
                        cache,
                        latent,
                        rope,
                        plan.slots,
                        scale,
                        q_rope=q[..., config.nope_dim :],
                        positions=plan.positions,
                        norm_weight=norm_weight,
                        inverse_frequencies=inverse_frequencies,
                        norm_epsilon=norm_epsilon,
                        rotary_scale=rotary_scale,
                        rotary_style=rotary_style,
                    )
            return self._run_forms(plan, q, cache, scale, up_weight, sinks)

    def _pick(self, indexer: Indexer, picker: Picker | None, inputs: IndexerInputs) -> None:
        if inputs.cache is None:
            if picker is not None and picker.picks is None:
                raise Error(
                    "this layer reuses an earlier layer's picks, but no layer with an indexer "
                    "has run since the step was planned; run one, or set step.picks"
                )
            return
        self._enter("indexer")
        # Short requests store their keys too, for when they have grown.
        indexer.append(inputs.cache, inputs.new_keys, inputs.new_slots)
        if picker is not None:
            picker.pick(inputs)

    def _run_forms(
        self,
        plan: _Plan,
        q: torch.Tensor,
        cache: torch.Tensor,
        scale: torch.Tensor | None,
        up_weight: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        config, buffers = self.attention.config, self._buffers
        out = q.new_empty(plan.tokens, config.heads, config.value_dim)
        for form, rows in plan.parts:
            if isinstance(rows, slice):
                own_q, own_out = q[rows], out[rows]
            else:
                own_q, own_out = buffers.query[: len(rows)], buffers.output[: len(rows)]
                torch.index_select(q, 0, rows, out=own_q)
            form(own_q, cache, scale, up_weight, own_out, self._enter)
            if sinks is not None:
                # Every form leaves its LSE here. The keys keep this share of the softmax.
                own_out *= (buffers.lse[: len(own_out)] - sinks).sigmoid_().unsqueeze(2)
            if not isinstance(rows, slice):
                out.index_copy_(0, rows, own_out)
        return out


def _copied_step(
    rebuild: Callable[..., Step], attention: Attention, indexer: Indexer | None
) -> Step:
    return rebuild(attention, indexer=indexer)
