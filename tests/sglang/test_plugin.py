"""The entry point, the refusals at start-up, and the examples of docs/sglang.md."""

import argparse
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import transformers

from engine import ENGINE, import_sglang, in_new_process

PAGE = (Path(__file__).parents[2] / "docs" / "sglang.md").read_text()


def run_example(folder):
    import_sglang()
    options = {name: value for name, value in ENGINE.items() if name != "attention_backend"}
    names = {"folder": folder, "options": options}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return len(names["result"]["output_ids"])


def test_python_example(folder):
    assert in_new_process(run_example, folder) == 4


def parse_command(folder):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    flags = shlex.split(re.search(r"sglang serve --model-path MODEL (.*)", PAGE)[1])
    return parser.parse_args(["--model-path", folder, *flags]).attention_backend


def test_command_selects_the_back_end(folder):
    assert in_new_process(parse_command, folder) == "latentia"


def start(folder, options, log):
    """The scheduler logs its error, and then kills this process."""
    with log.open("w") as sys.stderr:
        import_sglang().Engine(model_path=folder, **ENGINE | options)


def test_refuses_by_name_at_start_up(folder, tmp_path):
    log = tmp_path / "log"
    with pytest.raises(RuntimeError):
        in_new_process(start, folder, {"kv_cache_dtype": "fp8_e5m2"}, log)
    assert "does not support --kv-cache-dtype torch.float8_e5m2" in log.read_text()


def test_refuses_a_model_that_would_take_sglangs_own_back_end(tmp_path):
    config = transformers.AutoConfig.for_model(
        "deepseek_v4", architectures=["DeepseekV4ForCausalLM"]
    )
    fields = config.to_dict() | {"compress_ratios": [0] * config.num_hidden_layers}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="does not support DeepSeek-V4"):
        in_new_process(start, str(tmp_path), {}, tmp_path / "log")
