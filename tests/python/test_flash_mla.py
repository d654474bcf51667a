"""FlashMLA's interface, against float64 attention in its conventions."""

import pytest
import torch

import latentia as lt
from conformance import formats
from conformance.harness import spaced_pages
from latentia.integrations.flash_mla import (
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    flash_mla_with_kvcache_fp8,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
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
    assert_close(result, exact := exact_sparse(q, kv[:, 0], indices, scale))
    torch.testing.assert_close(result[1], exact[1].float(), atol=1e-6, rtol=3e-5)


def cut(indices, lengths):
    columns = torch.arange(indices.shape[-1], device=indices.device)
    return indices.masked_fill(columns >= lengths[..., None], -1)


def with_sinks(out, lse, sinks):
    return out * (lse - sinks).sigmoid().nan_to_num()[..., None]


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("head_dim", [576, 512])
def test_sparse_prefill_with_sinks_lengths_and_a_strided_output(device, head_dim):
    q, cache, indices = (tensor.flatten(0, 1) for tensor in sparse_inputs(device))
    q, kv = q[..., :head_dim], cache[..., :head_dim]
    lengths = indices.new_tensor([100, 0, 7, 64, 65, 1, 99, 30])
    sinks = torch.tensor([-torch.inf, torch.inf, *range(14)], device=device)
    given = q.new_empty(8, 32, 512)[:, 16:]
    result = flash_mla_sparse_fwd(q, kv, indices[:, None], 0.05, 512, sinks, lengths, given)
    out, largest, lse = exact_sparse(q, kv[:, 0], cut(indices, lengths), 0.05)
    assert result[0] is given
    assert_close(result, (with_sinks(out, lse, sinks), largest, lse))


def v4_cache(rows, page_size):
    """The bytes with the engines' padding, and the values that they stand for."""
    config = lt.Config(heads=1, softmax_scale=1, latent_dim=448, cache_format="fp8_v4")
    stored = formats.encode(config, rows[..., :512].reshape(-1, page_size, 512))
    pages = spaced_pages(formats.to_pages(config, stored), -page_size * 584 % 576)
    return pages[:, :, None], formats.real_values(config, stored).flatten(0, 1)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("q_len", [1, 2])
def test_deepseek_v4s_decode(device, q_len):
    q, cache, indices = sparse_inputs(device)
    q, indices = q[:, :q_len, :, :512], indices[:, :q_len]
    (window, near), (compressed, far) = v4_cache(cache, 64), v4_cache(-cache[:3], 2)
    picks = indices[..., :70] % len(far)
    lengths, extra_lengths = indices.new_tensor([[100, 5, 0, 64], [70, 0, 0, 1]])
    sinks, given = torch.linspace(-2, 8, 16, device=device), torch.empty_like(q).contiguous()
    options = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": sinks, "out": given}
    options |= {"extra_k_cache": compressed, "extra_indices_in_kvcache": picks}
    options |= {"topk_length": lengths, "extra_topk_length": extra_lengths}
    metadata = get_mla_metadata()
    for _ in range(2):
        result = flash_mla_with_kvcache(q, window, None, None, 512, *metadata, **options)
        both = [cut(indices, lengths[:, None]), cut(picks + len(near), extra_lengths[:, None])]
        out, _, lse = exact_sparse(q, torch.cat([near, far]), torch.cat(both, -1), 512**-0.5)
        assert result[0] is given
        assert_close(result, (with_sinks(out, lse, sinks), lse.mT))
        lengths //= 2


@pytest.mark.parametrize(("head_dim", "row_bytes"), [(512, 528), (512, 288), (576, 352)])
def test_blackwells_rows_are_refused_and_not_misread(head_dim, row_bytes):
    q, _, indices = sparse_inputs("cpu")
    cache = torch.zeros(12, 64, 1, row_bytes, dtype=torch.uint8)
    arguments = q[..., :head_dim], cache, None, None, 512, *get_mla_metadata()
    with pytest.raises(lt.Error, match=f"rows of {row_bytes} bytes"):
        flash_mla_with_kvcache(*arguments, is_fp8_kvcache=True, indices=indices)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_several_kv_heads(device):
    q, cache, table, lengths = inputs(device)
    cache = torch.cat([cache, cache.roll(1, 1)], 2)
    metadata = get_mla_metadata(lengths, 16, 2)
    out, lse = flash_mla_with_kvcache(q, cache, table, lengths, 512, *metadata, causal=True)
    for head, own in enumerate([slice(0, 8), slice(8, 16)]):
        result = out[:, :, own], lse[:, own]
        assert_right(
            result, q[:, :, own], cache[:, :, head : head + 1], table, lengths, causal=True
        )


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("descales", [(), (0.7, 1.3)], ids=str)
def test_the_dense_fp8_call(device, descales):
    q, cache, table, lengths = inputs(device)
    q, cache = q.to(torch.float8_e4m3fn), cache.to(torch.float8_e4m3fn)
    metadata = get_mla_metadata_dense_fp8(lengths, 32, 1)
    scales = [torch.tensor([value], device=device) for value in descales]
    result = flash_mla_with_kvcache_fp8(
        q, cache, table, lengths, 512, *metadata, None, True, *scales
    )
    q_scale, k_scale = descales or (1, 1)
    real = q.bfloat16(), cache.double() * k_scale
    assert_right(result, *real, table, lengths, scale=q_scale * 576**-0.5, causal=True)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_batch_invariance(device):
    q, cache, table, lengths = inputs(device)

    def attend(own):
        step = q[own], cache, table[own], lengths[own], 512, *get_mla_metadata()
        return flash_mla_with_kvcache(*step, enable_batch_invariant=True)[0]

    assert torch.equal(attend(slice(1)), attend(slice(4))[:1])


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_step_is_planned_once_and_never_goes_stale(device, monkeypatch):
    plans, plan = [], lt.Attention.plan
    monkeypatch.setattr(lt.Attention, "plan", lambda *given: plans.append(plan(*given)))
    tensors, first, second = inputs(device), get_mla_metadata(), get_mla_metadata()

    def plans_for(metadata):
        plans.clear()
        # A scale of its own keeps it from a workspace that another test has captured.
        result = flash_mla_with_kvcache(*tensors, 512, *metadata, softmax_scale=0.03)
        assert_right(result, *tensors, scale=0.03)
        return len(plans)

    assert [plans_for(step) for step in (first, first, second, second, first)] == [1, 0, 1, 0, 1]
    tensors[3].add_(9)
    assert [plans_for(first), plans_for(first)] == [1, 0]
    with torch.inference_mode():
        tensors = inputs(device)
        plans_for(first)
        tensors[3].add_(9)
        assert plans_for(first) == 1


@pytest.mark.gpu
def test_each_graph_plans_for_itself_and_replays_with_new_lengths():
    tensors, others, metadata = inputs("cuda"), inputs("cuda"), get_mla_metadata()
    others[3].fill_(7)
    flash_mla_with_kvcache(*tensors, 512, *metadata, causal=True)
    graphs, results = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(
                [flash_mla_with_kvcache(*tensors, 512, *metadata, causal=True) for _ in range(2)]
            )
    for graph, layers in zip(graphs[::-1], results[::-1], strict=True):
        assert_right(flash_mla_with_kvcache(*others, 512, *metadata), *others)
        tensors[3].add_(25)
        graph.replay()
        for result in layers:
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
    with pytest.raises(lt.Error, match="needs extra_indices_in_kvcache"):
        flash_mla_with_kvcache(*paged, indices=indices, extra_k_cache=cache)
    with pytest.raises(lt.Error, match="extra_topk_length was given without extra_k_cache"):
        flash_mla_with_kvcache(*paged, indices=indices, extra_topk_length=lengths)
    with pytest.raises(lt.Error, match="evenly spaced"):
        flash_mla_with_kvcache(*paged, out=q.new_empty(2, 4, 16, 512).transpose(0, 1))
    with pytest.raises(lt.Error, match=r"k_cache is \[4, 64, 3, 576\]"):
        flash_mla_with_kvcache(
            q, cache.view(4, 64, 3, 576), table, lengths, 512, *get_mla_metadata()
        )
