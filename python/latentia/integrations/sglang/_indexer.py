"""Scores and selects a sparse model's keys. SGLang still projects, quantises and stores them."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    eager_on_graph,
    is_in_breakable_cuda_graph,
)
from sglang.srt.model_executor.runner_utils.forward_batch import get_forward_batch
from sglang.srt.runtime_context import attention_backends, get_exec
from torch import Tensor

from latentia._core import Error
from latentia._ops.config import Config, IndexerConfig
from latentia._ops.indexer import Indexer
from latentia.integrations.sglang._config import mla_layers
from latentia.integrations.sglang._step import Planner


class Selector(Indexer):
    def __init__(self, config: IndexerConfig, device: str) -> None:
        super().__init__(config, device)
        self.planner = Planner(self)


def take_over_indexers(runner: Any, config: Config) -> Selector | None:
    """Makes the model's layers select through their back end. A dense model gives None."""
    layers = [layer for layer in mla_layers(runner) if getattr(layer, "use_dsa", False)]
    if not layers:
        return None
    # A layer without an indexer reuses an earlier layer's selection.
    layers = [layer for layer in layers if layer.indexer is not None]
    if found := dict.fromkeys(part for layer in layers for part in _refused_parts(layer, runner)):
        raise Error(f"Latentia's indexer does not support {', '.join(found)}")
    for layer in layers:
        layer.run_mla_indexer = functools.partial(_run_indexer, layer.indexer)
    model = runner.model_config.hf_text_config
    indexer_config = IndexerConfig(
        heads=model.index_n_heads,
        top_k=model.index_topk,
        dim=model.index_head_dim,
        dtype=config.dtype,
        cache_format="fp8",
        page_size=config.page_size,
        max_batch=config.max_batch,
        max_tokens=config.max_tokens,
        max_context=config.max_context,
    )
    return Selector(indexer_config, runner.device)


def _refused_parts(layer: Any, runner: Any) -> Iterator[str]:
    indexer = layer.indexer
    if type(indexer).__name__ != "Indexer":
        yield type(indexer).__name__
        return
    prefill_backend, decode_backend = attention_backends()
    parts = {
        f"{type(layer).__name__}'s own indexer call": (
            not type(layer).run_mla_indexer.__qualname__.startswith("DeepseekMLAForwardMixin.")
        ),
        "index_init_tokens": indexer.num_init_tokens,
        "index_local_tokens": indexer.num_local_tokens,
        "a gate over the indexer's heads": indexer.linear_gate is not None,
        "FP4 keys": indexer.fp4_index_k,
        "--enable-lora": getattr(runner, "lora_manager", None) is not None,
        "--enable-return-indexer-topk": get_exec().features.enable_return_indexer_topk,
        "different back ends for prefill and decode": prefill_backend != decode_backend,
        "pages of another size than the cache's": (
            runner.token_to_kv_pool.index_page_size != runner.page_size
        ),
    }
    yield from (name for name, present in parts.items() if present)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_indexer(
    indexer: Any,
    hidden_states: Tensor,
    q_lora: Tensor,
    positions: Tensor,
    forward_batch: Any,
    *,
    return_indices: bool = True,
) -> Tensor | None:
    """Stores the step's keys, and gives the slots that each token attends to."""
    picked = None
    if return_indices:
        picked = positions.new_empty(len(q_lora), indexer.index_topk, dtype=torch.int32)
    if is_in_breakable_cuda_graph() and forward_batch.forward_mode.is_extend_without_speculative():
        _select_between_graphs(indexer, hidden_states, q_lora, positions, picked)
    else:
        _select(indexer, hidden_states, q_lora, positions, picked, forward_batch)
    return picked


@eager_on_graph  # type: ignore[untyped-decorator]
def _select_between_graphs(*arguments: Any) -> None:
    """A prompt's graph is replayed for batches of any shape, so the selection stays outside."""
    _select(*arguments, batch=get_forward_batch())  # type: ignore[misc]


def _select(
    indexer: Any,
    hidden: Tensor,
    q_lora: Tensor,
    positions: Tensor,
    picked: Tensor | None,
    batch: Any,
) -> None:
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant

    backend = get_attn_backend().resolve(batch.forward_mode)
    tokens = (
        0 if batch.forward_mode.is_idle() and not _capturing() else backend.forward_metadata.tokens
    )
    if picked is not None and tokens < len(picked):
        picked[tokens:] = -1
    if not tokens:
        return

    layer_id = indexer.layer_id
    if indexer.use_dsa_indexer_fusion:
        q, weights = indexer._fused_q_prepare_and_store(
            hidden, q_lora, positions, batch, layer_id, act_quant,
            num_tokens=tokens, enable_dual_stream=_capturing(),
        )  # fmt: skip
    else:
        hidden = hidden[:tokens]
        q, k, _ = indexer._get_q_k_bf16(q_lora[:tokens], hidden, positions[:tokens], False, batch)
        slots = batch.out_cache_loc[:tokens]
        indexer._store_index_k_cache(batch, layer_id, k, act_quant=act_quant, out_cache_loc=slots)
        q, q_scale = indexer._quantize_query(q, act_quant)
        weights = indexer._get_logits_head_gate(hidden, q_scale)
    if picked is None:
        return

    selector: Selector = backend.indexer
    keys = backend.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=layer_id)
    keys = keys.view(len(keys), selector.config.page_size, -1)
    selector.planner.plan(backend.forward_metadata)
    selector.select(q, weights.view(tokens, -1), keys, slots=True, out=picked[:tokens])


def _capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
