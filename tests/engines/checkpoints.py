"""Small seeded checkpoints for the engines, and transformers' log-probabilities on them."""

import safetensors.torch
import torch
import transformers

from mla_models import FLOAT32_ERROR, relative_error, seed_weights, small_config

transformers.logging.set_verbosity_error()  # It would list the draft layer's weights.

ON_GPU = torch.cuda.is_available()
LAYERS = 2
VOCABULARY = 8  # So few that a draft is often right.
CACHE_SCALE = 0.03
TOP_K = 16
INDEXER = {
    "index_topk": TOP_K,
    "index_n_heads": 32 if ON_GPU else 12,
    "index_apply_hadamard": False,  # For SGLang, which would round other values.
}
FIELDS = {
    "deepseek_v3": {"architectures": ["DeepseekV3ForCausalLM"]},
    "deepseek_v32": {"architectures": ["DeepseekV32ForCausalLM"], **INDEXER},
    "glm_moe_dsa": {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "indexer_types": ["full", "shared", "full"],
        "indexer_rope_interleave": True,
        "rms_norm_eps": 1e-6,
        **INDEXER,
    },
}


def random_prompts(*lengths, prefix=()):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [[*prefix, *torch.randint(8, (n,), generator=generator).tolist()] for n in lengths]


def save_checkpoint(folder, architecture="deepseek_v3"):
    """Layers with DeepSeek-V3's head sizes, and one more for multi-token prediction."""
    config = small_config(
        architecture,
        heads=16 if ON_GPU else 2,
        vocab_size=VOCABULARY,
        num_hidden_layers=LAYERS + 1,
        first_k_dense_replace=LAYERS + 1,
        **FIELDS[architecture],
    )
    weights = seed_weights(transformers.AutoModelForCausalLM.from_config(config)).state_dict()
    for name, source in {
        "enorm": "model.norm",
        "hnorm": "model.norm",
        "shared_head.norm": "model.norm",
        "shared_head.head": "lm_head",
        "embed_tokens": "model.embed_tokens",
    }.items():
        weights[f"model.layers.{LAYERS}.{name}.weight"] = weights[f"{source}.weight"].clone()
    # The draft starts from the last token's embedding alone.
    size = config.hidden_size
    weights[f"model.layers.{LAYERS}.eh_proj.weight"] = torch.eye(size, 2 * size)
    config.update({"num_hidden_layers": LAYERS, "num_nextn_predict_layers": 1})
    for name in ("layer_types", "mlp_layer_types", "indexer_types"):
        if getattr(config, name, None):
            setattr(config, name, getattr(config, name)[:LAYERS])
    config.save_pretrained(folder)
    safetensors.torch.save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})


class RoundingCache(transformers.DynamicCache):
    """Returns what an FP8 cache holds."""

    def __init__(self, config, cache_dtype, scale):
        super().__init__(config=config)
        self.cache_dtype, self.scale = cache_dtype, scale

    def update(self, latent, rope, *args, **kwargs):
        if self.cache_dtype == "fp8":
            return round_to_fp8(latent, self.scale), round_to_fp8(rope, self.scale)
        blocks = latent.unflatten(-1, (-1, 128))
        scales = {
            "blocks": blocks.float().abs().amax(-1, True) / 448,
            "power-of-two blocks": power_of_two_scale(blocks, -1),
        }
        return round_to_fp8(blocks, scales[self.cache_dtype]).flatten(-2), rope


def round_to_fp8(values, scale):
    stored = (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (stored.float() * scale).to(values.dtype)


def power_of_two_scale(values, axis):
    return (values.float().abs().amax(axis, True) / 448).log2().ceil().exp2()


class RoundingScores(torch.overrides.TorchFunctionMode):
    """Rounds the queries and keys of an indexer's first product to FP8, as both engines do."""

    rounded = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and not self.rounded:
            self.rounded = True
            args = [
                round_to_fp8(side, power_of_two_scale(side, axis))
                for side, axis in zip(args, (-1, -2), strict=True)
            ]
        return function(*args, **kwargs or {})


def _with_rounded_scores(forward):
    def call(*args, **kwargs):
        with RoundingScores():
            return forward(*args, **kwargs)

    return call


@torch.inference_mode()
def expected_log_probabilities(
    folder, result, dtype, cache_dtype="auto", scale=CACHE_SCALE, **fields
):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **fields)
    for name, module in model.named_modules():
        if name.endswith(("self_attn.indexer", ".indexer.scorer")):
            module.forward = _with_rounded_scores(module.forward)
    rows = []
    for prompt, tokens in zip(result.prompts, result.tokens, strict=True):
        inputs = torch.tensor([prompt + tokens[:-1]])
        cache = None if cache_dtype == "auto" else RoundingCache(model.config, cache_dtype, scale)
        logits = model(inputs, None, None, cache).logits
        rows.append(logits[0, -len(tokens) :].float().log_softmax(1))
    return torch.stack(rows)


def assert_within(out, expected, limit):
    """A failure also gives each request's and each step's error. Only later steps run in graphs."""
    error = relative_error(out, expected)
    print(f"relative error {error:.2e} of at most {limit:.2e}")

    def along(axis):
        pairs = zip(out.unbind(axis), expected.unbind(axis), strict=True)
        return " ".join(f"{relative_error(*pair):.1e}" for pair in pairs)

    assert error <= limit, f"by request: {along(0)}\nby step: {along(1)}"


def assert_log_probabilities(folder, result):
    """On a GPU, at most 1.5 times the error of transformers' own bfloat16 run."""
    expected = expected_log_probabilities(folder, result, torch.float32)
    if ON_GPU:
        own = expected_log_probabilities(folder, result, torch.bfloat16)
        limit = 1.5 * relative_error(own, expected)
    else:
        limit = FLOAT32_ERROR
        assert result.tokens == expected.argmax(2).tolist()
    assert_within(result.log_probabilities, expected, limit)


def assert_sparse_log_probabilities(folder, result):
    assert_log_probabilities(folder, result)
    # The selection matters: attention to all keys is far off.
    dense = expected_log_probabilities(folder, result, torch.float32, index_topk=4096)
    distance = relative_error(result.log_probabilities, dense)
    print(f"distance from attention to all keys {distance:.2e}")
    assert distance > 0.05
