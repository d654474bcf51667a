"""Kernels take what support.py says, and dispatch chooses the chip's own."""

import itertools

import pytest
import torch

import latentia as lt

from . import support
from .formats import FORMATS, SPARSE_FORMATS
from .harness import make_config, make_indexer_config
from .test_prefill import HEAD_SIZES

OPERATIONS = ("decode", "sparse", "prefill")
ODD_SIZES = [
    {"rope_dim": 0},
    {"rope_dim": 8},
    {"rope_dim": 72},
    {"latent_dim": 128},
    {"latent_dim": 448},
    {"nope_dim": 32},
]
INDEXER_SIZES = [
    *({"heads": heads} for heads in (3, 16, 32, 48, 64)),
    {"dim": 64},
    {"top_k": 4096, "max_context": 2**20},
    {"top_k": 4097},
    {"max_context": 2**20 + 1},
]
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), *support.ABSENT_CHIPS])
def device(request):
    """Dispatch can answer for a chip by its name, so a machine without one tests it too."""
    if request.param in support.ABSENT_CHIPS:
        backends = {report.backend for report in lt.explain(make_config(), "cpu")}
        if not {"hopper", "portable"} <= backends:
            pytest.skip("this build lacks GPU kernels")
    return request.param


def attention_configs():
    for sizes, dtype, cache_format, options in itertools.product(
        [*HEAD_SIZES.values(), *ODD_SIZES],
        DTYPES,
        SPARSE_FORMATS,
        ({}, {"batch_invariant": True}, {"rope_in_value": True}),
    ):
        yield make_config(dtype=dtype, cache_format=cache_format, **sizes, **options)
        if cache_format == "fp8":
            yield make_config(
                dtype=dtype, cache_format="fp8", fp8_products=True, **sizes, **options
            )


def indexer_configs():
    for sizes, dtype, cache_format in itertools.product(
        INDEXER_SIZES,
        DTYPES,
        support.INDEXER_FORMATS,
    ):
        yield make_indexer_config(dtype=dtype, cache_format=cache_format, **sizes)


def all_reports(config, device):
    return lt.explain(
        config, device, operations=OPERATIONS if isinstance(config, lt.Config) else None
    )


@pytest.mark.parametrize(
    "config", [make_config(), make_indexer_config()], ids=["attention", "indexer"]
)
def test_each_kernel_declares_what_the_table_says(config):
    """A build with CUDA lists its GPU kernels on any machine."""
    for report in all_reports(config, "cpu"):
        row = support.row_of(report)
        assert row, f"{report.name} needs a row for {report.operation} in support.py"
        assert set(report.formats) == set(row.formats), report
        assert set(report.features) == set(row.features), report


def test_each_kernel_takes_what_the_table_says(device):
    chip = support.chip_of(device)
    for config in itertools.chain(attention_configs(), indexer_configs()):
        for report in all_reports(config, device):
            takes = report.verdict != "unsupported"
            assert takes == support.must_take(report, config, chip), f"{report} for {config}"


def own_backend(device):
    return {0: "cpu", support.HOPPER: "hopper"}.get(support.chip_of(device), "portable")


def chosen_backends(reports):
    return {report.operation: report.backend for report in reports if report.verdict == "chosen"}


@pytest.mark.parametrize("cache_format", FORMATS)
def test_the_chips_own_back_end_is_chosen(device, cache_format):
    for heads, requests, max_q_len, invariant in itertools.product(
        (8, 16, 64, 128), (1, 64), (1, 4), (False, True)
    ):
        config = make_config(heads=heads, cache_format=cache_format, batch_invariant=invariant)
        reports = lt.explain(config, device, requests, max_q_len, operations=OPERATIONS)
        assert chosen_backends(reports) == dict.fromkeys(OPERATIONS, own_backend(device)), config


@pytest.mark.parametrize("cache_format", ["native", "fp8_v4"])
@pytest.mark.parametrize("heads", [8, 64, 128])
def test_the_chips_own_back_end_is_chosen_for_v4s_rows(device, heads, cache_format):
    config = make_config(heads=heads, cache_format=cache_format, latent_dim=448, rope_in_value=True)
    assert chosen_backends(lt.explain(config, device, operations=["sparse"])) == {
        "sparse": own_backend(device)
    }


def test_the_instruction_sets_that_pytorch_finds_are_used():
    found = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}
    names = (*found.get(torch.backends.cpu.get_cpu_capability(), ()), "generic")
    reports = lt.explain(make_config(), "cpu")
    usable = {report.name for report in reports if report.verdict != "unsupported"}
    assert {
        f"cpu_{operation}_{name}" for operation in ("decode", "prefill") for name in names
    } <= usable
