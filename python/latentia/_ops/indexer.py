"""The indexer of sparse models: it scores every key for each query token, and keeps the best.

Shapes use T query tokens, H heads and B requests. Calls run on PyTorch's current stream, and
autograd does not see them.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from latentia import _core
from latentia._ops.config import IndexerConfig, zeroed_cache
from latentia._ops.device import DeviceLike, resolve_device
from latentia._ops.dispatch import KernelCheck, require_name, warned_checks
from latentia._ops.operators import TracedCalls, new_handle


class Indexer:
    """One indexer shape's kernel and workspace. It serves all layers, on one stream at a time.

    `workspace` is the caller's uint8 tensor of at least `workspace_bytes(config, device)`.
    `backend` names a back end or a kernel. Forcing one that cannot run is an error.
    """

    def __init__(
        self,
        config: IndexerConfig,
        device: DeviceLike,
        workspace: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        require_name("backend", backend)
        self._config = config
        self._device = resolve_device(device)
        if workspace is None:
            size = _core.indexer_workspace_bytes(config, self._device)
            workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._workspace = workspace
        self._native = _core.Indexer(config, self._device, backend, workspace)
        self._handle = new_handle(self)
        self._backend = backend

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has a workspace of its own, and no plan."""
        return Indexer, (self._config, self._device, None, self._backend)

    @property
    def config(self) -> IndexerConfig:
        return self._config

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def workspace(self) -> Tensor:
        return self._workspace

    @property
    def kernel(self) -> str:
        """The kernel for the current plan; before any, for one request of one token."""
        return self._native.kernel

    def new_cache(self, pages: int) -> Tensor:
        """A zeroed [pages, page_size, dim]. The caller's own works as well.

        In "fp8" it is uint8 [pages, page_size, config.cache_row_bytes], and the caller's may also
        be float8_e4m3fn. A page then holds its keys' values before their scales.
        """
        return zeroed_cache(self._config, pages, self._device)

    def append(self, keys: Tensor, k: Tensor, slots: Tensor) -> None:
        """Store `k` [T, dim] in the cache `keys` at `slots` [T].

        A slot is page * page_size + offset, int32 or int64. Negative ones are skipped.
        """
        self._calls().append(keys, k, slots)

    def plan(
        self,
        q_indptr: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        max_q_len: int = 1,
        ratio: int = 1,
    ) -> None:
        """Plan a step for all layers from int32 [B + 1], [B] and [B, W] on the device.

        Lengths count tokens, the new ones included. A key stands for `ratio` tokens: position p
        sees (p + 1) // ratio keys. `max_q_len` is a hint: a wrong one costs speed only.
        """
        self._native.plan(q_indptr, kv_lens, block_table, max_q_len, ratio)

    def select(
        self,
        q: Tensor,
        weights: Tensor,
        keys: Tensor,
        slots: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Each token's best keys, and then -1: [T, H, dim], float32 [T, H] -> int32 [T, top_k].

        A key's score is the sum over the heads of weights * max(0, q . key). `q` has the config's
        dtype, or is float8_e4m3fn with its scale already in `weights`. The result holds positions
        within the request, or with `slots` the slots that `Attention.sparse` takes.
        """
        if out is None and is_dynamo_compiling():
            tokens = min(q.shape[0], self._config.max_tokens)
            out = torch.empty(tokens, self._config.top_k, dtype=torch.int32, device=self._device)
        elif out is None:
            out = self._native.output(q)
        self._calls().select(q, weights, keys, bool(slots), out)
        return out

    def check(self) -> None:
        """Synchronise, and raise if a kernel has met bad metadata since the last check."""
        self._native.check()

    def self_check(self) -> list[KernelCheck]:
        """Compare the kernels with the reference at this config's sizes.

        One that fails is barred with a warning, and the next takes over. That discards the plan,
        so call this before capturing graphs.
        """
        return warned_checks(self._native.self_check())

    def explain(self) -> str:
        """Which kernel runs for the current plan, and why not the others."""
        return self._native.explain()

    def _calls(self) -> "_core.Indexer | TracedCalls":
        return TracedCalls(self._handle, "indexer_") if is_dynamo_compiling() else self._native
