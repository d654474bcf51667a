"""FlashMLA's interface, against float64 attention in its conventions."""

import pytest
import torch

import latentia as lt
from conformance import formats
from latentia.integrations.flash_mla import (
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def inputs(device="cpu", q_len=2):
    torch.manual_seed(0)
    with torch.device(device):
        q, cache = torch.randn(4, q_len, 16, 576), torch.randn(12, 64, 1, 576)
        table, lengths = torch.randperm(12).view(4, 3), torch.tensor([130, 0, 1, 64])
    return q.bfloat16(), cache.bfloat16(), table.int(), lengths.int()


def assert_right(result, q, cache, table, lengths, scale=576**-0.5, causal=False):
    keys = cache[table].flatten(1, 3).double()
    scores = torch.einsum("bqhd,bkd->bhqk", q.double(), keys) * scale
    later = torch.arange(q.shape[1], device=q.device).flip(0) * causal
    seen = (lengths[:, None] - later)[:, None, :, None]
    scores.masked_fill_(torch.arange(keys.shape[1], device=q.device) >= seen, -torch.inf)
    out = torch.einsum("bhqk,bkd->bqhd", scores.softmax(3).nan_to_num(), keys[..., :512])
    lse = scores.logsumexp(3).masked_fill(seen[..., 0] <= 0, torch.inf)

    assert (result[0].shape, result[0].dtype) == (out.shape, q.dtype)
    assert ((result[0] - out).flatten(1).norm(dim=1) <= 0.005 * out.flatten(1).norm(dim=1)).all()
    torch.testing.assert_close(result[1], lse.float(), atol=0.002, rtol=0.0001)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("q_len", [0, 1, 3])
def test_new_and_old_calling_styles(device, q_len):
    tensors = inputs(device, q_len)
    assert_right(flash_mla_with_kvcache(*tensors, 512, get_mla_metadata()[0]), *tensors)

    metadata = get_mla_metadata(tensors[3], q_len * 16, 1)
    result = flash_mla_with_kvcache(*tensors, 512, *metadata, softmax_scale=0.1, causal=True)
    assert_right(result, *tensors, scale=0.1, causal=True)


def quantised(cache):
    """The stored bytes, and the values that they stand for."""
    config = lt.Config(heads=1, softmax_scale=1, cache_format="fp8_block")
    stored = formats.encode(config, cache)
    return stored, formats.real_values(config, stored)


def sparse_inputs(device):
    q, cache, _, _ = inputs(device)
    indices = torch.randint(-50, 12 * 64, (4, 2, 100), device=device).int().clamp(min=-1)
    indices[1, 0] = -1
    return q, cache, indices


def exact_sparse(q, rows, indices, scale):
    """The output, the largest logit and the LSE."""
    keys = rows[indices.clamp(0, len(rows) - 1)].double()
    skipped = (indices < 0) | (indices >= len(rows))
    logits = (q.double() @ keys.mT * scale).masked_fill(skipped[..., None, :], -torch.inf)
    lse = logits.logsumexp(-1)
    out = logits.softmax(-1).nan_to_num() @ keys[..., :512]
    return out, logits.amax(-1), lse.masked_fill(lse.isinf(), torch.inf)


def assert_close(result, exact):
    assert result[0].shape == exact[0].shape
    assert (result[0] - exact[0]).norm() <= 0.005 * exact[0].norm()
    for got, wanted in zip(result[1:], exact[1:], strict=True):
        torch.testing.assert_close(got, wanted.float(), atol=0.002, rtol=0.0001)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_dense_fp8_cache(device):
    q, cache, table, lengths = inputs(device)
    stored, real = quantised(cache)
    metadata = get_mla_metadata(lengths, 32, 1, 16, True)
    result = flash_mla_with_kvcache(q, stored, table, lengths, 512, *metadata, is_fp8_kvcache=True)
    assert_right(result, q, real, table, lengths)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.bfloat16], ids=str)
def test_sparse_decode(device, dtype):
    q, cache, indices = sparse_inputs(device)
    is_fp8 = dtype.itemsize == 1
    stored, real = quantised(cache) if is_fp8 else (cache, cache)
    metadata = get_mla_metadata(None, 32, 1, 16, is_fp8, 100)
    result = flash_mla_with_kvcache(
        q, stored.view(dtype), None, None, 512, *metadata, is_fp8_kvcache=is_fp8, indices=indices
    )
    out, _, lse = exact_sparse(q, real.flatten(0, 2), indices, 576**-0.5)
    assert_close(result, (out, lse.mT))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("scale", [0.001, 0.1, 2.0])
def test_sparse_prefill(device, scale):
    q, cache, indices = (tensor.flatten(0, 1) for tensor in sparse_inputs(device))
    kv = cache[:700]  # Some indices lie past it.
    result = flash_mla_sparse_fwd(q, kv, indices[:, None], scale)
    assert_close(result, exact_sparse(q, kv[:, 0], indices, scale))


@pytest.mark.gpu
def test_graph_replays_with_new_lengths():
    tensors = inputs("cuda")
    flash_mla_with_kvcache(*tensors, 512, *get_mla_metadata(), causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = flash_mla_with_kvcache(*tensors, 512, *get_mla_metadata(), causal=True)
    tensors[3].add_(50)
    graph.replay()
    assert_right(result, *tensors, causal=True)


@pytest.mark.parametrize(
    "name",
    [
        "attn_sink",
        "extra_k_cache",
        "extra_indices_in_kvcache",
        "topk_length",
        "extra_topk_length",
        "num_splits",
    ],
)
def test_no_argument_is_ignored(name):
    with pytest.raises(lt.Error, match=name):
        flash_mla_with_kvcache(*inputs(), 512, get_mla_metadata()[0], **{name: torch.zeros(1)})


def test_refuses_what_does_not_fit():
    q, cache, table, lengths = inputs()
    paged, indices = (
        (q, cache, table, lengths, 512, *get_mla_metadata()),
        table[:, None].repeat(1, 2, 1),
    )
    with pytest.raises(lt.Error, match="with indices it must be False"):
        flash_mla_with_kvcache(*paged, causal=True, indices=indices)
    with pytest.raises(lt.Error, match=r"indices is \[2, 4, 3\]"):
        flash_mla_with_kvcache(*paged, indices=indices.view(2, 4, 3))
    with pytest.raises(lt.Error, match="cache has dtype bfloat16"):
        flash_mla_with_kvcache(*paged, is_fp8_kvcache=True)
    with pytest.raises(lt.Error, match="attn_sink"):
        flash_mla_sparse_fwd(q[0], cache[0], table[:2, None], 0.1, attn_sink=torch.zeros(16))
    with pytest.raises(lt.Error, match=r"k_cache is \[12, 32, 2, 576\]"):
        flash_mla_with_kvcache(
            q, cache.view(12, 32, 2, 576), table, lengths, 512, *get_mla_metadata()
        )
