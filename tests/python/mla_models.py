"""Seeded transformers models, and a paged batch to run the same weights through `Layer`."""

import importlib
import itertools
import re

import pytest
import torch
import transformers

import latentia as lt
from conformance.formats import new_scale

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
FLOAT32_ERROR = 2e-5
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# Each architecture's own head sizes, with the rest of the model shrunk.
ARCHITECTURES = {
    "deepseek_v3": {"rope_parameters": YARN, "max_position_embeddings": 163840},
    "deepseek_v2": {
        "rope_parameters": YARN | {"mscale": 0.707},  # Scales the sines and cosines too.
        "max_position_embeddings": 163840,
        "q_lora_rank": None,
        "attention_bias": True,
    },
    "minicpm3": {"attention_bias": True},
    "glm4_moe_lite": {"mlp_layer_types": ["dense", "dense"]},
    "youtu": {},
}


def small_config(architecture, heads=4, **overrides):
    fields = {
        "hidden_size": 128,
        "q_lora_rank": 96,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "intermediate_size": 64,
        "vocab_size": 97,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
        "attn_implementation": "sdpa",
    }
    fields |= ARCHITECTURES.get(architecture, {}) | overrides
    return transformers.AutoConfig.for_model(architecture, **fields)


@torch.no_grad()
def seed_weights(module):
    """Activations near 1, so that attention is far from uniform; every value fits bfloat16."""
    torch.manual_seed(0)
    for name, weight in module.named_parameters():
        mean = 1.0 if re.search(r"(norm(\.\d)?\.weight|softmax_scaling\.bias)$", name) else 0.0
        weight.normal_(mean, weight.shape[1] ** -0.5 if weight.dim() > 1 else 0.2)
        weight.copy_(weight.bfloat16())
    return module.requires_grad_(False).eval()


def relative_error(out, expected):
    return ((out.double() - expected.double()).norm() / expected.double().norm()).item()


def new_step(model, attention, **options):
    indexer = None
    if model.indexer_layers:
        indexer = lt.Indexer(model.indexer_config(attention.config), attention.device)
    step = lt.Step(attention, indexer=indexer, **options)
    step.workspace.fill_(255)  # NaN in every float type.
    return step


class Oracle:
    """transformers' own attention module, on one request."""

    def __init__(self, config, device="cpu"):
        kind, stem = config.model_type, type(config).__name__.removesuffix("Config")
        source = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        with torch.device(device):
            self.attention = seed_weights(getattr(source, f"{stem}Attention")(config, 0))
            self.rotary = getattr(source, f"{stem}RotaryEmbedding")(config)
        self.model = lt.Model.from_config(config)
        self.device = device

    def hidden(self, tokens):
        return torch.randn(tokens, self.model.hidden_size, device=self.device).bfloat16()

    def __call__(self, hidden, dtype=torch.float32, positions=None):
        hidden = hidden[None].to(dtype)
        if positions is None:
            positions = torch.arange(hidden.shape[1], device=self.device)
        out, _ = self.attention.to(dtype)(
            hidden, position_embeddings=self.rotary(hidden, positions[None]), attention_mask=None
        )
        return out[0]

    def assert_agrees(self, hidden, out, rows=slice(None)):
        """In bfloat16, at most 1.5 times the error of transformers' own bfloat16 run."""
        expected = self(hidden)[rows]
        if out.dtype == torch.float32:
            limit = FLOAT32_ERROR
        else:
            limit = 1.5 * relative_error(self(hidden, torch.bfloat16)[rows], expected)
        error = relative_error(out, expected)
        assert error <= limit, f"relative error {error:.2e} is above {limit:.2e}"

    def layer(self, dtype, *, form="auto", chunk_tokens=None, rank=None, group=None, **config):
        config = {"max_batch": 8, "max_tokens": 512, "page_size": 16, "dtype": dtype} | config
        attention = lt.Attention(self.model.config(**config), self.device)
        step = new_step(self.model, attention, form=form, chunk_tokens=chunk_tokens)
        weights = self.attention.state_dict()
        return lt.Layer(self.model, step, weights=weights, rank=rank, group=group)


class Batch:
    """Feeds the requests' hidden states to a layer, over shuffled pages of a poisoned cache."""

    def __init__(self, layer, hiddens):
        attention = layer.step.attention
        width = -(-max(map(len, hiddens)) // attention.config.page_size)
        pages = len(hiddens) * width
        self.layer = layer
        self.hiddens = [hidden.to(attention.config.dtype) for hidden in hiddens]
        self.cache = attention.new_cache(pages)
        self.cache.view(torch.uint8).fill_(255)  # NaN in every format.
        self.more = {}
        if layer.has_indexer:
            keys = layer.step.indexer.new_cache(pages)
            keys.view(torch.uint8).fill_(255)
            state = layer.new_indexer_state(len(hiddens))
            self.more = {"indexer_cache": keys, "indexer_state": state}
        self.scale = new_scale(attention.config, attention.device)
        self.table = torch.randperm(pages).view(-1, width).to(attention.device, torch.int32)
        self.kv_lens = [0] * len(hiddens)

    def take(self, q_lens):
        self.kv_lens = [old + new for old, new in zip(self.kv_lens, q_lens, strict=True)]
        parts = zip(self.hiddens, q_lens, self.kv_lens, strict=True)
        return torch.cat([hidden[end - new : end] for hidden, new, end in parts])

    def device_lengths(self, q_lens):
        lengths = [0, *itertools.accumulate(q_lens)], self.kv_lens
        return [self.table.new_tensor(values) for values in lengths]

    def step(self, *q_lens, **plan):
        hidden = self.take(q_lens)
        self.layer.step.plan(q_lens, self.kv_lens, self.table, **plan)
        return self.layer(hidden, self.cache, self.scale, **self.more)

    def decode(self, *q_lens, **plan):
        hidden = self.take(q_lens)
        self.layer.step.plan_decode(
            *self.device_lengths(q_lens), self.table, tokens=len(hidden), **plan
        )
        return self.layer(hidden, self.cache, self.scale, **self.more)
