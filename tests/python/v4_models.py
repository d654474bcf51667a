"""Small DeepSeek-V4 models, with transformers' code as their reference."""

import copy

import pytest
import torch

import latentia as lt

transformers = pytest.importorskip("transformers")
modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

KINDS = {"window": 0, "indexed": 1, "dense": 2}


def config_for(device, **changes):
    """A layer of each kind, with the published window and ratios. A GPU needs the real widths."""
    on_gpu = device.type == "cuda"
    fields = {
        "vocab_size": 97,
        "hidden_size": 128 if on_gpu else 48,
        "moe_intermediate_size": 16,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 3,
        "num_attention_heads": 8,
        "head_dim": 512 if on_gpu else 32,
        "qk_rope_head_dim": 64 if on_gpu else 8,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_n_heads": 16,
        "index_head_dim": 128 if on_gpu else 16,
        "index_topk": 32,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 0,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    }
    return transformers.DeepseekV4Config(**fields | changes, attn_implementation="eager")


def dtype_for(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@torch.no_grad()
def randomise(attention):
    """Unit variance throughout, in values that bfloat16 holds, so that every part counts."""
    for name, weight in attention.named_parameters():
        if "proj" in name:
            weight.normal_(0, weight.shape[1] ** -0.5)
        else:
            weight.normal_(*((1, 0.2) if "norm" in name else (0, 1)))
        weight.copy_(weight.bfloat16())
    return attention


def reference_layer(config, index, device):
    torch.manual_seed(index)
    return randomise(modeling.DeepseekV4Attention(config, index)).to(device).eval()


def lowered(module, dtype):
    """A copy as `from_pretrained` loads it: norms, sinks, biases and frequencies stay float32."""
    module = copy.deepcopy(module)
    for part in module.modules():
        if isinstance(part, torch.nn.Linear):
            part.to(dtype)
    return module


@torch.no_grad()
def expected(reference, hidden, first_position=0):
    """transformers' output for a whole request. `first_position` moves the tokens' rotation."""
    config, device, count = reference.config, hidden.device, len(hidden)
    places = torch.arange(count, device=device)
    age = places[:, None] - places
    mask = torch.zeros(1, 1, count, count, dtype=hidden.dtype, device=device)
    mask.masked_fill_((age < 0) | (age >= config.sliding_window), -torch.inf)
    rotary, positions = modeling.DeepseekV4RotaryEmbedding(config), places[None] + first_position
    return reference(
        hidden[None],
        {kind: rotary(hidden, positions, kind) for kind in ("main", "compress")},
        positions,
        {"sliding_attention": mask, "compression": torch.arange(count + 1, device=device)[None]},
    )[0][0]


def step_for(config, device, tensor_parallel=1, **limits):
    model = lt.Model.from_config(config)
    limits = {
        "dtype": dtype_for(device),
        "max_batch": 4,
        "max_tokens": 512,
        "max_context": 1024,
    } | limits
    return lt.WindowStep(model, lt.Attention(model.config(tensor_parallel, **limits), device))


def layer_for(reference, step, **options):
    weights = reference.state_dict()
    return lt.Layer(step.model, step, index=reference.layer_idx, weights=weights, **options)


def error_of(found, wanted):
    return ((found.double() - wanted.double()).norm() / wanted.double().norm()).item()
