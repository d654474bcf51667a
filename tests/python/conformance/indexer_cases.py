"""Seeded steps of an indexer, and its oracle in float64, which shares no code with the library.

Whatever a kernel must not read holds NaN or -1.
"""

import itertools

import torch
from torch.nn.functional import pad

from . import formats
from .cases import indptr
from .harness import NAN, int32, normal, poisoned, seeded

# A score may be off by this much of the sum of its terms' magnitudes. Hopper's FP8 tensor cores
# keep about 13 bits of a sum.
NEAR_TIE = {"cpu": 2**-19, "cuda": 2**-12}
PRODUCTS_AT_ONCE = 2**26
POISON = 2**30
# For `ExactCase`, whose heads each look at one value of the key.
DIGITS, OFFSET, HUGE, MINUS_HUGE, MINUS_TINY = 8, 8, 9, 10, 11


def encode_keys(config, k):
    """[..., dim] as a cache stores it, with each key's bytes together."""
    if config.cache_format == "native":
        return k
    codes, scales = formats.encode_blocks(k, formats.BLOCK, formats.engines_scale)
    return torch.cat([codes, formats.as_bytes(scales)], -1)


def to_pages(config, rows):
    return rows if config.cache_format == "native" else formats.in_planes(rows, config.dim)


def real_keys(config, pages):
    if config.cache_format == "native":
        return pages.double().flatten(0, 1)
    codes, scales = (
        formats.from_planes(pages, config.dim).flatten(0, 1).tensor_split([config.dim], 1)
    )
    return formats.block_values(codes, formats.from_bytes(scales, torch.float32), formats.BLOCK)


def real_queries(config, q):
    if q.dtype == torch.float8_e4m3fn or config.cache_format == "native":
        return q.double()
    return formats.block_values(
        *formats.encode_blocks(q, config.dim, formats.engines_scale), config.dim
    )


class IndexerCase:
    """Normal random keys, queries and weights. A test may change the tensors in place."""

    is_exact = False

    def __init__(
        self,
        indexer,
        q_lens,
        kv_lens,
        *,
        ratio=1,
        padding=0,
        seed=0,
        e4m3=False,
        slots=False,
        k=None,
    ):
        """`k` holds all requests' keys, one request after the other."""
        self.indexer, self.config, self.device = indexer, indexer.config, indexer.device
        config, generator = self.config, seeded(self.device, seed)
        self.ratio, self.slots, self.max_q_len = ratio, slots, max(q_lens, default=1)
        self.q_indptr, self.kv_lens = indptr(q_lens, self.device), int32(kv_lens, self.device)
        tokens = sum(q_lens) + padding

        # Magnitudes differ, so that no head's or key's scale can pass for another's.
        def varied(*shape):
            sizes = normal(generator, *shape[:-1], 1, dtype=config.dtype).abs_().clamp_(0.2, 2)
            return normal(generator, *shape, dtype=config.dtype) * sizes

        self.q = varied(tokens, config.heads, config.dim)
        self.weights = normal(generator, tokens, config.heads, dtype=torch.float32)
        self.q[sum(q_lens) :] = self.weights[sum(q_lens) :] = NAN
        if e4m3:
            self.q = self.q.to(torch.float8_e4m3fn)
        self.out = torch.empty(tokens, config.top_k, dtype=torch.int32, device=self.device)

        counts = int32(kv_lens, "cpu") // ratio
        width = max(kv_lens, default=0) // ratio // config.page_size + 2
        used = torch.arange(width) * config.page_size < counts[:, None]
        # The first and last pages belong to nobody: a kernel that clamps an entry reads poison.
        pages = torch.randperm(int(used.sum()), generator=seeded("cpu", seed)) + 1
        table = torch.full(used.shape, -1, dtype=torch.int32).masked_scatter(used, pages.int())
        self.block_table = table.to(self.device)
        stored = encode_keys(config, varied(int(counts.sum()), config.dim) if k is None else k)
        rows = poisoned((len(pages) + 2) * config.page_size, stored.shape[-1], like=stored)
        is_key = torch.arange(width * config.page_size) < counts[:, None]
        rows[self.slots_of(table)[is_key].to(self.device)] = stored
        self.keys = to_pages(config, rows.unflatten(0, (-1, config.page_size)))

    def slots_of(self, pages):
        offsets = torch.arange(self.config.page_size, device=pages.device)
        return (pages[..., None] * self.config.page_size + offsets).flatten(-2)

    def plan(self):
        self.indexer.plan(self.q_indptr, self.kv_lens, self.block_table, self.max_q_len, self.ratio)

    def select(self):
        return self.indexer.select(self.q, self.weights, self.keys, self.slots, self.out)

    def launch(self):
        self.plan()
        self.select()

    def run(self):
        """Returns a copy, so that the next run does not change it."""
        self.out.fill_(POISON)
        self.launch()
        return self.out.clone()

    def verify(self):
        picked = self.run()
        self.indexer.check()
        self.assert_right()
        return picked

    def assert_right(self, bad=(), ranges=None):
        """The `bad` requests have no keys. `ranges` stands in for a bad q_indptr's rows."""
        is_owned = torch.zeros(len(self.out), dtype=torch.bool, device=self.device)
        ranges = ranges or itertools.pairwise(self.q_indptr.tolist())
        for request, ((begin, end), length) in enumerate(
            zip(ranges, self.kv_lens.tolist(), strict=True)
        ):
            if request in bad or length < self.ratio:
                continue
            is_owned[begin:end] = True
            count = length // self.ratio
            pages = self.block_table[request, : -(-count // self.config.page_size)].long()
            keys = real_keys(self.config, self.keys[pages])[:count]
            step = max(PRODUCTS_AT_ONCE // (self.config.heads * count), 1)
            for first in range(begin, end, step):
                tokens = torch.arange(first, min(first + step, end), device=self.device)
                visible = (length - (end - 1 - tokens)).clamp(min=0) // self.ratio
                self.assert_rows_right(
                    slice(first, first + len(tokens)), visible, keys, self.slots_of(pages)
                )
        assert (self.out[~is_owned] == -1).all(), "a row without keys holds more than -1"

    def assert_rows_right(self, rows, visible, keys, slots):
        def require(holds, problem):
            wrong = ((~holds).nonzero()[:, 0] + rows.start).tolist()
            assert not wrong, (
                f"tokens {wrong[:8]} {problem}; the first is {self.out[wrong[0]].tolist()[:40]}"
            )

        picked, columns = self.out[rows].long(), torch.arange(len(keys), device=self.device)
        counts = visible.clamp(max=self.config.top_k)
        is_pick = torch.arange(self.config.top_k, device=self.device) < counts[:, None]
        require(
            torch.where(is_pick, picked >= 0, picked == -1).all(1),
            "are not their picks and then -1",
        )
        if self.slots:
            ordered, positions = slots.sort()
            places = torch.searchsorted(ordered, picked).clamp(max=len(slots) - 1)
            require(
                ((ordered[places] == picked) | ~is_pick).all(1), "have a slot of no key of theirs"
            )
            picked = positions[places]
        require(((picked < visible[:, None]) | ~is_pick).all(1), "have a key that they do not see")
        is_chosen = torch.zeros(len(picked), len(keys) + 1, dtype=torch.bool, device=self.device)
        is_chosen = is_chosen.scatter_(1, picked.masked_fill(~is_pick, len(keys)), True)[:, :-1]
        require(is_chosen.sum(1) == counts, "have a key twice")

        q, weights = real_queries(self.config, self.q[rows]), self.weights[rows, None].double()
        scores = (weights @ (q @ keys.T).relu_())[:, 0]
        is_left = (columns < visible[:, None]) & ~is_chosen
        if self.is_exact:
            # Below every float32, and then below that.
            ranks = scores.float().double().nan_to_num(-1e200, 1e100, -1e100)
            ranks.masked_fill_(columns >= visible[:, None], -1e300)
            # Adding zero turns -0 into +0, which a sort by bits would keep apart.
            order = (ranks + 0.0).sort(descending=True, stable=True).indices
            require(
                (is_chosen.gather(1, order) == (columns < counts[:, None])).all(1),
                "are not the exact best",
            )
        else:
            slack = NEAR_TIE[self.device.type] * (weights.abs() @ q.abs())[:, 0] @ keys.abs().T
            worst_chosen = (scores + slack).masked_fill_(~is_chosen, torch.inf).amin(1)
            best_left = (scores - slack).masked_fill_(~is_left, -torch.inf).amax(1)
            require(worst_chosen >= best_left, "have left out a clearly better key")


class ExactCase(IndexerCase):
    """Scores that every kernel computes without rounding, so that only one set is right.

    A key's score is its entry of `values`, from -2**23 up to 2**24, times 2**-23. The key holds the
    entry's octal digits, and each head weighs one digit. An entry may also be NaN, ±inf or -0.
    """

    is_exact = True

    def __init__(self, indexer, q_lens, kv_lens, values, **options):
        config = indexer.config
        values = values.to(indexer.device, torch.float64)
        is_plain = values.isfinite()
        is_negative = is_plain & (values < 0)
        whole = (torch.where(is_plain, values, 0) + is_negative * 2.0**23).long()
        k = torch.zeros(len(values), config.dim, device=indexer.device)
        k[:, :DIGITS] = whole[:, None] >> 3 * torch.arange(DIGITS, device=k.device) & 7
        k[:, OFFSET] = is_negative
        k[:, HUGE] = values.isposinf() * 2.0**100
        k[:, MINUS_HUGE] = values.isneginf() * 2.0**100
        k[:, MINUS_TINY] = ((values == 0) & values.signbit()) * 2.0**-30
        k[:, 0].masked_fill_(values.isnan(), NAN)
        super().__init__(indexer, q_lens, kv_lens, k=k.to(config.dtype), **options)

        weights = [
            *(2.0 ** (3 * digit - 23) for digit in range(DIGITS)),
            -1,
            2.0**100,
            -(2.0**100),
            -(2.0**-126),
        ]
        self.weights[:] = pad(torch.tensor(weights), (0, config.heads - len(weights)))
        q = torch.eye(config.heads, config.dim, device=k.device).expand(self.q.shape)
        self.q = q.to(self.q.dtype).contiguous()
