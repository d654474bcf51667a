"""FlashMLA's interface, against float64 attention in its conventions."""

import pytest
import torch

import latentia as lt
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
        "is_fp8_kvcache",
        "indices",
        "attn_sink",
        "extra_k_cache",
        "extra_indices_in_kvcache",
        "topk_length",
        "extra_topk_length",
        "num_splits",
    ],
)
def test_no_argument_is_ignored(name):
    value = True if name == "is_fp8_kvcache" else torch.zeros(1)
    with pytest.raises(lt.Error, match=name):
        flash_mla_with_kvcache(*inputs(), 512, get_mla_metadata()[0], **{name: value})


def test_refuses_sparse_attention_and_several_key_heads():
    q, cache, table, lengths = inputs()
    with pytest.raises(lt.Error, match="topk"):
        get_mla_metadata(lengths, 16, 1, 16, False, 2048)
    with pytest.raises(lt.Error, match="no sparse kernel"):
        flash_mla_sparse_fwd(q[0], cache[0], table[:2, None], 0.1)
    with pytest.raises(lt.Error, match=r"k_cache is \[12, 32, 2, 576\]"):
        flash_mla_with_kvcache(
            q, cache.view(12, 32, 2, 576), table, lengths, 512, *get_mla_metadata()
        )
