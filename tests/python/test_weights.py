"""`Layer` and `patch` follow modules that are quantised, wrapped, replaced or updated."""

import copy

import pytest
import torch
from torch import nn
from transformers.integrations import finegrained_fp8

import latentia as lt
from families import build
from latentia.integrations.transformers import patch
from mla_models import FLOAT32_ERROR, Batch, Oracle, relative_error, seed_weights, small_config

TOKENS = torch.randint(2, 97, (2, 12), generator=torch.Generator().manual_seed(0))


class Adapted(nn.Module):
    """As PEFT's LoRA layer, whose `weight` is the base layer's."""

    def __init__(self, base):
        super().__init__()
        self.base, self.strength = base, 1.0
        low_rank = nn.Linear(base.in_features, 4, False), nn.Linear(4, base.out_features, False)
        self.adapter = seed_weights(nn.Sequential(*low_rank))

    @property
    def weight(self):
        return self.base.weight

    def forward(self, values):
        return self.base(values) + self.strength * self.adapter(values)


def adapt(name):
    return lambda module: module.set_submodule(name, Adapted(module.get_submodule(name)))


def double_output(name):
    return lambda module: module.get_submodule(name).register_forward_hook(
        lambda *call: 2 * call[2]
    )


# Each is made on top of those before it.
CHANGES = [
    lambda module: module.kv_b_proj.weight.data.mul_(1.5),
    lambda module: setattr(module.kv_a_layernorm, "weight", nn.Parameter(torch.full([512], 0.5))),
    double_output("kv_b_proj"),
    *map(adapt, ["o_proj", "kv_b_proj", "q_b_proj", "kv_a_proj_with_mqa"]),
    lambda module: setattr(module.kv_b_proj, "strength", 0.0),
    double_output("kv_a_layernorm"),
    lambda module: setattr(module, "kv_a_layernorm", nn.Tanh()),
]


@torch.no_grad()
def test_a_layer_follows_its_modules():
    oracle = Oracle(small_config("deepseek_v3"))
    layer, hidden = copy.deepcopy(oracle.layer(torch.float32)), oracle.hidden(12)
    for change in CHANGES:
        before = oracle(hidden)
        change(oracle.attention)
        change(layer)
        assert relative_error(oracle(hidden), before) > 0.01
        oracle.assert_agrees(hidden, Batch(layer, [hidden]).step(12))


@torch.no_grad()
def test_a_patched_model_follows_its_modules():
    original = build("deepseek_v32")
    model = patch(copy.deepcopy(original), max_tokens=64)
    on_attention = [
        *CHANGES,
        adapt("indexer.wk"),
        lambda module: setattr(module, "scaling", 0.05),
        lambda module: module.register_forward_hook(lambda *call: (-call[2][0], None)),
    ]
    changes = [lambda own, change=each: change(own.layers[0].self_attn) for each in on_attention]
    changes += [
        lambda own: own.rotary_emb.inv_freq.mul_(0.5),
        lambda own: own.rotary_emb.register_forward_hook(lambda *call: call[2][::-1]),
    ]
    expected = original(TOKENS).logits
    for change in changes:
        change(original.model)
        change(model.model)
        before, expected = expected, original(TOKENS).logits
        assert relative_error(expected, before) > 0.01
        assert relative_error(model(TOKENS).logits, expected) < FLOAT32_ERROR


def test_a_float32_layer_runs_under_autocast():
    oracle = Oracle(small_config("deepseek_v3"))
    hidden = oracle.hidden(12)
    for dtype in (torch.float32, torch.bfloat16):
        batch = Batch(oracle.layer(dtype).float(), [hidden])
        with torch.autocast("cpu", torch.bfloat16):
            out = batch.step(12)
        assert out.dtype == torch.bfloat16
        oracle.assert_agrees(hidden, out)


def test_what_cannot_be_followed_is_refused():
    model = patch(build("deepseek_v32"), max_tokens=64)
    attention = model.model.layers[0].self_attn
    plain = attention.kv_b_proj
    for module in (nn.Sequential(plain, nn.ReLU()), nn.Linear(512, plain.out_features)):
        attention.kv_b_proj = module
        with pytest.raises(lt.Error, match="kv_b_proj has a bias or is not linear"):
            model(TOKENS)
    attention.kv_b_proj = Adapted(plain).requires_grad_()
    with pytest.raises(lt.Error, match="no backward pass"):
        model(TOKENS).logits.sum().backward()
    attention.indexer.register_forward_hook(print)
    with pytest.raises(lt.Error, match="indexer is replaced, hooked"):
        model(TOKENS)


def test_a_wrapped_output_projection_adds_its_bias_once_over_the_ranks():
    oracle = Oracle(small_config("deepseek_v2"))
    hidden = oracle.hidden(9)
    layers = [oracle.layer(torch.float32, tensor_parallel=2, rank=rank) for rank in range(2)]
    for module in (oracle.attention, *layers):
        double_output("o_proj")(module)
    oracle.assert_agrees(hidden, sum(Batch(layer, [hidden]).step(9) for layer in layers))


def spread(scales, shape):
    rows, columns = (torch.arange(size, device=scales.device) // 128 for size in shape)
    return scales[rows[:, None], columns]


def quantise(weight):
    """DeepSeek-V3's format. The blocks' scales are far apart, so that a wrong one shows."""
    grid = [-(-size // 128) for size in weight.shape]
    scales = (2 ** (4 * torch.rand(grid)) / 400).to(weight.device)
    return (weight / spread(scales, weight.shape)).to(torch.float8_e4m3fn), scales


def dequantised(weight, scales):
    return weight.float() * spread(scales, weight.shape)


def test_a_layer_loads_an_fp8_checkpoint(device):
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    # Neither 192 nor 576 is a whole number of blocks, and nor is a rank's share of the queries.
    oracle = Oracle(small_config("deepseek_v3", hidden_size=192), device)
    checkpoint = oracle.attention.state_dict()
    twin = dict(checkpoint)
    for name in [name for name, weight in twin.items() if weight.dim() == 2]:
        checkpoint[name], checkpoint[f"{name}_scale_inv"] = stored = quantise(twin[name])
        twin[name] = dequantised(*stored)

    hidden = oracle.hidden(20)
    for ranks in (1, 4):
        step = oracle.layer(dtype, tensor_parallel=ranks).step
        layers = [
            lt.Layer(oracle.model, step, weights=each, rank=ranks - 1)
            for each in (checkpoint, twin)
        ]
        assert torch.equal(*(Batch(layer, [hidden]).step(20) for layer in layers))

    layer, weight = oracle.layer(dtype), checkpoint["o_proj.weight"]
    exponents = torch.arange(120, 128, dtype=torch.uint8, device=device).view(2, 4)
    for scales in (exponents, exponents.view(torch.float8_e8m0fnu)):
        layer.load_state_dict({"o_proj.weight": weight, "o_proj.weight_scale_inv": scales}, False)
        expected = dequantised(weight, 0.5 ** (127 - exponents.float()))
        torch.testing.assert_close(layer.o_proj.weight, expected.to(dtype))
    with pytest.raises(lt.Error, match=r"128 x 128 blocks need \[2, 4\]"):
        layer.load_state_dict(
            {"o_proj.weight": weight, "o_proj.weight_scale_inv": exponents.T}, False
        )


def test_a_patched_model_calls_its_fp8_modules(device, monkeypatch):
    """transformers downloads its FP8 products, so an exact one stands in for them."""

    def product(module, values):
        weight = dequantised(module.weight, module.weight_scale_inv)
        return nn.functional.linear(values, weight.to(values.dtype))

    monkeypatch.setattr(finegrained_fp8.FP8Linear, "forward", product)
    dtype, limit = (
        (torch.float32, FLOAT32_ERROR) if device.type == "cpu" else (torch.bfloat16, 0.01)
    )
    twin = build(hidden_size=192).to(device, dtype)
    model = copy.deepcopy(twin)
    for name, linear in twin.named_modules():
        if "self_attn" in name and isinstance(linear, nn.Linear):
            stored = quantise(linear.weight.float())
            linear.weight.copy_(dequantised(*stored))
            module = finegrained_fp8.FP8Linear(*linear.weight.shape[::-1], block_size=(128, 128))
            module.weight, module.weight_scale_inv = (nn.Parameter(each, False) for each in stored)
            model.set_submodule(name, module)

    out, expected = (patch(each, max_tokens=64)(TOKENS.to(device)).logits for each in (model, twin))
    assert relative_error(out, expected) <= limit
    assert model.model.layers[0].self_attn.kv_b_proj.weight.dtype == torch.float8_e4m3fn
    model.load_state_dict(model.state_dict())
