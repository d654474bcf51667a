import math

import pytest
import torch

import latentia as lt

from .harness import (
    NAN,
    assert_same_bits,
    captured,
    int32,
    normal,
    padded_view,
    poisoned,
    seeded,
    transposed_view,
)
from .oracle import assert_right


def sides(ops, tokens=37, heads=5, width=128, dtype=torch.bfloat16):
    generator = seeded(ops.device)
    return [
        tensor
        for _ in range(2)
        for tensor in (
            normal(generator, tokens, heads, width, dtype=dtype),
            normal(generator, tokens, heads, dtype=torch.float32, deviation=4),
        )
    ]


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "offset"), [(64, 0), (128, -500), (512, 500), (8, 0)])
def test_merge_weighs_the_sides_by_their_lse(ops, width, offset, dtype):
    out_a, lse_a, out_b, lse_b = sides(ops, width=width, dtype=dtype)
    lse_a += offset
    lse_b += offset
    lse_b[0] += 300
    both = torch.stack([lse_a, lse_b]).double()
    exact = (both.softmax(0)[..., None] * torch.stack([out_a, out_b])).sum(0), both.logsumexp(0)
    result = lt.merge(out_a, lse_a, out_b, lse_b, backend=ops.name)
    assert_right(result, exact, int32([0, 37], "cpu"))


@pytest.mark.parametrize("infinity", [-math.inf, math.inf])
def test_a_side_with_an_infinite_lse_is_ignored(ops, infinity):
    def side(value, lse):
        out = torch.full((2, 3, 64), value, dtype=torch.bfloat16, device=ops.device)
        return out, torch.full((2, 3), lse, device=ops.device)

    ignored, real = side(NAN, infinity), side(1.0, 0.0)
    assert_same_bits(lt.merge(*ignored, *real, backend=ops.name), real)
    assert_same_bits(lt.merge(*real, *ignored, backend=ops.name), real)
    assert_same_bits(lt.merge(*ignored, *ignored, backend=ops.name), side(0.0, -math.inf))


@pytest.mark.memcheck
def test_merge_with_strides_and_in_place_in_a_graph(ops):
    out_a, lse_a, out_b, lse_b = sides(ops, width=512)
    packed = lt.merge(out_a, lse_a, out_b, lse_b, backend=ops.name)
    out_a, out_b, lse_b = transposed_view(out_a), padded_view(out_b, 8), transposed_view(lse_b)
    out, lse = padded_view(poisoned(37, 5, 512, like=out_a), 16), poisoned(37, 5, 2, like=lse_a)
    assert_same_bits(
        lt.merge(out_a, lse_a, out_b, lse_b, out, lse[..., 1], backend=ops.name), packed
    )

    inputs = (out_a, lse_a, out_b, lse_b)
    captured(lambda: lt.merge(*inputs, out=out_a, lse=lse_b, backend=ops.name), ops.device)()
    assert_same_bits((out_a, lse_b), packed)


def test_merge_of_no_rows(ops):
    out, lse = lt.merge(*sides(ops, tokens=0), backend=ops.name)
    assert (out.shape, lse.shape) == ((0, 5, 128), (0, 5))
