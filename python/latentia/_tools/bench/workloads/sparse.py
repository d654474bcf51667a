"""Sparse attention over the cache of a decode workload."""

from functools import partial

import torch
from torch import Tensor

import latentia as lt
from latentia._tools.bench.inputs import RandomPool
from latentia._tools.bench.timing import Call
from latentia._tools.bench.workloads.decode import DecodeWorkload


class SparseWorkload(DecodeWorkload):
    """Each token has its own distinct random keys among its request's."""

    def _make_inputs(self, pool: RandomPool) -> None:
        super()._make_inputs(pool)
        case, generator = self.case, torch.Generator(self.device).manual_seed(0)
        self._chosen = []
        self.indices = self.kv_lens.new_full((case.batch, case.q_len, case.top_k), -1)
        for length, pages, slots in zip(
            self.key_lengths, self.block_table, self.indices, strict=True
        ):
            draws = torch.rand(case.q_len, length, device=self.device, generator=generator)
            keys = draws.topk(min(case.top_k, length)).indices
            slots[:, : keys.shape[1]] = pages[keys // case.page] * case.page + keys % case.page
            self._chosen.append(keys)
        listed = self.indices[self.indices >= 0]
        self._count_work(len(listed), len(listed.unique()))

    def calls(self, attention: lt.Attention) -> list[Call]:
        return self._for_each_set(partial(attention.sparse, indices=self.indices.flatten(0, 1)))

    def _hidden(self, request: int, rows: Tensor) -> Tensor:
        hidden = rows.new_ones(len(rows), self.key_lengths[request], dtype=torch.bool)
        return hidden.scatter_(1, self._chosen[request][rows], False)
