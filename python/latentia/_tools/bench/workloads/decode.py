"""Decode over a paged cache whose pages are shuffled."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import latentia as lt
from latentia._tools.bench.inputs import RandomPool
from latentia._tools.bench.timing import Call
from latentia._tools.bench.workloads.base import AttentionWorkload
from latentia._tools.bench.workloads.paging import table_with_prefixes
from latentia._tools.cache_values import cache_values

_FP8_SCALE = 0.02
DECODE_SETS = range(4, 257)


def _binary_tree(tokens: int) -> list[int]:
    """Each token's ancestors and itself, as the bits of an int64."""
    masks = [1]
    for token in range(1, tokens):
        masks.append(masks[(token - 1) // 2] | 1 << token)
    return [ctypes.c_int64(mask).value for mask in masks]


class DecodeWorkload(AttentionWorkload):
    _call = "decode"

    def _make_inputs(self, pool: RandomPool) -> None:
        case, config = self.case, self.config
        self.block_table = table_with_prefixes(case, self.key_lengths, self.device)
        pairs, keys_read = self._choose_keys()
        row = config.latent_dim + config.rope_dim
        row_values = row + config.latent_dim
        self.flops = 2 * pairs * config.heads * row_values
        self.cache_bytes = keys_read * config.cache_row_bytes
        channel_bytes = self.tokens * config.heads * config.dtype.itemsize
        self.bytes_moved = self.cache_bytes + channel_bytes * row_values

        pages = int(self.block_table.max()) + 1
        shapes = [(self.tokens, case.heads, row), (pages, case.page, row)]
        sizes = config.latent_dim, DECODE_SETS, self.cache_bytes + channel_bytes * row
        self.scale = None
        if config.cache_format == "native":
            self.q, self.cache = self._take(pool, shapes, *sizes)
        else:
            if config.cache_format == "fp8":
                self.scale = torch.tensor(_FP8_SCALE, device=self.device)
            cache = self._quantised(*pool.take(1, shapes[1:], config.dtype))
            (self.q,) = self._take(pool, shapes[:1], *sizes)
            if config.fp8_products:  # The error of rounding them would hide a kernel's mistakes.
                self.q = self.q.to(torch.float8_e4m3fn).to(config.dtype)
            self.cache = cache.repeat(len(self.q), 1, 1, 1)
        self.tree_mask = None
        if case.tree:
            self.tree_mask = torch.tensor(_binary_tree(case.q_len) * case.batch, device=self.device)

    def _choose_keys(self) -> tuple[int, int]:
        """The pairs of a query token and a key, and the distinct keys among them."""
        case = self.case
        repeated = max(case.batch - case.prefixes, 0) * (case.prefix - case.prefix % case.page)
        return self.keys * case.q_len, self.keys - repeated

    def _quantised(self, values: Tensor) -> Tensor:
        writer = lt.Attention(replace(self.config, max_batch=1, max_tokens=1), self.device)
        cache, rows = writer.new_cache(values.shape[1]), values.flatten(0, 2)
        slots = torch.arange(len(rows), device=self.device)
        latent, rope = self._parts(rows)
        writer.append(cache, latent, rope, slots, self.scale)
        return cache

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows[..., : self.config.latent_dim], rows[..., self.config.latent_dim :]

    def _hidden(self, request: int, rows: Tensor) -> Tensor:
        hidden = super()._hidden(request, rows)
        if self.tree_mask is not None:
            drafts = torch.arange(self.case.q_len, device=self.device)[-hidden.shape[1] :]
            hidden[:, -len(drafts) :] |= self.tree_mask[rows, None] >> drafts & 1 == 0
        return hidden

    def plan(self, attention: lt.Attention) -> None:
        attention.plan(
            self.q_indptr,
            self.kv_lens,
            self.block_table,
            max_q_len=self.case.q_len,
            causal=self.case.causal,
            tree_mask=self.tree_mask,
            shared_prefixes=self.case.shared_prefixes,
        )

    def calls(self, attention: lt.Attention) -> list[Call]:
        self.plan(attention)
        return self._for_each_set(attention.decode)

    def _for_each_set(self, attend: Callable[..., object]) -> list[Call]:
        return [
            partial(attend, *self._parts(q), cache, scale=self.scale, out=out, lse=lse)
            for q, cache, out, lse in zip(self.q, self.cache, self.out, self.lse, strict=True)
        ]

    def _last_set(self, request: int, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        length = self.key_lengths[request]
        pages = self.block_table[request, : -(-length // self.case.page)]
        rows = self.cache[-1][pages].flatten(0, 1)[:length]
        keys = cache_values(rows, self.config, self.scale)[None]
        heads = torch.arange(self.case.heads, device=self.device)
        return heads, self.q[-1][tokens].transpose(0, 1), keys, keys[..., : self.config.latent_dim]
