"""vLLM's DeepSeek-V3.2 layer, with Latentia's indexer and attention.

vLLM's fused kernels still normalise, rotate and quantise, and write both caches.
"""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v32.attention import DeepseekV32Attention, DeepseekV32Indexer
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from latentia._core import Error
from latentia._ops.config import IndexerConfig
from latentia.integrations.vllm._config import reserve_workspaces, step_limits
from latentia.integrations.vllm._sparse import (
    IndexerBackend,
    SparseBackend,
    SparseMetadata,
    refuse_options,
)


class IndexerCache(DeepseekV32IndexerCache):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        vllm_config = get_current_vllm_config()
        model = vllm_config.model_config.hf_text_config
        self.config = IndexerConfig(
            heads=model.index_n_heads,
            top_k=model.index_topk,
            dim=model.index_head_dim,
            dtype=vllm_config.model_config.dtype,
            cache_format="fp8",
            **step_limits(vllm_config),
        )
        self.workspaces = reserve_workspaces(self.config, vllm_config)

    @override
    def get_attn_backend(self) -> type[IndexerBackend]:
        return IndexerBackend


class LayerIndexer(DeepseekV32Indexer):
    indexer_cache_cls = IndexerCache


class SparseLayer(DeepseekV32Attention):
    indexer_cls = LayerIndexer

    def __init__(self, vllm_config: VllmConfig, **arguments: Any) -> None:
        packed_scales = "this GPU's packed scales for the indexer's keys"
        refuse_options(vllm_config, {packed_scales: mqa_logits_use_mx_scales()})
        super().__init__(vllm_config, **arguments, attn_backend=SparseBackend)

    @override
    @eager_break_during_capture  # type: ignore[untyped-decorator]
    @maybe_transfer_kv_layer  # type: ignore[untyped-decorator]
    def _sparse_indexer_and_attn(
        self,
        positions: Tensor,
        q_c: Tensor,
        q_nope: Tensor,
        q_pe: Tensor,
        index_q_fp8: Tensor,
        index_k: Tensor | None,
        index_weights_out: Tensor,
        kv_c: Tensor,
        k_pe: Tensor,
        ql_nope: Tensor,
        mqa_q: Tensor,
        output: Tensor,
        layer_name: str,
    ) -> None:
        step, _, cache, _ = get_attention_context(layer_name)
        if step is None or not step.num_actual_tokens:
            output.zero_()
            return
        rows = slice(step.num_actual_tokens)
        # Other layers, and a draft's later steps, reuse the selection that is in the buffer.
        if self.indexer is not None and not self.skip_topk:
            self._select(step, index_q_fp8[rows], index_weights_out[rows])
        attended, _ = self.impl.forward_mqa((ql_nope[rows], mqa_q[rows]), cache, step, self)
        values = output[rows].view(-1, self.num_local_heads, self.v_head_dim)
        torch.bmm(attended.transpose(0, 1), self.W_UV, out=values.transpose(0, 1))

    def _select(self, step: SparseMetadata, q: Tensor, weights: Tensor) -> None:
        index_step, _, keys, _ = get_attention_context(self.indexer.k_cache.prefix)
        tables = step.common.block_table_tensor, index_step.common.block_table_tensor
        if (
            tables[0].data_ptr() != tables[1].data_ptr()
            or step.kernels.config.page_size != index_step.kernels.config.page_size
        ):
            raise Error("the indexer's slots serve attention too, so both must share their pages")
        index_step.plan()
        picked = self.topk_indices_buffer[: len(q)]
        index_step.kernels.select(q, weights, keys, slots=True, out=picked)
