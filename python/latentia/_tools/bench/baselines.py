"""What PyTorch alone can do on a workload, to be timed in the same run."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from latentia._tools.bench.timing import Call
from latentia._tools.bench.workloads.base import AttentionWorkload, Workload
from latentia._tools.bench.workloads.decode import DecodeWorkload
from latentia._tools.bench.workloads.prefill import PrefillWorkload, expanded_keys

# A name, and a function that makes one call for each set. Each call returns [B, rows, H, value].
Baseline = tuple[str, Callable[[], list[Call]]]


def baselines(workload: Workload) -> Iterator[Baseline]:
    """Those that can express the case: equal lengths, and a mask that PyTorch aligns as we do."""
    case = workload.case
    on_cpu = workload.device.type == "cpu"
    if (
        case.lengths != "same"
        or case.top_k
        or case.cache != "native"
        or not isinstance(workload, AttentionWorkload)
    ):
        return
    # Without bfloat16 instructions, converting first is PyTorch's faster form.
    dtypes = {"": workload.config.dtype, ", float32": torch.float32}
    if isinstance(workload, DecodeWorkload):
        if on_cpu and (case.q_len == 1 or not case.causal):
            for suffix, dtype in dtypes.items():
                yield f"gather + bmm{suffix}", partial(_decode, workload, _bmm, dtype)
                yield f"gather + SDPA{suffix}", partial(_decode, workload, _sdpa, dtype)
    elif isinstance(workload, PrefillWorkload) and (case.q_len == case.kv_len or not case.causal):
        if on_cpu:
            for suffix, dtype in dtypes.items():
                yield f"SDPA{suffix}", partial(_prefill, workload, dtype)
        else:
            yield "cuDNN", partial(_prefill, workload, workload.config.dtype)


def _bmm(q: Tensor, keys: Tensor, scale: float, value_dim: int) -> Tensor:
    return torch.bmm((torch.bmm(q, keys.mT) * scale).softmax(-1), keys[..., :value_dim])


def _sdpa(q: Tensor, keys: Tensor, scale: float, value_dim: int) -> Tensor:
    """Heads act as rows. The fused CPU kernel wants values as wide as the keys."""
    q, keys = q[:, None], keys[:, None]
    return scaled_dot_product_attention(q, keys, keys, scale=scale)[:, 0, :, :value_dim]


def _decode(
    workload: DecodeWorkload,
    attend: Callable[[Tensor, Tensor, float, int], Tensor],
    dtype: torch.dtype,
) -> list[Call]:
    case, config = workload.case, workload.config
    pages = workload.block_table.flatten()

    def call(q: Tensor, cache: Tensor) -> Tensor:
        keys = cache.index_select(0, pages).view(case.batch, -1, q.shape[-1])[:, : case.kv_len]
        rows = q.view(case.batch, -1, q.shape[-1])
        out = attend(rows.to(dtype), keys.to(dtype), config.softmax_scale, config.latent_dim)
        return out.view(case.batch, case.q_len, case.heads, -1)

    return [partial(call, *inputs) for inputs in zip(workload.q, workload.cache, strict=True)]


def _prefill(workload: PrefillWorkload, dtype: torch.dtype) -> list[Call]:
    """Expanding, converting and padding the operands is left out of the time."""
    case, config = workload.case, workload.config
    q, k_nope, k_rope, v = workload.inputs
    backend = SDPBackend.CUDNN_ATTENTION
    if workload.device.type == "cpu":
        backend = SDPBackend.FLASH_ATTENTION
        v = pad(v, (0, q.shape[-1] - v.shape[-1]))
    operands = (
        tensor.to(dtype).unflatten(1, (case.batch, -1)).transpose(2, 3)
        for tensor in (q, expanded_keys(k_nope, k_rope), v)
    )

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # On failure, it lists every back end that is off.
            out = scaled_dot_product_attention(
                q, k, v, is_causal=case.causal, scale=config.softmax_scale
            )
        return out[..., : config.value_dim].transpose(1, 2)

    return [partial(call, *inputs) for inputs in zip(*operands, strict=True)]
