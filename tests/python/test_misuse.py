"""Overlapping memory, replaced storage and threads give a right result or an error."""

import contextlib
import dataclasses
import itertools
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import latentia as lt
from test_arguments import CONFIG, good_arguments, run
from test_runtime import LIMITS, MODEL, Network

WRITTEN = {
    "locate": ["positions", "slots", "requests"],
    "append": ["cache"],
    "fused_append": ["cache", "latent", "rope", "q_rope"],
    "gather": ["latent", "rope"],
    "keep_accepted": ["cache"],
    "plan": [],
    "decode": ["out", "lse"],
    "sparse": ["out", "lse"],
    "prefill": ["out", "lse"],
    "merge": ["out", "lse"],
}


@pytest.fixture(scope="module")
def attention(device):
    return lt.Attention(CONFIG, device)


def placed(memory, start, like):
    return memory[start : start + like.nbytes].view(like.dtype).view(like.shape)


@pytest.mark.parametrize("call", WRITTEN)
def test_an_output_may_overlap_no_other_argument(attention, call):
    good = good_arguments(attention, call)
    memory = torch.zeros(2**19, dtype=torch.uint8, device=attention.device)
    for written, other in itertools.product(WRITTEN[call], good):
        if written == other:
            continue
        # The last bytes of one are the first of the other.
        start = (good[other].nbytes - 1) // 16 * 16
        views = {other: placed(memory, 0, good[other])}
        views[written] = placed(memory, start, good[written])
        names = f"({written}|{other})"
        with pytest.raises(lt.Error, match=f"^{names} shares its memory with {names};"):
            run(attention, call, **views)
    assert not memory.any()


@pytest.mark.parametrize("call", [call for call in WRITTEN if call != "merge"])
def test_no_argument_may_lie_in_the_workspace(device, call):
    workspace = torch.empty(lt.workspace_bytes(CONFIG, device) + 2**18, device=device).byte()
    attention = lt.Attention(CONFIG, device, workspace)
    for name, tensor in good_arguments(attention, call).items():
        with pytest.raises(lt.Error, match=r"workspace shares|memory with workspace"):
            run(attention, call, **{name: placed(workspace, 256, tensor)})


INDEXER = lt.IndexerConfig(heads=16, top_k=4, cache_format="native", max_batch=2, max_tokens=3)


def indexer_arguments(indexer, call):
    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device=indexer.device)

    keys, plan = {"keys": indexer.new_cache(2)}, good_arguments(indexer, "plan")
    return {
        "new_cache": {"pages": 1},
        "append": keys | {"k": ones(3, 128), "slots": ones(3, dtype=torch.int32).cumsum(0)},
        "plan": {name: plan[name] for name in ("q_indptr", "kv_lens", "block_table")},
        "select": keys
        | {"q": ones(3, 16, 128), "weights": ones(3, 16, dtype=torch.float32)}
        | {"out": ones(3, 4, dtype=torch.int32)},
    }[call]


def test_the_indexer_has_the_same_guards():
    indexer = lt.Indexer(INDEXER, "cpu")
    plan, good = indexer_arguments(indexer, "plan"), indexer_arguments(indexer, "select")
    indexer.plan(**plan)
    for name, other in [*good.items(), ("workspace", indexer.workspace)]:
        if name != "out":
            inside = placed(other.flatten().view(torch.uint8), 16, good["out"])
            with pytest.raises(lt.Error, match=f"out shares its memory with {name}"):
                indexer.select(**good | {"out": inside})

    expected = indexer.select(**good).clone()
    plan["kv_lens"].share_memory_()
    replace_data(plan["block_table"])
    assert torch.equal(indexer.select(**good), expected)
    indexer.check()

    in_another_thread(lambda: indexer.plan(**indexer_arguments(indexer, "plan")))
    with pytest.raises(lt.Error, match="give each thread its own Indexer"):
        indexer.select(**good)


def test_an_output_may_not_overlap_the_plan(attention):
    plan, good = good_arguments(attention, "plan"), good_arguments(attention, "decode")
    attention.plan(**plan | {"kv_lens": good["lse"].zero_().view(torch.int32)[0, :2]})
    with pytest.raises(lt.Error, match="lse shares its memory with kv_lens"):
        attention.decode(**good)


def test_overlap_is_judged_by_bytes_and_not_by_bounds():
    draw, memory = random.Random(0), torch.zeros(400)
    ones, verdicts = torch.ones(3, 2, 4), []
    for _ in range(500):
        head = draw.randint(4, 12)
        strides = draw.randint(head + 4, 40), head, 1
        out = memory.as_strided(ones.shape, strides, draw.randrange(40))
        lse_b = memory.as_strided((3, 2), draw.choices(range(30), k=2), draw.randrange(80))
        memory.zero_()
        out.fill_(1)
        verdicts.append(lse_b.any().item())
        refusal = pytest.raises(lt.Error, match="out shares its memory with lse_b")
        with refusal if verdicts[-1] else contextlib.nullcontext():
            lt.merge(ones, ones[..., 0], ones, lse_b, out)
    assert 100 < sum(verdicts) < 400


def replace_data(tensor):
    tensor.data = torch.full_like(tensor, -1)


@pytest.mark.parametrize(
    "replace",
    [replace_data, torch.Tensor.share_memory_, torch.Tensor.set_, lambda t: t.resize_(2**16)],
)
def test_a_plan_outlives_its_tensors_storage(attention, replace):
    plan, good = good_arguments(attention, "plan"), good_arguments(attention, "decode")
    good["cache"].normal_()
    attention.plan(**plan)
    expected = attention.decode(**good)[0].clone()
    sizes = [tensor.nbytes for tensor in plan.values()]
    for tensor in plan.values():
        replace(tensor)
    # These take over whatever memory was freed.
    litter = [good["out"].new_full([size], 255, dtype=torch.uint8) for size in sizes * 20]
    assert torch.equal(attention.decode(**good)[0], expected)
    attention.check()
    assert all((tensor == 255).all() for tensor in litter)


def test_a_plan_whose_storage_was_emptied_is_refused(attention):
    plan = good_arguments(attention, "plan")
    attention.plan(**plan)
    plan["block_table"].untyped_storage().resize_(0)
    with pytest.raises(lt.Error, match="block_table has lost its memory"):
        attention.decode(**good_arguments(attention, "decode"))


def test_the_workspace_is_kept_and_may_not_move():
    attention = lt.Attention(CONFIG, "cpu")
    attention.workspace.data = torch.empty(0, dtype=torch.uint8)
    run(attention, "decode")
    attention = lt.Attention(CONFIG, "cpu")
    attention.workspace.share_memory_()
    with pytest.raises(lt.Error, match="workspace has moved"):
        run(attention, "prefill")


def test_threads_inside_one_attention_get_their_own_results(device):
    attention = lt.Attention(dataclasses.replace(CONFIG, force_splits=2), device)
    run(attention, "plan")

    def work(call):
        arguments = good_arguments(attention, call)
        for tensor in arguments.values():
            if tensor.is_floating_point():
                tensor.normal_()
        return lambda: getattr(attention, call)(**arguments)[0].clone()

    calls = [work(call) for call in ["decode", "sparse", "prefill"] * 2]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(lambda call: [call() for _ in range(100)], calls))
    for wanted, found in zip(expected, results, strict=True):
        assert all(torch.equal(wanted, one) for one in found)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_thread_never_runs_a_plan_that_replaced_its_own(attention):
    good = good_arguments(attention, "decode")
    run(attention, "plan")
    in_another_thread(lambda: run(attention, "decode"))
    with pytest.raises(lt.Error, match="give each thread its own Attention"):
        attention.decode(**good)
    run(attention, "decode")
    in_another_thread(lambda: attention.decode(**good))


def test_the_same_holds_for_a_step():
    step = lt.Step(lt.Attention(MODEL.config(**LIMITS), "cpu"), form="expanded")
    layer, cache = lt.Layer(MODEL, step), step.attention.new_cache(2)
    table = torch.tensor([[0], [1]], dtype=torch.int32)
    step.plan([3], [3], table[:1])
    in_another_thread(lambda: step.plan([3], [3], table[1:]))
    with pytest.raises(lt.Error, match="give each thread its own Step"):
        layer(torch.ones(3, MODEL.hidden_size, dtype=cache.dtype), cache)
    assert not cache.any()


def test_a_runtime_runs_one_step_at_a_time():
    network, step = Network("cpu"), [lt.Request([0], 0, [1])]
    started = threading.Event()

    def forward(inputs):
        if started.is_set():
            with pytest.raises(lt.Error, match="one thread at a time"):
                in_another_thread(lambda: network.runtime.run(step))
        return network(inputs)

    network.runtime.start(forward, lt.Budget(cache_bytes=2**20))
    started.set()
    assert network.runtime.run(step).isfinite().all()


OLD_DLPACK = """
import torch

export = torch._C._to_dlpack


def without_float8(tensor):
    if tensor.dtype == torch.float8_e4m3fn:
        raise RuntimeError("float8 types are not supported by dlpack")
    return export(tensor)


torch._C._to_dlpack, torch.Tensor.__dlpack_c_exchange_api__ = without_float8, None

import latentia as lt

attention = lt.Attention(lt.Config(heads=1, softmax_scale=1, cache_format="fp8"), "cpu")
cache, rows = attention.new_cache(1).view(torch.float8_e4m3fn), torch.ones(1, 576).bfloat16()
attention.append(cache, rows[:, :512], rows[:, 512:], torch.tensor([2]), torch.tensor(0.5))
assert (cache[0, 2].float() == 2).all()
"""


def test_a_float8_cache_passes_a_dlpack_like_that_of_torch_2_8():
    subprocess.run([sys.executable, "-c", OLD_DLPACK], check=True)
