"""Seeded random steps. Whatever a kernel must not read holds NaN or -1."""

import itertools
import math
import random
import re

import torch

from . import formats, oracle, support
from .harness import NAN, int32, normal, poisoned, seeded


def indptr(lengths, device):
    return int32([0, *itertools.accumulate(lengths)], device)


def words(values, device):
    """Unsigned 64-bit masks as int64."""
    return torch.tensor(
        [value - (value >> 63 << 64) for value in values], dtype=torch.int64, device=device
    )


def random_tree(tokens, seed):
    """Each token's ancestors and itself. A request too long for a tree gets words of no meaning."""
    draw, masks = random.Random(seed), []
    for token in range(tokens):
        ancestors = draw.choice(masks[-5:]) if masks else 0
        masks.append(ancestors | 1 << token % 64)
    return masks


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
        got, exact = (self.out, self.lse), exact or self.exact()
        oracle.assert_right(got, exact, self.q_indptr, unspecified, **self.limits())

    def limits(self):
        """Those that differ from an exact kernel's."""
        return {}

    def verify(self):
        result = self.run()
        self.attention.check()
        self.assert_right()
        return result


class AbsorbedCase(Case):
    def __init__(self, attention, q_lens, causal, padding, seed, logit_deviation):
        config = attention.config
        width = config.latent_dim + config.rope_dim * config.rope_in_value
        super().__init__(attention, q_lens, causal, padding, seed, width)
        q = self.queries(config.latent_dim + config.rope_dim, logit_deviation)
        self.q_latent = q[..., : config.latent_dim].contiguous()
        self.q_rope = q[..., config.latent_dim :].contiguous()
        self.scale = formats.new_scale(config, self.device)

    def random_cache(self, is_unused, unused=NAN):
        """`is_unused` is [pages, page_size]."""
        config = self.config
        rows = self.normal(*is_unused.shape, config.latent_dim + config.rope_dim)
        block_size = {"fp8_block": formats.BLOCK, "fp8_v4": formats.V4_BLOCK}.get(
            config.cache_format
        )
        if block_size:  # So that no block can pass for another.
            for block in rows.split(block_size, -1):
                block *= self.normal(*is_unused.shape, 1).abs_().clamp_(0.3, 1.5)
        if config.cache_format != "native" and math.isnan(unused):
            unused = formats.NAN_BYTE
        cache = formats.encode(config, rows, self.scale)
        return formats.to_pages(
            config, cache.masked_fill_(is_unused[..., None].to(self.device), unused)
        )


class DecodeCase(AbsorbedCase):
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
        tree=False,
        forks=None,
        e4m3_queries=True,
    ):
        """`forks` maps a request to another and a number of keys, whose full pages it shares.

        They are applied in order, and with them the plan has `shared_prefixes`.
        `e4m3_queries` applies to `fp8_products`, where such queries allow much tighter limits.
        """
        config = attention.config
        super().__init__(attention, q_lens, causal, padding, seed, logit_deviation)
        self.logit_deviation, self.e4m3_queries = logit_deviation, e4m3_queries
        if config.fp8_products and e4m3_queries:
            self.q_latent, self.q_rope = map(formats.e4m3_precision, (self.q_latent, self.q_rope))
        self.max_q_len = max(q_lens, default=1)
        self.kv_lens = int32(kv_lens, self.device)
        masks = [
            mask for n, size in enumerate(q_lens) for mask in random_tree(size * tree, seed + n)
        ]
        self.tree_mask = words(masks + [0] * padding, self.device) if tree else None

        width = table_width or max(kv_lens, default=0) // config.page_size + 2
        starts = torch.arange(width) * config.page_size
        filled = (int32(kv_lens, "cpu")[:, None] - starts).clamp(0, config.page_size)
        used = filled > 0
        # The first and last pages belong to nobody: a kernel that clamps an entry reads poison.
        pages = torch.randperm(int(used.sum()), generator=seeded("cpu", seed)) + 1
        table = torch.full(used.shape, -1, dtype=torch.int32).masked_scatter(used, pages.int())
        self.shared_prefixes = forks is not None
        for request, (source, keys) in (forks or {}).items():
            shared = min(keys, kv_lens[request], kv_lens[source]) // config.page_size
            table[request, :shared] = table[source, :shared]
        self.block_table = table.to(self.device)
        page_fill = torch.zeros(len(pages) + 2, dtype=torch.int64).index_put((pages,), filled[used])
        tails = torch.arange(config.page_size) >= page_fill[:, None]
        self.cache = self.random_cache(tails, unused)

    def runs_fp8_products(self):
        kernel = self.attention.decode_kernel
        return self.config.fp8_products and bool(re.fullmatch(support.ROUNDING, kernel))

    def limits(self):
        if not self.runs_fp8_products():
            return {}
        if self.e4m3_queries:
            lse_tolerance = oracle.fp8_scores_tolerance(self.logit_deviation)
            return {"limit": oracle.FP8_WEIGHTS_ERROR, "lse_tolerance": lse_tolerance}
        return {
            "limit": oracle.FP8_PRODUCTS_ERROR,
            "lse_tolerance": oracle.FP8_PRODUCTS_LSE_TOLERANCE,
        }

    def plan(self):
        step = (self.q_indptr, self.kv_lens, self.block_table, self.max_q_len, self.causal)
        self.attention.plan(*step, tree_mask=self.tree_mask, shared_prefixes=self.shared_prefixes)

    def decode(self):
        return self.attention.decode(
            self.q_latent, self.q_rope, self.cache, self.scale, out=self.out, lse=self.lse
        )

    def launch(self):
        self.plan()
        self.decode()

    def exact(self):
        step = (self.q_indptr, self.kv_lens, self.block_table, self.causal)
        inputs = (self.q_latent, self.q_rope, self.cache)
        return oracle.decode(self.config, *inputs, *step, self.scale, self.tree_mask)


class SparseCase(AbsorbedCase):
    """Each token is a request. `gaps` is the share of its list that is negative."""

    def __init__(
        self, attention, tokens, top_k, *, gaps=0.0, seed=0, logit_deviation=1.5, unused=NAN
    ):
        super().__init__(attention, [1] * tokens, False, 0, seed, logit_deviation)
        self.draws = seeded("cpu", seed)
        self.cache, self.indices = self.random_list(top_k, self.config.page_size, gaps, unused)
        self.options = {}
        self.max_logits = None

    def random_list(self, top_k, page_size, gaps=0.0, unused=NAN):
        slots = (2 * top_k // page_size + 3) * page_size
        # The first and last slots belong to nobody: a kernel that clamps an index reads poison.
        indices = torch.randint(1, slots - 1, (self.tokens, top_k), generator=self.draws)
        indices[torch.rand(self.tokens, top_k, generator=self.draws) < gaps] = -1
        is_unused = torch.ones(slots, dtype=torch.bool)
        is_unused[indices[indices >= 0]] = False
        return self.random_cache(is_unused.view(-1, page_size), unused), int32(indices, self.device)

    def cut_list(self, indices, lengths=None):
        """The lengths, random unless given. Past them are slots of poison or of no cache."""
        top_k = indices.shape[1]
        if lengths is None:
            lengths = torch.randint(0, top_k + 1, (self.tokens,), generator=self.draws)
        lengths, columns = int32(lengths, self.device), torch.arange(top_k, device=self.device)
        indices.copy_(torch.where(columns >= lengths[:, None], columns % 2 * (2**31 - 1), indices))
        return lengths

    def add_lengths(self, lengths=None):
        self.options["lengths"] = self.cut_list(self.indices, lengths)

    def add_extra(self, top_k, page_size, *, gaps=0.0, cut=False, lengths=None):
        cache, indices = self.random_list(top_k, page_size, gaps)
        lengths = self.cut_list(indices, lengths) if cut or lengths else None
        self.options["extra"] = cache, indices, lengths

    def add_sinks(self):
        """Near the LSEs, so that they matter."""
        sinks = 2 * torch.randn(self.config.heads, generator=self.draws) + 4
        self.options["sinks"] = sinks.to(self.device)

    def add_max_logits(self):
        self.max_logits = torch.full_like(self.lse, NAN)

    def arguments(self):
        return self.q_latent, self.q_rope, self.cache, self.indices, self.scale

    def launch(self):
        outputs = {"out": self.out, "lse": self.lse, "max_logits": self.max_logits}
        self.attention.sparse(*self.arguments(), **outputs, **self.options)

    def exact(self):
        return oracle.sparse(self.config, *self.arguments(), **self.options)[:2]

    def assert_right(self, exact=None, unspecified=()):
        super().assert_right(exact, unspecified)
        if self.max_logits is not None:
            largest = oracle.sparse(self.config, *self.arguments(), **self.options)[2]
            torch.testing.assert_close(self.max_logits, largest.float(), **oracle.LSE_TOLERANCE)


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
