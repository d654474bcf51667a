"""vLLM's MLA prefill back end on `Attention.prefill`. It works with any decode back end."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackend

from latentia._core import Error
from latentia._ops.attention import Attention
from latentia.integrations.vllm._config import (
    DTYPES,
    OLDEST_CHIP,
    layer_config,
    reserve_workspaces,
    selects_latentia,
)
from latentia.integrations.vllm._release import chunk_indptrs


class SplitKeys(NamedTuple):
    """Keys as the kernels take them, without a copy of the rotary part for each head."""

    nope: Tensor  # [S, H, nope_dim]
    rope: Tensor  # [S, 1 or H, rope_dim]


class LatentiaPrefillBackend(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES

    @staticmethod
    def get_name() -> str:
        return "LATENTIA"

    @classmethod
    def supports_compute_capability(cls, device_capability: DeviceCapability) -> bool:
        return bool(device_capability.major >= OLDEST_CHIP)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._config = layer_config(self, self.vllm_config)
        self._attention: Attention | None = None
        # Our decode back end lends its own workspace, unless its heads are those of several ranks.
        self._borrows = (
            selects_latentia(self.vllm_config)
            and self.vllm_config.parallel_config.decode_context_parallel_size == 1
        )
        if not self._borrows:
            self._workspaces = reserve_workspaces(self._config, self.vllm_config)

    @override
    def clone(self) -> "LatentiaPrefillBackend":
        # vLLM builds a back end for each layer, but runs only the clone that a metadata builder
        # makes for all of them. So the clone alone takes a workspace.
        clone: LatentiaPrefillBackend = super().clone()
        if not self._borrows:
            clone.use(self._workspaces.lend(Attention, self._config))
        return clone

    def use(self, attention: Attention) -> None:
        if attention.prefill_kernel is None:
            raise Error(f"no prefill kernel serves this model:\n{attention.explain()}")
        self._attention = attention

    @property
    def attention(self) -> Attention:
        if self._attention is None:  # The layer chose a decode back end that lends nothing.
            self.use(
                reserve_workspaces(self._config, self.vllm_config).lend(Attention, self._config)
            )
        assert self._attention is not None
        return self._attention

    def supports_out(self) -> bool:
        return True

    @override
    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor | SplitKeys,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise Error("output_scale was given; prefill does not quantise its output")
        indptr = self._prefill_metadata.query_start_loc
        out, lse = self._attend(q, k, v, indptr, indptr, causal=True, out=out)
        return (out, lse) if return_softmax_lse else out

    @override
    def run_prefill_context_chunk(
        self,
        *,
        q: Tensor,
        k: Tensor | SplitKeys,
        v: Tensor,
        out: Tensor | None = None,
        chunk: Any = None,
        chunk_idx: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        indptrs = chunk_indptrs(self._prefill_metadata, chunk, chunk_idx)
        return self._attend(q, k, v, *indptrs, causal=False, out=out)

    def _attend(
        self,
        q: Tensor,
        k: Tensor | SplitKeys,
        v: Tensor,
        q_indptr: Tensor,
        kv_indptr: Tensor,
        causal: bool,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if isinstance(k, Tensor):
            k = SplitKeys(*k.split([self.qk_nope_head_dim, self.qk_rope_head_dim], 2))
        lse = q.new_empty(self.num_heads, len(q), dtype=torch.float32)  # vLLM merges [H, T].
        out, _ = self.attention.prefill(
            q, k.nope, k.rope[:, 0], v, q_indptr, kv_indptr, causal, out, lse.T
        )
        return out, lse
