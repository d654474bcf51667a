"""DeepSeek-V4's attention: a window and chosen compressed rows in one softmax, with sinks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor

import latentia as lt
from latentia._tools.bench.inputs import RandomPool
from latentia._tools.bench.timing import Call
from latentia._tools.bench.verify import Sample
from latentia._tools.bench.workloads.base import AttentionWorkload
from latentia._tools.bench.workloads.decode import DECODE_SETS
from latentia._tools.bench.workloads.paging import (
    count_pages,
    random_slots,
    shuffled_table,
    slots_of,
    unlisted,
)

_LATENT, _ROW = 448, 512
_DATA_BYTES, _SCALE_BYTES, _VALUES_PER_SCALE = 576, 8, 64
_UNIT_EXPONENT = 127
# Near the LSE of these inputs, so that the check notices a sink that is left out.
_MEAN_SINK = 9


def _fp8_pages(values: Tensor, sets: int) -> tuple[Tensor, Tensor]:
    """Copies of [pages, page, 512] as engines store them, and the values that those stand for."""
    pages, page, _ = values.shape
    size = page * (_DATA_BYTES + _SCALE_BYTES)
    stride = -(-size // _DATA_BYTES) * _DATA_BYTES
    stored = values.new_zeros(pages, stride, dtype=torch.uint8)
    data = stored[:, : page * _DATA_BYTES].unflatten(1, (page, _DATA_BYTES))
    exponents = stored[:, page * _DATA_BYTES : size].unflatten(1, (page, _SCALE_BYTES))

    blocks = values[..., :_LATENT].float().unflatten(2, (-1, _VALUES_PER_SCALE))
    _, powers = torch.frexp(blocks.abs().amax(-1, keepdim=True) / 448)
    scales = powers.float().exp2()
    rounded = (blocks / scales).to(torch.float8_e4m3fn)
    rope = values[..., _LATENT:].bfloat16().contiguous()
    data[..., :_LATENT] = rounded.view(torch.uint8).flatten(2)
    data[..., _LATENT:] = rope.view(torch.uint8)
    exponents[..., :-1] = powers[..., 0] + _UNIT_EXPONENT
    exact = torch.cat([(rounded.float() * scales).flatten(2), rope.float()], 2)
    return stored.repeat(sets, 1, 1)[..., :size].unflatten(2, (page, -1)), exact


class V4Workload(AttentionWorkload):
    """With `fp8_v4` the compressed rows are a second cache, as in an engine's decode step. With
    `native` they share one cache and one list with the window, as in its prefill."""

    _call = "sparse"
    _config_changes = MappingProxyType({"latent_dim": _LATENT, "rope_in_value": True})

    def _make_inputs(self, pool: RandomPool) -> None:
        case, config = self.case, self.config
        if config.cache_format not in ("native", "fp8_v4"):
            raise lt.Error(f"cache is {case.cache}; with operation=v4 it is native or fp8_v4")
        spans = [case.window + case.q_len - 1] * case.batch
        window_pages = count_pages(spans, case.page)
        steps = torch.arange(case.q_len, device=self.device)[:, None]
        positions = steps + torch.arange(case.window, device=self.device)
        table = shuffled_table(spans, case.page, self.device)
        near = torch.cat([slots_of(positions, pages, case.page) for pages in table]).int()
        table = shuffled_table(self.key_lengths, case.page, self.device)
        far = random_slots(case, self.key_lengths, table).flatten(0, 1)
        self._slots = torch.cat([near, (far + window_pages * case.page).where(far >= 0, -1)], 1)

        listed = self._slots[self._slots >= 0]
        query_bytes = self.tokens * case.heads * _ROW * config.dtype.itemsize
        read_bytes = len(listed.unique()) * config.cache_row_bytes + query_bytes
        self.flops = 2 * len(listed) * case.heads * 2 * _ROW
        self.bytes_moved = read_bytes + query_bytes

        pages = window_pages + count_pages(self.key_lengths, case.page)
        shapes = [(self.tokens, case.heads, _ROW), (pages, case.page, _ROW)]
        self.extra_cache: Tensor | None = None
        self.extra_indices = far
        if config.cache_format == "native":
            self.q, self.cache = self._take(pool, shapes, _ROW, DECODE_SETS, read_bytes)
            self.indices, self._values = self._slots, self.cache[-1]
        else:
            (self.q,) = self._take(pool, shapes[:1], _ROW, DECODE_SETS, read_bytes)
            generator = torch.Generator(self.device).manual_seed(1)
            values = torch.randn(shapes[1], device=self.device, generator=generator)
            cache, self._values = _fp8_pages(values, len(self.q))
            self.cache, self.indices = cache[:, :window_pages], near
            self.extra_cache = cache[:, window_pages:] if case.top_k else None
        self.sinks = _MEAN_SINK + torch.linspace(-2, 2, case.heads, device=self.device)

    def calls(self, attention: lt.Attention) -> list[Call]:
        return [
            partial(
                attention.sparse,
                q[..., :_LATENT],
                q[..., _LATENT:],
                self.cache[i],
                self.indices,
                sinks=self.sinks,
                extra=None
                if self.extra_cache is None
                else (self.extra_cache[i], self.extra_indices, None),
                out=self.out[i],
                lse=self.lse[i],
            )
            for i, q in enumerate(self.q)
        ]

    def _lists(self, request: int) -> tuple[Tensor, Tensor]:
        """The slots that each of a request's tokens reads, and those that any of them reads."""
        lists = self._slots.unflatten(0, (self.case.batch, -1))[request]
        return lists, lists[lists >= 0].unique()

    def _last_set(self, request: int, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        keys = self._values.flatten(0, 1)[self._lists(request)[1]][None]
        heads = torch.arange(self.case.heads, device=self.device)
        return heads, self.q[-1][tokens].transpose(0, 1), keys, keys

    def _hidden(self, request: int, rows: Tensor) -> Tensor:
        lists, used = self._lists(request)
        return unlisted(used, lists[rows])

    def _samples(self) -> Iterator[Sample]:
        for sample in super()._samples():
            yield replace(sample, out=sample.out * (sample.lse - self.sinks).sigmoid()[..., None])
