"""The shapes that are timed, and the times that other libraries took on them."""

import csv
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

from latentia._core import Error

# The keys in the first 32, 64 and 128 requests of the trace on which the peers were timed.
_RECORDED_TRACE_KEYS = {32: 441_842, 64: 779_989, 128: 1_889_536}
_MOST_ROWS = 2**27  # 144 GiB of cache in each input set.
_SKEW = 128
_SIZES = ("batch", "heads", "q_len", "kv_len", "page", "top_k", "window", "prefix", "prefixes")
_FLAGS = ("causal", "tree", "invariant", "shared_prefixes", "fp8_products")
_CHOICES = {
    "operation": ("decode", "prefill", "sparse", "indexer", "v4", "layer"),
    "lengths": ("same", "ramp", "skew", "trace"),
    "cache": ("native", "fp8", "fp8_block", "fp8_v4"),
    **dict.fromkeys(_FLAGS, ("0", "1")),
}
# The fields that only some operations have, with their defaults.
_OWN_FIELDS = {
    "sparse": {"top_k": "2048"},
    "indexer": {"top_k": "2048"},
    "v4": {"top_k": "512", "window": "128"},
}

SUITES = (
    "decode",
    "prefill",
    "fp8",
    "tree",
    "invariant",
    "prefix",
    "sparse",
    "indexer",
    "v4",
    "layer",
    "cpu",
)

_FEW_HEADS = ("tp8-bulk", "tp8-ragged", "kimi-tp8", "trace-tp8")
_PRODUCTS = {"cache": "fp8", "fp8_products": True}
_DECODE_GROUPS = ("bandwidth", "compute", "latency", "pages")
# Cases with one thing changed, each timed against its base: the suite, the group, the prefix of the
# names, the bases by name or group, and the change. No base is a prefill case, though some share a
# name with one.
_VARIANTS: tuple[tuple[str, str, str, Sequence[str], Mapping[str, Any]], ...] = (
    ("fp8", "fp8-bandwidth", "fp8", _FEW_HEADS, {"cache": "fp8"}),
    ("fp8", "fp8-block-bandwidth", "fp8-block", _FEW_HEADS, {"cache": "fp8_block"}),
    ("fp8", "fp8-compute", "fp8", ["compute"], {"cache": "fp8"}),
    ("fp8", "fp8-block-compute", "fp8-block", ["compute"], {"cache": "fp8_block"}),
    ("fp8", "fp8-products-bandwidth", "fp8-products", _FEW_HEADS, _PRODUCTS),
    ("fp8", "fp8-products-compute", "fp8-products", ["compute"], _PRODUCTS),
    ("tree", "tree", "tree", ["r1-tp8-mtp3", "chain"], {"tree": True}),
    ("invariant", "invariant", "invariant", _DECODE_GROUPS, {"invariant": True}),
    ("prefix", "prefix-unflagged", "unflagged", ["prefix"], {"shared_prefixes": False}),
    ("prefix", "prefix-unshared", "unshared", ["bandwidth"], {"shared_prefixes": True}),
    ("sparse", "sparse-16-heads", "16-heads", ["sparse-kimi-dp"], {"heads": 16}),
)


@dataclass(frozen=True, kw_only=True)
class Case:
    suite: str = "custom"
    group: str = "custom"
    name: str = ""
    operation: str = "decode"
    batch: int = 1
    heads: int = 16
    q_len: int = 1
    kv_len: int = 4096
    lengths: str = "same"
    page: int = 64
    causal: bool = True
    top_k: int = 0
    window: int = 0
    """In DeepSeek-V4, the latest tokens. `kv_len` and `top_k` then count compressed rows."""
    cache: str = "native"
    tree: bool = False
    invariant: bool = False
    prefix: int = 0
    """Keys that a request shares with its neighbours, before those that `kv_len` counts."""
    prefixes: int = 1
    """How many different ones there are, each for an equal part of the batch."""
    shared_prefixes: bool = False
    fp8_products: bool = False
    base: str = ""
    """The name of the listed case that this one varies."""

    def key_lengths(self, trace: Sequence[int] = ()) -> list[int]:
        lengths = trace[: self.batch] if self.lengths == "trace" else self._spread(self.kv_len)
        # The queries of an indexer or a layer are among its keys.
        least = self.q_len if self.operation in ("indexer", "layer") else 0
        return [self.prefix + max(length, least) for length in lengths]

    def query_lengths(self) -> list[int]:
        if self.operation != "prefill":
            return [self.q_len] * self.batch
        return self._spread(self.q_len)

    def _spread(self, length: int) -> list[int]:
        if self.lengths == "ramp":
            return [max(1, length * (2 * i + 1) // self.batch) for i in range(self.batch)]
        first = _SKEW * length if self.lengths == "skew" else length
        return [first] + [length] * (self.batch - 1)

    def named_by_shape(self) -> "Case":
        if (rows := self.batch * max(self.q_len, self.prefix + self.kv_len)) > _MOST_ROWS:
            raise Error(f"batch times length is {rows:,}; it must fit in {_MOST_ROWS:,} rows")
        parts = [self.operation] * (self.operation in ("indexer", "layer"))
        parts += [f"b{self.batch}", f"h{self.heads}", f"q{self.q_len}", f"k{self.kv_len}"]
        parts += [self.lengths] * (self.lengths != "same")
        parts += [f"page{self.page}"] * (self.page != Case.page)
        parts += [f"top{self.top_k}"] if self.top_k else ["unmasked"] * (not self.causal)
        parts += [f"window{self.window}"] * (self.window > 0)
        parts += [self.cache] * (self.cache != Case.cache)
        parts += ["products"] * self.fp8_products
        parts += [f"{self.prefixes}x{self.prefix}"] * (self.prefix > 0)
        parts += ["shared"] * self.shared_prefixes
        parts += ["tree"] * self.tree + ["invariant"] * self.invariant
        return replace(self, group=f"custom-{self.operation}", name="-".join(parts))


def _rows(name: str) -> list[dict[str, str]]:
    text = resources.files("latentia._tools.bench").joinpath(name).read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))


def _case(fields: Mapping[str, str]) -> Case:
    typed = {
        key: int(text) if key in _SIZES else text == "1" if key in _FLAGS else text
        for key, text in fields.items()
        if text is not None  # A row may leave out its last columns.
    }
    return Case(**typed)  # type: ignore[arg-type]


def listed_cases() -> list[Case]:
    plain = [_case(row) for row in _rows("cases.csv")]
    variants = [
        replace(
            case, suite=suite, group=group, name=f"{prefix}-{case.name}", base=case.name, **change
        )
        for suite, group, prefix, bases, change in _VARIANTS
        for case in plain
        if case.operation != "prefill" and (case.name in bases or case.group in bases)
    ]
    return sorted(plain + variants, key=lambda case: SUITES.index(case.suite))


def base_of(variant: Case) -> Case:
    key = variant.base, variant.operation
    return next(case for case in listed_cases() if (case.name, case.operation) == key)


def select_cases(suites: Iterable[str], groups: Sequence[str], names: Sequence[str]) -> list[Case]:
    """The cases of `suites` that match a group or a name, or all of them if neither is given."""
    cases = [case for case in listed_cases() if case.suite in suites]
    if not groups and not names:
        return cases
    chosen: set[Case] = set()
    for field, patterns in (("group", groups), ("name", names)):
        for pattern in patterns:
            found = {case for case in cases if fnmatch.fnmatchcase(getattr(case, field), pattern)}
            if not found:
                known = ", ".join(dict.fromkeys(getattr(case, field) for case in cases))
                raise Error(f"no case has the {field} {pattern!r}; there are: {known or 'none'}")
            chosen |= found
    return [case for case in cases if case in chosen]


def parse_shape(text: str) -> Case:
    """From ``batch=8,heads=16,...``."""
    fields = {}
    for item in text.split(","):
        key, _, value = (part.strip() for part in item.partition("="))
        if key in _SIZES:
            if not value.isdecimal() or not 1 <= int(value) <= _MOST_ROWS:
                raise Error(f"{key} is {value!r}; it must be from 1 to {_MOST_ROWS}")
        elif key not in _CHOICES:
            raise Error(f"a shape has no field {key!r}; it has {', '.join([*_SIZES, *_CHOICES])}")
        elif value not in _CHOICES[key]:
            raise Error(f"{key} is {value!r}; it must be one of {', '.join(_CHOICES[key])}")
        fields[key] = value
    if fields.get("operation") == "prefill":
        fields.setdefault("q_len", fields.get("kv_len", str(Case.kv_len)))
        fields.setdefault("kv_len", fields["q_len"])
    operation = fields.get("operation", "decode")
    own = _OWN_FIELDS.get(operation, {})
    for key in ("top_k", "window"):
        if key in fields and key not in own:
            takers = " or ".join(name for name, taken in _OWN_FIELDS.items() if key in taken)
            raise Error(f"{key} needs operation={takers}")
    if operation != "decode" and fields.keys() & {"prefix", "prefixes", "shared_prefixes"}:
        raise Error("prefix, prefixes and shared_prefixes need operation=decode")
    if "prefix" in fields:
        fields.setdefault("shared_prefixes", "1")
    elif "prefixes" in fields:
        raise Error("prefixes needs a prefix")
    if operation == "indexer":
        if fields.get("causal") == "0" or fields.get("invariant") == "1":
            raise Error("the indexer is always causal, and has no invariant mode to turn on")
        fields.setdefault("cache", "fp8")
    elif own:
        fields["causal"] = "0"
    case = _case(own | fields)
    if operation == "layer" and not (case.causal and case.cache == "native"):
        raise Error("a layer is timed with causal=1 and cache=native only")
    if case.fp8_products and (case.operation, case.cache) != ("decode", "fp8"):
        raise Error("fp8_products needs operation=decode and cache=fp8")
    if case.tree and (case.operation != "decode" or not case.causal or case.q_len > 64):
        raise Error("a tree needs a causal decode with a q_len of at most 64")
    return case.named_by_shape()


def sweep(shapes: Iterable[Case], batches: Sequence[int], heads: Sequence[int]) -> list[Case]:
    return [
        replace(shape, batch=batch, heads=count).named_by_shape()
        for shape in shapes
        for count in heads
        for batch in batches
    ]


def recorded_peers(device_name: str, case: Case, trace: Sequence[int]) -> dict[str, float]:
    """Microseconds by library; empty unless they ran this very case on this model of card."""
    if case.lengths == "trace" and (
        sum(case.key_lengths(trace)) != _RECORDED_TRACE_KEYS.get(case.batch)
    ):
        return {}
    # The peer's FP8 kernel always rounds, so it has one time for the case with and without that.
    name = f"fp8-{case.base}" if case.fp8_products else case.name
    for row in _rows("peers.csv"):
        key = (row.pop("device"), row.pop("suite"), row.pop("name"))
        if key == (device_name, case.suite, name):
            return {peer: float(text) for peer, text in row.items() if text}
    return {}
