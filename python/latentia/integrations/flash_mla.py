"""FlashMLA's dense decoding interface, with its shapes and conventions, on Latentia's kernels."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from latentia._attention import Attention
from latentia._config import Config
from latentia._core import Error

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

# This interface has no object that outlives a step, so the workspaces are kept here, for each shape
# and stream. None is ever dropped, since a CUDA graph may point into it.
_attentions: dict[tuple[Any, ...], dict[int, Attention]] = {}


class FlashMLASchedMeta:
    """Holds nothing: each call plans on the device, so this never goes stale."""


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int = 1,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[FlashMLASchedMeta, None]:
    """Takes the older interface's sizes, or none: `flash_mla_with_kvcache` sees them itself."""
    _refuse(is_fp8_kvcache=is_fp8_kvcache or None, topk=topk)
    if num_heads_k != 1:
        raise Error(f"num_heads_k is {num_heads_k}; it must be 1")
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`q` [B, Sq, H, 576] and `k_cache` [pages, page_size, 1, 576] give `out` and `lse`.

    Those are [B, Sq, H, 512] and [B, H, Sq]. A row without keys has an LSE of +inf. The scale
    defaults to 576 ** -0.5.
    """
    _refuse(
        is_fp8_kvcache=is_fp8_kvcache or None,
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
    )
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta) or num_splits is not None:
        raise Error("tile_scheduler_metadata and num_splits must be what get_mla_metadata returned")
    if q.dim() != 4:
        raise Error(f"q is {list(q.shape)}; it must be [B, Sq, H, head_dim]")
    if k_cache.dim() != 4 or k_cache.shape[2] != 1:
        raise Error(f"k_cache is {list(k_cache.shape)}; it must be [pages, page_size, 1, head_dim]")
    if block_table is None or cache_seqlens is None:
        raise Error("dense attention needs both block_table and cache_seqlens")

    batch, q_len, heads, head_dim = q.shape
    page_size = k_cache.shape[1]
    attention = _attention_for(
        q.device,
        heads=heads,
        softmax_scale=head_dim**-0.5 if softmax_scale is None else softmax_scale,
        latent_dim=head_dim_v,
        rope_dim=head_dim - head_dim_v,
        dtype=q.dtype,
        page_size=page_size,
        max_batch=_round_limit(batch, 256),
        max_tokens=_round_limit(batch * q_len, 1024),
        max_context=_round_limit(block_table.shape[-1] * page_size, 1 << 18),
    )
    q_indptr = (
        torch.arange(0, batch * q_len + 1, q_len, dtype=torch.int32, device=q.device)
        if q_len
        else q.new_zeros(batch + 1, dtype=torch.int32)
    )
    attention.plan(q_indptr, cache_seqlens, block_table, max(q_len, 1), causal)
    q_latent, q_rope = q.flatten(0, 1).tensor_split((head_dim_v,), 2)
    out, lse = attention.decode(q_latent, q_rope, k_cache.squeeze(2))
    lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)
    return out.unflatten(0, (batch, q_len)), lse.view(batch, q_len, heads).mT.contiguous()


def flash_mla_sparse_fwd(*args: Any, **kwargs: Any) -> NoReturn:
    """Always raises. It is here so that the usual import line works."""
    raise Error("flash_mla_sparse_fwd is not supported: Latentia has no sparse kernel")


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise Error(f"{name} is not supported: only dense attention on a 16-bit cache is")


def _round_limit(needed: int, least: int) -> int:
    """A power of two, so that many shapes share a workspace."""
    return max(least, 1 << (needed - 1).bit_length())


def _attention_for(device: torch.device, **fields: Any) -> Attention:
    by_stream = _attentions.setdefault((device, *fields.values()), {})
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    if stream in by_stream:
        return by_stream[stream]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # Building one synchronises. PyTorch captures on a stream of its own, after the warm-up's.
        if not by_stream:
            raise Error("call flash_mla_with_kvcache once with these shapes before capturing it")
        return next(reversed(by_stream.values()))
    return by_stream.setdefault(stream, Attention(Config(**fields), device))
