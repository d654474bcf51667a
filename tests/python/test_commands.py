"""What all commands share: exit statuses, and files and pipes that misbehave."""

import io
import json
import os
import sys

import pytest
import torch

from latentia._tools import tuning
from latentia._tools.cli import explain, main

NOT_UTF8 = os.fsdecode(b"caf\xe9")
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 8,
}


@pytest.mark.parametrize("stream", ["pipe", "full disk"])
@pytest.mark.parametrize("command", ["explain", "explain --json", "size deepseek-v3", "--help"])
def test_output_that_cannot_be_written_is_no_failed_check(monkeypatch, command, stream):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", pipe if stream == "pipe" else full)
        monkeypatch.setattr(sys, "stderr", io.StringIO())
        assert main(command.split()) == (141 if stream == "pipe" else 2)
        assert sys.stderr.getvalue().count("\n") == (stream != "pipe")


@pytest.mark.parametrize(
    "arguments",
    [
        ["replay", NOT_UTF8],
        ["replay", "--model", NOT_UTF8],
        ["size", NOT_UTF8],
        ["explain", "--tuning-table", NOT_UTF8],
        ["explain", "--backend", NOT_UTF8],
        ["check", "--device", NOT_UTF8],
        ["bench", "--load", NOT_UTF8],
        ["bench", "--trace", NOT_UTF8],
        ["tune", "--output", f"{NOT_UTF8}/table.json"],
    ],
    ids=ascii,
)
def test_a_name_that_is_not_utf8_gets_one_line(monkeypatch, tmp_path, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    assert main(arguments) == 2
    (line,) = sys.stderr.getvalue().splitlines()
    assert "caf" in line


def test_files_whose_names_are_not_utf8_are_read_and_written(monkeypatch, tmp_path, capsys):
    folder = tmp_path / NOT_UTF8
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(TINY))
    (folder / "trace").write_text("input_length,output_length\n5,1\n")
    model, table = ["--device=cpu", f"--model={folder}"], folder / "table.json"
    monkeypatch.setitem(tuning._PROMPTS, "cpu", (8,))
    monkeypatch.setattr("latentia._tools.bench.inputs.WORKING_SET_BYTES", 1)
    assert main(["tune", *model, "--rows=1", "--repeats=1", f"--output={table}"]) == 0
    assert "caf\\udce9/table.json" in capsys.readouterr().out
    assert main(["explain", *model, f"--tuning-table={table}"]) == 0
    assert main(["replay", *model, str(folder / "trace")]) == 0


@pytest.mark.parametrize("command", ["tune --output", "bench --output", "bench --plot"])
@pytest.mark.parametrize("path", ["/proc/out.svg", "/no/such/out.svg", "/"])
def test_an_output_that_cannot_be_written_is_refused_first(capsys, command, path):
    assert main([*command.split(), path]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot write {path}" in line


def test_a_refused_run_leaves_its_output_as_it_was(tmp_path):
    (tmp_path / "old.json").write_text("kept")
    for name in ("old.json", "new.json"):
        assert main(["tune", "--rows=9999", "--output", str(tmp_path / name)]) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (lambda _: torch.empty(2**60, dtype=torch.uint8), 2, "latentia: error: these sizes do not"),
        (lambda _: bytes(2**60), 2, "latentia: error: these sizes do not"),
        (lambda _: 1 / 0, 70, "Traceback"),
    ],
)
def test_only_a_failed_check_exits_with_1(monkeypatch, capsys, fault, status, message):
    monkeypatch.setattr(explain, "run", fault)
    assert main(["explain"]) == status
    assert capsys.readouterr().err.startswith(message)
