import json
import math
from dataclasses import replace

import pytest
import torch

import latentia as lt
from latentia._tools.bench import (
    analysis,
    baselines,
    cases,
    inputs,
    peers,
    results,
    runner,
    workloads,
)
from latentia._tools.bench.cases import Case
from latentia._tools.bench.peers.peer import Peer
from latentia._tools.bench.results import Measurement, Rates, Result, Run
from latentia._tools.bench.verify import Mismatch
from latentia._tools.bench.workloads.paging import table_with_prefixes
from latentia._tools.cli import main

H100 = "NVIDIA H100 80GB HBM3"
DECODE = "batch=3,heads=2,q_len=3,kv_len=40,lengths=ramp,page=16"
PREFILL = "operation=prefill,batch=2,heads=5,kv_len=40"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _small_inputs(monkeypatch):
    monkeypatch.setattr(inputs, "WORKING_SET_BYTES", 1)
    monkeypatch.setattr(runner, "measure_rates", lambda pool: Rates(10.0, 0.1))


@pytest.fixture
def bench(capsys):
    def call(*arguments):
        status = main(["bench", "--repeats", "1", *map(str, arguments)])
        return status, *capsys.readouterr()

    return call


def listed(suite, name):
    (case,) = cases.select_cases([suite], [], [name])
    return case


def save(path, times, device=H100):
    run = Run(device, None, "latentia", 15, Rates(3000.0, 800.0))
    for case, time in times.items():
        peers = cases.recorded_peers(device, case, ())
        found = Measurement("some_kernel", time, 5.0, 10**6, 10**9, 0.002, peers)
        run.results.append(Result(case, "ok", found))
    path.write_text(json.dumps(analysis.document(run)))
    return path


def test_every_gpu_case_has_peers_on_both_cards_and_on_no_other():
    selected = cases.select_cases(["decode", "prefill"], [], [])
    selected += cases.select_cases(
        ["sparse", "fp8"], ["sparse", "fp8-bandwidth", "fp8-compute"], []
    )
    selected += cases.select_cases(["indexer", "v4"], [], [])
    selected += cases.select_cases(["prefix"], ["prefix"], [])
    assert len(selected) == 27 + 9 + 11 + 9 + 13 + 10 + 6
    trace = [1] * 128
    trace[0], trace[32], trace[64] = 441_842 - 31, 779_989 - 441_842 - 31, 1_889_536 - 779_989 - 63
    for case in selected:
        assert cases.recorded_peers(H100, case, trace)
        assert cases.recorded_peers("NVIDIA H200", case, trace)
        assert not cases.recorded_peers("NVIDIA H100 PCIe", case, trace)
    assert not cases.recorded_peers(H100, listed("decode", "trace-tp8"), [100] * 64)


def test_neighbours_share_the_full_pages_of_their_prefix():
    case = cases.parse_shape("batch=4,kv_len=70,prefix=130,prefixes=2")
    table = table_with_prefixes(case, case.key_lengths(), torch.device("cpu"))
    assert case.shared_prefixes
    assert case.key_lengths() == [200] * 4
    assert table[::2, :2].equal(table[1::2, :2])
    assert table.unique().tolist() == list(range(2 * 2 + 4 * 2))


def test_lengths():
    assert Case(batch=4, kv_len=100, lengths="ramp").key_lengths() == [25, 75, 125, 175]
    assert Case(batch=3, kv_len=1, lengths="ramp").key_lengths() == [1, 1, 1]
    assert Case(batch=3, kv_len=2, lengths="skew").key_lengths() == [256, 2, 2]
    assert Case(batch=2, lengths="trace").key_lengths([5, 6, 7]) == [5, 6]


@pytest.mark.parametrize(
    ("shape", "flops", "size"),
    [
        ("batch=2,heads=3,q_len=2,kv_len=5", 2 * 10 * 2 * 3 * 1088, 2 * (10 * 576 + 12 * 1088)),
        ("heads=1,kv_len=5,cache=fp8", 2 * 5 * 1088, 5 * 576 + 2 * 1088),
        ("heads=1,q_len=64,kv_len=70,tree=1", 2 * 64 * 70 * 1088, 2 * (70 * 576 + 64 * 1088)),
        ("heads=1,q_len=7,kv_len=3,tree=1", 2 * 7 * 3 * 1088, 2 * (3 * 576 + 7 * 1088)),
        (
            "operation=sparse,heads=1,kv_len=90,top_k=7,cache=fp8_block",
            2 * 7 * 1088,
            7 * 656 + 2176,
        ),
        ("operation=sparse,heads=1,q_len=2,kv_len=5", 2 * 10 * 1088, 2 * (5 * 576 + 2 * 1088)),
        ("operation=v4,heads=1,q_len=2,kv_len=3,window=4", 4 * 512 * 14, 1024 * (5 + 3 + 2 * 2)),
        ("operation=v4,heads=1,kv_len=70,top_k=9,cache=fp8_v4", 4 * 512 * 137, 137 * 584 + 2048),
        (
            "operation=indexer,heads=2,q_len=3,kv_len=6,top_k=4",
            2 * 128 * 2 * (5 + 6),
            6 * 132 + 3 * (2 * 132 + 4 * 4),
        ),
        ("operation=prefill,heads=1,q_len=2,kv_len=5", 2 * 320 * (4 + 5), 2 * 7 * 320),
        ("operation=prefill,heads=1,q_len=5,kv_len=2", 2 * 320 * (1 + 2), 2 * 7 * 320),
        ("operation=prefill,heads=1,q_len=2,kv_len=5,causal=0", 2 * 320 * 10, 2 * 7 * 320),
    ],
)
def test_work_is_counted(shape, flops, size):
    pool = inputs.RandomPool(torch.device("cpu"))
    workload = workloads.make_workload(cases.parse_shape(shape), pool)
    assert (workload.flops, workload.bytes_moved) == (flops, size)
    assert workload.measure("reference", 1).error < 0.003


def test_input_sets_pass_the_working_set_and_pages_are_shuffled(monkeypatch):
    monkeypatch.setattr(inputs, "WORKING_SET_BYTES", 10**6)
    case = Case(batch=2, heads=1, kv_len=40, lengths="ramp", page=4)
    workload = workloads.make_workload(case, inputs.RandomPool(torch.device("cpu")))
    assert len(workload.cache) == 11
    sparse = replace(case, operation="sparse", top_k=10)  # It reads a quarter of its cache.
    assert len(workloads.make_workload(sparse, inputs.RandomPool(torch.device("cpu"))).cache) == 40
    pages = workload.block_table[workload.block_table >= 0].tolist()
    assert sorted(pages) == list(range(20)) != pages


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", ["batch=2,heads=3,kv_len=70", PREFILL, PREFILL + ",causal=0"])
def test_baselines_compute_the_same_attention(shape, device):
    pool = inputs.RandomPool(torch.device(device))
    workload = workloads.make_workload(cases.parse_shape(shape), pool)
    expected = workload.calls(workload.attention())[-1]()[0].float()
    for name, make_calls in baselines.baselines(workload):
        found = make_calls()[-1]().flatten(0, 1).float()
        assert (found - expected).norm() / expected.norm() < 0.03, name


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_is_saved_and_read_back(bench, tmp_path, device):
    path = tmp_path / "run.json"
    status, out, _ = bench(
        *("--device", device, "--shape", DECODE, PREFILL, "--suite", "overheads"),
        *("--all-kernels", "--json", "--output", path),
    )
    document = json.loads(out)
    assert status == 0, document
    assert document == json.loads(path.read_text()) == analysis.document(results.load(path))
    for result in document["results"]:
        found = result["measurement"]
        assert found["kernels"][found["kernel"]] == found["time"]
        assert found["choice_slowdown"] >= 1
    assert len(document["overheads"]) == (4 if device == "cuda" else 2)
    assert "b3-h2-q3-k40-ramp-page16" in bench("--load", path)[1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda out, lse: out[-1].mul_(1.02), "relative error"),
        (lambda out, lse: lse[0].add_(0.01), "wrong LSE"),
        (lambda out, lse: out[4, 1, 7].fill_(math.nan), "NaN"),
    ],
)
def test_a_wrong_output_fails_its_case_alone(bench, monkeypatch, damage, cause):
    decode = lt.Attention.decode
    monkeypatch.setattr(lt.Attention, "decode", lambda *a, **k: damage(*decode(*a, **k)))
    status, out, _ = bench("--device", "cpu", "--shape", DECODE, PREFILL, "--json")
    wrong, right = json.loads(out)["results"]
    assert (status, wrong["status"], right["status"]) == (1, "failed", "ok")
    assert wrong["measurement"] is None
    assert cause in wrong["note"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("suite", ["prefix", "sparse", "indexer", "v4"])
def test_small_copies_of_the_listed_cases_pass_their_checks(bench, monkeypatch, suite, device):
    def shrunk(case):
        most = {"batch": 2, "heads": 16, "q_len": 3, "kv_len": 100, "top_k": 64, "window": 64}
        most |= {"prefix": 130, "prefixes": 1}
        sizes = {name: min(getattr(case, name), size) for name, size in most.items()}
        return replace(case, name="small", base="", **sizes)

    listed = (case for case in cases.listed_cases() if case.lengths != "trace")
    small = list(dict.fromkeys(map(shrunk, listed)))
    monkeypatch.setattr(cases, "listed_cases", lambda: small)
    status, out, error = bench("--device", device, "--suite", suite, "--all-kernels", "--json")
    assert status == 0, error
    for result in json.loads(out)["results"]:
        assert result["status"] == "ok"
        assert result["measurement"]["kernel"] in result["measurement"]["kernels"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_layers_step_is_checked_and_its_weights_are_counted(device):
    case = cases.parse_shape("operation=layer,batch=2,heads=2,q_len=2,kv_len=9,lengths=ramp,page=4")
    workload = workloads.make_workload(case, inputs.RandomPool(torch.device(device)))
    values = 7168 * (1536 + 576 + 2 * 128) + 1536 * (1 + 2 * 192) + 512 * (1 + 2 * 256)
    assert workload.bytes_moved == 2 * (values + 2 * 4 * 7168 + (4 + 13) * 576)
    assert workload.measure(repeats=1).error < 0.02
    workload.weights[-1]["q_b_proj.weight"].neg_()
    with pytest.raises(Mismatch, match="relative error"):
        workload.measure(repeats=1)
    with pytest.raises(lt.Error, match="cache=native only"):
        cases.parse_shape("operation=layer,cache=fp8")


def take_a_key_left_out(picks):
    picks[-1, 0] = min(set(range(90)) - set(picks[-1].tolist()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (take_a_key_left_out, "left out a key"),
        (lambda picks: picks[0, :1].copy_(picks[0, 1]), "twice"),
        (lambda picks: picks[0, :1].fill_(-1), "too few"),
        (lambda picks: picks[0, :1].fill_(89), "does not see"),
    ],
)
def test_wrong_picks_fail_an_indexer_case(bench, monkeypatch, damage, cause):
    select = lt.Indexer.select
    monkeypatch.setattr(lt.Indexer, "select", lambda *a, **k: damage(select(*a, **k)))
    shape = "operation=indexer,heads=4,q_len=2,kv_len=90,top_k=8"
    status, _, error = bench("--device", "cpu", "--shape", shape)
    assert status == 1
    assert cause in error


@pytest.mark.parametrize("option", ["sinks", "extra"])
def test_a_v4_case_fails_if_an_option_is_ignored(bench, monkeypatch, option):
    sparse = lt.Attention.sparse
    monkeypatch.setattr(lt.Attention, "sparse", lambda *a, **k: sparse(*a, **k | {option: None}))
    status, _, error = bench(
        "--device", "cpu", "--shape", "operation=v4,heads=2,kv_len=64,cache=fp8_v4"
    )
    assert status == 1
    assert "relative error" in error


def test_a_peer_gets_its_best_right_time_or_a_note(monkeypatch):
    pool = inputs.RandomPool(torch.device("cpu"))
    workload = workloads.make_workload(cases.parse_shape(DECODE), pool)
    right = workload.calls(workload.attention())[-1]()[0]
    ways = [
        Peer("good", lambda: [lambda: right]),
        Peer("good", lambda: [lambda: right[None]]),
        Peer("good", lambda: [lambda: right * 2]),
        Peer("wrong", lambda: [lambda: right * 1.05]),
        Peer("absent", lambda: __import__("no_such_library")),
    ]
    times = iter([2.0, 3.0, 1.0])
    monkeypatch.setattr(peers, "_peers", lambda _: ways)
    monkeypatch.setattr(peers, "time_calls", lambda *_: next(times))
    timed, failures = peers.time_peers(workload, 1)
    assert (timed, list(failures)) == ({"good": 2.0}, ["wrong", "absent"])
    assert "relative error" in str(failures["wrong"])


def test_a_case_with_fp8_products_has_the_peers_of_the_one_without():
    listed = {case.name: case for case in cases.select_cases(["fp8"], [], [])}
    with_products = [case for case in listed.values() if case.fp8_products]
    assert len(with_products) == 9
    for case in (case for case in with_products if case.lengths != "trace"):
        peers = cases.recorded_peers("NVIDIA H200", case, ())
        assert peers == cases.recorded_peers("NVIDIA H200", listed[f"fp8-{case.base}"], ()) != {}
    for shape in ("fp8_products=1", "operation=indexer,fp8_products=1"):
        with pytest.raises(lt.Error, match="fp8_products needs operation=decode and cache=fp8"):
            cases.parse_shape(shape)


@pytest.mark.parametrize("device", DEVICES)
def test_every_kernel_passes_the_check_with_fp8_products(device):
    case = cases.parse_shape("batch=2,heads=64,q_len=2,kv_len=200,cache=fp8,fp8_products=1")
    workload = workloads.make_workload(case, inputs.RandomPool(torch.device(device)))
    assert workload.config.fp8_products
    for kernel in workload.eligible_kernels():
        assert 0 < workload.measure(kernel, repeats=1).error <= 0.04


def test_a_variant_has_one_base_of_its_own_operation():
    variants = [case for case in cases.listed_cases() if case.base]
    assert len({case.name for case in variants}) == len(variants)
    assert all(cases.base_of(case).operation == case.operation != "prefill" for case in variants)


@pytest.mark.parametrize("device", DEVICES)
def test_a_variant_is_timed_against_its_base(bench, monkeypatch, device):
    small = [replace(case, batch=2, kv_len=40) for case in cases.listed_cases()]
    monkeypatch.setattr(cases, "listed_cases", lambda: small)
    names = ("tp8-bulk", "fp8-*tp8-bulk", "tree-chain-8", "invariant-eight-2k", "16-heads-*")
    status, out, _ = bench("--device", device, "--case", *names, "--no-baselines", "--json")
    document = json.loads(out)
    assert status == 0, document
    base, *variants = (result["measurement"] for result in document["results"])
    assert [found["base_time"] == base["time"] for found in variants[:2]] == [True, True]
    speedups = [found["base_time"] / found["time"] for found in variants]
    assert [group["base_speedup"] for group in document["groups"][1:]] == pytest.approx(speedups)


@pytest.mark.gpu
def test_flashinfer_is_checked_and_timed(bench):
    pytest.importorskip("flashinfer")
    status, out, _ = bench(
        "--device", "cuda", "--shape", "batch=3,q_len=2,kv_len=90", "--peers", "--json"
    )
    (result,) = json.loads(out)["results"]
    assert (status, result["note"]) == (0, "")
    assert "FlashInfer" in result["measurement"]["live_peers"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "names"),
    [
        ("batch=3,q_len=2,kv_len=90,lengths=ramp", {"FlashMLA", "FlashAttention-3"}),
        ("batch=3,q_len=2,kv_len=90,cache=fp8", {"FlashMLA"}),
        (PREFILL, {"FlashAttention-3"}),
        ("operation=sparse,q_len=2,kv_len=512,top_k=128", {"FlashMLA", "FlashAttention-3"}),
        ("operation=sparse,batch=2,kv_len=512,top_k=128,cache=fp8_block", {"FlashMLA"}),
        ("operation=v4,q_len=2,kv_len=512,top_k=128", {"FlashMLA"}),
        ("operation=v4,batch=2,kv_len=512,top_k=128,cache=fp8_v4", {"FlashMLA"}),
        ("operation=indexer,batch=2,heads=64,q_len=2,kv_len=4096", {"DeepGEMM + top-k"}),
        ("operation=indexer,heads=64,q_len=128,kv_len=4096", {"DeepGEMM + top-k"}),
    ],
)
def test_vllms_kernels_are_checked_and_timed(bench, shape, names):
    pytest.importorskip("vllm.third_party.flashmla.flash_mla_interface")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these kernels are Hopper's")
    status, out, _ = bench("--device", "cuda", "--shape", shape, "--peers", "--json")
    (result,) = json.loads(out)["results"]
    assert status == 0
    assert names <= set(result["measurement"]["live_peers"]), result["note"]


def test_trace_cases_need_a_trace(bench, tmp_path):
    status, out, _ = bench("--device", "cpu", "--case", "trace-*")
    assert status == 0
    assert "trace-tp8 skipped" in out
    assert "no --trace was given. The means of bandwidth are partial" in out

    trace = tmp_path / "trace.csv"
    trace.write_text("input_length,output_length\n" + "3,1\n" * 40)
    status, out, _ = bench("--device", "cpu", "--case", "trace-*", "--trace", trace, "--json")
    short, enough = json.loads(out)["results"]
    assert "the trace has 40" in short["note"]
    assert enough["measurement"]["flops"] == 2 * 32 * 3 * 2 * 128 * 1088


def test_means_markdown_and_chart_of_saved_runs(bench, tmp_path):
    first = save(tmp_path / "a.json", {listed("decode", "single-1k"): 10.9 / 4})
    second = save(tmp_path / "b.json", {listed("decode", "single-8k"): 18.3})
    out = bench("--load", first, second, "--markdown")[1]
    assert (
        "| single-8k | some_kernel | 18.3 | 5.0 | 54.6 | 55 | 25.3 | 18.4 | 22.5 | 18.3 | 1.00 |"
        in out
    )
    assert "| latency | 2 of 7 (partial) | 2.00 |" in out

    pytest.importorskip("matplotlib")
    assert bench("--load", first, second, "--plot", tmp_path / "chart.svg")[0] == 0
    assert "latency: 2.00" in (tmp_path / "chart.svg").read_text()


def test_a_saved_name_stays_text_in_markdown(bench, tmp_path):
    path = save(tmp_path / "run.json", {Case(name="a|<b>\n*c*"): 1.0})
    assert r"| a\|\<b\> \*c\* |" in bench("--load", path, "--markdown")[1]


def test_compare(bench, tmp_path):
    case = listed("decode", "tp8-bulk")
    old = save(tmp_path / "old.json", {case: 100.0})

    def status(times, *options, device=H100):
        new = save(tmp_path / "new.json", times, device)
        return bench("--load", new, "--compare", old, *options)[0]

    assert status({case: 102.9}) == 0
    assert status({case: 103.1}) == 1
    assert status({case: 103.1}, "--threshold", "5%") == 0
    assert status({case: 100.0}, device="NVIDIA H200") == 2
    assert status({replace(case, heads=8): 100.0}) == 2


def test_cliffs(tmp_path):
    shapes = cases.sweep([Case()], batches=[1, 2], heads=[20, 32])
    times = dict(zip(shapes, [10.4, 30.0, 10.0, 20.0], strict=True))
    times[cases.parse_shape("batch=2,heads=32,kv_len=64")] = 1.0
    run = results.load(save(tmp_path / "run.json", times))
    assert analysis.cliffs(run) == [analysis.Cliff("b2-h20-q1-k4096", "b2-h32-q1-k4096", 1.5)]


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ('"version": 1', '"version": 2', "its version is 2"),
        ('"time": 7.0', '"time": 0', "run.results[0].measurement.time is 0"),
        ('"time": 7.0', '"time": "7"', 'time is "7"'),
        ('"results"', '"rows"', "run.results is missing"),
        ("}", "", "is not a result of"),
    ],
)
def test_a_damaged_run_is_refused(bench, tmp_path, before, after, cause):
    path = save(tmp_path / "run.json", {Case(): 7.0})
    path.write_text(path.read_text().replace(before, after))
    status, _, error = bench("--load", path)
    assert status == 2
    assert cause in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--case", "nothing"], "no case has the name 'nothing'"),
        (["--shape", "size=1"], "no field 'size'"),
        (["--shape", "top_k=5"], "needs operation=sparse"),
        (["--shape", "operation=sparse,window=5"], "window needs operation=v4"),
        (["--shape", "operation=indexer,causal=0"], "always causal"),
        (["--shape", "tree=1,q_len=65"], "at most 64"),
        (["--peers"], "needs a GPU"),
        (["--shape", "batch=0"], "batch is '0'"),
        (["--shape", "batch=2000000"], "must fit"),
        (["--backend", "fastest"], "--backend is 'fastest'"),
        (["--plot", "chart.doc"], "must end in"),
        (["--output", "no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_options_are_refused_before_any_case_runs(bench, arguments, cause):
    status, _, error = bench("--device", "cpu", *arguments)
    assert status == 2
    assert cause in error
    assert "[1/" not in error
