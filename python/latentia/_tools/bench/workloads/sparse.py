"""Sparse attention over the cache of a decode workload."""

from functools import partial

import torch
from torch import Tensor

import latentia as lt
from latentia._tools.bench.timing import Call
from latentia._tools.bench.workloads.decode import DecodeWorkload
from latentia._tools.bench.workloads.paging import random_slots, slots_of, unlisted


class SparseWorkload(DecodeWorkload):
    """Each token has its own distinct random keys among its request's."""

    _call = "sparse"

    def _choose_keys(self) -> tuple[int, int]:
        self.indices = random_slots(self.case, self.key_lengths, self.block_table)
        listed = self.indices[self.indices >= 0]
        return len(listed), len(listed.unique())

    def calls(self, attention: lt.Attention) -> list[Call]:
        return self._for_each_set(partial(attention.sparse, indices=self.indices.flatten(0, 1)))

    def _hidden(self, request: int, rows: Tensor) -> Tensor:
        positions = torch.arange(self.key_lengths[request], device=self.device)
        slots = slots_of(positions, self.block_table[request], self.case.page)
        return unlisted(slots, self.indices[request, rows])
