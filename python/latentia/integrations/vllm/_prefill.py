"""vLLM's MLA prefill back end on `Attention.prefill`. It works with any decode back end."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackend

from latentia._core import Error
from latentia._ops.attention import Attention
from latentia.integrations.vllm._config import DTYPES, OLDEST_CHIP, layer_config


class SplitKeys(NamedTuple):
    """Keys as the kernels take them, without a copy of the rotary part for each head."""

    nope: Tensor  # [S, H, nope_dim]
    rope: Tensor  # [S, 1 or H, rope_dim]


class LatentiaPrefillBackend(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES
    attention: Attention

    @staticmethod
    def get_name() -> str:
        return "LATENTIA"

    @classmethod
    def supports_compute_capability(cls, device_capability: DeviceCapability) -> bool:
        return bool(device_capability.major >= OLDEST_CHIP)

    def clone(self) -> "LatentiaPrefillBackend":
        # vLLM builds a back end for each layer, but runs only the clone that a metadata builder
        # makes for all of them. So the clone alone takes a workspace.
        clone: LatentiaPrefillBackend = super().clone()
        config = layer_config(self, self.vllm_config)
        clone.attention = Attention(config, self.vllm_config.device_config.device)
        if clone.attention.prefill_kernel is None:
            raise Error(f"no prefill kernel serves this model:\n{clone.attention.explain()}")
        return clone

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
        kv_indptr = self._prefill_metadata.query_start_loc
        out, lse = self._attend(q, k, v, kv_indptr, causal=True, out=out)
        return (out, lse) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self, chunk_idx: int, q: Tensor, k: Tensor | SplitKeys, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        kv_indptr = self._prefill_metadata.chunked_context.cu_seq_lens[chunk_idx]
        return self._attend(q, k, v, kv_indptr, causal=False)

    def _attend(
        self,
        q: Tensor,
        k: Tensor | SplitKeys,
        v: Tensor,
        kv_indptr: Tensor,
        causal: bool,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if isinstance(k, Tensor):
            k = SplitKeys(*k.split([self.qk_nope_head_dim, self.qk_rope_head_dim], 2))
        q_indptr = self._prefill_metadata.query_start_loc
        lse = q.new_empty(self.num_heads, len(q), dtype=torch.float32)  # vLLM merges [H, T].
        out, _ = self.attention.prefill(
            q, k.nope, k.rope[:, 0], v, q_indptr, kv_indptr, causal, out, lse.T
        )
        return out, lse
