"""DeepGEMM's scores and then each of the top-k kernels, as vLLM 0.36 ships them for Hopper."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from latentia._tools.bench.peers.peer import Peer, PeerCall
from latentia._tools.bench.workloads.base import Workload
from latentia._tools.bench.workloads.indexer import IndexerWorkload

_MOST_PAGED_QUERIES = 4  # Of a request. Longer ones take the kernel for prompts.
_MOST_COOPERATIVE_ROWS = 64
_SCORE_ALIGNMENT = 256
_SCRATCH_BYTES = 2**20


def peers(workload: Workload) -> Iterator[Peer]:
    case = workload.case
    if isinstance(workload, IndexerWorkload) and case.cache == "fp8":
        selectors = ["per_row", "persistent_topk"]
        selectors += ["cooperative_topk"] * (workload.tokens <= _MOST_COOPERATIVE_ROWS)
        for selector in selectors:
            yield Peer("DeepGEMM + top-k", partial(_calls, workload, selector))


def _scorer(workload: IndexerWorkload) -> Callable[[int], Tensor]:
    """Gives a set's scores, with each token's keys from column 0."""
    deep_gemm, case = importlib.import_module("vllm.third_party.deep_gemm"), workload.case
    width = -(-max(workload.key_lengths) // _SCORE_ALIGNMENT) * _SCORE_ALIGNMENT
    q, weights, visible = workload.q, workload.weights, workload.visible
    if case.q_len > _MOST_PAGED_QUERIES:
        # Gathering a prompt's keys from their pages is left out of the time.
        gathered, scales = zip(*map(workload.request_keys, range(case.batch)), strict=True)
        keys = (
            workload.as_values(torch.cat([one.view(torch.uint8) for one in gathered])),
            torch.cat(scales),
        )
        starts = (workload.kv_lens.cumsum(0) - workload.kv_lens).int().repeat_interleave(case.q_len)
        ends = starts + visible.flatten()
        return lambda i: deep_gemm.fp8_fp4_mqa_logits(
            (q[i], None), keys, weights[i], starts, ends, width
        )
    # With four queries, a pair of SMs shares each task.
    tasks = deep_gemm.get_num_sms() // (2 if case.q_len == _MOST_PAGED_QUERIES else 1)
    plan = deep_gemm.get_paged_mqa_logits_metadata(visible, case.page, tasks)
    q, table = q.unflatten(1, visible.shape), workload.block_table.clamp(min=0)
    return lambda i: deep_gemm.fp8_fp4_paged_mqa_logits(
        (q[i], None), workload.cache[i, :, :, None], weights[i], visible, table, plan, width
    )


def _calls(workload: IndexerWorkload, selector: str) -> list[PeerCall]:
    importlib.import_module("vllm._C_stable_libtorch")
    operators, score, case = torch.ops._C, _scorer(workload), workload.case
    visible, longest = workload.visible, max(workload.key_lengths)
    ends = visible.flatten()
    starts, picked = torch.zeros_like(ends), torch.full_like(workload.out[0], -1)
    scratch = torch.zeros(_SCRATCH_BYTES, dtype=torch.uint8, device=workload.device)

    def call(i: int) -> Tensor:
        scores = score(i)
        sizes = workload.tokens, *scores.stride(), case.top_k
        if selector != "per_row":
            getattr(operators, selector)(scores, ends, picked, scratch, case.top_k, longest)
        elif case.q_len > _MOST_PAGED_QUERIES:
            operators.top_k_per_row_prefill(scores, starts, ends, picked, *sizes)
        else:
            operators.top_k_per_row_decode(scores, case.q_len, visible, picked, *sizes)
        return picked

    return [partial(call, i) for i in range(len(workload.cache))]
