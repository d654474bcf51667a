"""Attention over a paged latent cache.

Shapes use T query tokens, S keys, H heads and B requests. Calls run on PyTorch's current stream,
and autograd does not see them. `scale` belongs to the "fp8" cache format alone: one float32 on the
device, which a stored value is multiplied by.
"""

import functools

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from latentia import _core
from latentia._ops.config import Config, IndexerConfig, zeroed_cache
from latentia._ops.device import DeviceLike, resolve_device, resolve_target
from latentia._ops.dispatch import KernelCheck, PathLike, dispatch_settings, warned_checks
from latentia._ops.operators import TracedCalls, new_handle


def workspace_bytes(config: Config | IndexerConfig, device: DeviceLike) -> int:
    """The workspace that serves every step within the config's limits, on any back end."""
    if isinstance(config, IndexerConfig):
        return _core.indexer_workspace_bytes(config, resolve_target(device))
    return _core.workspace_bytes(config, resolve_target(device))


class Attention:
    """One layer shape's kernels and workspace. It serves all layers, on one stream at a time.

    `workspace` is the caller's uint8 tensor of at least `workspace_bytes(config, device)`.
    `backend` names a back end or a kernel, and `decode_backend` and `prefill_backend` override it.
    Forcing one that cannot run is an error. `tuning_table` is a file from `latentia tune`.
    """

    def __init__(
        self,
        config: Config,
        device: DeviceLike,
        workspace: Tensor | None = None,
        backend: str = "auto",
        *,
        decode_backend: str = "auto",
        prefill_backend: str = "auto",
        tuning_table: PathLike | None = None,
    ) -> None:
        settings = dispatch_settings(backend, decode_backend, prefill_backend, tuning_table)
        self._config = config
        self._device = resolve_device(device)
        if workspace is None:
            size = _core.workspace_bytes(config, self._device)
            workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._workspace = workspace
        self._native = _core.Attention(config, self._device, settings, workspace)
        self._handle = new_handle(self)
        self._rebuild = functools.partial(
            Attention,
            backend=backend,
            decode_backend=decode_backend,
            prefill_backend=prefill_backend,
            tuning_table=tuning_table,
        )

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has a workspace of its own, and no plan."""
        return self._rebuild, (self._config, self._device)

    @property
    def config(self) -> Config:
        return self._config

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def workspace(self) -> Tensor:
        return self._workspace

    @property
    def decode_kernel(self) -> str:
        """The kernel for the current plan; before any, for one request of one token."""
        return self._native.decode_kernel

    @property
    def sparse_kernel(self) -> str:
        """The decode kernel that serves `sparse`."""
        return self._native.sparse_kernel

    @property
    def prefill_kernel(self) -> str | None:
        """None if no kernel serves this config's prefill sizes."""
        return self._native.prefill_kernel or None

    def new_cache(self, pages: int) -> Tensor:
        """A zeroed [pages, page_size, latent_dim + rope_dim]. The caller's own works as well.

        In the FP8 formats it is uint8 [pages, page_size, config.cache_row_bytes], and the caller's
        may also be float8_e4m3fn.
        """
        return zeroed_cache(self._config, pages, self._device)

    def locate(
        self,
        q_indptr: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        positions: Tensor,
        slots: Tensor,
        *,
        tree_mask: Tensor | None = None,
        requests: Tensor | None = None,
        rank: int = 0,
        ranks: int = 1,
        interleave: int = 1,
    ) -> tuple[Tensor, Tensor]:
        """Fill int32 `positions` [T] and int64 `slots` [T] from the arguments of `plan`.

        Int32 `requests` [T] gets each token's request. Padding, and the tokens of a request with a
        bad range or length, get position 0, slot -1 and request -1. With a `tree_mask`, a position
        follows from the token's depth. With `ranks`, key i is cached on rank
        `i // interleave % ranks`, and other ranks' tokens get slot -1.
        """
        places = positions, slots, requests
        self._calls().locate(
            q_indptr, kv_lens, block_table, tree_mask, *places, rank, ranks, interleave
        )
        return positions, slots

    def append(
        self,
        cache: Tensor,
        latent: Tensor,
        rope: Tensor,
        slots: Tensor,
        scale: Tensor | None = None,
    ) -> None:
        """Store `latent` [T, latent_dim] and `rope` [T, rope_dim] at `slots` [T].

        A slot is page * page_size + offset, int32 or int64. Negative ones are skipped.
        """
        self._calls().append(cache, scale, latent, rope, slots)

    def fused_append(
        self,
        cache: Tensor,
        latent: Tensor,
        rope: Tensor,
        slots: Tensor,
        scale: Tensor | None = None,
        *,
        q_rope: Tensor,
        positions: Tensor,
        norm_weight: Tensor,
        inverse_frequencies: Tensor | None = None,
        norm_epsilon: float = 1e-6,
        rotary_scale: float = 1.0,
        rotary_style: str = "interleaved",
    ) -> None:
        """RMS-normalise `latent`, rotate `rope` and `q_rope` [T, H, rope_dim], then append.

        All three change in place. `rotary_style` is "interleaved", "half_split" or "none", and
        `inverse_frequencies` is float32 [rope_dim / 2].
        """
        self._calls().fused_append(
            cache,
            scale,
            latent,
            rope,
            slots,
            q_rope,
            positions,
            norm_weight,
            inverse_frequencies,
            norm_epsilon,
            rotary_scale,
            rotary_style,
        )

    def gather(
        self,
        cache: Tensor,
        block_table: Tensor,
        starts: Tensor,
        kv_indptr: Tensor,
        latent: Tensor,
        rope: Tensor,
        scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Copy cached keys into `latent` [S, latent_dim] and `rope` [S, rope_dim].

        Request b's keys from `starts[b]` on fill rows `kv_indptr[b]` to `kv_indptr[b + 1]`. Other
        rows are zeroed.
        """
        self._calls().gather(cache, scale, block_table, starts, kv_indptr, latent, rope)
        return latent, rope

    def keep_accepted(
        self, cache: Tensor, block_table: Tensor, starts: Tensor, accepted: Tensor
    ) -> None:
        """Keep the accepted path of each request's tree, and drop the rest.

        Request b's keys from `starts[b]` (int32) on are its draft tokens. Those whose bits are set
        in `accepted[b]` (int64) move to the front, in order, so its new length is `starts[b]` plus
        their number.
        """
        self._calls().keep_accepted(cache, block_table, starts, accepted)

    def plan(
        self,
        q_indptr: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        max_q_len: int = 1,
        causal: bool = True,
        *,
        tree_mask: Tensor | None = None,
        shared_prefixes: bool = False,
    ) -> None:
        """Plan a step for all layers from int32 [B + 1], [B] and [B, W] on the device.

        Lengths include the new tokens. `max_q_len` is a hint: a wrong one costs speed only.
        `tree_mask`, int64 [T], narrows the causal mask: a token sees its request's j-th new token
        only if bit j of its word is set. A request of more than 64 new tokens is a plain chain.

        With `shared_prefixes`, requests whose table rows start with the same pages read them once,
        on back ends that gain from it. The pages of the keys before the new tokens must then not
        change until `decode`.
        """
        options = max_q_len, bool(causal), tree_mask, bool(shared_prefixes)
        self._native.plan(q_indptr, kv_lens, block_table, *options)

    def decode(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        scale: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The absorbed form: [T, H, latent_dim], [T, H, rope_dim] -> [T, H, latent_dim], [T, H]."""
        if out is None or lse is None:
            out, lse = self._outputs(q_latent, "q_latent", self._config.latent_dim, out, lse)
        self._calls().decode(q_latent, q_rope, cache, scale, out, lse)
        return out, lse

    def sparse(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        indices: Tensor,
        scale: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        sinks: Tensor | None = None,
        extra: tuple[Tensor, Tensor, Tensor | None] | None = None,
        max_logits: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `decode`, but each token attends to the slots in its row of int32 [T, top_k].

        Negative slots are skipped. It needs no plan, and leaves the current one alone. With
        `rope_in_value` the output is [T, H, latent_dim + rope_dim].

        With `lengths`, int32 [T], only that many leading indices of a row count. With `sinks`,
        float32 [H], the output is scaled by sigmoid(lse - sink). `extra` is (cache, indices,
        lengths or None): a second cache in the same softmax, with its own page size.
        `max_logits`, float32 [T, H], receives each row's largest logit.
        """
        if extra is None:
            second: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
        elif isinstance(extra, (tuple, list)) and len(extra) == 3 and extra[0] is not None:
            second = extra
        else:
            raise _core.Error("extra must be None, or (cache, indices, lengths or None)")
        if out is None or lse is None:
            config = self._config
            width = config.latent_dim + (config.rope_dim if config.rope_in_value else 0)
            out, lse = self._outputs(q_latent, "q_latent", width, out, lse)
        self._calls().sparse(
            q_latent, q_rope, cache, scale, indices, out, lse, lengths, sinks, *second, max_logits
        )
        return out, lse

    def prefill(
        self,
        q: Tensor,
        k_nope: Tensor,
        k_rope: Tensor,
        v: Tensor,
        q_indptr: Tensor,
        kv_indptr: Tensor,
        causal: bool = True,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The expanded form, which needs no plan.

        [T, H, nope_dim + rope_dim], [S, H, nope_dim], [S, rope_dim], [S, H, value_dim]
        -> [T, H, value_dim], [T, H]
        """
        if out is None or lse is None:
            out, lse = self._outputs(q, "q", self._config.value_dim, out, lse)
        self._calls().prefill(q, k_nope, k_rope, v, q_indptr, kv_indptr, out, lse, bool(causal))
        return out, lse

    def check(self) -> None:
        """Synchronise, and raise if a kernel has met bad metadata since the last check."""
        self._native.check()

    def self_check(self, *, list_all: bool = False) -> list[KernelCheck]:
        """Compare the kernels with the reference at this config's sizes.

        One that fails is barred with a warning, and the next takes over. That discards the plan,
        so call this before capturing graphs. Every operation is checked. The result lists decode,
        prefill and all failures, unless `list_all` asks for the others too.
        """
        rows = self._native.self_check(True) if list_all else self._native.self_check()
        return warned_checks(rows)

    def explain(self) -> str:
        """Which kernels run for the current plan, and why not the others."""
        return self._native.explain()

    def _calls(self) -> "_core.Attention | TracedCalls":
        return TracedCalls(self._handle) if is_dynamo_compiling() else self._native

    def _outputs(
        self, queries: Tensor, name: str, width: int, out: Tensor | None, lse: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if not is_dynamo_compiling():
            return self._native.outputs(queries, name, width, out, lse)
        config = self._config
        rows = (min(queries.shape[0], config.max_tokens), config.heads)
        if out is None:
            out = torch.empty(*rows, width, dtype=config.dtype, device=self._device)
        if lse is None:
            lse = torch.empty(rows, dtype=torch.float32, device=self._device)
        return out, lse


def merge(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Join attention over two disjoint sets of keys: [T, H, D] and float32 [T, H] each.

    A side whose LSE is infinite is ignored. `out` and `lse` may be either side's own tensors.
    """
    if out is None or lse is None:
        if not is_dynamo_compiling():
            _core.require_tensor(out_a, "out_a")
        out = out_a.new_empty(out_a.shape) if out is None else out
        lse = out_a.new_empty(out_a.shape[:2], dtype=torch.float32) if lse is None else lse
    call = torch.ops.latentia.merge if is_dynamo_compiling() else _core.merge
    call(out_a, lse_a, out_b, lse_b, out, lse, backend)
    return out, lse
