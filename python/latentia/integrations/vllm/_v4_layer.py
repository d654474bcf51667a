"""vLLM's DeepSeek-V4 layer, with Latentia's kernels between its projections.

They rotate, compress, write all the caches, select and attend. The caches and pages are vLLM's.
"""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor, nn
from typing_extensions import override
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.models.deepseek_v4 import compressor as vllm_compressor
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer, DeepseekV4IndexerCache
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.utils.multi_stream_utils import execute_in_parallel

from latentia._core import Error
from latentia._ops.compressor import Compressor, rotate
from latentia._ops.config import Config, IndexerConfig
from latentia._ops.device import resolve_device
from latentia.integrations.vllm._config import step_limits
from latentia.integrations.vllm._formats import v4_cache_format
from latentia.integrations.vllm._sparse import refuse_options
from latentia.integrations.vllm._v4_step import (
    INDEXED_RATIO,
    PAGE_TOKENS,
    CacheMetadata,
    Lists,
    RowBackend,
    WindowBackend,
    shared_kernels,
)

Task = Callable[[], Any]


class StateCache(vllm_compressor.CompressorStateCache):
    """It has the model's dtype, where vLLM's has float32, in pages of as many bytes."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.dtype = get_current_vllm_config().model_config.dtype
        self.block_size *= arguments["dtype"].itemsize // self.dtype.itemsize
        self.window_size = self.sliding_window

    @override
    def get_attn_backend(self) -> type[WindowBackend]:
        return WindowBackend


class KeyCache(DeepseekV4IndexerCache):
    @override
    def get_attn_backend(self) -> type[RowBackend]:
        return RowBackend


class LayerIndexer(DeepseekV4Indexer):
    """It holds the indexer's weights and caches, and is never called."""

    @override
    def _get_cache_cls(self) -> type[KeyCache]:
        return KeyCache

    @override
    def _get_attn_cls(self) -> type[nn.Module]:
        return nn.Identity  # vLLM's own would ask for DeepGEMM.


class V4Layer(DeepseekV4FlashMLAAttention):
    backend_cls = RowBackend
    swa_backend_cls = WindowBackend

    def __init__(self, vllm_config: VllmConfig, **arguments: Any) -> None:
        _refuse_options(vllm_config)
        dtype = vllm_config.model_config.dtype
        cache_format = v4_cache_format(vllm_config.cache_config.cache_dtype, dtype)
        self.use_fp8_ds_mla_layout = cache_format == "fp8_v4"
        # vLLM's compressor names its parts outright, and its warm-up would compile unused kernels.
        with (
            mock.patch.multiple(
                vllm_compressor,
                CompressorStateCache=StateCache,
                DeepseekV4CompressorKVScoreLinear=MergedColumnParallelLinear,
            ),
            mock.patch.object(vllm_config.kernel_config, "enable_jit_warmup", False),
        ):
            super().__init__(vllm_config, **arguments)
        if cache_format == "native":
            self.kv_cache_torch_dtype = self.swa_cache_layer.dtype = dtype
        for module in self.modules():
            if isinstance(module, vllm_compressor.DeepseekCompressor):
                module.norm.float()
        rotary = self.rotary_emb
        frequencies = rotary._compute_inv_freq(rotary.scaling_factor)
        self.register_buffer("inverse_frequencies", frequencies, persistent=False)

        shared = {"dtype": dtype, **step_limits(vllm_config)}
        config = Config(
            heads=self.n_local_heads,
            softmax_scale=self.scale,
            latent_dim=self.nope_head_dim,
            rope_dim=self.rope_head_dim,
            nope_dim=self.nope_head_dim,
            value_dim=self.head_dim,
            rope_in_value=True,
            cache_format=cache_format,
            page_size=self.swa_cache_layer.block_size,
            **shared,
        )
        model = vllm_config.model_config.hf_config
        keys = IndexerConfig(
            heads=model.index_n_heads,
            top_k=model.index_topk,
            dim=model.index_head_dim,
            page_size=PAGE_TOKENS // INDEXED_RATIO,
            **shared,
        )
        device = resolve_device(vllm_config.device_config.device)
        self.kernels = shared_kernels(config, keys, device)

    @override
    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    @override
    def _get_indexer_cls(self, vllm_config: VllmConfig) -> type[LayerIndexer]:
        return LayerIndexer

    @override
    def _prepare_and_attn(
        self,
        hidden_states: Tensor,
        qr: Tensor,
        kv: Tensor,
        qr_scale: Tensor | None,
        kv_score: Tensor | None,
        indexer_kv_score: Tensor | None,
        indexer_weights: Tensor | None,
        positions: Tensor,
        o_padded: Tensor,
    ) -> None:
        def queries(owner: Any, heads: int, **norm: Any) -> Tensor:
            q: Tensor = owner._wq_b_proj(qr, qr_scale).unflatten(1, (heads, -1))
            rotate(q, positions, **norm, **self._rotation())
            return q

        def index_inputs() -> tuple[Tensor, Tensor]:
            assert indexer_weights is not None
            # The model scales all scores by a positive constant, which changes no pick.
            return queries(self.indexer, self.indexer.n_head), indexer_weights.float()

        q, index, _ = self._side_by_side(
            len(kv),
            lambda: queries(self, self.n_local_heads, norm_epsilon=self.eps),
            None if self.indexer is None else index_inputs,
            lambda: rotate(kv[:, None], positions, **self._rotation()),
        )
        index_q, index_weights = index or (None, None)
        self._store_and_attend(q, kv, kv_score, index_q, index_weights, indexer_kv_score, o_padded)

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _store_and_attend(
        self,
        q: Tensor,
        row: Tensor,
        projected: Tensor,
        index_q: Tensor,
        index_weights: Tensor,
        index_projected: Tensor,
        output: Tensor,
    ) -> None:
        """All that depends on the step. A layer without a part gets None for that part's inputs."""
        steps = get_forward_context().attn_metadata
        step: CacheMetadata | None = steps[self.swa_cache_layer.prefix] if steps else None
        if step is None or not step.common.num_actual_tokens:
            output.zero_()
            return
        kernels, tokens = self.kernels, slice(step.common.num_actual_tokens)
        kernels.begin(step)
        parts, window_cache = (
            (self.nope_head_dim, self.rope_head_dim),
            self.swa_cache_layer.kv_cache,
        )
        latent, rope = row[tokens].split_with_sizes(parts, 1)
        slots = step.common.slot_mapping[tokens]
        # Layers share the lists of slots, so these are filled before the streams part.
        tasks: list[Task] = [lambda: kernels.attention.append(window_cache, latent, rope, slots)]
        extra = None
        if self.compressor is not None:
            rows = kernels.rows(steps[self.prefix], self.compress_ratio)
            compressor = kernels.row_compressor
            tasks.append(
                self._compression(compressor, self.compressor, self.kv_cache, projected, rows)
            )
            extra = self.kv_cache, rows.slots, rows.lengths
        if self.indexer is not None:
            keys = self.indexer.k_cache
            if len({steps[each.prefix].batch[2].data_ptr() for each in (self, keys)}) > 1:
                raise Error("the indexer's slots serve attention too, so both must share pages")
            compress_keys = self._compression(
                kernels.key_compressor,
                self.indexer.compressor,
                keys.kv_cache,
                index_projected,
                rows,
            )

            def select() -> None:
                compress_keys()
                inputs = index_q[tokens], index_weights[tokens], keys.kv_cache
                kernels.indexer.select(*inputs, slots=True, out=rows.slots)

            tasks.append(select)
        self._side_by_side(len(latent), *reversed(tasks))  # The longest keeps this stream.

        window = kernels.window(step)
        q_latent, q_rope = q[tokens].split_with_sizes(parts, 2)
        kernels.attention.sparse(
            q_latent,
            q_rope,
            window_cache,
            window.slots,
            out=output[tokens],
            lengths=window.lengths,
            sinks=self.attn_sink,
            extra=extra,
        )

    def _side_by_side(self, tokens: int, first: Task, *others: Task | None) -> list[Any]:
        """Runs the tasks on vLLM's spare streams, unless the step fills the GPU by itself."""
        start, *done = self.ln_events[: 1 + len(others)]
        streams = self.aux_stream_list and self.aux_stream_list[: len(others)]
        is_small = tokens <= envs.VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD
        result, results = execute_in_parallel(
            first, list(others), start, done, streams or None, enable=is_small
        )
        return [result, *results]

    def _compression(
        self, compressor: Compressor, weights: Any, cache: Tensor, projected: Tensor, rows: Lists
    ) -> Task:
        state, places = weights.state_cache, self.kernels.places
        return functools.partial(
            compressor.compress,
            cache,
            state.kv_cache,
            *projected[: len(places)].chunk(2, 1),
            position_bias=weights.ape,
            positions=places,
            window=self.kernels.window(get_forward_context().attn_metadata[state.prefix]).slots,
            new_slots=rows.new_slots,
            norm_epsilon=weights.rms_norm_eps,
            norm_weight=weights.norm.weight,
            **self._rotation(),
        )

    def _rotation(self) -> dict[str, Any]:
        return {
            "inverse_frequencies": self.inverse_frequencies,
            "rotary_scale": self.rotary_emb.mscale,
        }


def _refuse_options(vllm_config: VllmConfig) -> None:
    drafts, scheduler = vllm_config.speculative_config, vllm_config.scheduler_config
    refuse_options(
        vllm_config,
        {
            "DSpark drafts": drafts is not None and drafts.use_dspark(),
            "micro-batches": vllm_config.parallel_config.num_ubatches > 1,
            "disable_hybrid_kv_cache_manager": scheduler.disable_hybrid_kv_cache_manager,
            "indexer_sparse_logits": vllm_config.attention_config.indexer_sparse_logits,
        },
    )
