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
    plan: OncePerPass
    lengths: Tensor | None = None
    """For attention, the keys that each token sees. `plan` fills it."""
    # vLLM's layer reads these to learn that every token runs absorbed, on this rank.
    prefill: None = None
    shardq: None = None


class GroupBuilder(AttentionMetadataBuilder):
    """Finds the config and the workspaces of a group of layers."""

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
        self._config = dataclasses.replace(config, page_size=kv_cache_spec.block_size)
        self._workspaces = owners[0].workspaces


class SparseMetadataBuilder(GroupBuilder):
    """Holds the `Attention` of a group of layers.

    vLLM groups the layers that reuse a selection apart. An `Attention` keeps no sparse plan, so all
    groups share one.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.kernels: Attention = self._workspaces.share(self._config)
        self._lengths = torch.empty(self._config.max_tokens, dtype=torch.int32, device=self.device)
        self._unused_slots = torch.empty_like(self._lengths, dtype=torch.int64)

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMetadata:
        common = common_attn_metadata
        require_causal(common)
        tokens = common.num_actual_tokens
        lengths = self._lengths[:tokens]

        # Without lengths, a request's first tokens would each cost as much as top_k keys.
        def count_keys() -> None:
            self.kernels.locate(*batch_of(common), lengths, self._unused_slots[:tokens])
            lengths.add_(1)

        return SparseMetadata(common, self.kernels, tokens, OncePerPass(count_keys), lengths)


class IndexerMetadataBuilder(GroupBuilder):
    """Owns the `Indexer` of a group of layers."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.kernels: Indexer = self._workspaces.lend(Indexer, self._config)

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMetadata:
        common = common_attn_metadata
        require_causal(common)
        plan = OncePerPass(lambda: self.kernels.plan(*batch_of(common), common.max_query_len))
        return SparseMetadata(common, self.kernels, common.num_actual_tokens, plan)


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
        attn_metadata.plan()
        lengths = attn_metadata.lengths
        return attention.sparse(*q, kv_c_and_k_pe_cache, slots, scale, lengths=lengths)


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
