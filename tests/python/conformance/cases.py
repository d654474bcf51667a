"""Seeded random steps. Whatever a kernel must not read holds NaN or -1."""

import itertools
import math

import torch

from . import oracle
from .harness import NAN, int32, normal, poisoned, seeded


def indptr(lengths, device):
    return int32([0, *itertools.accumulate(lengths)], device)


class Case:
    """A test may replace the tensors or change them in place before it calls `run` or `exact`."""

    def __init__(self, attention, q_lens, causal, padding, seed, width):
        self.attention, self.config, self.device = attention, attention.config, attention.device
        self.causal = causal
        self.generator = seeded(self.device, seed)
        self.q_indptr = indptr(q_lens, self.device)
        self.live_tokens = sum(q_lens)
        self.tokens = self.live_tokens + padding
        shape = (self.tokens, self.config.heads)
        self.out = torch.full((*shape, width), NAN, dtype=self.config.dtype, device=self.device)
        self.lse = poisoned(*shape, like=self.out, dtype=torch.float32)

    def normal(self, *shape, deviation=1.0):
        return normal(self.generator, *shape, dtype=self.config.dtype, deviation=deviation)

    def queries(self, width, logit_deviation):
        deviation = logit_deviation / (self.config.softmax_scale * math.sqrt(width))
        q = self.normal(self.tokens, self.config.heads, width, deviation=deviation)
        q[self.live_tokens :] = NAN
        return q

    def poison_outputs(self):
        self.out.fill_(NAN)
        self.lse.fill_(NAN)

    def run(self):
        """Returns copies, so that the next run does not change them."""
        self.poison_outputs()
        self.launch()
        return self.out.clone(), self.lse.clone()

    def assert_right(self, exact=None, unspecified=()):
        oracle.assert_right((self.out, self.lse), exact or self.exact(), self.q_indptr, unspecified)

    def verify(self):
        result = self.run()
        self.attention.check()
        self.assert_right()
        return result


class DecodeCase(Case):
    def __init__(
        self,
        attention,
        q_lens,
        kv_lens,
        *,
        causal=True,
        padding=0,
        seed=0,
        logit_deviation=1.5,
        table_width=None,
        unused=NAN,
    ):
        config = attention.config
        super().__init__(attention, q_lens, causal, padding, seed, config.latent_dim)
        self.max_q_len = max(q_lens, default=1)
        self.kv_lens = int32(kv_lens, self.device)
        row = config.latent_dim + config.rope_dim
        q = self.queries(row, logit_deviation)
        self.q_latent = q[..., : config.latent_dim].contiguous()
        self.q_rope = q[..., config.latent_dim :].contiguous()

        width = table_width or max(kv_lens, default=0) // config.page_size + 2
        starts = torch.arange(width) * config.page_size
        filled = (int32(kv_lens, "cpu")[:, None] - starts).clamp(0, config.page_size)
        used = filled > 0
        # The first and last pages belong to nobody: a kernel that clamps an entry reads poison.
        pages = torch.randperm(int(used.sum()), generator=seeded("cpu", seed)) + 1
        table = torch.full(used.shape, -1, dtype=torch.int32).masked_scatter(used, pages.int())
        self.block_table = table.to(self.device)
        page_fill = torch.zeros(len(pages) + 2, dtype=torch.int64).index_put((pages,), filled[used])
        tails = torch.arange(config.page_size) >= page_fill[:, None]
        self.cache = self.normal(*tails.shape, row)
        self.cache.masked_fill_(tails[..., None].to(self.device), unused)

    def plan(self):
        self.attention.plan(
            self.q_indptr, self.kv_lens, self.block_table, self.max_q_len, self.causal
        )

    def decode(self):
        return self.attention.decode(
            self.q_latent, self.q_rope, self.cache, out=self.out, lse=self.lse
        )

    def launch(self):
        self.plan()
        self.decode()

    def exact(self):
        step = (self.q_indptr, self.kv_lens, self.block_table, self.causal)
        return oracle.decode(self.config, self.q_latent, self.q_rope, self.cache, *step)


class PrefillCase(Case):
    def __init__(
        self, attention, q_lens, kv_lens, *, causal=True, padding=0, seed=0, logit_deviation=1.5
    ):
        config = attention.config
        super().__init__(attention, q_lens, causal, padding, seed, config.value_dim)
        self.kv_indptr = indptr(kv_lens, self.device)
        self.q = self.queries(config.nope_dim + config.rope_dim, logit_deviation)
        keys = sum(kv_lens) + padding
        self.k_nope = self.normal(keys, config.heads, config.nope_dim)
        self.k_rope = self.normal(keys, config.rope_dim)
        self.v = self.normal(keys, config.heads, config.value_dim)
        self.poison_keys(slice(sum(kv_lens), None))

    def poison_keys(self, rows):
        for tensor in (self.k_nope, self.k_rope, self.v):
            tensor[rows] = NAN

    def arguments(self):
        return self.q, self.k_nope, self.k_rope, self.v, self.q_indptr, self.kv_indptr, self.causal

    def launch(self):
        self.attention.prefill(*self.arguments(), out=self.out, lse=self.lse)

    def exact(self):
        return oracle.prefill(self.config, *self.arguments())
