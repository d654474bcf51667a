"""What a user gets without forcing a kernel."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import latentia as lt
from latentia import _core

from .cases import DecodeCase, PrefillCase, SparseCase
from .formats import FORMATS
from .harness import Target, assert_same_bits, captured, make_config
from .test_prefill import HEAD_SIZES


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", HEAD_SIZES)
def test_every_model_size_is_served(device, sizes, dtype):
    """The other tests skip what a kernel refuses; this one does not."""
    attention = lt.Attention(make_config(heads=4, dtype=dtype, **HEAD_SIZES[sizes]), device)
    DecodeCase(attention, [1, 2], [70, 9]).verify()
    PrefillCase(attention, [20, 2], [70, 9]).verify()


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("cache_format", FORMATS)
def test_every_option_is_served_at_every_model_size(device, cache_format, batch_invariant):
    for sizes in HEAD_SIZES.values():
        config = make_config(
            heads=4, cache_format=cache_format, batch_invariant=batch_invariant, **sizes
        )
        attention = lt.Attention(config, device)
        DecodeCase(attention, [1, 6], [70, 9], tree=True).verify()
        SparseCase(attention, 2, 70).verify()
        PrefillCase(attention, [20, 2], [70, 9]).verify()


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("cache_format", FORMATS)
def test_the_self_check_passes_in_every_format(device, cache_format, batch_invariant):
    config = make_config(heads=2, cache_format=cache_format, batch_invariant=batch_invariant)
    checks = lt.Attention(config, device).self_check(list_all=True)
    operations = ["decode", "prefill", "sparse", "locate"]
    operations += ["append", "fused_append", "gather", "keep_accepted", "merge"]
    assert {(check.operation, check.failure) for check in checks} == {(o, "") for o in operations}


@pytest.mark.parametrize("cache_format", ["native", "fp8_v4"])
def test_the_self_check_passes_at_deepseek_v4s_sizes(device, cache_format):
    config = make_config(heads=8, latent_dim=448, rope_in_value=True, cache_format=cache_format)
    if reason := Target("auto", "sparse", device.type).refusal(config):
        pytest.skip(reason)
    checks = lt.Attention(config, device).self_check(list_all=True)
    assert "sparse" in {check.operation for check in checks}
    assert not any(check.failure for check in checks)


@pytest.mark.parametrize(("cache_format", "page_size"), [("native", 16), ("fp8", 64)])
def test_the_indexers_self_check_passes(selector, cache_format, page_size):
    indexer = selector.indexer(cache_format=cache_format, page_size=page_size, max_tokens=1)
    assert [(check.name, check.failure) for check in indexer.self_check()] == [(indexer.kernel, "")]


def test_a_latent_without_a_rotary_part_is_served(device):
    DecodeCase(lt.Attention(make_config(rope_dim=0), device), [1, 2], [70, 9]).verify()


def table_that_gives_one_token_to_the_reference(config, folder):
    """The CPU has one kernel for every shape, unless a measured table says otherwise."""
    times = {lt.Attention(config, "cpu").decode_kernel: [9], "reference_decode": [1]}
    shape = {"key_dim": 576, "value_dim": 512, "page_size": 64, "rows": config.heads, "requests": 2}
    row = shape | {"operation": "decode", "lengths": [1024], "microseconds": times}
    chip = _core.chip_name(torch.device("cpu"))
    path = folder / "table.json"
    path.write_text(json.dumps({"version": 1, "chip": chip, "measurements": [row]}))
    return path


def test_plans_may_change_kernel_from_step_to_step(device, tmp_path):
    config, on_gpu = make_config(heads=8), device.type == "cuda"
    table = None if on_gpu else table_that_gives_one_token_to_the_reference(config, tmp_path)
    attention = lt.Attention(config, device, tuning_table=table)
    kernels = []
    for queries in (1, 9, 2, 4, 3, 1):
        DecodeCase(attention, [queries, 1], [3000 if on_gpu else 70, 9]).verify()
        kernels.append(attention.decode_kernel)
    assert kernels[-1] == kernels[0] != kernels[1]


def test_outputs_are_allocated_when_not_given(device):
    attention = lt.Attention(make_config(), device)
    decode, prefill = DecodeCase(attention, [2], [70]), PrefillCase(attention, [2], [70])
    expected = decode.verify()
    q_latent = torch.nn.Parameter(decode.q_latent)
    assert_same_bits(attention.decode(q_latent, decode.q_rope, decode.cache), expected)
    assert_same_bits(attention.prefill(*prefill.arguments()), prefill.verify())


@pytest.mark.parametrize("tokens", [0, 3])
def test_allocated_outputs_are_ordinary_tensors(device, tokens):
    config = make_config(dtype=torch.float16)
    case = DecodeCase(lt.Attention(config, device), [tokens], [70])
    expected = case.verify()
    for given in ({}, {"out": case.out}, {"lse": case.lse}):
        out, lse = case.attention.decode(case.q_latent, case.q_rope, case.cache, **given)
        assert_same_bits((out, lse), expected)
        assert (out is case.out, lse is case.lse) == ("out" in given, "lse" in given)
        for made, like in ((out, case.out), (lse, case.lse)):
            assert (made.dtype, made.device) == (like.dtype, like.device)
            assert made.stride() == like.stride()
            assert made.untyped_storage().resizable()


def test_outputs_allocated_in_a_graph_belong_to_it(device):
    case = DecodeCase(lt.Attention(make_config(), device), [2], [70])
    expected = case.verify()
    made = []
    replay = captured(
        lambda: made.extend(case.attention.decode(case.q_latent, case.q_rope, case.cache)), device
    )
    others = [torch.zeros_like(part) for part in expected]
    replay()
    assert_same_bits(made, expected)
    assert not any(other.any() for other in others)


def test_instances_work_side_by_side(device):
    on_gpu = device.type == "cuda"
    step = ([1, 2], [5000 if on_gpu else 100, 70])
    cases = [DecodeCase(lt.Attention(make_config(), device), *step, seed=n) for n in range(3)]
    expected = [case.verify() for case in cases]

    def serve(case):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            results = [case.run() for _ in range(50 if on_gpu else 3)]
            case.attention.check()
        return results

    with ThreadPoolExecutor(len(cases)) as threads:
        for results, right in zip(threads.map(serve, cases), expected, strict=True):
            for result in results:
                assert_same_bits(result, right)


@pytest.mark.gpu
def test_a_captured_decode_that_meets_another_kernels_plan_is_reported():
    attention = lt.Attention(make_config(heads=8), "cuda")
    case = DecodeCase(attention, [1, 1], [3000, 9])
    case.plan()
    replay = captured(case.decode, "cuda")
    captured_kernel = attention.decode_kernel
    case.max_q_len = 64
    case.plan()
    assert attention.decode_kernel != captured_kernel
    replay()
    with pytest.raises(lt.Error, match="another kernel"):
        attention.check()
    assert not case.out.any()
    assert case.lse.isneginf().all()

    case.max_q_len = 1
    case.plan()
    replay()
    attention.check()
    case.assert_right()


@pytest.mark.parametrize("causal", [True, False])
def test_the_oracle_and_the_reference_agree_to_float32_rounding(causal):
    attention = Target("reference", "decode", "cpu").attention(heads=3, dtype=torch.float32)
    for kind in (DecodeCase, PrefillCase):
        case = kind(attention, [3, 5, 1], [70, 2, 0], causal=causal, padding=1)
        for got, exact in zip(case.run(), case.exact(), strict=True):
            torch.testing.assert_close(got.double(), exact, rtol=2**-23, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_reference_reads_and_rounds_every_value_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    a = every[every.isfinite()].view(1, 1, -1)
    # Halfway between neighbours, which is exact in float64 and must round to even.
    b = a.roll(1)
    lse = torch.zeros(1, 1)
    out, _ = lt.merge(a, lse, b, lse, backend="reference")
    assert torch.equal(out, ((a.double() + b.double()) / 2).to(dtype))
