"""What a release stored opens whole."""

import dataclasses
import json
import pickle

import pytest
import torch

import latentia as lt
from latentia._tools.cli import main

from . import surface

FORMATS = ("native", "fp8", "fp8_block")


def test_a_tuning_table_decides_the_choice(release, monkeypatch):
    table = json.loads((release / "tuning.json").read_text())
    monkeypatch.setenv("LATENTIA_TUNING_TABLE", str(release / "tuning.json"))
    config = lt.Model.from_config(surface.TINY_MODEL).config(dtype=torch.float32)
    reports = lt.explain(config, "cpu", requests=4)
    for measured in table["measurements"]:
        times = measured["microseconds"]
        timed = [one for one in reports if one.name in times and one.verdict != "unsupported"]
        (chosen,) = (one for one in timed if one.verdict == "chosen")
        for other in timed:
            if other is not chosen:
                assert other.slowdown == pytest.approx(times[other.name][0] / times[chosen.name][0])


def assert_holds(new, old, where="run"):
    """Everything in `old` is in `new`, which may have further fields."""
    if isinstance(old, dict):
        for key, item in old.items():
            assert_holds(new[key], item, f"{where}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), where


def test_a_benchmark_result_loses_nothing_and_can_be_compared(release):
    path = release / "bench.json"
    stored = json.loads(path.read_text())
    assert_holds(surface.run_json(main, "bench", "--load", path), stored)
    changes = surface.run_json(main, "bench", "--load", path, "--compare", path)["changes"]
    assert len(changes) == len(stored["results"]) + len(stored["overheads"])


@pytest.mark.parametrize("cache_format", FORMATS)
def test_a_cache_is_read_as_it_was(release, cache_format, device):
    stored = torch.load(release / "caches.pt", map_location=device)
    cache, expected, expected_lse = stored[cache_format]
    out, lse = surface.read_cache(cache_format, cache, stored["query"])
    assert (out.float() - expected.float()).norm() <= 0.005 * expected.float().norm()
    torch.testing.assert_close(lse, expected_lse, rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize("cache_format", FORMATS)
def test_a_cache_is_written_as_it_was(release, cache_format):
    stored = torch.load(release / "caches.pt")
    written = surface.write_cache(cache_format, stored["rows"])
    assert torch.equal(written.view(torch.uint8), stored[cache_format][0].view(torch.uint8))


def test_pickles_load_and_can_be_used(release):
    loaded = pickle.loads((release / "values.pickle").read_bytes())
    for old, new in zip(loaded, surface.values(), strict=True):
        assert type(old) is type(new)
        if isinstance(new, Exception):
            assert old.args == new.args
        elif not isinstance(new, lt.Model | lt.PhaseTimer):
            assert old == new
    model, config, *_, timer = loaded
    assert model.config(4, dtype=torch.float16, cache_format="fp8", page_size=16) == config
    small = dataclasses.replace(config, max_batch=1, max_tokens=1)
    assert lt.Layer(model, lt.Step(lt.Attention(small, "cpu"))).o_proj.out_features == 2048
    timer("attention")
    timer(None)
    assert timer.seconds()["attention"] >= 0
