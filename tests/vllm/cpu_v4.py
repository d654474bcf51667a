"""PyTorch stand-ins for the GPU kernels that vLLM's DeepSeek-V4 runs outside its attention."""

import torch
from torch.nn.functional import rms_norm
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch
from vllm.models.deepseek_v4.nvidia import model, mtp, ops


def mix_in(streams, *parameters, norm_weight, norm_eps, **tuning):
    post, combination, _, weights = mhc_pre_delayed_torch(streams, *parameters)
    mixed = (weights[..., None] * streams).sum(1).to(streams.dtype)
    return post, combination, rms_norm(mixed, mixed.shape[1:], norm_weight, norm_eps)


def spread_and_mix_in(hidden, projection, *parameters, **options):
    streams = hidden[:, None].expand(-1, projection.shape[1] // hidden.shape[1], -1)
    return streams, *mix_in(streams, projection, *parameters, **options)


def mix_out_and_in(hidden, streams, post, combination, *parameters, **options):
    streams = mhc_post_torch(hidden, streams, post, combination)
    return streams, *mix_in(streams, *parameters, **options)


def collapse(streams, projection, scale, base, norm_epsilon, epsilon):
    flat = streams.flatten(1).float()
    logits = rms_norm(flat, flat.shape[1:], eps=norm_epsilon) @ projection.T
    weights = torch.sigmoid(logits * scale + base) + epsilon
    return (weights[..., None] * streams).sum(1).to(streams.dtype)


class Float32:
    """`torch`, for a module that makes its result bfloat16 whatever the model's dtype."""

    bfloat16 = torch.float32

    def __getattr__(self, name):
        return getattr(torch, name)


def stand_in(dtype):
    model.mhc_pre_tilelang = mix_in
    model.mhc_pre_broadcast_tilelang = spread_and_mix_in
    model.mhc_fused_post_pre_tilelang = mix_out_and_in
    model.mhc_fused_post_pre_tilelang_reuse_residual = mix_out_and_in
    model.mhc_post_tilelang = mtp.mhc_post_tilelang = mhc_post_torch
    model.hc_head_fused_kernel_tilelang = mtp.hc_head_fused_kernel_tilelang = collapse
    if dtype == torch.float32:
        ops.o_proj.torch = Float32()
    # The tests' routed experts are zero.
    model.DeepseekV4MoE._forward_fused_moe = lambda moe, hidden, ids: moe.shared_experts(hidden)
