"""Prints the error that each FP8 cache format adds to attention, as a Markdown table.

Everything else is float32 on the CPU, so the comparison with a native cache shows the format alone.
"""

import itertools

import torch
from torch import Tensor

import latentia as lt

HEADS = 16
QUERIES = 32
KEYS = 4096
SOFTMAX_SCALE = 0.135234
LARGEST_E4M3 = 448


def attend(cache_format: str, q: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    config = lt.Config(
        heads=HEADS, softmax_scale=SOFTMAX_SCALE, dtype=torch.float32, cache_format=cache_format
    )
    attention = lt.Attention(config, "cpu")
    cache = attention.new_cache(KEYS // config.page_size)
    scale = rows.abs().max() / LARGEST_E4M3 if cache_format == "fp8" else None
    attention.append(cache, rows[:, :512], rows[:, 512:], torch.arange(KEYS), scale)
    table = torch.arange(len(cache), dtype=torch.int32)[None]
    attention.plan(table.new_tensor([0, QUERIES]), table.new_tensor([KEYS]), table, causal=False)
    return attention.decode(q[..., :512], q[..., 512:], cache, scale)


def errors(cache_format: str, q: Tensor, rows: Tensor) -> str:
    (out, lse), (exact, exact_lse) = (attend(name, q, rows) for name in (cache_format, "native"))
    lse_error = (lse - exact_lse).square().mean().sqrt()
    return f"{(out - exact).norm() / exact.norm():.3f} | {lse_error:.3f}"


def main() -> None:
    print("| Rotary / latent | Logits | `fp8` output | LSE | `fp8_block` output | LSE |")
    print("| --: | --: | --: | --: | --: | --: |")
    torch.manual_seed(0)
    for rotary_size, logit_deviation in itertools.product((1, 10), (1, 4)):
        rows = torch.randn(KEYS, 576)
        rows[:, 512:] *= rotary_size
        rows = rows.bfloat16().float()
        q = torch.randn(QUERIES, HEADS, 576)
        q *= logit_deviation / SOFTMAX_SCALE / rows.norm(dim=1).mean()
        cells = " | ".join(errors(name, q, rows) for name in ("fp8", "fp8_block"))
        print(f"| {rotary_size} | {logit_deviation} | {cells} |")


if __name__ == "__main__":
    main()
