"""What all workloads share: sets of inputs, and checking and timing a call."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

import latentia as lt
from latentia._tools.bench.cases import Case
from latentia._tools.bench.inputs import RandomPool, count_sets
from latentia._tools.bench.timing import DEFAULT_REPEATS, Call, time_calls
from latentia._tools.bench.verify import (
    FP8_WEIGHTS_TOLERANCE,
    TOLERANCE,
    Sample,
    check_lse,
    exact_attention,
    pick_indices,
    worst_error,
)

_DEEPSEEK_V3_SCALE = 0.135234
_SAMPLED_REQUESTS = 6
_SAMPLED_TOKENS = 32


@dataclass(frozen=True)
class Timed:
    kernel: str
    microseconds: float
    error: float


class Workload(ABC):
    """Several sets of inputs of one shape, together too large for the device's caches."""

    out: Tensor
    """Latentia's output for each set."""
    flops: int
    bytes_moved: int
    """Each input once and each output once."""

    def __init__(self, case: Case, device: torch.device, trace: Sequence[int]) -> None:
        self.case = case
        self.device = device
        self.query_lengths = case.query_lengths()
        self.key_lengths = case.key_lengths(trace)
        self.tokens = sum(self.query_lengths)
        self.keys = sum(self.key_lengths)
        self.q_indptr = self._indptr(self.query_lengths)
        self.kv_lens = torch.tensor(self.key_lengths, dtype=torch.int32, device=device)

    def eligible_kernels(self) -> list[str]:
        """All that can run the case, but for the reference, which is far too slow to time."""
        runnable = (one for one in self._kernel_reports() if one.verdict != "unsupported")
        return [one.name for one in runnable if one.backend != "reference"]

    @abstractmethod
    def _kernel_reports(self) -> list[lt.KernelReport]: ...

    @abstractmethod
    def measure(
        self, backend: str = "auto", repeats: int = DEFAULT_REPEATS, rest: bool = True
    ) -> Timed:
        """Checks a back end's or kernel's output, times it, and checks the timed output too."""

    @abstractmethod
    def check_output(self, name: str, out: Tensor, tolerance: float) -> float:
        """The error of a result for the last set. Past the tolerance it is a `Mismatch`."""

    @abstractmethod
    def _poison(self) -> None:
        """Spoils the last set's outputs, so that a call that writes nothing fails its check."""

    def _check(self, kernel: str) -> float:
        return self.check_output(kernel, self.out[-1], TOLERANCE)

    def _measure_calls(
        self, name: str, calls: Sequence[Call], repeats: int, rest: bool, check_faults: Call
    ) -> Timed:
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

    def _sampled_rows(self) -> Iterator[tuple[int, Tensor]]:
        """The requests to check, each with some of its query tokens."""
        longest = self.key_lengths.index(max(self.key_lengths))
        for request in pick_indices(self.case.batch, _SAMPLED_REQUESTS, longest):
            rows = pick_indices(self.query_lengths[request], _SAMPLED_TOKENS)
            yield request, torch.tensor(rows, device=self.device)


class AttentionWorkload(Workload):
    lse: Tensor
    _config_changes: Mapping[str, Any] = MappingProxyType({})
    _call: str
    """The method of `Attention` that is timed."""

    def __init__(
        self,
        case: Case,
        pool: RandomPool,
        base_config: lt.Config | None = None,
        trace: Sequence[int] = (),
    ) -> None:
        super().__init__(case, pool.device, trace)
        base = base_config or lt.Config(heads=case.heads, softmax_scale=_DEEPSEEK_V3_SCALE)
        self.config = replace(
            base,
            heads=case.heads,
            page_size=case.page,
            cache_format=base.cache_format if case.cache == "native" else case.cache,
            batch_invariant=base.batch_invariant or case.invariant,
            fp8_products=base.fp8_products or case.fp8_products,
            max_batch=max(base.max_batch, case.batch),
            max_tokens=max(base.max_tokens, self.tokens),
            max_context=max(base.max_context, *self.key_lengths),
            **self._config_changes,
        )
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

    def _kernel_reports(self) -> list[lt.KernelReport]:
        case = self.case
        return lt.explain(self.config, self.device, case.batch, case.q_len, operations=[self._call])

    def measure(
        self, backend: str = "auto", repeats: int = DEFAULT_REPEATS, rest: bool = True
    ) -> Timed:
        attention = self.attention(backend)
        calls = self.calls(attention)
        kernel = str(getattr(attention, f"{self._call}_kernel"))
        return self._measure_calls(kernel, calls, repeats, rest, attention.check)

    def check_output(self, name: str, out: Tensor, tolerance: float) -> float:
        return worst_error(name, out.reshape(self.out.shape[1:]), self._expected, tolerance)

    def _take(
        self,
        pool: RandomPool,
        shapes: Sequence[Sequence[int]],
        value_dim: int,
        sets: range,
        set_bytes: int | None = None,
    ) -> list[Tensor]:
        """Takes the inputs, in a number of sets from `sets`, and makes each set's outputs.

        `set_bytes` is what one call reads, if that is not all of `shapes`.
        """
        dtype = self.config.dtype
        set_bytes = set_bytes or sum(map(math.prod, shapes)) * dtype.itemsize
        count = count_sets(set_bytes, sets)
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

    def _samples(self) -> Iterator[Sample]:
        for request, rows in self._sampled_rows():
            tokens = rows + self.q_indptr[request]
            heads, queries, keys, values = self._last_set(request, tokens)
            hidden = self._hidden(request, rows)
            out, lse = exact_attention(queries, keys, values, hidden, self.config.softmax_scale)
            yield Sample(request, tokens[:, None], heads, out, lse)

    @cached_property
    def _expected(self) -> list[Sample]:
        return list(self._samples())

    def _check(self, kernel: str) -> float:
        rounds = self.config.fp8_products and any(
            one.name == kernel and "fp8_products" in one.features for one in self._kernel_reports()
        )
        tolerance = FP8_WEIGHTS_TOLERANCE if rounds else TOLERANCE
        error = self.check_output(kernel, self.out[-1], tolerance)
        check_lse(kernel, self.lse[-1], self._expected, rounds)
        return error
