"""Planning for a GPU that is not here."""

import json

import pytest
import torch

import latentia as lt
from latentia import _core
from latentia._tools.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:this build has no GPU kernels")

CONFIG = lt.Model.from_config("deepseek-v3").config(8)
BACKENDS = {report.backend for report in lt.explain(CONFIG, "cpu")}


@pytest.fixture
def command(capsys):
    def run(line):
        status = main([*line.split(), "--json"])
        out, error = capsys.readouterr()
        return status, json.loads(out) if out else error

    return run


@pytest.mark.parametrize("chip", ["a100", "h100", "h200", "h20", "b200"])
def test_each_chip_gets_its_own_back_end(command, chip):
    status, report = command(f"explain --model deepseek-v3 --chip {chip.upper()}")
    runnable = ["hopper", "portable"] if chip.startswith("h") else ["portable"]
    expected = [name for name in runnable if name in BACKENDS][:1]
    assert {one["backend"] for one in report["kernels"] if one["verdict"] == "chosen"} == {
        *expected
    }
    assert status == (0 if expected else 1)
    assert chip.upper() in report["chip"]


@pytest.mark.parametrize("model", lt.Model.presets())
def test_explain_chooses_what_each_model_needs(command, model):
    status, report = command(f"explain --model {model} --device cpu")
    chosen = {one["operation"] for one in report["kernels"] if one["verdict"] == "chosen"}
    assert status == 0
    assert ("indexer" in chosen) == (lt.Model.from_config(model).indexer_layers > 0)


def test_a_build_counts_the_gpu_kernels_or_says_that_it_cannot():
    if "portable" in BACKENDS:
        assert lt.workspace_bytes(CONFIG, "h20") < lt.workspace_bytes(CONFIG, "h100")
    else:
        with pytest.warns(UserWarning, match="no GPU kernels, so the plan for h100 leaves out"):
            lt.workspace_bytes(CONFIG, "h100")


@pytest.mark.gpu
def test_a_plan_for_this_chip_is_what_the_card_gives():
    device = torch.device("cuda", torch.cuda.current_device())
    chips = [name for name in _core.CHIP_MEMORY if _core.chip_name(name) == _core.chip_name(device)]
    if not chips:
        pytest.skip("this GPU has no name in the table")
    for config in (CONFIG, lt.IndexerConfig(heads=64, top_k=2048)):
        assert lt.workspace_bytes(config, chips[0]) == lt.workspace_bytes(config, device)
        assert lt.explain(config, chips[0], 32) == lt.explain(config, device, 32)
    assert abs(torch.cuda.mem_get_info(device)[1] - _core.CHIP_MEMORY[chips[0]]) < 2**30


@pytest.mark.parametrize("model", lt.Model.presets())
def test_the_weights_come_off_the_chips_memory(command, model):
    status, size = command(f"size --model {model} --chip h200 --weights 39GiB --memory-fraction .5")
    assert (status, size["device"], size["weight_bytes"]) == (0, "h200", 39 * 2**30)
    assert size["budget_bytes"] == 50 * 2**30
    assert size == command(f"size {model} --chip h200 --weights 39GiB --memory-fraction .5")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--chip h100 --weights 80GiB", "the weights take 85,899,345,920 bytes, and h100 has"),
        ("--weights 1GiB --budget 9GiB", "leaves out the weights already"),
        ("--device h100", "it must be 'cpu', 'cuda'"),
    ],
)
def test_what_cannot_be_planned_is_refused(command, options, message):
    status, error = command(f"size deepseek-v3 {options}")
    assert status == 2
    assert message in error


def test_a_budget_beyond_the_chip_gets_a_warning(capsys):
    assert main(["size", "deepseek-v3", "--chip=h100", "--budget=100GiB"]) == 0
    assert "the budget is 100.00 GiB, and h100 has 79.00 GiB" in capsys.readouterr().err


def test_a_chips_name_builds_nothing():
    with pytest.raises(lt.Error, match="device is 'h100'"):
        lt.Attention(CONFIG, "h100")
