"""The kernels for a few tokens' projections, alone and in a layer, against float64 and PyTorch."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import latentia as lt
from latentia import _core
from latentia._ops.projection import MOST_TOKENS, project
from latentia._tools.replay.reference import ReferenceLayer
from mla_models import Batch, new_step, relative_error, seed_weights

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
DTYPES = st.sampled_from([torch.bfloat16, torch.float16])
TOKENS = st.integers(1, MOST_TOKENS)
MARGIN = 8


def widths(most):
    return st.integers(1, most // 8).map(lambda chunks: 8 * chunks)


def framed(values):
    """The same values with NaN around each row, and the tensor that holds both."""
    frame = nn.functional.pad(values, (MARGIN, MARGIN, 0, 1), value=torch.nan).to(DEVICE)
    return frame[..., :-1, MARGIN:-MARGIN], frame


def normal(dtype, *shape, scale=1.0):
    return framed((scale * torch.randn(shape)).to(dtype))[0]


def assert_rounded(out, frame, exact):
    assert (~frame.isnan()).sum() == out.numel()
    errors = (out - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)
    assert errors.max() <= torch.finfo(out.dtype).eps


@settings(max_examples=40)
@given(
    DTYPES,
    TOKENS,
    widths(5000),
    st.lists(widths(200), min_size=1, max_size=2),
    *[st.booleans()] * 2,
)
@example(torch.bfloat16, 1, 7168, [1536, 576], False, False)
@example(torch.bfloat16, 16, 1536, [6144], False, True)
@example(torch.float16, 9, 8, [8, 24], True, True)
def test_rows_agree_with_float64(dtype, tokens, inputs, outputs, has_bias, has_norm):
    torch.manual_seed(0)
    # The squares of these rows are too large for float16.
    rows = normal(dtype, tokens, inputs, scale=500 if has_norm else 1)
    rows /= torch.arange(1, tokens + 1, device=DEVICE)[:, None]
    weights = [normal(dtype, count, inputs, scale=inputs**-0.5) for count in outputs]
    biases = [normal(dtype, 1, count)[0] if has_bias else None for count in outputs]
    norm_weight = normal(dtype, 1, inputs)[0] if has_norm else None
    blanks = [framed(torch.full((tokens, count), torch.nan, dtype=dtype)) for count in outputs]
    assert _core.project(rows, weights, biases, [out for out, _ in blanks], norm_weight, 100.0)
    exact = rows.double()
    if has_norm:
        exact = nn.functional.rms_norm(exact, [inputs], norm_weight.double(), 100.0)
    for blank, weight, bias in zip(blanks, weights, biases, strict=True):
        assert_rounded(*blank, exact @ weight.double().T + (bias if has_bias else 0))


@settings(max_examples=40)
@given(DTYPES, TOKENS, st.integers(1, 5), widths(600), widths(600), st.booleans())
@example(torch.bfloat16, 1, 16, 128, 512, True)
@example(torch.bfloat16, 16, 16, 512, 128, False)
def test_heads_agree_with_float64(dtype, tokens, heads, inputs, outputs, is_transposed):
    torch.manual_seed(0)
    rows = normal(dtype, tokens, heads, inputs)
    if is_transposed:
        weights = normal(dtype, heads, inputs, outputs).mT
    else:
        weights = normal(dtype, heads, outputs, inputs)
    out, frame = framed(torch.full((tokens, heads, outputs), torch.nan, dtype=dtype))
    assert _core.project(rows, [weights], [None], [out], None, 0.0)
    assert_rounded(out, frame, torch.einsum("thk,hnk->thn", rows.double(), weights.double()))


def test_what_no_kernel_takes_goes_to_pytorch():
    rows, weight = normal(torch.bfloat16, 3, 128), normal(torch.bfloat16, 24, 128)
    for own_rows, own_weight in [
        (rows[:, 1:65], weight[:, :64]),
        (rows[:, :64], weight[:, 4:68]),
        (rows[:, ::2], weight[:, :64]),
        (rows[:, :64], weight[:, ::2]),
        (rows[:, :60], weight[:, :60]),
        (rows, weight[:21]),
        (rows[:0], weight),
        (rows.repeat(3, 1), weight.repeat(400, 1)),
        (rows.float(), weight.float()),
    ]:
        (out,) = project(own_rows, [own_weight], [None])
        assert torch.equal(out, nn.functional.linear(own_rows, own_weight))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        project(rows, [weight[:, :64]], [None])


@contextlib.contextmanager
def launches():
    """Lists, for each product that the kernels are asked for, whether they took it."""
    native, taken = _core.project, []

    def record(*arguments):
        taken.append(native(*arguments))
        return taken[-1]

    with mock.patch.object(_core, "project", record):
        yield taken


@contextlib.contextmanager
def general_path():
    with (
        nn.modules.module.register_module_forward_hook(lambda *call: None),
        mock.patch.object(_core, "project", return_value=False),
    ):
        yield


def small_layer(fields=None, rank=None, **options):
    sizes = {"hidden_size": 328, "q_lora_rank": 200, "heads": 4} | (fields or {})
    model = dataclasses.replace(lt.Model.from_config("deepseek-v3"), **sizes)
    attention = lt.Attention(model.config(max_batch=4, max_tokens=64, **options), DEVICE)
    return seed_weights(lt.Layer(model, new_step(model, attention), rank=rank))


def after_prompts(layer, q_lens):
    """A planned step of requests with 9 earlier tokens each, and the step's hidden states."""
    torch.manual_seed(1)
    batch = Batch(layer, [torch.randn(9 + new, 328).to(DEVICE) for new in q_lens])
    batch.step(*[9] * len(q_lens))
    hidden = batch.take(q_lens)
    layer.step.plan_decode(*batch.device_lengths(q_lens), batch.table, tokens=len(hidden))
    return batch, hidden


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("fields", "dtype", "q_lens", "products"),
    [
        ({}, torch.bfloat16, [1], 5),
        ({"attention_bias": True}, torch.float16, [5, 1, 10], 5),
        ({"q_lora_rank": None, "rotary_style": "half_split"}, torch.bfloat16, [3, 4], 4),
        ({}, torch.bfloat16, [MOST_TOKENS, 1], 0),
    ],
)
def test_a_layer_is_as_accurate_as_on_the_general_path(fields, dtype, q_lens, products):
    layer = small_layer(fields, dtype=dtype)
    batch, hidden = after_prompts(layer, q_lens)
    with launches() as taken:
        out = layer(hidden, batch.cache)
    assert taken == [True] * products
    with general_path():
        general = layer(hidden, batch.cache)
    layer.step.attention.check()
    exact = []
    for own in batch.hiddens:
        reference = ReferenceLayer(layer._model, layer.state_dict(), own)
        ids = torch.arange(len(own), device=DEVICE)
        exact += [reference.last_output(ids[: last + 1]) for last in range(9, len(own))]
    exact = torch.stack(exact)
    assert relative_error(out, exact) <= 1.2 * relative_error(general, exact) < 0.02


@pytest.mark.parametrize("rank", [0, 1])
def test_a_small_step_follows_its_modules(rank):
    for name, _ in small_layer().named_children():
        layer = small_layer({"attention_bias": True}, rank, tensor_parallel=2)
        batch, hidden = after_prompts(layer, [2, 1])
        module, before = layer.get_submodule(name), layer(hidden, batch.cache)
        for change in (
            lambda own: own.weight.data.neg_(),
            lambda own: own.register_forward_hook(lambda *call: call[2].flip(1)),
        ):
            change(module)
            with general_path():
                expected = layer(hidden, batch.cache)
            assert relative_error(expected, before) > 0.1, name
            before = layer(hidden, batch.cache)
            assert relative_error(before, expected) < 0.01, name


def test_a_hook_on_all_modules_sees_the_projections():
    layer, called = small_layer(), []
    batch, hidden = after_prompts(layer, [1])
    with nn.modules.module.register_module_forward_pre_hook(lambda own, _: called.append(own)):
        layer(hidden, batch.cache)
    assert {layer.q_a_proj, layer.q_a_layernorm, layer.q_b_proj, layer.o_proj} <= set(called)


def test_batch_invariant_keeps_every_batch_on_one_path():
    with launches() as taken:
        layer = small_layer(batch_invariant=True)
        batch, hidden = after_prompts(layer, [1])
        layer(hidden, batch.cache)
    assert not taken


def test_a_graph_of_overlapping_layers_gives_the_bits_of_layers_run_one_by_one():
    """Each layer's input, and its first weights, are written by the kernels just before it."""
    layer = small_layer()
    batch, hidden = after_prompts(layer, [2, 1])
    weight = layer.q_a_proj.weight
    first_weight, signs = weight.clone(), torch.eye(328, dtype=weight.dtype, device=DEVICE).neg()

    def run(between):
        out = hidden
        weight.copy_(first_weight)
        for _ in range(8):
            assert _core.project(weight.clone(), [signs], [None], [weight], None, 0.0)
            between()
            out = layer(out, batch.cache)
            between()
            out = layer(out, batch.cache)
        return out

    expected, graph = run(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


def test_a_compiled_layer_chooses_its_path_as_it_runs():
    torch.compiler.reset()
    layer = small_layer({"attention_bias": True})
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, q_lens, products in (("default", [2, 1], 5), ("fail_on_recompile", [20, 1], 0)):
        batch, hidden = after_prompts(layer, q_lens)
        with torch.compiler.set_stance(stance), launches() as taken:
            out = compiled(hidden, batch.cache)
        assert taken == [True] * products
        assert torch.equal(out, layer(hidden, batch.cache))
