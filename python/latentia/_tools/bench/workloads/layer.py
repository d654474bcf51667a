"""A whole layer's decode step, at DeepSeek-V3's sizes with the case's number of heads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

import latentia as lt
from latentia._layers.parts import make_parts
from latentia._tools.bench.cases import Case
from latentia._tools.bench.inputs import count_sets
from latentia._tools.bench.timing import DEFAULT_REPEATS
from latentia._tools.bench.verify import Sample, worst_error
from latentia._tools.bench.workloads.base import Timed, Workload
from latentia._tools.bench.workloads.decode import DECODE_SETS
from latentia._tools.bench.workloads.paging import count_pages, shuffled_table, slots_of
from latentia._tools.replay.check import tolerance_for
from latentia._tools.replay.reference import ReferenceLayer

# The reference works from token ids, so hidden states are drawn from this many.
_VOCABULARY = 256


class LayerWorkload(Workload):
    """Each set has weights and a cache of its own, as each of a model's layers has."""

    def __init__(self, case: Case, device: torch.device, trace: Sequence[int] = ()) -> None:
        super().__init__(case, device, trace)
        self.model = replace(lt.Model.from_config("deepseek-v3"), heads=case.heads)
        self.config = config = self.model.config(
            page_size=case.page,
            batch_invariant=case.invariant,
            max_batch=case.batch,
            max_tokens=self.tokens,
            max_context=max(self.key_lengths),
        )
        self._generator = torch.Generator(device).manual_seed(0)
        weights = self._random_weights()
        embedding = self._normal(_VOCABULARY, self.model.hidden_size)
        self._reference = ReferenceLayer(self.model, weights, embedding)
        ids = torch.randint(_VOCABULARY, [self.keys], device=device, generator=self._generator)
        self._ids = ids.split(self.key_lengths)
        self.hidden = embedding[torch.cat([own[-case.q_len :] for own in self._ids])]
        self.block_table = shuffled_table(self.key_lengths, case.page, device)

        values = sum(weight.numel() for weight in weights.values())
        pair_values = 2 * config.latent_dim + config.rope_dim
        self.flops = 2 * (self.tokens * values + self.keys * case.q_len * case.heads * pair_values)
        self.bytes_moved = (values + 2 * self.hidden.numel()) * config.dtype.itemsize
        self.bytes_moved += self.keys * config.cache_row_bytes
        sets = count_sets(self.bytes_moved, DECODE_SETS)
        self.weights = [{name: each.clone() for name, each in weights.items()} for _ in range(sets)]
        self.cache = self._earlier_keys().repeat(sets, 1, 1, 1)
        self.out = torch.empty_like(self.hidden)[None]

    def _normal(self, *shape: int) -> Tensor:
        dtype, generator = self.config.dtype, self._generator
        return torch.randn(shape, dtype=dtype, device=self.device, generator=generator)

    def _random_weights(self) -> dict[str, Tensor]:
        """Activations stay near 1, so that attention is far from uniform."""
        parts = torch.nn.Module()
        for name, part in make_parts(self.model, 0, self.config, torch.device("meta")).items():
            setattr(parts, name, part)
        drawn = {name: self._normal(*each.shape) for name, each in parts.state_dict().items()}
        return {
            name: each / math.sqrt(each.shape[1]) if each.dim() == 2 else 1 + each / 8
            for name, each in drawn.items()
        }

    def _earlier_keys(self) -> Tensor:
        """A cache that lacks only the step's own tokens."""
        case, config = self.case, self.config
        shape = count_pages(self.key_lengths, case.page), case.page
        cache = self.hidden.new_zeros(*shape, config.latent_dim + config.rope_dim)
        for ids, pages in zip(self._ids, self.block_table, strict=True):
            positions = torch.arange(len(ids) - case.q_len, device=self.device)
            rows = self._reference.cache_rows(ids[positions], positions)
            cache.flatten(0, 1)[slots_of(positions, pages, case.page)] = rows.to(config.dtype)
        return cache

    def _kernel_reports(self) -> list[lt.KernelReport]:
        case = self.case
        return lt.explain(self.config, self.device, case.batch, case.q_len, operations=["decode"])

    def measure(
        self, backend: str = "auto", repeats: int = DEFAULT_REPEATS, rest: bool = True
    ) -> Timed:
        attention = lt.Attention(self.config, self.device, decode_backend=backend)
        step = lt.Step(attention)
        requests = self.q_indptr, self.kv_lens, self.block_table
        step.plan_decode(*requests, tokens=self.tokens, max_q_len=self.case.q_len)
        calls = [
            partial(self._run, lt.Layer(self.model, step, weights=weights), cache)
            for weights, cache in zip(self.weights, self.cache, strict=True)
        ]
        return self._measure_calls(attention.decode_kernel, calls, repeats, rest, attention.check)

    def _run(self, layer: lt.Layer, cache: Tensor) -> None:
        """A layer allocates its output, so only the latest is kept."""
        self.out = layer(self.hidden, cache)[None]

    def _poison(self) -> None:
        self.out.fill_(math.nan)

    @cached_property
    def _expected(self) -> list[Sample]:
        samples = []
        columns = torch.arange(self.model.hidden_size, device=self.device)
        for request, rows in self._sampled_rows():
            ids = self._ids[request]
            ends = (len(ids) - self.case.q_len + 1 + rows).tolist()
            out = torch.stack([self._reference.last_output(ids[:end]) for end in ends])
            tokens = rows + self.q_indptr[request]
            samples.append(Sample(request, tokens[:, None], columns, out[..., None], out[:0]))
        return samples

    def check_output(self, name: str, out: Tensor, tolerance: float) -> float:
        return worst_error(name, out[..., None], self._expected, tolerance)

    def _check(self, kernel: str) -> float:
        return self.check_output(kernel, self.out[-1], tolerance_for(self.config))
