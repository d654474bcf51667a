"""vLLM's MLA attention back end on `Attention.decode`. It works with any prefill back end."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer
from vllm.v1.attention.backends.mla.prefill import get_mla_prefill_backend
from vllm.v1.kv_cache_interface import AttentionSpec

from latentia._core import Error
from latentia._ops.attention import Attention
from latentia._ops.config import Config
from latentia.integrations.distributed import ContextParallel
from latentia.integrations.vllm._config import DTYPES, OLDEST_CHIP, layer_config, reserve_workspaces
from latentia.integrations.vllm._formats import CACHE_FORMATS, cache_format
from latentia.integrations.vllm._prefill import LatentiaPrefillBackend, SplitKeys
from latentia.integrations.vllm._release import CacheShape, is_sharded


def decode_config(layer: Any, vllm_config: VllmConfig, ranks: int) -> Config:
    """For `layer` with its cache spread over `ranks`. Its page size is settled only later."""
    config = layer_config(layer, vllm_config)
    # With context parallelism, a rank attends all ranks' heads, each token as a request.
    drafts = vllm_config.speculative_config
    per_request = 1 + 2 * drafts.num_speculative_tokens if drafts and ranks > 1 else 1
    return dataclasses.replace(
        config,
        cache_format=cache_format(layer.kv_cache_dtype, config.dtype),
        heads=config.heads * ranks,
        max_batch=config.max_batch * per_request,
    )


def refuse_score_options(arguments: dict[str, Any]) -> None:
    for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
        if arguments[name]:
            raise Error(f"{name} is {arguments[name]}; Latentia does not support it")


class LatentiaBackend(CacheShape, MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_FORMATS)

    @staticmethod
    def get_name() -> str:
        return "LATENTIA"

    @staticmethod
    def get_builder_cls() -> type["LatentiaMetadataBuilder"]:
        return LatentiaMetadataBuilder

    @staticmethod
    def get_impl_cls() -> type["LatentiaImpl"]:
        return LatentiaImpl

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= OLDEST_CHIP)

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return Config.page_size


class OncePerPass:
    """Plans in the first layer of each forward pass.

    The plan is then part of a captured graph, and follows the lengths that vLLM changes in place.
    One metadata object may serve several passes: a warm-up, a capture, draft steps.
    """

    def __init__(self, plan: Callable[..., None]) -> None:
        self._plan = plan
        self._planned_in: Callable[[], object] = lambda: None

    def __call__(self, *arguments: object) -> None:
        forward_pass = get_forward_context()
        if self._planned_in() is not forward_pass:
            self._plan(*arguments)
            self._planned_in = weakref.ref(forward_pass)


@dataclasses.dataclass
class LatentiaDecodeMetadata(MLACommonDecodeMetadata):
    attention: Attention
    plan: OncePerPass


class LatentiaMetadataBuilder(MLACommonMetadataBuilder):
    """Owns the `Attention`, and so the scratch, of a group of layers."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Up to about 170 new tokens, the absorbed form takes less arithmetic than expanding the keys.
    reorder_batch_threshold = 128

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        ranks = vllm_config.parallel_config.decode_context_parallel_size
        ranks = ranks if is_sharded(kv_cache_spec) else 1
        if ranks > 1:
            # Each token reads the keys anew. vLLM raises this to a speculative step's length.
            self.reorder_batch_threshold = 1
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True
        )
        layers = [vllm_config.compilation_config.static_forward_context[n] for n in layer_names]
        config, *others = {decode_config(layer, vllm_config, ranks) for layer in layers}
        if others:
            raise Error(f"the layers of one cache group must be alike: {config}, {others[0]}")
        config = dataclasses.replace(config, page_size=self.page_size)
        self.attention: Attention = layers[0].impl.workspaces.lend(Attention, config)
        self._shares_pages = vllm_config.cache_config.enable_prefix_caching

        self._context_parallel = None
        if ranks > 1 and self.reorder_batch_threshold > 1:
            self._context_parallel = ContextParallel(
                self.attention, get_dcp_group().device_group, self.cp_kv_cache_interleave_size
            )
        if ranks == 1 and isinstance(self._prefill_backend, LatentiaPrefillBackend):
            self._prefill_backend.use(self.attention)  # One workspace serves both.

    @override
    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        dcp_tot_seq_lens_device: Tensor | None,
        max_query_len: int | None = None,
    ) -> LatentiaDecodeMetadata:
        q_indptr, table = query_start_loc_device, block_table_tensor
        # max_query_len counts the step's prompts too, which would choose a wider kernel.
        max_q_len = int(query_start_loc_cpu.diff().max())
        shares_pages = self._shares_pages and len(table) > 1

        def plan() -> None:
            if self._context_parallel and dcp_tot_seq_lens_device is not None:
                self._context_parallel.plan(
                    q_indptr, dcp_tot_seq_lens_device, table, tokens=num_decode_tokens
                )
            else:
                self.attention.plan(
                    q_indptr, seq_lens_device, table, max_q_len, shared_prefixes=shares_pages
                )

        return LatentiaDecodeMetadata(
            block_table=table,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            attention=self.attention,
            plan=OncePerPass(plan),
        )


class LatentiaImpl(MLACommonImpl):
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        refuse_score_options(arguments)
        super().__init__(**arguments)
        self.supports_quant_query_input = False  # Only the cache is FP8.
        vllm_config = get_current_vllm_config()
        ranks = vllm_config.parallel_config.decode_context_parallel_size
        config = decode_config(self, vllm_config, ranks)
        self.workspaces = reserve_workspaces(config, vllm_config)
        self._cache_has_scale = config.cache_format == "fp8"
        prefill_backend = get_mla_prefill_backend(vllm_config)
        self._prefill_takes_split_keys = prefill_backend is LatentiaPrefillBackend

    @override
    def _concat_k_nope_k_pe(self, k_nope: Tensor, k_pe: Tensor) -> Any:
        if self._prefill_takes_split_keys:
            return SplitKeys(k_nope, k_pe)
        return super()._concat_k_nope_k_pe(k_nope, k_pe)

    @override
    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: AttentionLayer,
    ) -> tuple[Tensor, Tensor]:
        step: LatentiaDecodeMetadata = attn_metadata.decode
        step.plan()
        if isinstance(q, Tensor):
            q = q[..., : self.kv_lora_rank], q[..., self.kv_lora_rank :]
        scale = layer._k_scale if self._cache_has_scale else None
        return step.attention.decode(*q, kv_c_and_k_pe_cache, scale)
