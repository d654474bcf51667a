"""FlashInfer's MLA decode."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from latentia._tools.bench.peers.peer import Peer, PeerCall
from latentia._tools.bench.workloads.base import Workload
from latentia._tools.bench.workloads.decode import DecodeWorkload

_WORKSPACE_BYTES = 128 * 2**20


def peers(workload: Workload) -> Iterator[Peer]:
    if type(workload) is DecodeWorkload and workload.case.cache == "native":
        yield Peer("FlashInfer", partial(_calls, workload))


def _calls(workload: DecodeWorkload) -> list[PeerCall]:
    """Plans, which compiles its kernel the first time, and returns one call for each set."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

    config, used = workload.config, workload.block_table >= 0
    page_indptr = pad(used.sum(1).cumsum(0), (1, 0)).int()
    wrapper = BatchMLAPagedAttentionWrapper(
        torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=workload.device)
    )
    wrapper.plan(
        metadata=MLAPlanMetadata.csr(
            workload.q_indptr, page_indptr, workload.block_table[used], workload.kv_lens
        ),
        num_heads=config.heads,
        head_dim_ckv=config.latent_dim,
        head_dim_kpe=config.rope_dim,
        page_size=config.page_size,
        causal=workload.case.causal,
        sm_scale=config.softmax_scale,
        q_data_type=config.dtype,
        kv_data_type=config.dtype,
        lse_mode="basee",
    )

    def call(q: Tensor, cache: Tensor, out: Tensor, lse: Tensor) -> Tensor:
        wrapper.run(
            query=q, kv_cache=cache, out=out, lse=lse, return_lse=True, return_lse_base_on_e=True
        )
        return out

    # It writes where Latentia did, and the check must not pass on what Latentia left there.
    workload.out[-1].fill_(torch.nan)
    sets = zip(workload.q, workload.cache, workload.out, workload.lse, strict=True)
    return [partial(call, *tensors) for tensors in sets]
