"""Rotation, slot lists and compression, against float64."""

import pytest
import torch

import latentia as lt

MISSING = 2**31 - 1


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def frequencies_on(device):
    return (160000 ** -(torch.arange(32) / 32)).to(device)


def transformed(rows, positions, frequencies, weight=None, sign=1):
    rows = rows.double()
    if weight is not None:
        rows = rows * (rows.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight
    angles = sign * (positions[:, None].float() * frequencies).double()
    turns = torch.polar(torch.ones_like(angles), angles)[:, None]
    pairs = torch.view_as_complex(rows[..., -64:].unflatten(-1, (32, 2)).contiguous())
    return torch.cat([rows[..., :-64], torch.view_as_real(pairs * turns).flatten(-2)], -1)


def assert_rounded_once(found, wanted):
    rounding = torch.finfo(found.dtype).eps / 2
    torch.testing.assert_close(found.double(), wanted, rtol=rounding, atol=2e-5)


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.memcheck), torch.float16]
)
@pytest.mark.parametrize(("heads", "width"), [(1, 512), (20, 512), (64, 128)])
@pytest.mark.parametrize("norm", ["none", "plain", "weighted"])
def test_rotate(norm, heads, width, dtype, device):
    torch.manual_seed(0)
    memory = torch.randn(3, heads + 1, width + 8, device=device).to(dtype)
    before, rows = memory.clone(), memory[:, :heads, :width]
    positions, frequencies = integers([0, 3, 1_000_000], device), frequencies_on(device)
    weight = torch.rand(width, device=device) + 0.5 if norm == "weighted" else None
    factor = {"none": None, "plain": 1, "weighted": weight}[norm]
    wanted = transformed(rows, positions, frequencies, factor, -1 if norm == "none" else 1)
    options = {"inverse": True} if norm == "none" else {"norm_epsilon": 1e-6, "norm_weight": weight}
    assert_rounded_once(lt.rotate(rows, positions, frequencies, **options), wanted)
    before[:, :heads, :width] = rows
    assert torch.equal(memory, before)


@pytest.mark.memcheck
def test_lists(device):
    requests, positions = integers([0, 0, 1, -1, 2], device), integers([0, 7, 9, 0, 3], device)
    table = integers([[3, 1], [5, -1]], device)
    places = requests, positions, table, 4
    slots, lengths, new_slots = (integers([9] * size, device) for size in (15, 5, 5))
    slots = slots.view(5, 3)
    lt.list_window(*places, slots, lengths)
    assert lengths.tolist() == [1, 3, 3, 0, 3]
    assert slots.tolist() == [[12, -1, -1], [7, 6, 5], [21, 20, MISSING], [-1] * 3, [MISSING] * 3]

    lt.list_compressed(*places, 2, new_slots, slots.fill_(9), lengths)
    assert lengths.tolist() == [0, 3, 3, 0, 2]
    assert new_slots.tolist() == [-1, 3, MISSING, -1, MISSING]
    assert slots.tolist() == [[9] * 3, [6, 7, 2], [10, 11, MISSING], [9] * 3, [MISSING, MISSING, 9]]


class Stream:
    """One request's values and gates, and the calls that compress them."""

    def __init__(self, owner, ratio, overlaps, tokens=260):
        torch.manual_seed(ratio)
        config, self.device = owner.config, owner.device
        self.width = 512 if isinstance(owner, lt.Attention) else 128
        self.owner, self.ratio, self.overlaps = owner, ratio, overlaps
        channels = self.width * (1 + overlaps)
        both = torch.randn(tokens, 2 * channels, device=self.device) * 3
        self.values, self.gates = both.to(config.dtype).chunk(2, 1)
        self.bias = torch.randn(ratio, channels, device=self.device)
        self.weight = torch.rand(self.width, device=self.device) + 0.5
        self.state = both.new_full((3, 128, 2 * channels), torch.nan, dtype=config.dtype)
        self.compressor = lt.Compressor(config, self.device)

    def compress(self, cache, start, end, table=(0, 1, 2), **changes):
        device, count = self.device, end - start
        positions, requests = integers(range(start, end), device), integers([0] * count, device)
        window, lengths, new_slots = requests.repeat(128).view(-1, 128), *requests.repeat(2, 1)
        lt.list_window(requests, positions, integers([[2, 0, 1]], device), 128, window, lengths)
        lists = new_slots, window[:, :0], lengths
        lt.list_compressed(requests, positions, integers([table], device), 128, self.ratio, *lists)
        options = {
            "position_bias": self.bias,
            "positions": positions,
            "window": window,
            "new_slots": new_slots,
            "inverse_frequencies": frequencies_on(device),
            "norm_epsilon": 1e-6,
            "norm_weight": self.weight,
        }
        new = self.values[start:end], self.gates[start:end]
        self.compressor.compress(cache, self.state, *new, **options | changes)

    def expected(self):
        rows, width = len(self.values) // self.ratio, self.width
        values, gates = (
            each[: rows * self.ratio].double().unflatten(0, (rows, self.ratio))
            for each in (self.values, self.gates)
        )
        gates = gates + self.bias
        if self.overlaps:
            values, gates = (
                torch.cat([each[..., :width].roll(1, 0), each[..., width:]], 1)
                for each in (values, gates)
            )
            gates[0, : self.ratio] = -torch.inf
        pooled = (values * gates.softmax(1)).sum(1, keepdim=True)
        starts = torch.arange(rows, device=self.device) * self.ratio
        return transformed(pooled, starts, frequencies_on(self.device), self.weight)[:, 0]


def owner_of(kind, cache_format, page_size, device):
    fields = {"cache_format": cache_format, "page_size": page_size, "max_tokens": 8, "max_batch": 1}
    if kind == "indexer":
        return lt.Indexer(lt.IndexerConfig(heads=16, top_k=8, max_context=512, **fields), device)
    config = lt.Config(heads=8, softmax_scale=1, latent_dim=448, rope_in_value=True, **fields)
    return lt.Attention(config, device)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kind", "ratio", "fp8"),
    [("rows", 4, "fp8_v4"), ("rows", 128, "fp8_v4"), ("indexer", 4, "fp8")],
)
def test_compress(kind, ratio, fp8, device):
    caches = {}
    for cache_format in ("native", fp8):
        owner = owner_of(kind, cache_format, 128 // ratio, device)
        stream, cache = Stream(owner, ratio, ratio == 4), owner.new_cache(3)
        for start, end in ((0, 3), (3, 4), (4, 4), (4, 127), (127, 129), (129, 260)):
            stream.compress(cache, start, end)
        stream.compressor.check()
        caches[cache_format] = cache
    rows, count = caches["native"].flatten(0, 1), 260 // ratio
    assert_rounded_once(rows[:count], stream.expected())
    assert not rows[count:].any()

    appended, slots = owner.new_cache(3), integers(range(count), device)
    parts = (rows[:count],) if kind == "indexer" else rows[:count].split([448, 64], 1)
    owner.append(appended, *parts, slots)
    assert torch.equal(caches[fp8], appended)


def test_rows_and_state_may_be_pages_of_one_pool(device):
    owner = owner_of("rows", "native", 32, device)
    stream, apart = Stream(owner, 4, True), owner.new_cache(3)
    stream.compress(apart, 0, 100, table=(1,))  # The state takes page 2.
    stream.state.fill_(torch.nan)
    pooled = stream.state.flatten(1)[:, : 32 * 512].unflatten(1, (32, 512))
    stream.compress(pooled, 0, 100, table=(1,))
    assert torch.equal(pooled[1, :25], apart[1, :25])


@pytest.mark.memcheck
def test_slots_outside_the_caches_are_reported_and_skipped(device):
    owner = owner_of("rows", "native", 32, device)
    stream, cache = Stream(owner, 4, True), owner.new_cache(3)
    stream.compress(cache, 0, 8, table=(3,))
    with pytest.raises(lt.Error, match="96"):
        stream.compressor.check()
    stream.state = stream.state[:2]
    stream.compress(cache, 0, 8)
    with pytest.raises(lt.Error, match="slot"):
        stream.compressor.check()
    assert not cache.any()


def test_bad_arguments_are_refused_with_the_cause():
    owner = owner_of("rows", "native", 32, torch.device("cpu"))
    stream, cache = Stream(owner, 4, True), owner.new_cache(3)
    for changes, message in (
        ({"window": torch.zeros(8, 7, dtype=torch.int32)}, "lists 7 slots.* pools 8"),
        ({"position_bias": stream.bias[:0]}, "position_bias is empty"),
        ({"position_bias": stream.bias.bfloat16()}, "position_bias has dtype"),
        ({"norm_epsilon": None}, "without norm_epsilon"),
        ({"norm_epsilon": "small"}, "must be a number"),
        ({"inverse_frequencies": torch.zeros(257)}, "half of a row is 256"),
    ):
        with pytest.raises(lt.Error, match=message):
            stream.compress(cache, 0, 8, **changes)
    with pytest.raises(lt.Error, match="width is 4096"):
        lt.rotate(torch.zeros(1, 1, 4096), torch.zeros(1).int(), torch.zeros(1))
