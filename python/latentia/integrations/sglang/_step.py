"""A step's lengths and page table, from SGLang's batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from latentia._ops.attention import Attention


@dataclass(eq=False)
class Step:
    q_indptr: Tensor
    kv_lens: Tensor
    block_table: Tensor
    max_q_len: int
    tokens: int
    """Without the padding that SGLang may add to a step of prompts."""
    _seen_keys: Tensor | None = None

    @classmethod
    def of(cls, batch: Any, slots: Tensor, page_size: int, drafted: int) -> "Step":
        """Reads nothing back from the device, so that a CUDA graph can hold it.

        `slots` is SGLang's table of each request's slots. A draft model's decode step follows
        `drafted` tokens that the batch's lengths leave out.
        """
        mode, size = batch.forward_mode, batch.batch_size
        if mode.is_decode_or_idle():
            q_len, uncounted = 1, drafted
        elif mode.is_target_verify():
            q_len = uncounted = batch.spec_info.draft_token_num
        elif mode.is_draft_extend_v2():
            q_len, uncounted = batch.spec_info.num_tokens_per_req, 0
        else:
            q_len, uncounted = None, 0

        if q_len is None:
            q_indptr = indptr(batch.extend_seq_lens)
            q_len, tokens = max(batch.extend_seq_lens_cpu), sum(batch.extend_seq_lens_cpu)
        else:
            tokens = size * q_len
            q_indptr = torch.arange(0, tokens + 1, q_len, dtype=torch.int32, device=slots.device)
        # These are copies: the scheduler rewrites its own while the step still runs.
        kv_lens = batch.seq_lens[:size].to(torch.int32, copy=True)
        if uncounted:
            kv_lens += uncounted
        table = slots[:, ::page_size].index_select(0, batch.req_pool_indices[:size])
        if page_size > 1:
            table //= page_size
        return cls(q_indptr, kv_lens, table, q_len, tokens)

    def seen_keys(self, attention: Attention, rows: int) -> Tensor:
        """How many keys each token sees. Sparse attention skips the rest of a shorter list."""
        if self._seen_keys is None:
            positions = self.kv_lens.new_empty(rows)
            slots = torch.empty_like(positions, dtype=torch.int64)
            attention.locate(self.q_indptr, self.kv_lens, self.block_table, positions, slots)
            self._seen_keys = positions.add_(1)
        return self._seen_keys


def indptr(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


class Planner:
    """Plans an `Attention` or an `Indexer` in the first layer that needs the step.

    A step of long prompts then plans nothing, and a draft model's steps, which SGLang prepares
    all at once, can share one workspace.
    """

    def __init__(self, planned: Any, **options: bool) -> None:
        self._planned, self._options = planned, options
        self._step: Step | None = None

    def plan(self, step: Step) -> None:
        if step is not self._step:
            batch = step.q_indptr, step.kv_lens, step.block_table
            self._planned.plan(*batch, step.max_q_len, **self._options)
            self._step = step
