"""A case's inputs, the calls to time on them, and the check of their outputs."""

import ctypes
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

import latentia as lt
from latentia._tools.bench.cases import Case
from latentia._tools.bench.timing import DEFAULT_REPEATS, Call, time_calls
from latentia._tools.cache_values import cache_values

WORKING_SET_BYTES = 300 * 2**20
_DEEPSEEK_V3_SCALE = 0.135234
_FP8_SCALE = 0.02
_DECODE_SETS = range(4, 257)
_TOLERANCE = 0.005
_SAMPLED_REQUESTS = 6
_SAMPLED_TOKENS = 32
_SAMPLED_PREFILL_HEADS = 4


class Mismatch(Exception):
    """A kernel's output is not that of float64 attention."""


@dataclass(frozen=True)
class Timed:
    kernel: str
    microseconds: float
    error: float


class RandomPool:
    """Normal random numbers, drawn once and lent to one workload after another."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._values = torch.empty(0, device=device)

    def take(self, sets: int, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[Tensor]:
        """One tensor ``[sets, *shape]`` for each shape. They do not overlap, and are read-only."""
        sizes = [sets * math.prod(shape) for shape in shapes]
        starts = [0, *itertools.accumulate(-(-size // 512) * 512 for size in sizes)]
        if self._values.numel() < starts[-1] or self._values.dtype != dtype:
            self._values = torch.empty(0, device=self.device)  # Frees the old pool first.
            if self.device.type == "cuda":
                torch.cuda.empty_cache()
            generator = torch.Generator(self.device).manual_seed(0)
            self._values = torch.randn(
                starts[-1], dtype=dtype, device=self.device, generator=generator
            )
        return [
            self._values[start : start + size].view(sets, *shape)
            for start, size, shape in zip(starts, sizes, shapes, strict=False)
        ]


@dataclass(frozen=True)
class _Sample:
    """The right result for some tokens and heads of one request."""

    request: int
    tokens: Tensor
    heads: Tensor
    out: Tensor
    lse: Tensor


def _sample(count: int, size: int, *always: int) -> list[int]:
    chosen = {0, count - 1, *always}
    return sorted(
        chosen | set(random.Random(0).sample(range(count), min(count, size - len(chosen))))
    )


class Workload(ABC):
    """Several sets of inputs of one shape, together too large for the device's caches."""

    flops: int
    bytes_moved: int
    """Each input once and each output once."""
    out: Tensor
    lse: Tensor

    def __init__(
        self,
        case: Case,
        pool: RandomPool,
        base_config: lt.Config | None = None,
        trace: Sequence[int] = (),
    ) -> None:
        self.case = case
        self.device = pool.device
        self.query_lengths = case.query_lengths()
        self.key_lengths = case.key_lengths(trace)
        self.tokens = sum(self.query_lengths)
        self.keys = sum(self.key_lengths)
        base = base_config or lt.Config(heads=case.heads, softmax_scale=_DEEPSEEK_V3_SCALE)
        self.config = replace(
            base,
            heads=case.heads,
            page_size=case.page,
            cache_format=base.cache_format if case.cache == "native" else case.cache,
            batch_invariant=base.batch_invariant or case.invariant,
            max_batch=max(base.max_batch, case.batch),
            max_tokens=max(base.max_tokens, self.tokens),
            max_context=max(base.max_context, *self.key_lengths),
        )
        self.q_indptr = self._indptr(self.query_lengths)
        self._make_inputs(pool)

    @abstractmethod
    def _make_inputs(self, pool: RandomPool) -> None: ...

    @abstractmethod
    def calls(self, attention: lt.Attention) -> list[Call]:
        """Plans, if there is anything to plan, and returns one call for each set."""

    @abstractmethod
    def _last_set(self, request: int, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Head indices, and their queries, keys and values as ``[heads or 1, rows, size]``."""

    def attention(self, backend: str = "auto") -> lt.Attention:
        if self.case.operation == "prefill":
            return lt.Attention(self.config, self.device, prefill_backend=backend)
        return lt.Attention(self.config, self.device, decode_backend=backend)

    def eligible_kernels(self) -> list[str]:
        """All that can run the case, but for the reference, which is far too slow to time."""
        reports = lt.explain(
            self.config, self.device, requests=self.case.batch, max_q_len=self.case.q_len
        )
        return [
            report.name
            for report in reports
            if (report.operation == "prefill") == (self.case.operation == "prefill")
            and report.verdict != "unsupported"
            and report.backend != "reference"
        ]

    def measure(
        self, backend: str = "auto", repeats: int = DEFAULT_REPEATS, rest: bool = True
    ) -> Timed:
        """Checks a back end's or kernel's output, times it, and checks the timed output too."""
        attention = self.attention(backend)
        calls = self.calls(attention)
        kernel = str(getattr(attention, f"{self.case.operation}_kernel"))
        return self.measure_calls(kernel, calls, repeats, rest, attention.check)

    def measure_calls(
        self,
        name: str,
        calls: Sequence[Call],
        repeats: int,
        rest: bool = True,
        check_faults: Call = lambda: None,
    ) -> Timed:
        """The same for any calls that write `out` and `lse`, one for each set."""
        self._poison()
        calls[-1]()
        check_faults()
        error = self._check(name)
        self._poison()
        microseconds = time_calls(calls, self.device, repeats, rest)
        check_faults()
        return Timed(name, microseconds, max(error, self._check(name)))

    def _indptr(self, lengths: Sequence[int]) -> Tensor:
        offsets = [0, *itertools.accumulate(lengths)]
        return torch.tensor(offsets, dtype=torch.int32, device=self.device)

    def _take(
        self,
        pool: RandomPool,
        shapes: Sequence[Sequence[int]],
        value_dim: int,
        sets: range,
        other_bytes: int = 0,
    ) -> list[Tensor]:
        """Takes the inputs, in a number of sets from `sets`, and makes each set's outputs."""
        dtype = self.config.dtype
        set_bytes = sum(map(math.prod, shapes)) * dtype.itemsize + other_bytes
        count = min(max(WORKING_SET_BYTES // set_bytes + 1, sets[0]), sets[-1])
        inputs = pool.take(count, shapes, dtype)
        rows = (count, self.tokens, self.case.heads)
        self.out = torch.empty(*rows, value_dim, dtype=dtype, device=self.device)
        self.lse = torch.empty(rows, dtype=torch.float32, device=self.device)
        return inputs

    def _poison(self) -> None:
        self.out[-1].fill_(math.nan)
        self.lse[-1].fill_(math.nan)

    def _hidden(self, request: int, rows: Tensor) -> Tensor:
        """Which of a request's keys some of its tokens do not see."""
        keys = self.key_lengths[request]
        last_visible = rows + (keys - self.query_lengths[request] if self.case.causal else keys)
        return torch.arange(keys, device=self.device) > last_visible[:, None]

    def _samples(self) -> Iterator[_Sample]:
        longest = self.key_lengths.index(max(self.key_lengths))
        for request in _sample(self.case.batch, _SAMPLED_REQUESTS, longest):
            rows = torch.tensor(
                _sample(self.query_lengths[request], _SAMPLED_TOKENS), device=self.device
            )
            tokens = rows + self.q_indptr[request]
            heads, *operands = self._last_set(request, tokens)
            queries, keys, values = (operand.double().squeeze(0) for operand in operands)
            scores = queries @ keys.mT * self.config.softmax_scale
            scores.masked_fill_(self._hidden(request, rows), -math.inf)
            out = scores.softmax(-1).nan_to_num_(0) @ values  # A row without keys is zero.
            shape = (len(heads), len(rows))
            out, lse = out.view(*shape, -1), scores.logsumexp(-1).view(shape)
            yield _Sample(request, tokens[:, None], heads, out.transpose(0, 1), lse.T)

    @cached_property
    def _expected(self) -> list[_Sample]:
        return list(self._samples())

    def _check(self, kernel: str) -> float:
        """The largest relative error of a sampled token in the last set."""
        if self.out[-1].isnan().any() or self.lse[-1].isnan().any():
            raise Mismatch(f"{kernel} left NaN in its output")
        worst = 0.0
        for sample in self._expected:
            difference = self.out[-1][sample.tokens, sample.heads] - sample.out
            scale = sample.out.norm(dim=(1, 2)).clamp(min=1e-30)
            error = float((difference.norm(dim=(1, 2)) / scale).max())
            if not error <= _TOLERANCE:
                raise Mismatch(
                    f"{kernel} has a relative error of {error:.3g} in request {sample.request}; "
                    f"the limit is {_TOLERANCE}"
                )
            lse = self.lse[-1][sample.tokens, sample.heads].double()
            if not torch.allclose(lse, sample.lse, rtol=1e-4, atol=2e-3):
                raise Mismatch(f"{kernel} has a wrong LSE in request {sample.request}")
            worst = max(worst, error)
        return worst


def _binary_tree(tokens: int) -> list[int]:
    """Each token's ancestors and itself, as the bits of an int64."""
    masks = [1]
    for token in range(1, tokens):
        masks.append(masks[(token - 1) // 2] | 1 << token)
    return [ctypes.c_int64(mask).value for mask in masks]


class DecodeWorkload(Workload):
    def _make_inputs(self, pool: RandomPool) -> None:
        case, config = self.case, self.config
        row = config.latent_dim + config.rope_dim
        page_counts = [-(-length // case.page) for length in self.key_lengths]
        pages = sum(page_counts)
        shapes = [(self.tokens, case.heads, row), (pages, case.page, row)]
        self.scale = None
        if config.cache_format == "native":
            self.q, self.cache = self._take(pool, shapes, config.latent_dim, _DECODE_SETS)
        else:
            if config.cache_format == "fp8":
                self.scale = torch.tensor(_FP8_SCALE, device=self.device)
            cache = self._quantised(*pool.take(1, shapes[1:], config.dtype))
            (self.q,) = self._take(pool, shapes[:1], config.latent_dim, _DECODE_SETS, cache.nbytes)
            self.cache = cache.repeat(len(self.q), 1, 1, 1)
        self.kv_lens = torch.tensor(self.key_lengths, dtype=torch.int32, device=self.device)
        columns = torch.arange(max(page_counts), device=self.device)
        used = columns * case.page < self.kv_lens[:, None]
        generator = torch.Generator(self.device).manual_seed(0)
        order = torch.randperm(pages, dtype=torch.int32, device=self.device, generator=generator)
        self.block_table = torch.full_like(used, -1, dtype=torch.int32).masked_scatter_(used, order)
        self.tree_mask = None
        if case.tree:
            self.tree_mask = torch.tensor(_binary_tree(case.q_len) * case.batch, device=self.device)
        self._count_work(self.keys * case.q_len, self.keys)

    def _count_work(self, pairs: int, keys_read: int) -> None:
        config = self.config
        row_values = 2 * config.latent_dim + config.rope_dim
        self.flops = 2 * pairs * config.heads * row_values
        self.cache_bytes = keys_read * config.cache_row_bytes
        query_bytes = self.tokens * config.heads * row_values * config.dtype.itemsize
        self.bytes_moved = self.cache_bytes + query_bytes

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


def _unmasked_pairs(queries: int, keys: int, causal: bool) -> int:
    if not causal:
        return queries * keys
    rows = min(queries, keys)
    return rows * keys - rows * (rows - 1) // 2


class PrefillWorkload(Workload):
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
        heads = torch.tensor(_sample(self.case.heads, _SAMPLED_PREFILL_HEADS), device=self.device)
        first = sum(self.key_lengths[:request])
        rows = slice(first, first + self.key_lengths[request])
        keys = expanded_keys(k_nope[rows, heads], k_rope[rows])
        operands = (q[tokens][:, heads], keys, v[rows, heads])
        queries, keys, values = (operand.transpose(0, 1) for operand in operands)
        return heads, queries, keys, values


def expanded_keys(k_nope: Tensor, k_rope: Tensor) -> Tensor:
    """With the rotary part copied to every head."""
    return torch.cat([k_nope, k_rope.unsqueeze(-2).expand(*k_nope.shape[:-1], -1)], dim=-1)


def make_workload(
    case: Case, pool: RandomPool, base_config: lt.Config | None = None, trace: Sequence[int] = ()
) -> Workload:
    """Its inputs are views of the pool. `base_config` gives head sizes, dtype and scale."""
    kinds: dict[str, type[Workload]] = {
        "decode": DecodeWorkload,
        "prefill": PrefillWorkload,
        "sparse": SparseWorkload,
    }
    return kinds[case.operation](case, pool, base_config, trace)
