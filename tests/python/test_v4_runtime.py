"""DeepSeek-V4 through `Runtime` and `latentia replay`."""

import json
import random

import pytest
import torch

import latentia as lt
from latentia import _core
from latentia._layers import window_step
from latentia._tools.cli import main
from v4_models import config_for, dtype_for, error_of, expected, lowered, reference_layer

TRACE = """input_length,output_length,hash_ids
300,6,"[1, 2, 3]"
700,3,"[7, 8, 9, 10, 11, 12]"
290,9,"[1, 2, 4]"
3,5,"[5]"
127,4,"[6]"
"""


def test_a_window_keeps_only_the_pages_that_it_reads():
    window, pool, pages = lt.Window(128, 128), lt.PagePool(4), []
    window.slide(pool, pages, 0, 400)
    assert pages == [0, 1, 2, 3]
    for page, key in zip(pages[:3], (11, 12, 13), strict=True):
        pool.publish(page, key)
    window.slide(pool, pages, 382, 1)
    assert pages == [-1, 1, 2, 3]
    with pytest.raises(lt.PoolFull):
        window.slide(pool, pages, 383, 500)
    assert (pages, pool.used) == ([-1, -1, 2, 3], 2)
    with pytest.raises(lt.Error, match="moved past its page 1"):
        window.slide(pool, pages, 382, 1)

    resumed = window.resume(pool, [11, 12, 99])
    assert (resumed, window.resume(pool, [98]), pool.published_run([11, 99, 12])) == (
        [-1, 1],
        [],
        1,
    )
    window.release(pool, resumed)
    window.release(pool, pages)
    assert (pages, pool.used) == ([], 0)


@pytest.mark.parametrize("seed", range(20))
def test_every_scheduled_request_finds_its_own_tokens_in_its_window(seed):
    draw = random.Random(seed)
    page_size, reach = draw.choice([2, 4, 8]), draw.randint(1, 12)
    limits = {"page_size": page_size, "max_tokens": draw.randint(4, 30), "max_context": 80}
    layout = _core.StepLayout(lt.Config(heads=1, softmax_scale=1, max_batch=4, **limits), reach)
    trace = _core.Trace(8)
    for line in range(25):
        hash_ids = [draw.randint(0, 1) for _ in range(8)]
        trace.add(line, draw.randint(1, 60), draw.randint(1, 9), hash_ids)
    pools = lt.PagePool(400 // page_size), lt.PagePool(layout.window_width + draw.randint(0, 40))
    scheduler = _core.Scheduler(trace, layout, pools[0], 1000, 0, 0, 80, pools[1])

    # The block table's pages keep every token, and so tell what the window must hold.
    buffer, whole, window = torch.zeros(layout.size, dtype=torch.int32), {}, {}
    while step := scheduler.next(buffer):
        words = buffer.tolist()
        ids, reads = iter(words[layout.token_ids :]), []
        for row, (new, length) in enumerate(
            zip(step.shape.q_lens, step.shape.kv_lens, strict=True)
        ):
            for position in range(max(length - new - reach + 1, 0), length):
                column, offset = divmod(position, page_size)
                page = words[layout.block_table + row * layout.table_width + column]
                ring = layout.window_table + row * layout.window_width
                reads.append(((page, offset), (words[ring + column % layout.window_width], offset)))
                if position >= length - new:
                    whole[reads[-1][0]] = window[reads[-1][1]] = position, next(ids)
        assert all(whole[slot] == window[window_slot] for slot, window_slot in reads)
    assert (scheduler.totals.requests, pools[0].used, pools[1].used) == (25, 0, 0)


@pytest.mark.parametrize("self_check", [True, False])
def test_the_indexer_is_checked_unless_told_not_to(monkeypatch, self_check):
    checked = []
    monkeypatch.setattr(lt.Attention, "self_check", lambda attention: [])
    monkeypatch.setattr(lt.Indexer, "self_check", lambda indexer: checked.append(indexer))
    model = lt.Model.from_config("deepseek-v4-flash")
    limits = model.config(max_batch=1, max_tokens=8, max_context=1024)
    runtime = lt.Runtime(model, limits, "cpu", self_check=self_check)
    assert checked == [runtime.step.indexer] * self_check


def test_runtime_serves_chunks_and_drafts_from_a_small_window_pool(device):
    config, dtype = config_for(device), dtype_for(device)
    model = lt.Model.from_config(config)
    limits = model.config(dtype=dtype, max_batch=2, max_tokens=200, max_context=1024)
    runtime = lt.Runtime(model, limits, device)
    references = [reference_layer(config, index, device) for index in range(3)]
    layers = [
        lt.Layer(model, runtime.step, index=index, weights=reference.state_dict())
        for index, reference in enumerate(references)
    ]
    embedding = torch.randn(97, model.hidden_size).to(device, dtype)

    def forward(inputs):
        hidden = embedding[inputs.token_ids]
        outs = [layer(hidden, cache) for layer, cache in zip(layers, inputs.caches, strict=True)]
        return torch.stack(outs, 1)

    size = runtime.start(forward, lt.Budget(cache_bytes=2**25), draft_length=3)
    assert size.window_pages == 4 + 2
    ids, window_pages, found = torch.randint(97, (900,)).tolist(), [], []
    pages, _ = runtime.pool.allocate(8)
    steps = [(start, 176, 0) for start in range(0, 880, 176)]
    steps += [(start, 2, 2) for start in range(880, 900, 2)]
    for cached, accepted, rejected in steps:
        tokens = ids[cached : cached + accepted] + [0] * rejected
        runtime.window.slide(runtime.window_pool, window_pages, cached, len(tokens))
        request = lt.WindowRequest(pages, cached, tokens, window_pages)
        found.append(runtime.run([request])[:accepted].clone())
    runtime.step.check()
    assert (runtime.window_pool.peak_used, runtime.window_pool.used) == (4, 2)
    hidden = embedding[ids]
    for reference, output in zip(references, torch.cat(found).unbind(1), strict=True):
        exact = expected(reference, hidden.float())
        own = error_of(expected(lowered(reference, dtype), hidden), exact)
        assert error_of(output, exact) <= max(1.5 * own, 1e-5)

    for requests, message in (
        ([lt.Request(pages, 900, [1])], "must be a latentia.WindowRequest"),
        ([lt.WindowRequest(pages, 500, [1], window_pages)], r"needs window_pages\[2\]"),
        ([lt.WindowRequest([page], 0, [1], [0]) for page in pages[:2]], "written twice"),
    ):
        with pytest.raises(lt.Error, match=message):
            runtime.run(requests)


@pytest.fixture
def replay(tmp_path, capsys):
    def run(device, *options):
        config_for(device).save_pretrained(tmp_path)
        (tmp_path / "trace.csv").write_text(TRACE)
        arguments = (
            f"--tensor-parallel 2 --block-size 128 --device {device} --max-tokens 200".split()
        )
        arguments += ["--model", str(tmp_path), "--json", *options]
        status = main(["replay", str(tmp_path / "trace.csv"), *arguments])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(("cache_format", "max_batch"), [("native", 4), ("fp8_v4", 1)])
def test_replay(replay, cache_format, max_batch, device):
    status, report = replay(device, f"--cache-format={cache_format}", f"--max-batch={max_batch}")
    assert (status, report["requests"]["served"], report["check"]["outputs"]) == (0, 5, 5)
    assert report["setup"]["ratios"] == [0, 4, 128]
    assert report["pages"]["window_total"] == 4 + 2 * (max_batch - 1)
    assert report["check"]["cache_rows"] > 0
    # In the smaller pool, the second request has taken the first one's last window.
    assert report["requests"]["prefix_hit_tokens"] == (256 if max_batch == 4 else 0)


def test_replay_notices_wrong_picks(replay, monkeypatch):
    select = window_step.Indexer.select
    monkeypatch.setattr(
        window_step.Indexer,
        "select",
        lambda self, q, weights, *rest: select(self, q, -weights, *rest),
    )
    status, report = replay(torch.device("cpu"))
    assert (status, report["check"]["passed"]) == (1, False)
