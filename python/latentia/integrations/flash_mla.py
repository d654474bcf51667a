"""FlashMLA's interface, with its shapes and conventions, on Latentia's kernels."""

from typing import Any

import torch
from torch import Tensor

from latentia._core import Error
from latentia.integrations._flash_mla_state import Memo, round_limit, shared_attention

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]

# DeepSeek-V4's rows of 512 values, which are both key and value.
_V4_FIELDS = {"latent_dim": 448, "rope_dim": 64, "rope_in_value": True}
_V4_WIDTH = 512
_V4_BYTES = 584
# FlashMLA tells its FP8 formats apart by the head size and a row's bytes. These need Blackwell.
_UNSUPPORTED_ROWS = {
    (512, 528): "DeepSeek-V4.1's FP8",
    (512, 288): "DeepSeek-V4.1's FP4",
    (576, 352): "NVFP4",
}


class FlashMLASchedMeta:
    """Stands for one step. The first call with it plans, and the later ones use that plan.

    Take a new one when the lengths or the block table change.
    """

    def __init__(self) -> None:
        self._token_lengths: tuple[Memo[Tensor], Memo[Tensor]] = Memo(), Memo()


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int = 1,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    *args: object,
    **kwargs: object,
) -> tuple[FlashMLASchedMeta, None]:
    """Takes any older interface's sizes, or none: `flash_mla_with_kvcache` sees them itself."""
    return FlashMLASchedMeta(), None


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """Two tensors of FlashMLA's widths, which stand for one step. Their values are never read."""
    return cache_seqlens.new_empty(1, 8), cache_seqlens.new_empty(len(cache_seqlens) + 1)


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
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`q` [B, Sq, H, 576] and `k_cache` [pages, page_size, KV heads, 576] give `out` and `lse`.

    Those are [B, Sq, H, 512] and [B, H, Sq]. A row without keys has an LSE of +inf. The scale
    defaults to 576 ** -0.5. With `is_fp8_kvcache` the cache has rows of 656 bytes, or for a head
    size of 512, DeepSeek-V4's 584.

    With `indices` [B, Sq, top_k], each token attends to those slots, and the table and lengths are
    not needed. `attn_sink` [H], `topk_length` [B] and the `extra_` arguments need `indices`.
    """
    step = tile_scheduler_metadata
    if not isinstance(step, FlashMLASchedMeta) or num_splits is not None:
        raise Error("tile_scheduler_metadata and num_splits must be what get_mla_metadata returned")
    _require_paged(q, k_cache)
    fields = _fields(q, k_cache, head_dim_v, softmax_scale)
    fields["batch_invariant"] = bool(enable_batch_invariant)
    if is_fp8_kvcache:
        fields["cache_format"] = _fp8_format(q.shape[3], k_cache.shape[3])
    if indices is None:
        _refuse(
            "indices",
            attn_sink=attn_sink,
            extra_k_cache=extra_k_cache,
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            topk_length=topk_length,
            extra_topk_length=extra_topk_length,
        )
        if fields["cache_format"] == "fp8_v4":
            raise Error(f"k_cache has DeepSeek-V4's rows of {_V4_BYTES} bytes, which need indices")
        return _dense(q, k_cache, block_table, cache_seqlens, step, causal, fields, out)

    if causal:
        raise Error("causal is True; with indices it must be False")
    first, second = step._token_lengths
    cache = _only_head("k_cache", k_cache)
    slots = _by_token("indices", indices, q)
    lengths = _token_lengths("topk_length", topk_length, q, first)
    extra = None
    if extra_k_cache is None:
        _refuse(
            "extra_k_cache",
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            extra_topk_length=extra_topk_length,
        )
    elif extra_indices_in_kvcache is None:
        raise Error("extra_k_cache was given; it needs extra_indices_in_kvcache")
    else:
        extra = (
            _only_head("extra_k_cache", extra_k_cache),
            _by_token("extra_indices_in_kvcache", extra_indices_in_kvcache, q),
            _token_lengths("extra_topk_length", extra_topk_length, q, second),
        )
    options = {"lengths": lengths, "sinks": attn_sink, "extra": extra}
    rows, lse = _sparse(q.flatten(0, 1), cache, slots, fields, out=_rows_of(out, q), **options)
    return _results(q, out, rows, lse)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense attention of float8_e4m3fn `q` and `k_cache`, with a bfloat16 output.

    A real value is the stored one times `descale_q` or `descale_k`, each one float32.
    """
    if not isinstance(tile_scheduler_metadata, Tensor) or not isinstance(num_splits, Tensor):
        raise Error(
            "tile_scheduler_metadata and num_splits must be from get_mla_metadata_dense_fp8"
        )
    _require_paged(q, k_cache)
    if q.dtype != torch.float8_e4m3fn:
        raise Error(f"q has dtype {q.dtype}; it must be torch.float8_e4m3fn")
    for name, descale in ("descale_q", descale_q), ("descale_k", descale_k):
        if descale is not None and (descale.numel(), descale.dtype) != (1, torch.float32):
            raise Error(f"{name} is {descale.dtype} {list(descale.shape)}; it must be one float32")
    q = q.bfloat16()
    fields = _fields(q, k_cache, head_dim_v, softmax_scale) | {"cache_format": "fp8"}
    step = q, k_cache, block_table, cache_seqlens, tile_scheduler_metadata, causal, fields
    if descale_q is None:
        return _dense(*step, scale=descale_k)
    # Scaled queries would be rounded, so their scale joins the cache's and then leaves the output.
    out, lse = _dense(*step, scale=descale_q if descale_k is None else descale_q * descale_k)
    return out.div_(descale_q.reshape(1)), lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`q` [T, H, 576], `kv` [S, 1, 576] and `indices` [T, 1, top_k] give three results.

    Those are `out` [T, H, 512], `max_logits` [T, H] and `lse` [T, H]. An index below 0 or past S is
    skipped. The head size may also be 512. `attn_sink` is [H], and `topk_length` is [T].
    """
    if q.dim() != 3:
        raise Error(f"q is {list(q.shape)}; it must be [T, H, head_dim]")
    if kv.dim() != 3 or kv.shape[1] != 1:
        raise Error(f"kv is {list(kv.shape)}; it must be [S, 1, head_dim]")
    if indices.dim() != 3 or indices.shape[1] != 1:
        raise Error(f"indices is {list(indices.shape)}; it must be [T, 1, top_k]")
    fields = _fields(q[None], kv[:, None], d_v, sm_scale)
    max_logits = q.new_empty(q.shape[:2], dtype=torch.float32)
    options = {"lengths": topk_length, "sinks": attn_sink, "max_logits": max_logits}
    out, lse = _sparse(q, kv, indices[:, 0], fields, out=out, **options)
    return out, max_logits, lse


def _dense(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    step: object,
    causal: bool,
    fields: dict[str, Any],
    out: Tensor | None = None,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if block_table is None or cache_seqlens is None:
        raise Error("dense attention needs both block_table and cache_seqlens")
    batch, q_len, heads, _ = q.shape
    if cache_seqlens.shape != (batch,):
        raise Error(f"cache_seqlens is {list(cache_seqlens.shape)}; it must be [{batch}]")
    if block_table.dim() != 2:
        raise Error(f"block_table is {list(block_table.shape)}; it must be [{batch}, W]")
    shared = shared_attention(
        q.device,
        **fields,
        max_batch=round_limit(batch, 256),
        max_context=round_limit(block_table.shape[-1] * k_cache.shape[1], 1 << 18),
    )
    shared.plan(step, q_len, cache_seqlens, block_table, bool(causal))
    if scale is None and fields["cache_format"] == "fp8":
        scale = shared.unit_scale

    width, group = fields["latent_dim"], fields["heads"]
    tokens, rows = q.flatten(0, 1), _rows_of(out, q)
    if group == heads:
        cache = _as_bytes(k_cache.squeeze(2))
        q_latent, q_rope = tokens.tensor_split((width,), 2)
        results = shared.attention.decode(q_latent, q_rope, cache, scale, rows)
        return _results(q, out, *results)

    rows = tokens.new_empty(len(tokens), heads, width) if rows is None else rows
    lse = tokens.new_empty(len(tokens), heads, dtype=torch.float32)
    # Each KV head serves a group of neighbouring query heads.
    for head, cache in enumerate(_as_bytes(k_cache).unbind(2)):
        own = slice(head * group, (head + 1) * group)
        queries = tokens[:, own, :width], tokens[:, own, width:]
        shared.attention.decode(*queries, cache, scale, rows[:, own], lse[:, own])
    return _results(q, out, rows, lse)


def _sparse(
    q: Tensor, cache: Tensor, indices: Tensor, fields: dict[str, Any], **options: Any
) -> tuple[Tensor, Tensor]:
    if (fields["latent_dim"], fields["rope_dim"]) == (_V4_WIDTH, 0):
        fields = fields | _V4_FIELDS
    q_latent, q_rope = q.tensor_split((fields["latent_dim"],), 2)
    attention = shared_attention(q.device, **fields).attention
    return attention.sparse(q_latent, q_rope, cache, indices, **options)


def _require_paged(q: Tensor, k_cache: Tensor) -> None:
    if q.dim() != 4:
        raise Error(f"q is {list(q.shape)}; it must be [B, Sq, H, head_dim]")
    if k_cache.dim() != 4 or k_cache.shape[2] == 0 or q.shape[2] % k_cache.shape[2]:
        raise Error(
            f"k_cache is {list(k_cache.shape)}; it must be [pages, page_size, KV heads, head_dim],"
            f" with KV heads that divide the {q.shape[2]} of q"
        )


def _fields(q: Tensor, k_cache: Tensor, value_dim: int, scale: float | None) -> dict[str, Any]:
    batch, q_len, heads, head_dim = q.shape
    return {
        "heads": heads // k_cache.shape[2],
        "softmax_scale": head_dim**-0.5 if scale is None else scale,
        "latent_dim": value_dim,
        "rope_dim": head_dim - value_dim,
        "dtype": q.dtype,
        "cache_format": "native",
        "page_size": k_cache.shape[1],
        "max_tokens": round_limit(batch * q_len, 1024),
    }


def _fp8_format(head_dim: int, row_bytes: int) -> str:
    if name := _UNSUPPORTED_ROWS.get((head_dim, row_bytes)):
        raise Error(
            f"k_cache has rows of {row_bytes} bytes, which is {name} format and is not supported;"
            f" they must have 656 at a head size of 576, or {_V4_BYTES} at {_V4_WIDTH}"
        )
    return "fp8_v4" if head_dim == _V4_WIDTH else "fp8_block"


def _refuse(missing: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise Error(f"{name} was given without {missing}; it must then be None")


def _as_bytes(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.dtype == torch.int8 else cache


def _only_head(name: str, cache: Tensor) -> Tensor:
    if cache.dim() != 4 or cache.shape[2] != 1:
        raise Error(
            f"{name} is {list(cache.shape)}; with indices it must be [pages, page_size, 1, row]"
        )
    return _as_bytes(cache[:, :, 0])


def _by_token(name: str, indices: Tensor, q: Tensor) -> Tensor:
    if indices.dim() != 3 or indices.shape[:2] != q.shape[:2]:
        raise Error(f"{name} is {list(indices.shape)}; it must be [{len(q)}, {q.shape[1]}, top_k]")
    return indices.flatten(0, 1)


def _token_lengths(
    name: str, lengths: Tensor | None, q: Tensor, memo: Memo[Tensor]
) -> Tensor | None:
    """FlashMLA has a length for each request, where `sparse` takes one for each token."""
    batch, q_len = q.shape[:2]
    if lengths is not None and lengths.shape != (batch,):
        raise Error(f"{name} is {list(lengths.shape)}; it must be [{batch}]")
    if lengths is None or q_len == 1:
        return lengths
    return memo.get(
        q_len, (lengths,), lambda: lengths[:, None].expand(-1, q_len).contiguous().flatten()
    )


def _rows_of(out: Tensor | None, q: Tensor) -> Tensor | None:
    """The caller's output as [T, H, width], over the same memory."""
    if out is None:
        return None
    if out.dim() != 4 or out.shape[:3] != q.shape[:3]:
        raise Error(f"out is {list(out.shape)}; it must be {list(q.shape[:3])} by head_dim_v")
    rows = out.flatten(0, 1)
    if rows.data_ptr() != out.data_ptr():
        raise Error(f"out has strides {list(out.stride())}; its tokens must be evenly spaced")
    return rows


def _results(q: Tensor, out: Tensor | None, rows: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    step = q.shape[:2]
    return rows.unflatten(0, step) if out is None else out, lse.unflatten(0, step).mT
