"""One forward pass of a patched model, as steps over the real tokens of its padded batch."""

import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from latentia._layers.rotary import Frequencies
from latentia.integrations._paged_cache import PagedLayer, block_table


@dataclass
class Part:
    """As many of a call's tokens as one step holds."""

    tokens: slice
    q_lens: list[int] = field(default_factory=list)
    kv_lens: list[int] = field(default_factory=list)
    picks: Tensor | None = None
    """Those of the latest layer with an indexer."""


@dataclass(frozen=True)
class Placed:
    """A call's tensors on one of the model's devices."""

    rows: Tensor | None
    """The real tokens among the padded ones, or None if all are real."""
    positions: Tensor
    table: Tensor
    frequencies: Frequencies | None

    def select(self, padded: Tensor) -> Tensor:
        return padded if self.rows is None else padded[self.rows]

    def padded(self, outs: list[Tensor], like: Tensor) -> Tensor:
        """The parts' outputs in their places of the padded batch."""
        out = outs[0] if len(outs) == 1 else torch.cat(outs)
        if self.rows is not None:
            out = out.new_zeros(like.flatten(0, 1).shape).index_copy_(0, self.rows, out)
        return out.view_as(like)


class Call:
    """`frequencies` are the rotary module's, or None where only its output describes it."""

    def __init__(
        self,
        caches: dict[int, PagedLayer],
        mask: Tensor,
        positions: Tensor,
        frequencies: Frequencies | None,
        max_tokens: int,
        page_size: int,
    ) -> None:
        self.caches, self.mask = caches, mask
        new = mask[:, mask.shape[1] - positions.shape[1] :]
        q_lens, kv_lens = torch.stack([new.sum(1), mask.sum(1)]).tolist()
        tokens = sum(q_lens)
        self.longest = max(kv_lens)
        self.pages_each = max(1, -(-self.longest // page_size))
        self.parts = [
            _cut_part(q_lens, kv_lens, start, start + max_tokens)
            for start in range(0, max(tokens, 1), max_tokens)
        ]
        self._rows = None if tokens == new.numel() else new.flatten().nonzero().squeeze(1)
        positions = positions.to(mask.device).expand(new.shape).flatten().contiguous()
        self._positions = positions if self._rows is None else positions[self._rows]
        self._frequencies = frequencies
        self._placed: dict[torch.device, Placed] = {}

    def on(self, device: torch.device) -> Placed:
        if device not in self._placed:
            fixed = self._frequencies
            self._placed[device] = Placed(
                None if self._rows is None else self._rows.to(device),
                self._positions.to(device),
                block_table(len(self.mask), self.pages_each, device),
                fixed and Frequencies(fixed.inverse.to(device, torch.float32), fixed.scale),
            )
        return self._placed[device]


def _cut_part(q_lens: list[int], kv_lens: list[int], start: int, stop: int) -> Part:
    part = Part(slice(start, stop))
    for end, queries, keys in zip(itertools.accumulate(q_lens), q_lens, kv_lens, strict=True):
        later = min(max(end - stop, 0), queries)
        part.q_lens.append(min(max(end - start, 0), queries) - later)
        part.kv_lens.append(keys - later)
    return part
