"""SGLang's attention back end on `Attention`. SGLang's own kernels write the cache."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.runtime_context import get_memory, get_spec
from torch import Tensor
from typing_extensions import override

from latentia._core import Error
from latentia._ops.attention import Attention
from latentia.integrations.sglang._config import attention_config
from latentia.integrations.sglang._indexer import take_over_indexers
from latentia.integrations.sglang._step import Planner, Step, indptr


class LatentiaBackend(AttentionBackend):
    needs_cpu_seq_lens = False
    extend_dummy_seqs_capped_by_req_pool = True
    forward_metadata: Step

    def __init__(self, runner: Any) -> None:
        super().__init__()
        config = attention_config(runner)
        self.attention = Attention(config, runner.device)
        if self.attention.prefill_kernel is None:
            raise Error(f"no prefill kernel serves this model:\n{self.attention.explain()}")
        self.indexer = take_over_indexers(runner, config)
        self.drafted = 0
        shares_pages = not get_memory().disable_radix_cache
        self._planner = Planner(self.attention, shared_prefixes=shares_pages)
        self._is_draft = runner.is_draft_worker
        self._verify_mask = None
        # SGLang casts an MLA row to FP8 as it is, whatever scales the checkpoint has.
        unit = torch.ones(1, dtype=torch.float32, device=self.attention.device)
        self._cache_scale = unit if config.cache_format == "fp8" else None

        # SGLang reads these from every back end.
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.runner_ids = runner.runner_ids
        self.max_kv_len = runner.req_to_token_pool.row_width
        self.data_type = self.kv_cache_dtype = runner.kv_cache_dtype

    @override
    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        slots, page_size = self.req_to_token_pool.req_to_token, self.attention.config.page_size
        self.forward_metadata = Step.of(forward_batch, slots, page_size, self.drafted)

    @override
    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        # Chains need no mask. Without this small one, SGLang would fill one over all the keys.
        self._verify_mask = maybe_create_verify_mask(
            is_draft_runner=self._is_draft,
            skip_prefill=False,
            max_bs=max_bs,
            max_kv_len=self.max_kv_len,
            num_draft_tokens=get_spec().speculative_num_draft_tokens,
            device=self.attention.device,
            is_read=False,
        )

    @property
    def verify_mask(self) -> Any:
        return self._verify_mask

    @override
    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """A chain's step does not depend on what was drafted."""

    @override
    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    @override
    def get_indexer_metadata(self, layer_id: int, forward_batch: Any) -> Step:
        return self.forward_metadata

    @override
    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **options: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        config = self.attention.config
        if layer.head_dim == config.latent_dim + config.rope_dim:
            out: Tensor = self.forward_decode(
                q, k, v, layer, forward_batch, save_kv_cache, **options
            )
            return out
        _refuse(options)
        return self._attend_expanded(q, k, v, forward_batch)

    @override
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward_decode(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        topk_indices: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """The absorbed form, for any number of queries in a request."""
        _refuse(options)
        config = self.attention.config
        if k is not None and save_kv_cache:
            if k_rope is None:
                k, k_rope = k.split([config.latent_dim, config.rope_dim], -1)
            slots = KVWriteLoc.for_batch(forward_batch)
            self.kv_layers.layer(layer.layer_id).store_mla(layer, slots, k, k_rope)

        if q_rope is None:
            q, q_rope = q.view(len(q), config.heads, -1).split(
                [config.latent_dim, config.rope_dim], -1
            )
        rows = self.kv_layers.read(layer.layer_id).key()
        pages = len(rows) // config.page_size
        cache = rows[: pages * config.page_size].view(pages, config.page_size, -1)
        if topk_indices is None:
            if self.indexer is not None:
                raise Error(f"layer {layer.layer_id} of a sparse model came without its top-k keys")
            self._planner.plan(self.forward_metadata)
            out, _ = self.attention.decode(q, q_rope, cache, self._cache_scale)
        else:
            lengths = self.forward_metadata.seen_keys(self.attention, len(q))
            out, _ = self.attention.sparse(
                q, q_rope, cache, topk_indices[: len(q)], self._cache_scale, lengths=lengths
            )
        return out.flatten(1)

    def _attend_expanded(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        config, step = self.attention.config, self.forward_metadata
        on_prefix = bool(batch.attn_attend_prefix_cache)
        if on_prefix:
            kv_indptr = batch.prefix_chunk_cu_seq_lens[batch.prefix_chunk_idx]
        elif batch.mha_one_shot:  # The keys are each request's cached ones, then its new ones.
            kv_indptr = indptr(step.kv_lens)
        else:
            kv_indptr = step.q_indptr
        # Each head's key ends in a copy of the same rotary part.
        k_nope, k_rope = k[..., : config.nope_dim], k[:, 0, config.nope_dim :]
        q = q.view(len(q), config.heads, -1)
        out, lse = self.attention.prefill(
            q, k_nope, k_rope, v, step.q_indptr, kv_indptr, causal=not on_prefix
        )
        return (out, lse) if batch.mha_return_lse else out


def _refuse(options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise Error(f"the model passed {', '.join(given)}, which Latentia does not support")
