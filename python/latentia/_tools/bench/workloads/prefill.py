"""Prefill over expanded keys and values."""

from functools import partial

import torch
from torch import Tensor

import latentia as lt
from latentia._tools.bench.inputs import RandomPool
from latentia._tools.bench.timing import Call
from latentia._tools.bench.verify import pick_indices
from latentia._tools.bench.workloads.base import AttentionWorkload

_SAMPLED_HEADS = 4


def _unmasked_pairs(queries: int, keys: int, causal: bool) -> int:
    if not causal:
        return queries * keys
    rows = min(queries, keys)
    return rows * keys - rows * (rows - 1) // 2


class PrefillWorkload(AttentionWorkload):
    _call = "prefill"

    def _make_inputs(self, pool: RandomPool) -> None:
        heads, config = self.case.heads, self.config
        key_dim = config.nope_dim + config.rope_dim
        shapes = [
            (self.tokens, heads, key_dim),
            (self.keys, heads, config.nope_dim),
            (self.keys, config.rope_dim),
            (self.keys, heads, config.value_dim),
        ]
        self.inputs = self._take(pool, shapes, config.value_dim, range(1, 17))
        self.kv_indptr = self._indptr(self.key_lengths)

        pairs = sum(
            _unmasked_pairs(queries, keys, self.case.causal)
            for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True)
        )
        self.flops = 2 * pairs * heads * (key_dim + config.value_dim)
        self.bytes_moved = sum(tensor[0].nbytes for tensor in (*self.inputs, self.out))

    def calls(self, attention: lt.Attention) -> list[Call]:
        prefill = partial(
            attention.prefill,
            q_indptr=self.q_indptr,
            kv_indptr=self.kv_indptr,
            causal=self.case.causal,
        )
        return [
            partial(prefill, q, k_nope, k_rope, v, out=out, lse=lse)
            for q, k_nope, k_rope, v, out, lse in zip(*self.inputs, self.out, self.lse, strict=True)
        ]

    def _last_set(self, request: int, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        q, k_nope, k_rope, v = (tensor[-1] for tensor in self.inputs)
        heads = torch.tensor(pick_indices(self.case.heads, _SAMPLED_HEADS), device=self.device)
        first = sum(self.key_lengths[:request])
        rows = slice(first, first + self.key_lengths[request])
        keys = expanded_keys(k_nope[rows, heads], k_rope[rows])
        operands = (q[tokens][:, heads], keys, v[rows, heads])
        queries, keys, values = (operand.transpose(0, 1) for operand in operands)
        return heads, queries, keys, values


def expanded_keys(k_nope: Tensor, k_rope: Tensor) -> Tensor:
    """With the rotary part copied to every head."""
    return torch.cat([k_nope, k_rope.unsqueeze(-2).expand(*k_nope.shape[:-1], -1)], dim=-1)
