"""Forcing kernels, tuning tables, the self-check, and their commands."""

import json
import operator
from types import SimpleNamespace

import pytest
import torch

import latentia as lt
from latentia import _core
from latentia._tools.bench import inputs
from latentia._tools.cli import main

CONFIG = lt.Config(heads=4, softmax_scale=0.1, max_batch=2, max_tokens=4)
AUTOMATIC = lt.Attention(CONFIG, "cpu")
REFERENCE = ("reference_decode", "reference_prefill")


def kernels(**options):
    attention = lt.Attention(CONFIG, "cpu", **options)
    return attention.decode_kernel, attention.prefill_kernel


def test_decode_and_prefill_are_forced_together_or_apart():
    assert kernels(backend="reference") == REFERENCE
    assert kernels(backend="reference_decode") == (REFERENCE[0], AUTOMATIC.prefill_kernel)
    assert kernels(prefill_backend="reference") == (AUTOMATIC.decode_kernel, REFERENCE[1])
    specific = AUTOMATIC.decode_kernel
    assert kernels(backend="reference", decode_backend=specific) == (specific, REFERENCE[1])


def test_the_environment_forces_what_no_argument_does(monkeypatch):
    monkeypatch.setenv("LATENTIA_DECODE_BACKEND", "reference")
    assert kernels() == (REFERENCE[0], AUTOMATIC.prefill_kernel)
    assert "LATENTIA_DECODE_BACKEND is 'reference'" in lt.Attention(CONFIG, "cpu").explain()
    assert kernels(backend=AUTOMATIC.decode_kernel)[0] == AUTOMATIC.decode_kernel
    monkeypatch.setenv("LATENTIA_BACKEND", "fastest")
    with pytest.raises(lt.Error, match=r"LATENTIA_BACKEND is 'fastest'.* reference"):
        kernels()


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "hopper"},
        {"prefill_backend": "portable"},
        {"decode_backend": "reference_prefill"},
        {"backend": None},
    ],
    ids=str,
)
def test_forcing_what_cannot_run_is_an_error(options):
    ((argument, name),) = options.items()
    with pytest.raises(lt.Error, match=f"{argument} is {name!r}"):
        kernels(**options)


def test_explain_gives_every_kernel_a_reason(device):
    attention, reports = lt.Attention(CONFIG, device), lt.explain(CONFIG, device)
    chosen = [report.name for report in reports if report.verdict == "chosen"]
    assert chosen == [attention.decode_kernel, attention.prefill_kernel]
    for report in reports:
        assert report.reason
        assert f"{report.name} is {report.verdict}: {report.reason}" in attention.explain()


def table(times=None, **changes):
    sizes = {"operation": "decode", "key_dim": 576, "value_dim": 512, "page_size": 64}
    times = {kernel: [time] for kernel, time in (times or {"reference_decode": 1}).items()}
    row = sizes | {"rows": 8, "requests": 1, "lengths": [1024], "microseconds": times}
    chip = _core.chip_name(AUTOMATIC.device)
    return json.dumps({"version": 1, "chip": chip, "measurements": [row]} | changes).encode()


def test_a_table_is_loaded_by_argument_or_environment(tmp_path, monkeypatch):
    path = tmp_path / "tuned.json"
    times = {AUTOMATIC.decode_kernel: 9, "reference_decode": 3}
    path.write_bytes(b"\xef\xbb\xbf" + table(times) + b"\r\n")
    assert kernels(tuning_table=path)[0] == "reference_decode"
    monkeypatch.setenv("LATENTIA_TUNING_TABLE", str(path))
    slowdowns = {report.name: report.slowdown for report in lt.explain(CONFIG, "cpu")}
    assert {name: slowdowns[name] for name in times} == {k: t / 3 for k, t in times.items()}


BAD_TABLES = {
    "another chip": (table(chip="NVIDIA A100"), "measured on NVIDIA A100"),
    "a later version": (table(version=2), "version is 2"),
    "cut short": (table()[:-9], "not valid JSON"),
    "empty": (b"", "not valid JSON"),
    "binary": (b'{"chip": "\xff\xfe', "not valid JSON"),
    "another kind of JSON": (b"[1]", "array"),
    "a missing field": (table(measurements=[{}]), "key_dim"),
    "a negative time": (table({"reference_decode": -1}), "times of reference_decode"),
    "a missing time": (table().replace(b"[1024]", b"[1024, 4096]"), "for each of 'lengths'"),
    "an unknown format": (table().replace(b'"rows"', b'"cache_format": "fp4", "rows"'), "fp4"),
    "huge": (b" " * 5_000_000, "limit"),
}


@pytest.mark.parametrize("kind", BAD_TABLES)
def test_a_bad_table_is_refused_by_name(tmp_path, kind):
    content, cause = BAD_TABLES[kind]
    path = tmp_path / "tuned.json"
    path.write_bytes(content)
    with pytest.raises(lt.Error, match=rf"tuning table '.*tuned.json' is refused: .*{cause}"):
        kernels(tuning_table=path)


def test_a_table_that_is_not_a_file(tmp_path):
    for path in (tmp_path, tmp_path / "absent.json"):
        with pytest.raises(lt.Error, match=rf"{path.name}' cannot be read"):
            kernels(tuning_table=path)


@pytest.mark.parametrize("model", ["deepseek-v2-lite", "glm-4.7-flash", "mistral-small-4"])
def test_the_self_check_passes_whatever_the_limits(device, model):
    config = lt.Model.from_config(model).config(4, max_batch=1, max_tokens=1, max_context=1)
    attention = lt.Attention(config, device)
    checks = attention.self_check()
    assert {attention.decode_kernel, attention.prefill_kernel} <= {check.name for check in checks}
    assert all(not check.failure and 0 < check.error <= 0.005 for check in checks)


@pytest.mark.parametrize("cache_format", ["fp8", "fp8_block"])
def test_the_self_check_reads_fp8_caches(device, cache_format):
    config = lt.Config(heads=8, softmax_scale=0.1, cache_format=cache_format, max_tokens=1)
    checks = lt.Attention(config, device).self_check()
    assert {check.operation for check in checks} == {"decode", "prefill"}
    assert all(not check.failure and 0 < check.error <= 0.005 for check in checks)


def test_a_barred_kernel_is_a_warning():
    """Wrong kernels themselves are registered in tests/cpp/dispatch_test.cpp."""
    attention = lt.Attention(CONFIG, "cpu")
    attention._native = SimpleNamespace(self_check=lambda: [("broken", "decode", 0.5, "too far")])
    with pytest.warns(RuntimeWarning, match="broken failed the self-check and is barred: too far"):
        attention.self_check()


def command(capsys, *arguments):
    status = main([*map(str, arguments)])
    captured = capsys.readouterr()
    return status, captured.out + (captured.err if status else "")


@pytest.mark.parametrize("name", ["explain", "check"])
def test_the_commands_name_the_chosen_kernels(capsys, device, name):
    attention = lt.Attention(lt.Model.from_config("deepseek-v3").config(16), device)
    chosen = {attention.decode_kernel, attention.prefill_kernel}
    arguments = (name, "--model", "deepseek-v3", "--tensor-parallel", 16, "--device", device)
    status, text = command(capsys, *arguments)
    assert status == 0
    assert all(kernel in text for kernel in chosen)
    report = json.loads(command(capsys, *arguments, "--json")[1])
    assert chosen <= {kernel["name"] for kernel in report["kernels"]}

    status, text = command(capsys, *arguments, "--backend", "fastest")
    assert status == 2
    assert "backend is 'fastest'" in text


def test_check_can_sweep_the_formats_and_options(capsys, device):
    arguments = ("--tensor-parallel", 16, "--device", device, "--all-options", "--json")
    status, text = command(capsys, "check", "--model", "mistral-small-4", *arguments)
    assert status == 0
    covered = {(row["operation"], row["options"]) for row in json.loads(text)["kernels"]}
    assert {
        ("gather", "fp8"),
        ("sparse", "native"),
        ("decode", "fp8_block, batch_invariant"),
    } <= covered


def test_check_covers_a_sparse_models_indexer(capsys, device):
    arguments = ("--model", "deepseek-v3.2", "--tensor-parallel", 64, "--device", device, "--json")
    status, text = command(capsys, "check", *arguments)
    assert status == 0
    assert {"indexer", "sparse"} <= {row["operation"] for row in json.loads(text)["kernels"]}


@pytest.fixture
def tune(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "WORKING_SET_BYTES", 1)
    options = ["--rows", 16, "--requests", 2, "--repeats", 1, "--tensor-parallel", 16]
    path = tmp_path / "tuned.json"
    return lambda *more: (*command(capsys, "tune", *options, "--output", path, *more), path)


def test_tune_writes_a_table_that_dispatch_follows(tune, device):
    status, _, path = tune("--device", device, "--page-sizes", 32)
    assert status == 0
    measured = {row["operation"]: row for row in json.loads(path.read_text())["measurements"]}
    config = lt.Config(heads=16, softmax_scale=0.1, page_size=32)
    for report in lt.explain(config, device, requests=2, tuning_table=path):
        if report.verdict == "unsupported" or report.backend == "reference":
            continue
        times = measured[report.operation]["microseconds"]
        assert report.slowdown is not None
        if report.verdict == "chosen":
            fastest = [min(column) for column in zip(*times.values(), strict=True)]
            losses = {name: max(map(operator.truediv, own, fastest)) for name, own in times.items()}
            assert losses[report.name] <= 1.02 * min(losses.values())


def test_a_table_with_fp8_products_serves_only_configs_with_them(tune, device):
    status, _, path = tune("--device", device, "--cache-format", "fp8", "--fp8-products")
    assert status == 0
    for products in (False, True):
        config = lt.Config(heads=16, softmax_scale=0.1, cache_format="fp8", fp8_products=products)
        reports = lt.explain(config, device, requests=2, tuning_table=path, operations=["decode"])
        assert any(report.slowdown for report in reports) == products


@pytest.mark.parametrize("name", ["explain", "check", "tune", "replay"])
def test_fp8_products_need_an_fp8_cache_in_every_command(capsys, name):
    status, text = command(capsys, name, "--fp8-products")
    assert status == 2
    assert "fp8_products is set, but cache_format is 'native'" in text


def test_a_check_with_fp8_products_still_sweeps_the_other_formats(capsys, device):
    arguments = ("--tensor-parallel", 16, "--device", device, "--all-options", "--json")
    status, text = command(capsys, "check", "--cache-format", "fp8", "--fp8-products", *arguments)
    assert status == 0
    covered = {row["options"] for row in json.loads(text)["kernels"]}
    assert {"fp8, fp8_products", "fp8", "native"} <= covered


def test_tune_does_not_time_a_wrong_kernel(tune, monkeypatch):
    decode = lt.Attention.decode

    def wrong(attention, *arguments, **options):
        out, lse = decode(attention, *arguments, **options)
        return out.mul_(2 if attention.decode_kernel == AUTOMATIC.decode_kernel else 1), lse

    monkeypatch.setattr(lt.Attention, "decode", wrong)
    status, text, path = tune("--device", "cpu")
    assert status == 1
    assert f"{AUTOMATIC.decode_kernel} has a relative error" in text
    assert f'"{AUTOMATIC.decode_kernel}"' not in path.read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--output", "absent/table.json"], "cannot write absent"), (["--rows", 10**6], "the limit")],
)
def test_tune_refuses_before_it_measures(tune, options, cause):
    status, text, path = tune(*options)
    assert (status, path.exists()) == (2, False)
    assert cause in text


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that Latentia cannot use")
def test_a_command_leaves_a_gpu_that_it_cannot_use_with_a_warning(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert main(["explain"]) == 0
    assert "warning: running on the CPU" in capsys.readouterr().err
    assert main(["explain", "--device", "cuda"]) == 2
