"""Context and tensor parallelism in real processes, against one process."""

import datetime
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist

import latentia as lt
from latentia.integrations.distributed import ContextParallel

RANKS = 3
CONFIG = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 1,
    "max_position_embeddings": 256,
    "hidden_size": 64,
    "num_attention_heads": 6,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "attention_bias": True,
}
LIMITS = {"dtype": torch.float32, "page_size": 4, "max_batch": 16, "max_tokens": 64}
# Interleave, new tokens, whole lengths and format. In the last, one rank holds no key at all.
CASES = [
    (1, [3, 1, 0, 4], [23, 1, 0, 4], "native"),
    (4, [5, 2], [30, 9], "native"),
    (2, [5, 2], [30, 9], "fp8"),
    (4, [3, 1], [7, 2], "native"),
]
TABLE = torch.arange(32, dtype=torch.int32).view(4, 8)


def new_attention(**config):
    return lt.Attention(lt.Model.from_config(CONFIG).config(**LIMITS | config), "cpu")


def indptr(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def decode(interleave, q_lens, kv_lens, cache_format, parallel):
    torch.manual_seed(0)
    attention = new_attention(cache_format=cache_format)
    scale = torch.tensor([0.02]) if cache_format == "fp8" else None
    cache = attention.new_cache(32)
    raw = cache.view(torch.uint8).fill_(255)  # NaN in either format.
    rows = torch.randn(sum(kv_lens), 576).split([512, 64], 1)
    q = torch.randn(sum(q_lens) + 1, 6, 576).split([512, 64], 2)  # The last row is padding.
    batch = torch.tensor(kv_lens, dtype=torch.int32), TABLE[: len(kv_lens)]
    if not parallel:
        slots = torch.cat([32 * row + torch.arange(keys) for row, keys in enumerate(kv_lens)])
        attention.append(cache, *rows, slots, scale)
        attention.plan(indptr(q_lens), *batch)
        return attention.decode(*q, cache, scale), sum(kv_lens)
    context = ContextParallel(attention, interleave=interleave)
    slots = context.slots(indptr(kv_lens), *batch, tokens=sum(kv_lens))
    attention.append(cache, *rows, slots, scale)
    context.plan(indptr(q_lens), *batch, tokens=len(q[0]))
    return context.decode(*q, cache, scale), (raw != 255).any(2).sum().item()


def run_layer(group):
    torch.manual_seed(0)
    model = lt.Model.from_config(CONFIG)
    layer = lt.Layer(model, lt.Step(new_attention()))
    if group is not None:
        step = lt.Step(new_attention(tensor_parallel=RANKS))
        layer = lt.Layer(model, step, weights=layer.state_dict(), group=group)
    cache, outs = layer.step.attention.new_cache(32), []
    for q_lens, kv_lens in (([20, 3], [20, 3]), ([1, 2], [21, 5])):
        layer.step.plan(q_lens, kv_lens, TABLE[:2])
        outs.append(layer(torch.randn(sum(q_lens), 64), cache))
    return torch.cat(outs)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    results = [decode(*case, parallel=True) for case in CASES], run_layer(dist.group.WORLD)
    dist.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # Imported once, not by each rank.
    with ProcessPoolExecutor(RANKS, context) as pool:
        return list(pool.map(run_rank, range(RANKS), [store] * RANKS))


@pytest.mark.parametrize("index", range(len(CASES)))
def test_context_parallel_decode(ranks, index):
    expected, keys = decode(*CASES[index], parallel=False)
    results, held = zip(*(decodes[index] for decodes, _ in ranks), strict=True)
    assert sum(held) == keys
    assert (held[-1] == 0) == (index == len(CASES) - 1)
    for result in results:
        torch.testing.assert_close(result, expected, atol=2e-5, rtol=2e-5)


def test_tensor_parallel_layer(ranks):
    for _, out in ranks:
        torch.testing.assert_close(out, run_layer(None))
