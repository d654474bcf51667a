"""What is particular to the CPU back end. The conformance suite holds the shared contracts."""

import contextlib
import itertools
import math
import os
import subprocess
import sys

import pytest
import torch

import latentia as lt

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 6e-4, torch.float32: 1e-5}


def kernels(operation, dtypes=DTYPES):
    return [
        pytest.param(report.name, dtype, id=f"{report.name}-{dtype}")
        for dtype in dtypes
        for report in lt.explain(lt.Config(heads=1, softmax_scale=1, dtype=dtype), "cpu")
        if (report.backend, report.operation) == ("cpu", operation)
        and report.verdict != "unsupported"
    ]


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def normal(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def indptr(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def decode(config, kernel, queries, keys, causal=True):
    width = max(keys) // config.page_size + 1
    rows = (sum(queries), config.heads)
    cache, q_latent, q_rope = normal(
        config.dtype,
        (width + len(keys), config.page_size, config.latent_dim + config.rope_dim),
        (*rows, config.latent_dim),
        (*rows, config.rope_dim),
    )
    table = (torch.arange(len(keys))[:, None] + torch.arange(width).flip(0)).int()
    attention = lt.Attention(config, "cpu", decode_backend=kernel)
    attention.plan(indptr(queries), torch.tensor(keys, dtype=torch.int32), table, causal=causal)
    result = attention.decode(q_latent, q_rope, cache)
    attention.check()
    return result


def prefill(config, kernel, queries, keys, causal=True):
    operands = normal(
        config.dtype,
        (sum(queries), config.heads, config.nope_dim + config.rope_dim),
        (sum(keys), config.heads, config.nope_dim),
        (sum(keys), config.rope_dim),
        (sum(keys), config.heads, config.value_dim),
    )
    attention = lt.Attention(config, "cpu", prefill_backend=kernel)
    result = attention.prefill(*operands, indptr(queries), indptr(keys), causal=causal)
    attention.check()
    return result


def assert_right(found, expected):
    (out, lse), (right_out, right_lse) = found, expected
    error = (out.double() - right_out.double()).norm() / right_out.double().norm()
    assert error <= TOLERANCE[out.dtype]
    torch.testing.assert_close(lse, right_lse, rtol=1e-5, atol=1e-5)


def small_config(dtype, heads=3, content=16, rope=8, **fields):
    sizes = {"latent_dim": content, "nope_dim": content, "rope_dim": rope, "value_dim": content + 3}
    return lt.Config(heads=heads, softmax_scale=0.2, dtype=dtype, page_size=7, **sizes, **fields)


@pytest.mark.parametrize(
    ("run", "kernel", "dtype"),
    [
        pytest.param(run, *choice.values, id=choice.id)
        for run in (decode, prefill)
        for choice in kernels(run.__name__)
    ],
)
class TestEveryInstructionSet:
    @pytest.mark.parametrize(("content", "rope"), [(1, 0), (33, 6), (400, 2)])
    @pytest.mark.parametrize("causal", [True, False])
    def test_sizes_that_fill_no_vector(self, run, kernel, dtype, content, rope, causal):
        config = small_config(dtype, content=content, rope=rope)
        lengths = ([1, 0, 37, 5, 2], [1031, 9, 131, 3, 0])
        assert_right(
            run(config, kernel, *lengths, causal), run(config, "reference", *lengths, causal)
        )

    def test_more_tasks_and_partials_than_one_wave_holds(self, run, kernel, dtype):
        config = small_config(dtype, heads=2, content=4, rope=2, max_batch=4096, force_splits=64)
        lengths = ([1] * 2100 + [40] * 3, [3] * 2100 + [1100] * 3)
        assert_right(run(config, kernel, *lengths), run(config, "reference", *lengths))

    def test_bits_do_not_depend_on_the_threads(self, run, kernel, dtype):
        config = small_config(dtype)
        results = []
        for count in (1, 2, 3):
            with threads(count):
                results.append(run(config, kernel, [2, 150, 1], [5000, 1500, 2500]))
        for out, lse in results[1:]:
            assert torch.equal(out, results[0][0])
            assert torch.equal(lse, results[0][1])


@pytest.mark.parametrize(("kernel", "dtype"), kernels("prefill", [torch.float16]))
def test_float16_conversions_match_pytorch(kernel, dtype):
    """Equal scores make the output the mean of two values: every float16, and every tie."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 256, 256)
    values = torch.cat([values, values, values, values.roll(1)])
    config = lt.Config(
        heads=256, softmax_scale=1, nope_dim=1, rope_dim=0, value_dim=256, dtype=dtype
    )
    zeros = torch.zeros(4, 256, 1, dtype=dtype)
    out, _ = lt.Attention(config, "cpu", prefill_backend=kernel).prefill(
        zeros[:2], zeros, zeros[:, 0, :0], values, indptr([1, 1]), indptr([2, 2])
    )
    expected = values.float().view(2, 2, 256, 256).mean(1).to(dtype)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("style", ["interleaved", "half_split", "none"])
def test_threaded_cache_operations_match_the_reference(dtype, style):
    """Rows span several chunks, some slots repeat, and there is enough work to use threads."""
    config = small_config(dtype, content=301, rope=270)
    tokens = 150
    slots = torch.arange(tokens) * 7 % 131 - 1

    def run(backend):
        attention = lt.Attention(config, "cpu", backend=backend)
        cache = attention.new_cache(20)
        latent, rope, q_rope, weight = normal(
            dtype, (tokens, 301), (tokens, 270), (tokens, 3, 270), (301,)
        )
        attention.fused_append(
            cache,
            latent,
            rope,
            slots,
            q_rope=q_rope,
            positions=torch.arange(tokens) * 997,
            norm_weight=weight,
            inverse_frequencies=0.9 ** torch.arange(135),
            rotary_scale=1.1,
            rotary_style=style,
        )
        table = torch.arange(20, dtype=torch.int32).expand(3, 20)
        starts = torch.tensor([3, 0, 40], dtype=torch.int32)
        rows = (latent.new_full((tokens, size), math.nan) for size in (301, 270))
        gathered = attention.gather(cache, table, starts, indptr([60, 0, 80]), *rows)
        lse_a, lse_b = normal(torch.float32, (tokens, 3), (tokens, 3))
        lse_a[::3], lse_b[::5] = -math.inf, math.inf
        out_a, out_b = normal(dtype, (tokens, 3, 301), (tokens, 3, 301))
        out_a[::3] = math.nan
        merged = lt.merge(out_a, lse_a, out_b, lse_b, out=out_a, lse=lse_a, backend=backend)
        attention.check()
        return cache, latent, rope, q_rope, *gathered, *merged

    with threads(3):
        for found, expected in zip(run("cpu"), run("reference"), strict=True):
            unit = 2 * torch.finfo(found.dtype).eps
            torch.testing.assert_close(found, expected, rtol=max(unit, 1e-6), atol=2e-6)


_COUNT_NEW_THREADS = """
import os, threading, torch, latentia as lt
torch.set_num_threads(1)
attention = lt.Attention(lt.Config(heads=4, softmax_scale=1), "cpu")
q = torch.zeros(1, 4, 576, dtype=torch.bfloat16)
cache = attention.new_cache(1)
attention.plan(*(torch.tensor(x, dtype=torch.int32) for x in ([0, 1], [2048], [[0] * 32])))
operands = (q[..., :512], q[..., 512:], cache)

def report():
    before = set(os.listdir("/proc/self/task"))
    attention.decode(*operands)
    print(len(set(os.listdir("/proc/self/task")) - before))

report()
worker = threading.Thread(target=report)
worker.start()
worker.join()
torch.set_num_threads(2)
report()
"""


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two processors")
def test_pytorch_sets_the_thread_count_on_every_thread():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", _COUNT_NEW_THREADS]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.split() == ["0", "0", "1"]
