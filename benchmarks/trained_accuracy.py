"""Prints what each cache format costs a trained model, as a Markdown table.

The model has grouped-query attention, which is exactly an absorbed MLA whose latent holds the value
heads and the rotated key heads side by side. So the activations are real, but they are not trained
MLA latents. Everything but attention runs in float32.
"""

import argparse
import functools
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor

import latentia as lt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LATENT, ROPE = 512, 64
LARGEST_E4M3 = 448
SETTINGS = {
    "`native`, float32": {"dtype": torch.float32},
    "`native`, bfloat16": {},
    "`fp8`": {"cache_format": "fp8"},
    "`fp8` with `fp8_products`": {"cache_format": "fp8", "fp8_products": True},
    "`fp8_block`": {"cache_format": "fp8_block"},
}


def attend(
    attention: lt.Attention,
    _module: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *_: object,
    **__: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size], as transformers' attention functions do."""
    config = attention.config
    (_, heads, tokens, size), groups = q.shape, k.shape[1]
    rows = q.new_zeros(tokens, LATENT + ROPE, dtype=config.dtype)
    rows[:, : 2 * groups * size] = torch.cat([v[0], k[0]]).transpose(0, 1).flatten(1)
    scale = rows.abs().max().float() / LARGEST_E4M3 if config.cache_format == "fp8" else None
    cache = attention.new_cache(-(-tokens // config.page_size))
    slots = torch.arange(tokens, device=q.device)
    attention.append(cache, rows[:, :LATENT], rows[:, LATENT:], slots, scale)

    # A query is zero outside the columns of its own key head.
    head = torch.arange(heads, device=q.device)[:, None]
    value_columns = head // (heads // groups) * size + torch.arange(size, device=q.device)
    queries = rows.new_zeros(tokens, heads, LATENT + ROPE)
    queries[:, head, value_columns + groups * size] = q[0].transpose(0, 1).to(config.dtype)
    table = torch.arange(len(cache), dtype=torch.int32, device=q.device)[None]
    attention.plan(
        table.new_tensor([0, tokens]), table.new_tensor([tokens]), table, max_q_len=tokens
    )
    out, _lse = attention.decode(queries[..., :LATENT], queries[..., LATENT:], cache, scale)
    return out[None, :, head, value_columns].float(), None


def cells(predicted: Tensor, exact: Tensor, targets: Tensor) -> str:
    """From each position's log-probabilities."""
    perplexity = torch.nn.functional.nll_loss(predicted, targets).exp()
    divergence = (exact.exp() * (exact - predicted)).sum(1).mean()
    agreement = (predicted.argmax(1) == exact.argmax(1)).float().mean()
    return f"{perplexity:.4f} | {divergence:.1e} | {agreement:.1%}"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name or a folder (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=2048, help="(default: %(default)s)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(arguments.device)
    shape = model.config
    if 2 * shape.num_key_value_heads * shape.head_dim > LATENT:
        parser.error(f"this model's keys and values do not fit in a latent of {LATENT}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = topics["compound"]  # A chapter of Python's language reference.
    ids = tokenizer(text, truncation=True, max_length=arguments.tokens + 1, return_tensors="pt")
    ids = ids.input_ids.to(arguments.device)
    inputs, targets = ids[:, :-1], ids[0, 1:]

    def predict() -> Tensor:
        return model(inputs, use_cache=False).logits[0].double().log_softmax(1)

    exact = predict()
    print("| Cache | Perplexity | KL from transformers | Same top token |")
    print("| --- | --: | --: | --: |")
    print(f"| transformers, float32 | {cells(exact, exact, targets).split(' | ')[0]} | | |")
    for name, fields in SETTINGS.items():
        if fields.get("dtype") == torch.float32 and arguments.device != "cpu":
            continue  # The GPU kernels take 16-bit queries.
        if fields.get("fp8_products") and arguments.device == "cpu":
            continue  # The CPU stays exact, so the row would repeat that of fp8.
        config = lt.Config(
            heads=shape.num_attention_heads,
            softmax_scale=shape.head_dim**-0.5,
            max_batch=1,
            max_tokens=len(targets),
            max_context=len(targets),
            **fields,
        )
        attention = lt.Attention(config, arguments.device)
        transformers.AttentionInterface.register("latentia", functools.partial(attend, attention))
        model.set_attn_implementation("latentia")
        print(f"| {name} | {cells(predict(), exact, targets)} |", flush=True)


if __name__ == "__main__":
    main()
