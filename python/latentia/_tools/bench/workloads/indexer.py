"""The indexer's scores and top-k together, over a paged cache whose pages are shuffled."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

import latentia as lt
from latentia._tools.bench.cases import Case
from latentia._tools.bench.inputs import RandomPool, count_sets
from latentia._tools.bench.timing import DEFAULT_REPEATS
from latentia._tools.bench.verify import Mismatch
from latentia._tools.bench.workloads.base import Timed, Workload
from latentia._tools.bench.workloads.decode import DECODE_SETS
from latentia._tools.bench.workloads.paging import count_pages, shuffled_table

_POISON = -2


class IndexerWorkload(Workload):
    """With an FP8 cache the queries are e4m3 too, as engines pass them."""

    def __init__(self, case: Case, pool: RandomPool, trace: Sequence[int] = ()) -> None:
        super().__init__(case, pool.device, trace)
        self.config = config = lt.IndexerConfig(
            heads=case.heads,
            top_k=case.top_k,
            cache_format=case.cache,
            page_size=case.page,
            max_batch=case.batch,
            max_tokens=self.tokens,
            max_context=max(self.key_lengths),
        )
        self.block_table = shuffled_table(self.key_lengths, case.page, self.device)
        steps = torch.arange(1 - case.q_len, 1, dtype=torch.int32, device=self.device)
        self.visible = self.kv_lens[:, None] + steps
        """[batch, q_len]: how many keys each token sees."""

        pages = count_pages(self.key_lengths, case.page)
        shapes = [
            (self.tokens, case.heads, config.dim),
            (self.tokens, case.heads),
            (pages, case.page, config.dim),
        ]
        q, weights, keys = (tensor[0] for tensor in pool.take(1, shapes, config.dtype))
        weights, cache = weights.float(), keys
        self.key_values, self.key_scales = (
            keys,
            keys.new_ones(pages, case.page, dtype=torch.float32),
        )
        if case.cache == "fp8":
            self.key_scales = keys.abs().amax(-1).float() / 448
            q, self.key_values = (
                tensor.to(torch.float8_e4m3fn).view(torch.uint8)
                for tensor in (q, keys / self.key_scales[..., None])
            )
            planes = self.key_values.flatten(1), self.key_scales.view(torch.uint8)
            cache = torch.cat(planes, 1).view(pages, case.page, -1)

        # A token that sees no more than top_k keys takes them all, and needs no scores.
        pairs = int(self.visible[self.visible > case.top_k].sum())
        keys_read = sum(length for length in self.key_lengths if length > case.top_k)
        read_bytes = keys_read * cache[0, 0].nbytes + q.nbytes + weights.nbytes
        sets = count_sets(read_bytes, DECODE_SETS)
        self.q, self.weights, self.cache = (
            tensor.expand(sets, *tensor.shape).contiguous() for tensor in (q, weights, cache)
        )
        self.q = self.as_values(self.q)
        self.out = self.kv_lens.new_empty(sets, self.tokens, case.top_k)
        self.flops = 2 * pairs * case.heads * config.dim
        self.bytes_moved = read_bytes + self.out[0].nbytes

    @staticmethod
    def as_values(stored: Tensor) -> Tensor:
        """FP8 values are kept as bytes, because PyTorch can copy and index those everywhere."""
        return stored.view(torch.float8_e4m3fn) if stored.dtype == torch.uint8 else stored

    def request_keys(self, request: int) -> tuple[Tensor, Tensor]:
        """A request's keys in order, and their scales."""
        length = self.key_lengths[request]
        pages = self.block_table[request, : -(-length // self.case.page)]
        keys = self.as_values(self.key_values[pages].flatten(0, 1)[:length])
        return keys, self.key_scales[pages].flatten()[:length]

    def _kernel_reports(self) -> list[lt.KernelReport]:
        return lt.explain(self.config, self.device, self.case.batch, self.case.q_len)

    def measure(
        self, backend: str = "auto", repeats: int = DEFAULT_REPEATS, rest: bool = True
    ) -> Timed:
        indexer = lt.Indexer(self.config, self.device, backend=backend)
        indexer.plan(self.q_indptr, self.kv_lens, self.block_table, max_q_len=self.case.q_len)
        sets = zip(self.q, self.weights, self.cache, self.out, strict=True)
        calls = [
            partial(indexer.select, q, weights, keys, out=out) for q, weights, keys, out in sets
        ]
        return self._measure_calls(indexer.kernel, calls, repeats, rest, indexer.check)

    def _poison(self) -> None:
        self.out[-1].fill_(_POISON)

    @cached_property
    def _exact_scores(self) -> dict[int, Tensor]:
        """For some tokens, the float64 score of each key that they see."""
        scores = {}
        for request, rows in self._sampled_rows():
            keys, scales = self.request_keys(request)
            keys = keys.double() * scales[:, None]
            for row in rows.tolist():
                token, seen = request * self.case.q_len + row, int(self.visible[request, row])
                products = (self.q[-1][token].double() @ keys[:seen].T).relu_()
                scores[token] = self.weights[-1][token].double() @ products
        return scores

    def check_output(self, name: str, out: Tensor, tolerance: float) -> float:
        """Rounding may swap keys that nearly tie. The error is how far the best key left out lies
        above the worst one taken, over the root mean square of that token's scores."""
        seen = self.visible.flatten()
        counted = (out >= 0).sum(1) == seen.clamp(max=self.case.top_k)
        if not (counted.all() and (out >= -1).all() and (out < seen[:, None]).all()):
            raise Mismatch(f"{name} picked too few keys, or keys that a token does not see")
        worst = 0.0
        for token, scores in self._exact_scores.items():
            picks = out[token][out[token] >= 0].long()
            if len(picks.unique()) < len(picks):
                raise Mismatch(f"{name} picked a key twice for token {token}")
            gap = scores.index_fill(0, picks, -math.inf).max() - scores[picks].min()
            error = float(gap.clamp(min=0) / scores.square().mean().sqrt().clamp(min=1e-30))
            if not error <= tolerance:
                raise Mismatch(
                    f"{name} left out a key that beats one of its picks by {error:.3g} of a "
                    f"typical score, for token {token}; the limit is {tolerance}"
                )
            worst = max(worst, error)
        return worst
