"""Context-parallel decode: each request's keys are spread over the ranks of a process group."""

import torch
import torch.distributed as dist
from torch import Tensor

from latentia._core import Error
from latentia._ops.attention import Attention

__all__ = ["ContextParallel"]


class ContextParallel:
    """Key i of a request lives on rank `i // interleave % ranks`.

    Every rank passes the same queries and the same, whole lengths, with its own cache and block
    table, and gets the same result. `group` defaults to all processes.
    """

    def __init__(
        self, attention: Attention, group: "dist.ProcessGroup | None" = None, interleave: int = 1
    ) -> None:
        if not isinstance(interleave, int) or interleave < 1:
            raise Error(f"interleave is {interleave!r}; it must be a positive integer")
        self.attention = attention
        self._group = group
        self._interleave = interleave
        self._rank = dist.get_rank(group)
        self._ranks = dist.get_world_size(group)

    def local_lengths(self, kv_lens: Tensor) -> Tensor:
        """How many of each request's first `kv_lens` keys this rank holds."""
        run, period = self._interleave, self._interleave * self._ranks
        return kv_lens // period * run + (kv_lens % period - self._rank * run).clamp(0, run)

    def slots(
        self, q_indptr: Tensor, kv_lens: Tensor, block_table: Tensor, *, tokens: int
    ) -> Tensor:
        """The slots for `Attention.append`: -1 for padding, and for other ranks' tokens."""
        return self._locate(q_indptr, kv_lens, block_table, tokens)[2]

    def plan(self, q_indptr: Tensor, kv_lens: Tensor, block_table: Tensor, *, tokens: int) -> None:
        """Plans a causal step of `tokens` rows, which may be at most the config's `max_batch`."""
        if tokens > (limit := self.attention.config.max_batch):
            raise Error(
                f"tokens is {tokens}; each is planned as a request, and max_batch is {limit}"
            )
        # Successive tokens do not see successive numbers of this rank's keys, as the causal mask
        # would have it. So each token becomes a request of its own, with its own length.
        requests, keys, _ = self._locate(q_indptr, kv_lens, block_table, tokens)
        table = block_table[requests] if len(block_table) else block_table.new_zeros(tokens, 1)
        one_each = torch.arange(tokens + 1, dtype=torch.int32, device=keys.device)
        self.attention.plan(one_each, self.local_lengths((keys + 1) * (requests >= 0)), table)

    def decode(
        self, q_latent: Tensor, q_rope: Tensor, cache: Tensor, scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`Attention.decode` over the keys of all ranks."""
        out, lse = self.attention.decode(q_latent, q_rope, cache, scale)
        all_lse = lse.new_empty(self._ranks, *lse.shape)
        dist.all_gather(list(all_lse.unbind()), lse, group=self._group)
        total_lse = all_lse.logsumexp(0)
        share = torch.where(lse.isneginf(), 0, (lse - total_lse).exp())
        # In float32, so that the error does not grow with the ranks.
        total = out * share.unsqueeze(2)
        dist.all_reduce(total, group=self._group)
        return total.to(out.dtype), total_lse

    def _locate(
        self, q_indptr: Tensor, kv_lens: Tensor, block_table: Tensor, tokens: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's request, its place among all of that request's keys, and its slot here."""
        if not (isinstance(tokens, int) and tokens >= 0):
            raise Error(f"tokens is {tokens!r}; it must be an integer, at least 0")
        requests, keys = torch.empty(2, tokens, dtype=torch.int32, device=self.attention.device)
        slots = torch.empty_like(keys, dtype=torch.int64)
        self.attention.locate(
            q_indptr,
            kv_lens,
            block_table,
            keys,
            slots,
            requests=requests,
            rank=self._rank,
            ranks=self._ranks,
            interleave=self._interleave,
        )
        return requests, keys, slots
