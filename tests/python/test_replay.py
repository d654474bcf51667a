import json

import pytest

import latentia as lt
from latentia._runtime.executor import Executor
from latentia._tools.cli import main

CONFIG = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 1000,
}
TRACE = """timestamp,input_length,output_length,hash_ids
0,150,6,"[1, 2, 3]"
1,140,9,"[1, 2, 4]"
2,5000,1,[]
3,70,12,"[5, 2]"
4,400,1,[]
"""


@pytest.fixture
def replay(tmp_path, capsys):
    def run(*options, trace=TRACE, device="cpu", **changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        (tmp_path / "trace.csv").write_text(trace)
        arguments = f"--tensor-parallel 2 --block-size 64 --page-size 16 --device {device}".split()
        arguments += ["--max-tokens", "96", "--max-batch", "4", "--model", str(tmp_path)]
        status = main(["replay", str(tmp_path / "trace.csv"), *arguments, *options])
        out, error = capsys.readouterr()
        return status, json.loads(out) if "--json" in options else out, error

    return run


@pytest.mark.parametrize("form", ["auto", "absorbed"])
def test_serves_shares_and_skips(replay, device, form):
    cache = f"--cache-size={16 * 16 * 1152}"
    status, report, error = replay(
        "--json", cache, "--dtype=bfloat16", "--form", form, device=device
    )
    assert (status, report["version"], report["check"]["outputs"]) == (0, 1, 3)
    assert report["requests"] == {
        "served": 3,
        "skipped": [
            {"line": 4, "reason": "its 5000 tokens pass the context limit of 1000"},
            {"line": 6, "reason": "it needs 25 pages and the pool has 16"},
        ],
        "prompt_tokens": 360,
        "output_tokens": 27,
        "prefix_hit_tokens": 128,
        "prefix_hit_rate": 128 / 360,
    }
    assert "skipping line 6" in error
    assert report["pages"] == {"total": 16, "peak": 16, "leaked": 0}
    steps = report["steps"]
    assert steps["all"]["tokens"] == 360 - 128 + 27 - 3
    assert steps["from_graphs"] == (steps["decode"]["steps"] if device.type == "cuda" else 0)
    if device.type == "cuda":
        assert report["memory"]["allocations_after_lock"] == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"q_lora_rank": None, "attention_bias": True, "rope_interleave": False},
        {"mla_use_nope": True, "mla_use_output_gate": True},
        {"index_head_dim": 128, "rope_scaling": {"type": "yarn", "factor": 4}},
    ],
)
def test_other_kinds_of_layer_pass_the_check(replay, changes):
    status, out, _ = replay("--requests=2", **changes)
    assert status == 0
    assert "passed: 2 outputs" in out
    assert "attention alone" in " ".join(out.split())


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
@pytest.mark.parametrize(("cache_format", "row_bytes"), [("fp8", 576), ("fp8_block", 656)])
def test_serves_from_an_fp8_cache(replay, device, form, cache_format, row_bytes):
    options = "--cache-format", cache_format, "--cache-size", str(30 * 16 * row_bytes)
    status, report, _ = replay("--json", "--form", form, *options, device=device)
    assert (status, report["pages"]["total"], report["check"]["outputs"]) == (0, 30, 4)
    assert 0.02 < report["check"]["worst_cache_error"] < 0.04  # e4m3 rounds by 0.027 on average.


def test_serves_with_fp8_products(replay, device):
    status, report, _ = replay("--json", "--cache-format", "fp8", "--fp8-products", device=device)
    assert (status, report["setup"]["fp8_products"], report["check"]["outputs"]) == (0, True, 4)


SPARSE = {"index_head_dim": 128, "index_n_heads": 16, "index_topk": 24}


@pytest.mark.parametrize(
    ("cache_format", "changes"),
    [
        ("native", {"model_type": "deepseek_v32"}),
        ("fp8", {"model_type": "glm_moe_dsa", "indexer_rope_interleave": True}),
        ("native", {"q_lora_rank": None, "index_topk": 100}),
    ],
)
def test_a_sparse_model_runs_its_indexer(replay, device, cache_format, changes):
    options = "--json", "--cache-format", cache_format
    status, report, _ = replay(*options, device=device, **SPARSE | changes)
    assert (status, report["setup"]["left_out"]) == (0, [])
    assert report["requests"]["prefix_hit_tokens"] == 128
    assert report["check"]["selections"] >= 2
    assert all(report["steps"][kind]["indexer_seconds"] > 0 for kind in ("decode", "with_prompts"))
    if device.type == "cuda":
        assert report["memory"]["allocations_after_lock"] == 0


def test_sparse_rates_count_only_picked_keys(replay):
    trace = "input_length,output_length\n30,3\n"
    steps = replay("--json", trace=trace, **SPARSE)[1]["steps"]["all"]
    pairs = sum(min(seen, 24) for seen in range(1, 33))
    flops = steps["attention_tflops"] * steps["attention_seconds"] * 1e12
    assert flops == pytest.approx(pairs * 2 * 2 * 1088)


def repeat_a_pick(select, indexer, *arguments, **options):
    picks = select(indexer, *arguments, **options)
    picks[:, 0] = picks[:, 1]
    return picks


def pick_the_worst(select, indexer, q, weights, *arguments, **options):
    return select(indexer, q, -weights, *arguments, **options)


def ignore_a_head(select, indexer, q, weights, *arguments, **options):
    weights = weights.scatter(1, weights.abs().argmax(1, keepdim=True), 0)
    return select(indexer, q, weights, *arguments, **options)


@pytest.mark.parametrize("cache_format", ["native", "fp8"])
@pytest.mark.parametrize("fault", [repeat_a_pick, pick_the_worst, ignore_a_head])
def test_the_check_finds_wrong_picks(replay, monkeypatch, fault, cache_format):
    select = lt.Indexer.select
    monkeypatch.setattr(lt.Indexer, "select", lambda *a, **k: fault(select, *a, **k))
    trace = "input_length,output_length\n200,2\n"
    status, out, _ = replay("--cache-format", cache_format, trace=trace, **SPARSE)
    assert status == 1
    assert "Indexer (s)" in out
    assert ", picks " in out


def test_a_request_without_input_is_skipped_and_counted(replay):
    trace = "Timestamp,Request tokens,Response tokens\n7,31,2\n8,0,0\n9,5,1\n"
    requests = replay("--json", trace=trace)[1]["requests"]
    assert requests["served"] == 2
    assert requests["skipped"] == [{"line": 3, "reason": "it has no input tokens"}]


def test_ids_are_shared_however_their_name_is_spelled(replay):
    rows = ({"input_length": 128, "output_length": 2, "Hash_IDs": [0, i]} for i in range(1, 5))
    report = replay("--json", trace="\n".join(map(json.dumps, rows)))[1]
    assert report["requests"]["prefix_hit_rate"] == 0.375


@pytest.mark.parametrize("budget", [["--cache-size=1MiB"], ["--budget=256MiB"], []])
def test_a_request_that_cannot_fit_costs_nothing_at_start_up(replay, budget):
    trace = "input_length,output_length\n1000000000,1\n5,1\n"
    status, report, error = replay("--json", f"--max-context={2**30}", *budget, trace=trace)
    assert (status, report["requests"]["served"], report["setup"]["max_context"]) == (0, 1, 5)
    assert "skipping line 2: it needs 62500000 pages" in error
    assert budget or report["pages"]["total"] == 1


def test_rates_follow_from_the_work_that_was_done(replay):
    trace = "input_length,output_length\n10,3\n"
    steps = replay("--json", "--form=absorbed", "--dtype=bfloat16", trace=trace)[1]["steps"]["all"]
    seconds, pairs = steps["attention_seconds"], 12 * 13 // 2
    assert steps["attention_tflops"] * seconds * 1e12 == pytest.approx(pairs * 2 * 2 * 1088)
    moved = (10 + 11 + 12) * 1152 + 12 * 2 * 1088 * 2
    assert steps["attention_gigabytes_per_second"] * seconds * 1e9 == pytest.approx(moved)


def use_a_neighbours_page(executor, shape):
    table = executor.next_buffer()[executor.layout.block_table :]
    table[0] = table[1]


def lose_a_pages_writes(executor, shape):
    slots = executor.next_buffer()[executor.layout.slots :][: shape.tokens]
    slots[slots // 16 == 1] = -1


@pytest.mark.parametrize("cache_format", ["native", "fp8"])
@pytest.mark.parametrize("fault", [use_a_neighbours_page, lose_a_pages_writes])
def test_the_check_finds_a_wrong_page(replay, monkeypatch, fault, cache_format):
    launch = Executor.launch

    def faulty(executor, shape):
        fault(executor, shape)
        return launch(executor, shape)

    monkeypatch.setattr(Executor, "launch", faulty)
    trace = "input_length,output_length\n900,2\n"
    status, out, _ = replay("--cache-format", cache_format, trace=trace)
    assert status == 1
    assert "FAILED" in out
    assert "line 2, token 900" in out


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_the_check_finds_a_wrong_output(replay, monkeypatch, factor):
    forward = lt.Layer.forward
    monkeypatch.setattr(lt.Layer, "forward", lambda *arguments: forward(*arguments) * factor)
    status, report, _ = replay("--json", "--requests=1")
    assert (status, len(report["check"]["mismatches"])) == (1, 1)
    assert report["check"]["worst_cache_error"] < 1e-4


@pytest.mark.parametrize(
    ("options", "trace", "message"),
    [
        ([], TRACE + "5,many,1,[]\n", 'trace.csv: line 7: input_length is "many"'),
        ([], "input_length,output_length\n2000,1\n", "no request fits"),
        (["--cache-size=40KiB"], TRACE, "no request fits"),
        (["--budget=1KiB"], TRACE, "the minimum is"),
        (["--cache-size=100TiB"], TRACE, "--cache-size is 100.00 TiB, but cpu has"),
        (["--budget=100TiB"], TRACE, "--budget is 100.00 TiB, but cpu has"),
        (["--model=llama"], TRACE, "not a file, a folder or a preset"),
    ],
)
def test_bad_input_is_one_line_and_status_2(replay, options, trace, message):
    status, out, error = replay(*options, trace=trace)
    assert (status, out) == (2, "")
    assert message in error.splitlines()[-1]


def test_the_built_in_workload_shares_prefixes(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"num_attention_heads": 1}))
    assert main(["replay", "--requests=3", "--json", "--model", str(tmp_path)]) == 0
    requests = json.loads(capsys.readouterr().out)["requests"]
    assert requests["served"] == 3
    assert requests["prefix_hit_tokens"] >= 2 * 256


def test_size_accounts_for_every_byte(capsys):
    options = "size deepseek-v3.2 --tensor-parallel 8 --budget 40GiB --cache-format fp8_block"
    assert main([*options.split(), "--activations=1GB", "--average-length=8000", "--json"]) == 0
    size = json.loads(capsys.readouterr().out)
    pools = sum(pool["bytes"] for pool in size["pools"])
    assert size["workspace_bytes"] + 10**9 + pools + size["unused_bytes"] == 40 * 2**30
    assert size["bytes_per_token"] == 61 * (656 + 132)
    assert size["requests"] == size["pages"] // 125

    assert main(["size", "deepseek-v3", "--cache-size", "1GiB"]) == 0
    assert "70,272 bytes a token: 238 pages, 15,232 tokens" in capsys.readouterr().out
