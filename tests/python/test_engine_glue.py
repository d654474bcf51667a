"""The parts of the engines' plug-ins that need no engine. tests/vllm runs the rest."""

import abc
import dataclasses
import gc
import importlib.metadata
import runpy
import sys
from pathlib import Path

import pytest
import torch
from typing_extensions import override

import latentia as lt
from latentia.integrations._engine_release import check_release
from latentia.integrations.vllm import register
from latentia.integrations.vllm._formats import cache_format, v4_cache_format
from latentia.integrations.vllm._workspace import reserve

CONFIG = lt.Config(heads=16, softmax_scale=0.1, max_batch=4, max_tokens=16, max_context=256)


@pytest.mark.parametrize(
    ("cache", "dtype"),
    [
        ("fp8_ds_mla", torch.float16),
        ("fp8_ds_mla", torch.float32),
        ("bfloat16", torch.float16),
        ("float16", torch.bfloat16),
    ],
)
def test_refuses_a_cache_whose_bytes_would_be_misread(cache, dtype):
    with pytest.raises(lt.Error, match=f"kv_cache_dtype {cache} needs a .* this one is {dtype}"):
        cache_format(cache, dtype)


def test_names_the_formats_of_vllms_caches():
    assert cache_format("fp8_ds_mla", torch.bfloat16) == "fp8_block"
    assert cache_format("fp8", torch.float16) == "fp8"
    assert cache_format("float16", torch.float16) == "native"


def test_layers_share_a_reservation_and_builders_do_not_share_a_workspace(device):
    reservation = reserve(CONFIG, device, copies=1)
    assert reserve(CONFIG, device, copies=1) is reservation
    first = reservation.lend(lt.Attention, CONFIG)
    second = reservation.lend(lt.Attention, CONFIG)
    workspace = first.workspace
    assert second.workspace is not workspace
    del first
    gc.collect()
    assert reservation.lend(lt.Attention, CONFIG).workspace is workspace


@pytest.mark.gpu
def test_workspace_is_counted_at_load_and_lies_outside_the_pool_that_sleep_discards():
    config = dataclasses.replace(CONFIG, max_batch=5)
    gc.collect()
    pool, before = torch.cuda.MemPool(), torch.cuda.memory_allocated()
    with torch.cuda.use_mem_pool(pool):
        reservation = reserve(config, "cuda", copies=1)
        reserved = torch.cuda.memory_allocated()
        attention = reservation.lend(lt.Attention, config)
    assert reserved - before >= len(attention.workspace)
    assert torch.cuda.memory_allocated() == reserved
    assert not pool.snapshot()


class Base(abc.ABC):
    @abc.abstractmethod
    def run(self, q, out=None): ...


class Fitting(Base):
    @override
    def run(self, q, out=None, older=None): ...


class Unaware(Base):
    @override
    def run(self, q): ...


class Outdated(Base):
    @override
    def launch(self, q): ...


def load_missing():
    from latentia import moved

    return [moved]


@pytest.fixture
def release(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.37.1")


@pytest.mark.usefixtures("release")
def test_an_untested_release_that_fits_runs_with_a_warning(caplog):
    check_release("vllm", ["0.37"], lambda: [Fitting])
    assert not caplog.text
    check_release("vllm", ["0.26", "0.36"], lambda: [Fitting])
    assert "tested with vllm 0.26 and 0.36, and this is 0.37.1" in caplog.text


@pytest.mark.usefixtures("release")
@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda: [Unaware], "Base.run now takes out"),
        (lambda: [Outdated], "Outdated lacks run; Base no longer has launch"),
        (load_missing, "cannot import name 'moved'"),
    ],
)
def test_a_release_that_does_not_fit_is_refused_with_the_difference(load, reason):
    with pytest.raises(lt.Error, match=f"this is 0.37.1, whose interface does not fit: {reason}"):
        check_release("vllm", ["0.36"], load)


@pytest.mark.usefixtures("release")
def test_a_vllm_without_the_registries_still_starts(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends", None)
    register()
    assert "not registered: vLLM 0.37.1 has another interface" in caplog.text


@pytest.mark.parametrize(
    ("cache", "dtype", "expected"),
    [
        ("auto", torch.bfloat16, "fp8_v4"),
        ("fp8_ds_mla", torch.bfloat16, "fp8_v4"),
        ("bfloat16", torch.bfloat16, "native"),
        ("auto", torch.float32, "native"),
    ],
)
def test_v4_takes_the_rows_that_vllms_own_layer_does(cache, dtype, expected):
    assert v4_cache_format(cache, dtype) == expected
    with pytest.raises(lt.Error, match="fp8_e5m2"):
        v4_cache_format("fp8_e5m2", dtype)


@pytest.fixture(scope="module")
def benchmark():
    pytest.importorskip("transformers")
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "engines.py"))


def test_the_benchmark_times_only_the_steps_in_which_all_requests_decode(benchmark):
    # The second prompt takes until 5 s. Steps then take 1 s, and half of that for one request.
    first, second = [(1, 1), (5, 2), (6, 3), (7, 4)], [(5, 1), (6, 2), (7, 3), (7.5, 4)]
    assert benchmark["summarise"]([first, second]) == pytest.approx(
        {"output_token_ms": 1000, "first_token_ms": 3000, "tokens_per_second": 8 / 7.5}
    )
    with pytest.raises(RuntimeError, match="never decoded together"):
        benchmark["summarise"]([first, [(8, 1), (9, 2)]])


def test_the_benchmarks_models_have_the_published_attention(benchmark):
    for name, fields in benchmark["MODELS"].items():
        model = lt.Model.from_config(benchmark["transformers"].AutoConfig.for_model(**fields))
        preset = lt.Model.from_config(name)
        assert model.config() == preset.config()
        for field in ("hidden_size", "q_lora_rank", "indexer_heads", "indexer_top_k", "window"):
            assert getattr(model, field) == getattr(preset, field), (name, field)
