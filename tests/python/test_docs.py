"""Runs the examples of the README and of the pages under docs/, and examples/generate.py."""

import functools
import re
import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers

from latentia.integrations.transformers import patch
from mla_models import seed_weights, small_config

ROOT = Path(__file__).parents[2]


def run_page(name, **names):
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL):
        exec(compile(block, name, "exec"), names)
    return names


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model = seed_weights(transformers.AutoModelForCausalLM.from_config(small_config("youtu")))
    patch(model, max_tokens=64).save_pretrained(path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(97)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    return path


def test_readme():
    assert run_page("../README.md")["out"].shape == (1, 16, 512)


def test_mla_page():
    torch.manual_seed(0)
    assert run_page("mla.md")["absorbed"].shape == (1, 4, 128)


def test_models_page():
    assert run_page("models.md")["config"].heads == 16


def test_attention_page():
    torch.manual_seed(0)
    assert run_page("attention.md")["in_tree"].isfinite().all()


def test_shared_prefixes_page():
    assert run_page("shared-prefixes.md")["out"].shape == (4, 16, 512)


def test_indexer_page():
    assert run_page("indexer.md")["positions"].min() >= 0


def test_layer_page():
    assert all(run_page("layer.md")["timer"].seconds().values())


def test_deepseek_v4_page():
    assert run_page("deepseek-v4.md")["out"].isfinite().all()


def test_dispatch_page():
    names = run_page("dispatch.md")
    assert [kernel.operation for kernel in names["chosen"]] == ["decode", "prefill"]
    assert names["checks"][-1].name == "reference_prefill"


def test_runtime_page():
    names = run_page("runtime.md")
    assert names["decode"].isfinite().all()
    assert names["pool"].allocate(3, names["keys"])[1] == 2


def test_transformers_page(folder):
    assert run_page("transformers.md", folder=folder)["tokens"].shape == (1, 7)


def test_integrations_page(monkeypatch):
    # test_compile.py covers the default compiler, which is slow to start.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        names = run_page("integrations.md")
    finally:
        dist.destroy_process_group()
    assert names["out"].isfinite().all()


def test_generate_example(folder, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["generate.py", str(folder), "w5 w9", "--tokens", "3"])
    runpy.run_path(str(ROOT / "examples" / "generate.py"), run_name="__main__")
    assert re.fullmatch(r"w5 w9( w\d+){3}\n", capsys.readouterr().out)
