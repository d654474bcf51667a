"""What differs between the releases of vLLM that the plug-in serves."""

import importlib.metadata
from typing import Any

from torch import Tensor

from latentia._ops.config import Config

TESTED = ("0.26", "0.36")

# In 0.26 the sparse models are a case of the dense one, whose back end then refuses them.
SPARSE_MODULE = "vllm.models.deepseek_v32"
SPARSE_LAYERS = [f"{SPARSE_MODULE}.nvidia.model.DeepseekV32Attention"]
V4_MODULE = "vllm.models.deepseek_v4"
# vLLM chooses between these by the GPU.
V4_LAYERS = [
    f"{V4_MODULE}.nvidia.model.DeepseekV4FlashMLAAttention",
    f"{V4_MODULE}.nvidia.model.DeepseekV4FlashInferSM120Attention",
]
# The architectures whose layers name their own back ends begin with these.
FIXED_BACKENDS = ("DeepseekV4", "Dots3Note")


def serves_v4() -> bool:
    """In 0.26 vLLM's layer has too few parts that a subclass can replace."""
    return not importlib.metadata.version("vllm").startswith("0.26.")


class CacheShape:
    """Before 0.29, a back end gave the shape of its cache. Now vLLM derives it."""

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        if cache_dtype_str == "fp8_ds_mla":  # vLLM has it only at Config's default sizes.
            head_size = Config(heads=1, softmax_scale=1, cache_format="fp8_block").cache_row_bytes
        return num_blocks, block_size, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        # Pages may have any stride, so vLLM is free to keep a page's layers side by side.
        return (1, 0, 2, 3) if include_num_layers_dimension else (0, 1, 2)


def chunk_indptrs(prefill: Any, chunk: Any, chunk_idx: int | None) -> tuple[Tensor, Tensor]:
    """The query and key bounds of a context chunk. Since 0.28 it covers only some requests."""
    if chunk is None:
        return prefill.query_start_loc, prefill.chunked_context.cu_seq_lens[chunk_idx]
    return chunk.query_start_loc, chunk.cu_seq_lens


def is_sharded(kv_cache_spec: Any) -> bool:
    """Whether context parallelism spreads this cache. 0.36 may copy a draft's to every rank."""
    return bool(getattr(kv_cache_spec, "dcp_sharded", True))
