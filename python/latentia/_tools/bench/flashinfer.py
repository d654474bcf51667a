"""FlashInfer's MLA decode on a workload's own inputs, to be timed in the same run."""

import importlib.util
from functools import partial

import torch
from torch.nn.functional import pad

from latentia._core import Error
from latentia._tools.bench.timing import Call
from latentia._tools.bench.workloads.decode import DecodeWorkload

NAME = "FlashInfer"
_WORKSPACE_BYTES = 128 * 2**20


def require_runnable(device: torch.device) -> None:
    if device.type != "cuda":
        raise Error(f"--peers times {NAME}, which needs a GPU")
    if importlib.util.find_spec("flashinfer") is None:
        raise Error(f"--peers needs {NAME}: install latentia[peers]")


def can_run(workload: DecodeWorkload) -> bool:
    case = workload.case
    return (
        case.operation == "decode" and case.cache == "native" and not (case.tree or case.invariant)
    )


def calls(workload: DecodeWorkload) -> list[Call]:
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
    run = partial(wrapper.run, return_lse=True, return_lse_base_on_e=True)
    sets = zip(workload.q, workload.cache, workload.out, workload.lse, strict=True)
    return [partial(run, query=q, kv_cache=cache, out=out, lse=lse) for q, cache, out, lse in sets]
