"""FlashMLA and FlashAttention-3, as vLLM 0.36 ships them for Hopper.

Only the kernels' own modules are imported. Work that they need and Latentia does not is left out of
their time: padding heads, quantising queries, and copying the rotary key to every head.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from latentia._tools.bench.peers.peer import Peer, PeerCall
from latentia._tools.bench.workloads.base import Workload
from latentia._tools.bench.workloads.decode import DecodeWorkload
from latentia._tools.bench.workloads.prefill import PrefillWorkload, expanded_keys
from latentia._tools.bench.workloads.sparse import SparseWorkload
from latentia._tools.bench.workloads.v4 import V4Workload

_FLASHMLA, _FA3 = "FlashMLA", "FlashAttention-3"
_FLASHMLA_PAGE = 64
_FLASHMLA_HEAD_TILE = 64
_VALUE_DIM = 512
# 0 lets FlashAttention-3 choose. Each of the others is faster on some shapes.
_DECODE_SPLITS, _PREFILL_SPLITS = (0, 32), (0, 1)
# With e4m3 queries, each logit of these inputs is off by about 0.1.
_FP8_QUERY_TOLERANCE = 0.3


def peers(workload: Workload) -> Iterator[Peer]:
    cache = workload.case.cache
    if isinstance(workload, PrefillWorkload):
        for splits in _PREFILL_SPLITS:
            yield Peer(_FA3, partial(_fa3_prefill, workload, splits))
    elif isinstance(workload, SparseWorkload | V4Workload):
        if cache in ("fp8_block", "fp8_v4"):
            yield Peer(_FLASHMLA, partial(_flashmla_sparse_fp8, workload))
        elif cache == "native":
            yield Peer(_FLASHMLA, partial(_flashmla_sparse, workload))
            if isinstance(workload, SparseWorkload):
                yield Peer(_FA3, partial(_fa3_sparse, workload))
    elif isinstance(workload, DecodeWorkload):
        if cache == "native":
            for splits in _DECODE_SPLITS:
                yield Peer(_FA3, partial(_fa3_decode, workload, splits))
        if workload.case.page == _FLASHMLA_PAGE and cache == "native":
            yield Peer(_FLASHMLA, partial(_flashmla_decode, workload))
        if workload.case.page == _FLASHMLA_PAGE and cache == "fp8":
            yield Peer(_FLASHMLA, partial(_flashmla_decode_fp8, workload), _FP8_QUERY_TOLERANCE)


def _flashmla() -> Any:
    return importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")


def _fa3() -> Any:
    return importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")


def _output(
    function: Callable[..., Sequence[Tensor]], *arguments: object, **options: object
) -> PeerCall:
    """All these kernels return their output first, and then the LSE."""
    return lambda: function(*arguments, **options)[0]


def _by_request(workload: Workload, tensor: Tensor) -> Tensor:
    return torch.unflatten(tensor, 0, (workload.case.batch, workload.case.q_len))


def _flashmla_decode(workload: DecodeWorkload) -> list[PeerCall]:
    flashmla, table = _flashmla(), workload.block_table.clamp(min=0)
    plan, _ = flashmla.get_mla_metadata()  # The first call fills it in.
    options = {"softmax_scale": workload.config.softmax_scale, "causal": workload.case.causal}
    return [
        _output(
            flashmla.flash_mla_with_kvcache,
            _by_request(workload, q),
            cache[:, :, None],
            table,
            workload.kv_lens,
            _VALUE_DIM,
            plan,
            **options,
        )
        for q, cache in zip(workload.q, workload.cache, strict=True)
    ]


def _flashmla_decode_fp8(workload: DecodeWorkload) -> list[PeerCall]:
    importlib.import_module("vllm._flashmla_extension_C")
    assert workload.scale is not None
    case, operators = workload.case, torch.ops._flashmla_extension_C
    plan = operators.get_mla_decoding_metadata_dense_fp8(
        workload.kv_lens, case.q_len * case.heads, 1
    )
    key_scale = workload.scale.reshape(1)
    shared = (
        _VALUE_DIM,
        workload.kv_lens,
        workload.block_table.clamp(min=0),
        workload.config.softmax_scale,
        case.causal,
        *plan,
        torch.ones_like(key_scale),
        key_scale,
    )
    queries, caches = workload.q.to(torch.float8_e4m3fn), workload.cache.view(torch.float8_e4m3fn)
    return [
        _output(operators.fwd_kvcache_mla_fp8, _by_request(workload, q), cache[:, :, None], *shared)
        for q, cache in zip(queries, caches, strict=True)
    ]


def _flashmla_sparse(workload: SparseWorkload | V4Workload) -> list[PeerCall]:
    slots = workload.indices.view(workload.tokens, 1, -1)
    sinks = {"attn_sink": workload.sinks} if isinstance(workload, V4Workload) else {}
    attend, scale = _flashmla().flash_mla_sparse_fwd, workload.config.softmax_scale
    return [
        _output(attend, q, cache.flatten(0, 1)[:, None], slots, scale, **sinks)
        for q, cache in zip(workload.q, workload.cache, strict=True)
    ]


def _flashmla_sparse_fp8(workload: SparseWorkload | V4Workload) -> list[PeerCall]:
    flashmla, case = _flashmla(), workload.case
    padding = -case.heads % _FLASHMLA_HEAD_TILE
    queries = pad(workload.q, (0, 0, 0, padding))
    plan, _ = flashmla.get_mla_metadata()
    options = {
        "softmax_scale": workload.config.softmax_scale,
        "is_fp8_kvcache": True,
        "indices": workload.indices.view(case.batch, case.q_len, -1),
    }
    extra_caches = None
    if isinstance(workload, V4Workload):
        options["attn_sink"] = pad(workload.sinks, (0, padding))
        if (extra_caches := workload.extra_cache) is not None:
            options["extra_indices_in_kvcache"] = _by_request(workload, workload.extra_indices)

    def call(i: int) -> Tensor:
        q, cache = _by_request(workload, queries[i]), workload.cache[i, :, :, None]
        extra = None if extra_caches is None else extra_caches[i, :, :, None]
        out: Tensor = flashmla.flash_mla_with_kvcache(
            q, cache, None, None, _VALUE_DIM, plan, extra_k_cache=extra, **options
        )[0]
        return out[:, :, : case.heads]

    return [partial(call, i) for i in range(len(queries))]


def _fa3_paged(
    workload: DecodeWorkload, caches: Tensor, table: Tensor, kv_lens: Tensor, splits: int
) -> list[PeerCall]:
    """The table's rows share the query tokens equally."""
    fa3, case, config = _fa3(), workload.case, workload.config
    batch, longest = len(table), int(kv_lens.max())
    q_len, table = workload.tokens // batch, table.clamp(min=0)
    q_indptr = torch.arange(0, workload.tokens + 1, q_len, dtype=torch.int32, device=table.device)
    shared = {"cu_seqlens_q": q_indptr, "causal": case.causal, "num_splits": splits}
    plan = fa3.get_scheduler_metadata(
        batch,
        q_len,
        longest,
        case.heads,
        1,
        config.rope_dim,
        kv_lens,
        headdim_v=_VALUE_DIM,
        page_size=caches.shape[2],
        **shared,
    )
    attend = partial(
        fa3.flash_attn_varlen_func,
        max_seqlen_q=q_len,
        max_seqlen_k=longest,
        seqused_k=kv_lens,
        softmax_scale=config.softmax_scale,
        block_table=table,
        return_softmax_lse=True,
        scheduler_metadata=plan,
        fa_version=3,
        **shared,
    )
    return [
        _output(
            attend,
            q[..., _VALUE_DIM:],
            rows[..., _VALUE_DIM:],
            rows[..., :_VALUE_DIM],
            q_v=q[..., :_VALUE_DIM],
        )
        for q, rows in zip(workload.q, caches[:, :, :, None], strict=True)
    ]


def _fa3_decode(workload: DecodeWorkload, splits: int) -> list[PeerCall]:
    return _fa3_paged(workload, workload.cache, workload.block_table, workload.kv_lens, splits)


def _fa3_sparse(workload: SparseWorkload) -> list[PeerCall]:
    """Each token is a request, and its list is a block table of pages that hold one key."""
    lists, caches = workload.indices.flatten(0, 1), workload.cache.flatten(1, 2)[:, :, None]
    return _fa3_paged(workload, caches, lists, (lists >= 0).sum(1).int(), 0)


def _fa3_prefill(workload: PrefillWorkload, splits: int) -> list[PeerCall]:
    attend = partial(
        _fa3().flash_attn_varlen_func,
        max_seqlen_q=max(workload.query_lengths),
        cu_seqlens_q=workload.q_indptr,
        max_seqlen_k=max(workload.key_lengths),
        cu_seqlens_k=workload.kv_indptr,
        softmax_scale=workload.config.softmax_scale,
        causal=workload.case.causal,
        return_softmax_lse=True,
        num_splits=splits,
        fa_version=3,
    )
    return [
        _output(attend, q, expanded_keys(k_nope, k_rope), v)
        for q, k_nope, k_rope, v in zip(*workload.inputs, strict=True)
    ]
