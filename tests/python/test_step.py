"""What `Step` promises about memory, CUDA graphs, bad input and timing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import latentia as lt
from mla_models import GPU, Batch, Oracle, relative_error, small_config


@pytest.fixture
def oracle(request):
    return Oracle(small_config("deepseek_v3", heads=2), getattr(request, "param", "cpu"))


class AllocatedBytes(TorchDispatchMode):
    """Adds up the tensors that PyTorch's operations create."""

    total = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        def storages(values):
            found = [
                leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf)
            ]
            return {storage.data_ptr(): storage.nbytes() for storage in found}

        given = storages((args, kwargs))
        result = operation(*args, **(kwargs or {}))
        self.total += sum(size for start, size in storages(result).items() if start not in given)
        return result


def shared_prefix_step(layer, requests, q_len, context):
    """Plans requests that extend one cached prefix, which is all the same page."""
    attention = layer.step.attention
    cache = attention.new_cache(1 + requests).normal_()
    table = torch.zeros(requests, context // attention.config.page_size + 1, dtype=torch.int32)
    table[:, -1] = torch.arange(requests) + 1
    layer.step.plan([q_len] * requests, [context + q_len] * requests, table.to(attention.device))
    return torch.randn(requests * q_len, 128, device=attention.device).bfloat16(), cache


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
@pytest.mark.parametrize("oracle", ["cpu", GPU], indirect=True)
def test_memory_does_not_grow_under_prefix_reuse(oracle, form):
    layer = oracle.layer(torch.bfloat16, form=form, page_size=64, tensor_parallel=2)
    assert layer.step.workspace.nbytes == lt.step_workspace_bytes(layer.step.attention.config)
    allocated = []
    for context in (512, 65536 if oracle.device == "cuda" else 8192):
        hidden, cache = shared_prefix_step(layer, 8, 16, context)
        with AllocatedBytes() as counter:
            out = layer(hidden, cache)
        assert out.isfinite().all()
        allocated.append(counter.total)
    assert 0 < allocated[0] == allocated[1]


@pytest.mark.parametrize("form", ["auto", "expanded"])
@pytest.mark.parametrize("oracle", ["cpu", GPU], indirect=True)
def test_first_prefill_after_capture_needs_no_new_scratch(oracle, form):
    hidden = oracle.hidden(4096 + 17)
    filler = Batch(oracle.layer(torch.bfloat16, max_tokens=4096), [hidden])
    filler.step(4096)

    layer = oracle.layer(torch.bfloat16, form=form, max_tokens=17, chunk_tokens=2048)
    warm_up = Batch(layer, [hidden[:17]])
    inputs, lengths = warm_up.take([17]), warm_up.device_lengths([17])
    layer.step.plan_decode(*lengths, warm_up.table, tokens=17)
    with AllocatedBytes() as activations:
        layer(inputs, warm_up.cache)
    if oracle.device == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            layer(inputs, warm_up.cache)

    inputs = filler.take([17])
    layer.step.plan([17], filler.kv_lens, filler.table)
    with AllocatedBytes() as counter:
        out = layer(inputs, filler.cache)
    assert counter.total == activations.total
    oracle.assert_agrees(hidden, out, slice(-17, None))


def test_takes_the_callers_workspace_unless_it_is_short(oracle):
    attention = oracle.layer(torch.bfloat16).step.attention
    size = lt.step_workspace_bytes(attention.config)
    workspace = torch.empty(size, dtype=torch.uint8)
    assert lt.Step(attention, workspace=workspace).workspace is workspace
    with pytest.raises(lt.Error, match=f"has {size - 1} bytes; this step needs {size}"):
        lt.Step(attention, workspace=workspace[:-1])


@pytest.mark.gpu
@pytest.mark.parametrize("oracle", ["cuda"], indirect=True)
def test_graph_replays_with_new_lengths_and_padding(oracle):
    layer = oracle.layer(torch.bfloat16)
    hiddens = [oracle.hidden(tokens) for tokens in (20, 80, 400, 1)]
    batch, eager = Batch(layer, hiddens), Batch(layer, hiddens)
    for each in (batch, eager):
        each.step(5, 63, 380, 0)
    inputs = torch.zeros_like(hiddens[0][:8])
    q_indptr, kv_lens = batch.device_lengths([0] * 4)
    timer = layer.step.on_phase = lt.PhaseTimer("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.step.plan_decode(q_indptr, kv_lens, batch.table, tokens=8, max_q_len=2)
        out = layer(inputs, batch.cache)
        with pytest.raises(lt.Error, match="use plan_decode"):
            layer.step.plan([0] * 4, [0] * 4, batch.table)
    layer.step.on_phase = None

    for q_lens in ([1, 1, 1, 0], [2, 0, 3, 1], [3, 2, 2, 0]):
        expected = eager.step(*q_lens)
        inputs.fill_(torch.nan)[: sum(q_lens)] = batch.take(q_lens)
        for tensor, values in zip((q_indptr, kv_lens), batch.device_lengths(q_lens), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert relative_error(out[: sum(q_lens)], expected) < 0.005
        assert not out[sum(q_lens) :].any()
        assert all(seconds > 0 for seconds in timer.seconds().values())
    layer.step.attention.check()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("oracle", ["cuda"], indirect=True)
def test_a_mixed_step_never_waits_for_the_device(oracle):
    layer = oracle.layer(torch.bfloat16, max_tokens=8192)
    batch = Batch(layer, [oracle.hidden(8000)] * 3)
    batch.step(4000, 0, 4000)  # Without a context, a lone token is cheaper to expand.
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch.step(1, 8000, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.step.forms == ["absorbed", "expanded", "absorbed"]


def test_padding_and_bad_lengths_write_nothing(oracle):
    layer = oracle.layer(torch.float32)
    batch = Batch(layer, [oracle.hidden(16)] * 2)
    q_indptr, hidden = batch.table.new_tensor([0, 1, 2]), oracle.hidden(4).float()

    def run(kv_lens):
        layer.step.plan_decode(q_indptr, batch.table.new_tensor(kv_lens), batch.table, tokens=4)
        out = layer(hidden, batch.cache)
        layer.step.attention.check()
        return out

    assert not run([1, 0])[1:].any()
    with pytest.raises(lt.Error, match="request 1"):
        run([1, 17])
    assert batch.cache.isfinite().any(2).nonzero().tolist() == [[batch.table[0, 0], 0]]


@pytest.mark.parametrize("oracle", ["cpu", GPU], indirect=True)
def test_empty_steps(oracle):
    layer = oracle.layer(torch.bfloat16)
    batch = Batch(layer, [oracle.hidden(1)])
    assert batch.step(0).shape == batch.decode(0).shape == (0, 128)
    layer.step.plan([], [], batch.table[:0])
    assert layer(oracle.hidden(0), batch.cache).shape == (0, 128)
    none = batch.table.new_zeros(1)
    layer.step.plan_decode(none, none[:0], batch.table[:0], tokens=2)
    assert not layer(oracle.hidden(2), batch.cache).any()


def test_works_in_and_out_of_inference_mode(oracle):
    hidden = oracle.hidden(12)
    with torch.inference_mode():
        layer = oracle.layer(torch.float32)
    batch = Batch(layer, [hidden.float().requires_grad_()])
    with torch.inference_mode():
        first = batch.step(6)
    oracle.assert_agrees(hidden, torch.cat([first, batch.step(6)]))


@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "table", "message"),
    [
        ([1.0], [1], torch.zeros(1, 1).int(), "q_lens must be a sequence of integers"),
        ([1], [2**70], torch.zeros(1, 1).int(), "kv_lens must be a sequence of integers"),
        ([2], [1], torch.zeros(1, 1).int(), r"q_lens\[0\] is 2"),
        ([1], [17], torch.zeros(1, 1).int(), "pages for 16 keys"),
        ([1], [1], torch.zeros(1, 1).long(), "block_table is torch.int64"),
        ([1], [1], torch.zeros(2, 1).int(), r"must be torch.int32 \[1, W\]"),
        ([1], [1], [[0]], "block_table is a list"),
    ],
)
def test_plan_names_bad_input(oracle, q_lens, kv_lens, table, message):
    with pytest.raises(lt.Error, match=message):
        oracle.layer(torch.float32).step.plan(q_lens, kv_lens, table)


def test_step_names_bad_options(oracle):
    with pytest.raises(lt.Error, match="form is 'fast'"):
        oracle.layer(torch.float32, form="fast")
    with pytest.raises(lt.Error, match="chunk_tokens is 100; it must be at least max_tokens, 512"):
        oracle.layer(torch.float32, chunk_tokens=100)


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
def test_timer_covers_each_phase(oracle, form):
    layer = oracle.layer(torch.float32, form=form)
    timer = layer.step.on_phase = lt.PhaseTimer("cpu")
    Batch(layer, [oracle.hidden(9)]).step(9)
    assert list(timer.seconds()) == ["projection", "up_projection", "attention"]
    assert all(timer.seconds().values())
    timer.reset()
    assert not any(timer.seconds().values())
