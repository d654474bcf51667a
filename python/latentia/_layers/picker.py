"""A step's use of an `Indexer`: from a layer's projections to the slots that it attends to."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentia._core import Error
from latentia._ops.attention import Attention
from latentia._ops.indexer import Indexer


class IndexerInputs(NamedTuple):
    q: Tensor
    weights: Tensor
    new_keys: Tensor
    new_slots: Tensor
    cache: Tensor


def keys_pool(attention: Attention, indexer: Indexer) -> int:
    """The tokens that one key stands for. Both caches use one block table, so the pages tell."""
    if not isinstance(indexer, Indexer):
        raise Error(f"indexer is a {type(indexer).__name__}; it must be a latentia.Indexer")
    own, other = indexer.config, attention.config
    pool, remainder = divmod(other.page_size, own.page_size)
    limits = ("max_batch", "max_tokens", "max_context")
    if (
        remainder
        or (indexer.device, own.dtype) != (attention.device, other.dtype)
        or any(getattr(own, limit) < getattr(other, limit) for limit in limits)
    ):
        raise Error(
            "the indexer's device, dtype, page size or limits do not fit the attention's; "
            "build it from model.indexer_config(attention.config)"
        )
    return pool


class Picker:
    """Picks keys for a step's sparse tokens, which have the places `keys` and the cache `slots`."""

    def __init__(
        self, indexer: Indexer, pool: int, rows: slice | Tensor, keys: Tensor, slots: Tensor
    ) -> None:
        self._indexer, self._pool, self._rows = indexer, pool, rows
        self.picks: Tensor | None = None
        seen = keys[rows].int() + 1
        if pool == 1:
            self.lengths = seen.clamp(0, indexer.config.top_k)
            return
        # A token also attends to its unfinished group, which lies just before it in its page.
        self._offsets = torch.arange(pool, dtype=torch.int32, device=keys.device)
        unfinished = self._offsets < (seen % pool)[:, None]
        self._own_group = torch.where(unfinished, slots[rows, None].int() - self._offsets, -1)
        self.lengths = ((seen // pool).clamp(0, indexer.config.top_k) + 1) * pool

    def pick(self, inputs: IndexerInputs) -> None:
        self.picks = None  # An earlier layer's memory can serve this one.
        q, weights = inputs.q[self._rows], inputs.weights[self._rows]
        picks = self._indexer.select(q, weights, inputs.cache, slots=True)
        if self._pool > 1:
            members = (picks[..., None] * self._pool + self._offsets).clamp_(min=-1)
            picks = torch.cat([self._own_group, members.flatten(1)], 1)
        self.picks = picks
