"""FlashMLA's interface, with its shapes and conventions, on Latentia's kernels."""

from typing import Any

import torch
from torch import Tensor

from latentia._core import Error
from latentia._ops.attention import Attention
from latentia._ops.config import Config

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

# This interface has no object that outlives a step, so the workspaces are kept here, for each shape
# and stream. None is ever dropped, since a CUDA graph may point into it.
_attentions: dict[tuple[Any, ...], dict[int, Attention]] = {}

# The LSE of logits times this, over this, is their maximum, to within ln(top_k) / 65,536.
_SHARPNESS = 2.0**16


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
    if num_heads_k != 1:
        raise Error(f"num_heads_k is {num_heads_k}; it must be 1")
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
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
    defaults to 576 ** -0.5. With `is_fp8_kvcache` the cache has rows of 656 bytes. With `indices`
    [B, Sq, top_k], each token attends to those slots, and the table and lengths are not needed.
    """
    _refuse(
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
    batch, q_len, heads, head_dim = q.shape
    tokens, cache = q.flatten(0, 1), k_cache.squeeze(2)
    cache = cache.view(torch.uint8) if cache.dtype == torch.int8 else cache
    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
    fields = _fields(tokens, cache, head_dim_v, scale) | {
        "cache_format": "fp8_block" if is_fp8_kvcache else "native"
    }
    q_latent, q_rope = tokens.tensor_split((head_dim_v,), 2)
    if indices is not None:
        if causal:
            raise Error("causal is True; with indices it must be False")
        if indices.dim() != 3 or indices.shape[:2] != (batch, q_len):
            raise Error(f"indices is {list(indices.shape)}; it must be [{batch}, {q_len}, top_k]")
        attention = _attention_for(q.device, **fields)
        out, lse = attention.sparse(q_latent, q_rope, cache, indices.flatten(0, 1))
    elif block_table is None or cache_seqlens is None:
        raise Error("dense attention needs both block_table and cache_seqlens")
    else:
        attention = _attention_for(
            q.device,
            **fields,
            max_batch=_round_limit(batch, 256),
            max_context=_round_limit(block_table.shape[-1] * cache.shape[1], 1 << 18),
        )
        q_indptr = (
            torch.arange(0, batch * q_len + 1, q_len, dtype=torch.int32, device=q.device)
            if q_len
            else q.new_zeros(batch + 1, dtype=torch.int32)
        )
        attention.plan(q_indptr, cache_seqlens, block_table, max(q_len, 1), causal)
        out, lse = attention.decode(q_latent, q_rope, cache)
    lse = _mark_empty(lse).view(batch, q_len, heads)
    return out.unflatten(0, (batch, q_len)), lse.mT.contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`q` [T, H, 576], `kv` [S, 1, 576] and `indices` [T, 1, top_k] give three results.

    Those are `out` [T, H, 512], `max_logits` [T, H] and `lse` [T, H]. An index below 0 or past S is
    skipped. The kernels do not return the largest logit, so it takes a second pass.
    """
    _refuse(attn_sink=attn_sink, topk_length=topk_length)
    if q.dim() != 3:
        raise Error(f"q is {list(q.shape)}; it must be [T, H, head_dim]")
    if kv.dim() != 3 or kv.shape[1] != 1:
        raise Error(f"kv is {list(kv.shape)}; it must be [S, 1, head_dim]")
    if indices.dim() != 3 or indices.shape[1] != 1:
        raise Error(f"indices is {list(indices.shape)}; it must be [T, 1, top_k]")
    sharp, plain = (
        _attention_for(q.device, **_fields(q, kv, d_v, scale))
        for scale in (sm_scale * _SHARPNESS, sm_scale)
    )
    q_latent, q_rope = q.tensor_split((d_v,), 2)
    out, max_logits = sharp.sparse(q_latent, q_rope, kv, indices[:, 0])
    _, lse = plain.sparse(q_latent, q_rope, kv, indices[:, 0], out=out)
    return out, max_logits.div_(_SHARPNESS), _mark_empty(lse)


def _mark_empty(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise Error(f"{name} is not supported; it must be None")


def _fields(q: Tensor, cache: Tensor, latent_dim: int, softmax_scale: float) -> dict[str, Any]:
    tokens, heads, head_dim = q.shape
    return {
        "heads": heads,
        "softmax_scale": softmax_scale,
        "latent_dim": latent_dim,
        "rope_dim": head_dim - latent_dim,
        "dtype": q.dtype,
        "page_size": cache.shape[1],
        "max_tokens": _round_limit(tokens, 1024),
    }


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
            raise Error("call this function once with these shapes before capturing it")
        return next(reversed(by_stream.values()))
    return by_stream.setdefault(stream, Attention(Config(**fields), device))
