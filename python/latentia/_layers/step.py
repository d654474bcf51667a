import array
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from latentia import _core
from latentia._core import Error
from latentia._layers.forms import AbsorbedForm, ExpandedForm, PhaseHook
from latentia._layers.step_buffers import StepBuffers
from latentia._ops.attention import Attention
from latentia._ops.operators import new_handle


@dataclass(frozen=True)
class _Plan:
    tokens: int
    positions: torch.Tensor
    slots: torch.Tensor
    # Each form with its tokens: a slice where they are adjacent, else their indices.
    parts: list[tuple[AbsorbedForm | ExpandedForm, slice | torch.Tensor]]
    host: _core.StepPlan | None = None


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
    """

    def __init__(
        self,
        attention: Attention,
        *,
        form: str = "auto",
        chunk_tokens: int | None = None,
        workspace: torch.Tensor | None = None,
    ) -> None:
        if form not in ("auto", "absorbed", "expanded"):
            raise Error(f"form is {form!r}; it must be 'auto', 'absorbed' or 'expanded'")
        config, device = attention.config, attention.device
        can_expand = attention.prefill_kernel is not None
        if form == "expanded" and not can_expand:
            raise Error(f"form is 'expanded', but no prefill kernel runs:\n{attention.explain()}")
        # The choice of form, and the cuts between chunks, depend on the rest of the batch.
        if form == "auto" and (config.batch_invariant or not can_expand):
            form = "absorbed"

        self.attention = attention
        self.on_phase: PhaseHook | None = None
        """Called with a phase's name as a layer enters it, and with None as the layer ends."""
        self._buffers = StepBuffers(config, device, chunk_tokens, workspace)
        self._planner = _core.StepPlanner(
            config,
            _core.measured_form_costs(device),
            None if form == "auto" else _core.Form[form],
            self.chunk_tokens,
        )
        self._plan: _Plan | None = None
        # Held while a call uses the plan or the buffers.
        self._turn = threading.RLock()
        self._planners = _core.Planners()
        self._handle = new_handle(self)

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
            all_indptr, all_lens, absorbed, expanded, q_indptr, absorbed_lens, *chunks = arrays
            parts: list[tuple[AbsorbedForm | ExpandedForm, slice | torch.Tensor]] = []
            if len(absorbed):
                attention.plan(q_indptr, absorbed_lens, block_table, max_q_len=host.max_q_len)
                absorb = AbsorbedForm(attention, self._buffers, len(absorbed))
                parts.append((absorb, host.absorbed_slice or absorbed.long()))
            if len(expanded):
                expand = ExpandedForm(
                    attention, self._buffers, host.chunks, iter(chunks), block_table
                )
                parts.append((expand, host.expanded_slice or expanded.long()))
            tokens = sum(q_lens)
            places = self._locate(all_indptr, all_lens, block_table, tokens, None, positions, slots)
            self._plan = _Plan(tokens, *places, parts, host)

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
        a token's position follows from its depth in the tree.
        """
        limit = self.attention.config.max_tokens
        if not (isinstance(tokens, int) and 0 <= tokens <= limit):
            raise Error(f"tokens is {tokens!r}; it must be from 0 to max_tokens, {limit}")
        with self._turn:
            self.attention.plan(q_indptr, kv_lens, block_table, max_q_len, tree_mask=tree_mask)
            self._forget_plan()
            if tree_mask is not None and len(tree_mask) < tokens:
                raise Error(f"tree_mask has {len(tree_mask)} words; it must have {tokens}")
            places = self._locate(
                q_indptr, kv_lens, block_table, tokens, tree_mask, positions, slots
            )
            absorb = AbsorbedForm(self.attention, self._buffers, tokens)
            self._plan = _Plan(tokens, *places, [(absorb, slice(None))])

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
        kv: torch.Tensor,
        cache: torch.Tensor,
        scale: torch.Tensor | None,
        up_weight: torch.Tensor,
        norm_weight: torch.Tensor,
        inverse_frequencies: torch.Tensor,
        norm_epsilon: float,
        rotary_scale: float,
        rotary_style: str,
    ) -> torch.Tensor:
        """All of a layer between its input and output projections. Overwrites `q` and `kv`."""
        if torch.compiler.is_dynamo_compiling():
            weights = up_weight, norm_weight, inverse_frequencies
            numbers = norm_epsilon, rotary_scale, rotary_style
            traced: torch.Tensor = torch.ops.latentia.layer_attention(
                self._handle, q, kv, cache, scale, *weights, *numbers
            )
            return traced
        with self._turn:
            self._planners.require_own_plan("Step")
            plan, config, buffers = self._plan, self.attention.config, self._buffers
            if plan is None:
                raise Error("the step has no plan; call plan or plan_decode before the layers")
            if q.shape[0] != plan.tokens:
                raise Error(
                    f"hidden has {q.shape[0]} tokens; the step was planned for {plan.tokens}"
                )
            self._enter("attention")
            latent, rope = kv.split_with_sizes((config.latent_dim, config.rope_dim), 1)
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
            out = q.new_empty(plan.tokens, config.heads, config.value_dim)
            for form, rows in plan.parts:
                if isinstance(rows, slice):
                    form(q[rows], cache, scale, up_weight, out[rows], self._enter)
                    continue
                own_q, own_out = buffers.query[: len(rows)], buffers.output[: len(rows)]
                torch.index_select(q, 0, rows, out=own_q)
                form(own_q, cache, scale, up_weight, own_out, self._enter)
                out.index_copy_(0, rows, own_out)
            return out
