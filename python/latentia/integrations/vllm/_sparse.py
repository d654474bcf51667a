"""vLLM's back ends for a sparse model's two caches: the latent rows, and the indexer's keys."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import override
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from latentia._core import Error
from latentia._ops.attention import Attention
from latentia._ops.config import IndexerConfig
from latentia._ops.indexer import Indexer
from latentia.integrations.vllm._decode import (
    LatentiaBackend,
    OncePerPass,
    decode_config,
    refuse_score_options,
)
from latentia.integrations.vllm._workspace import reserve


def refuse_options(vllm_config: VllmConfig, more: dict[str, bool]) -> None:
    """vLLM does not validate a back end that a layer names itself. `more` are the model's own."""
    parallel, attention = vllm_config.parallel_config, vllm_config.attention_config
    refused = {
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "hisparse_config": attention.hisparse_config is not None,
        "use_non_causal": attention.use_non_causal,
        "indexer_kv_dtype other than fp8": attention.indexer_kv_dtype not in ("auto", "fp8"),
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    if found := [name for name, given in (refused | more).items() if given]:
        raise Error(f"Latentia's sparse back end does not support {', '.join(found)}")


def require_causal(common: CommonAttentionMetadata) -> None:
    if common.causal is not True:
        raise Error("the step is not causal; Latentia's sparse back end does not support that")


def batch_of(common: CommonAttentionMetadata) -> tuple[Tensor, Tensor, Tensor]:
    """The step's `q_indptr`, `kv_lens` and `block_table`."""
    requests = common.num_reqs
    return (
        common.query_start_loc[: requests + 1],
        common.seq_lens[:requests],
        common.block_table_tensor[:requests],
    )


@dataclasses.dataclass
class SparseMetadata(AttentionMetadata):
    common: CommonAttentionMetadata
    kernels: Any
    """The builder's `Attention` or `Indexer`."""
    num_actual_tokens: int
    plan: OncePerPass | None = None
    # vLLM's layer reads these to learn that every token runs absorbed, on this rank.
    prefill: None = None
    shardq: None = None


class SparseMetadataBuilder(AttentionMetadataBuilder):
    """Holds the `Attention` of a group of layers.

    vLLM groups the layers that reuse a selection apart. No group needs a plan, so all share one.
    """

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[n] for n in layer_names]
        owners = [getattr(layer, "impl", layer) for layer in layers]
        config, *others = {owner.config for owner in owners}
        if others:
            raise Error(f"the layers of one cache group must be alike: {config}, {others[0]}")
        config = dataclasses.replace(config, page_size=kv_cache_spec.block_size)
        workspaces = owners[0].workspaces
        if isinstance(config, IndexerConfig):
            self.kernels = workspaces.lend(Indexer, config)
        else:
            self.kernels = workspaces.share(config)

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMetadata:
        common = common_attn_metadata
        require_causal(common)
        return SparseMetadata(common, self.kernels, common.num_actual_tokens)


class IndexerMetadataBuilder(SparseMetadataBuilder):
    """Owns the `Indexer` of a group of layers."""

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMetadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        batch = *batch_of(common_attn_metadata), common_attn_metadata.max_query_len
        metadata.plan = OncePerPass(lambda: self.kernels.plan(*batch))
        return metadata


class SparseImpl(MLAAttentionImpl):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        refuse_score_options(arguments)
        if arguments["kv_sharing_target_layer_name"] is not None:
            raise Error("the layer shares another's cache; Latentia does not support that")
        self.num_heads, self.scale = arguments["num_heads"], float(arguments["scale"])
        self.head_size, self.kv_cache_dtype = arguments["head_size"], arguments["kv_cache_dtype"]
        self.kv_lora_rank, self.v_head_dim = arguments["kv_lora_rank"], arguments["v_head_dim"]
        self.qk_nope_head_dim = arguments["qk_nope_head_dim"]
        self.qk_rope_head_dim = arguments["qk_rope_head_dim"]
        vllm_config = get_current_vllm_config()
        self.config = decode_config(self, vllm_config, ranks=1)
        self.workspaces = reserve(self.config, vllm_config.device_config.device, 1)

    @override
    def forward_mqa(
        self,
        q: tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: SparseMetadata,
        layer: AttentionLayer,
    ) -> tuple[Tensor, Tensor]:
        attention: Attention = attn_metadata.kernels
        slots = layer.topk_indices_buffer[: len(q[0])]
        scale = layer._k_scale if self.config.cache_format == "fp8" else None
        return attention.sparse(*q, kv_c_and_k_pe_cache, slots, scale)


class SparseBackend(LatentiaBackend):
    @override
    @staticmethod
    def get_name() -> str:
        return "LATENTIA_SPARSE"

    @override
    @staticmethod
    def get_builder_cls() -> type[SparseMetadataBuilder]:
        return SparseMetadataBuilder

    @override
    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @override
    @classmethod
    def is_sparse(cls) -> bool:
        return True


class IndexerBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = LatentiaBackend.supported_dtypes

    @override
    @staticmethod
    def get_name() -> str:
        return "LATENTIA_INDEXER"

    @override
    @staticmethod
    def get_builder_cls() -> type[IndexerMetadataBuilder]:
        return IndexerMetadataBuilder

    @override
    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @override
    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return LatentiaBackend.get_preferred_block_size(default_block_size)
