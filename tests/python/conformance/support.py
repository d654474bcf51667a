"""What each kernel takes, written down apart from the library.

The harness fails a test whose kernel refuses something that this table gives it, so a new refusal
cannot turn into a skip. test_support.py also fails if a kernel takes more than the table says.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .formats import FORMATS, SPARSE_FORMATS

HOPPER = 90
# Compute capabilities, where 0 is the CPU.
ON_CPU, ON_HOPPER, FROM_AMPERE = range(1), range(HOPPER, HOPPER + 1), range(80, 1000)
ABSENT_CHIPS = {"a100": 80, "h100": HOPPER, "h200": HOPPER, "b200": 100}
INDEXER_FORMATS = ["native", "fp8"]

PLAIN = ["batch_invariant"]
ALL_OF_DECODE = [*PLAIN, "tree_mask", "empty_lse"]
ALL_OF_SPARSE = [*PLAIN, "rope_in_value", "lengths", "sinks", "extra", "max_logits", "empty_lse"]


def any_sizes(config, name):
    return True


def bfloat16_only(config, name):
    return config.dtype == torch.bfloat16


def has_v4_rows(config, formats):
    return (config.latent_dim, config.rope_dim) == (448, 64) and config.cache_format in formats


def hopper_rows(config, name):
    is_native = config.cache_format == "native"
    tiles_round_apart = is_native or config.fp8_products
    if tiles_round_apart and config.batch_invariant and name.endswith(("_16", "_32")):
        return False
    if config.rope_in_value:
        return has_v4_rows(config, ["native", "fp8_v4"]) and config.dtype == torch.bfloat16
    if not is_native:
        return (config.latent_dim, config.rope_dim) == (512, 64) and config.cache_format in FORMATS
    return config.latent_dim in (256, 512) and config.rope_dim in range(0, 65, 8)


def portable_rows(config, name):
    if config.rope_in_value:
        return has_v4_rows(config, ["native", "fp8", "fp8_v4"])
    sizes = {(512, 64), (256, 64), (256, 32), (512, 0)}
    return (config.latent_dim, config.rope_dim) in sizes and config.cache_format in FORMATS


def gpu_heads(config, name):
    sizes = (config.nope_dim, config.rope_dim, config.value_dim)
    return sizes in {(128, 64, 128), (192, 64, 256), (64, 64, 128), (64, 32, 64)}


def within_gpu_indexer_limits(config):
    return config.top_k <= 4096 and config.max_context <= 2**20


def hopper_index_keys(config, name):
    return within_gpu_indexer_limits(config) and config.heads in (16, 32, 64) and config.dim == 128


def portable_index_keys(config, name):
    fits = config.heads <= 128 and config.dim in range(16, 129, 16)
    return within_gpu_indexer_limits(config) and fits


@dataclass(frozen=True)
class Row:
    names: str
    operation: str
    chips: range
    formats: list[str]
    features: list[str]
    takes: Callable = any_sizes


HOPPER_DECODE = "hopper_decode_(16|32|64|128|192|256)"
PORTABLE_DECODE, PORTABLE_SPARSE = "portable_decode_(32|64|128|192)", "portable_decode_(32|64)"
STACKING = "hopper_decode_(16|32|64)"
ROUNDING = "hopper_decode_(64|128|192|256)"
WITH_STACKS, WITH_PRODUCTS = [*ALL_OF_DECODE, "shared_prefixes"], [*ALL_OF_DECODE, "fp8_products"]
IN_PAIRS = "cpu_{}_(amx|avx512_bf16)".format
IN_FLOATS = "cpu_{0}_(avx512|avx2|generic)|reference_{0}".format
TABLE = [
    Row("hopper_decode_64", "decode", ON_HOPPER, FORMATS, WITH_STACKS + WITH_PRODUCTS, hopper_rows),
    Row(STACKING, "decode", ON_HOPPER, FORMATS, WITH_STACKS, hopper_rows),
    Row(ROUNDING, "decode", ON_HOPPER, FORMATS, WITH_PRODUCTS, hopper_rows),
    Row(HOPPER_DECODE, "sparse", ON_HOPPER, SPARSE_FORMATS, ALL_OF_SPARSE, hopper_rows),
    Row("hopper_prefill", "prefill", ON_HOPPER, SPARSE_FORMATS, PLAIN, gpu_heads),
    Row("hopper_indexer", "indexer", ON_HOPPER, ["fp8"], [], hopper_index_keys),
    Row(PORTABLE_DECODE, "decode", FROM_AMPERE, FORMATS, ALL_OF_DECODE, portable_rows),
    Row(PORTABLE_SPARSE, "sparse", FROM_AMPERE, SPARSE_FORMATS, ALL_OF_SPARSE, portable_rows),
    Row("portable_prefill", "prefill", FROM_AMPERE, SPARSE_FORMATS, PLAIN, gpu_heads),
    Row("portable_indexer", "indexer", FROM_AMPERE, INDEXER_FORMATS, [], portable_index_keys),
    Row(IN_PAIRS("decode"), "decode", ON_CPU, ["native"], ALL_OF_DECODE, bfloat16_only),
    Row(IN_PAIRS("decode"), "sparse", ON_CPU, ["native"], ALL_OF_SPARSE, bfloat16_only),
    Row(IN_PAIRS("prefill"), "prefill", ON_CPU, SPARSE_FORMATS, PLAIN, bfloat16_only),
    Row(IN_FLOATS("decode"), "decode", ON_CPU, SPARSE_FORMATS, ALL_OF_DECODE),
    Row(IN_FLOATS("decode"), "sparse", ON_CPU, SPARSE_FORMATS, ALL_OF_SPARSE),
    Row(IN_FLOATS("prefill"), "prefill", ON_CPU, SPARSE_FORMATS, PLAIN),
    Row(IN_FLOATS("indexer"), "indexer", ON_CPU, INDEXER_FORMATS, []),
]


def chip_of(device):
    if device in ABSENT_CHIPS:
        return ABSENT_CHIPS[device]
    if torch.device(device).type == "cpu":
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def lacks_instructions(report):
    return report.reason.startswith("this processor lacks")


def row_of(report):
    rows = (row for row in TABLE if row.operation == report.operation)
    return next((row for row in rows if re.fullmatch(row.names, report.name)), None)


def must_take(report, config, chip):
    row = row_of(report)
    if row is None or chip not in row.chips or lacks_instructions(report):
        return False
    asked = {name for name in ALL_OF_SPARSE if getattr(config, name, False)}
    return (
        (chip == 0 or config.dtype != torch.float32)
        and config.cache_format in row.formats
        and asked <= set(row.features)
        and row.takes(config, report.name)
    )


def assert_nothing_is_missing(reports, config, chip):
    for report in reports:
        if must_take(report, config, chip):
            assert report.verdict != "unsupported", f"{report.name} refuses: {report.reason}"
            assert set(row_of(report).features) <= set(report.features), report
