"""Prints the error of `fp8_products` beside that of vLLM's FP8 kernel, as a Markdown table.

Both read the same cache and queries, and are compared with float64 on the stored values. It needs a
Hopper GPU, and vLLM's compiled FlashMLA extension for its columns. It exits with 1 if Latentia's
output error is over 2% above vLLM's in any row.
"""

import importlib
import itertools
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

import latentia as lt

REQUESTS, HEADS, PAGE = 4, 128, 64
LATENT, ROW = 512, 576
SOFTMAX_SCALE = 0.135234
LARGEST_E4M3 = 448
E4M3 = torch.float8_e4m3fn
# The two kernels round alike in the main, so their errors differ by chance by about this factor.
TIE = 1.02

Result = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Step:
    q: Tensor
    cache: Tensor
    scale: Tensor
    table: Tensor
    kv_lens: Tensor


def make_step(keys: int, deviation: float, mean: float, e4m3: bool, device: str) -> Step:
    rows = torch.randn(REQUESTS * keys // PAGE, PAGE, ROW, device=device)
    rows[..., :LATENT] += mean
    scale = rows.abs().max().reshape(1) / LARGEST_E4M3
    q = torch.randn(REQUESTS, HEADS, ROW, device=device) * deviation / SOFTMAX_SCALE / ROW**0.5
    table = torch.arange(len(rows), dtype=torch.int32, device=device).view(REQUESTS, -1)
    q = (q.to(E4M3) if e4m3 else q).bfloat16()
    return Step(q, (rows / scale).to(E4M3), scale, table, table.new_full((REQUESTS,), keys))


def exact(step: Step) -> Result:
    outs, lses = [], []
    for q, pages in zip(step.q, step.cache.chunk(REQUESTS), strict=True):
        keys = pages.flatten(0, 1).double() * step.scale.double()
        logits = q.double() @ keys.T * SOFTMAX_SCALE
        outs.append(logits.softmax(-1) @ keys[:, :LATENT])
        lses.append(logits.logsumexp(-1))
    return torch.stack(outs), torch.stack(lses)


def ours(attention: lt.Attention, step: Step) -> Result:
    attention.plan(step.table.new_tensor(range(REQUESTS + 1)), step.kv_lens, step.table, 1)
    return attention.decode(step.q[..., :LATENT], step.q[..., LATENT:], step.cache, step.scale)


def vllms(step: Step) -> Result:
    """The queries are rounded with a scale of 1, which is vLLM's default."""
    operators = torch.ops._flashmla_extension_C
    plan = operators.get_mla_decoding_metadata_dense_fp8(step.kv_lens, HEADS, 1)
    inputs = step.q.to(E4M3)[:, None], step.cache[:, :, None], LATENT, step.kv_lens, step.table
    scales = torch.ones_like(step.scale), step.scale
    out, lse = operators.fwd_kvcache_mla_fp8(*inputs, SOFTMAX_SCALE, True, *plan, *scales)[:2]
    return out.reshape(REQUESTS, HEADS, LATENT), lse.reshape(REQUESTS, HEADS)


def errors(result: Result, expected: Result) -> tuple[float, float]:
    """The output's relative error, and the LSE's root-mean-square error."""
    out, lse = (got - right for got, right in zip(result, expected, strict=True))
    return float(out.norm() / expected[0].norm()), float(lse.square().mean().sqrt())


def has_vllm() -> bool:
    try:
        importlib.import_module("vllm._flashmla_extension_C")
    except ImportError as error:
        print(f"vLLM's kernel is left out: {error}", file=sys.stderr)
        return False
    return True


def main(device: str = "cuda", lengths: tuple[int, ...] = (1024, 8192, 131072)) -> int:
    config = lt.Config(
        heads=HEADS,
        softmax_scale=SOFTMAX_SCALE,
        cache_format="fp8",
        fp8_products=True,
        max_batch=REQUESTS,
        max_tokens=REQUESTS,
    )
    attention, with_vllm = lt.Attention(config, device), has_vllm()
    print("| Queries | Logits | Values' mean | Keys | Output | LSE | vLLM's output | LSE |")
    print("| --- |" + " --: |" * 7)
    torch.manual_seed(0)
    inputs = [(False, 1, 0), (False, 3.5, 0), (False, 10, 0), (False, 1, 1)]
    inputs += [(True, 1, 0), (True, 3.5, 0)]
    is_worse = False
    for (e4m3, deviation, mean), keys in itertools.product(inputs, lengths):
        step = make_step(keys, deviation, mean, e4m3, device)
        expected = exact(step)
        found = errors(ours(attention, step), expected)
        peer = errors(vllms(step), expected) if with_vllm else ()
        is_worse |= with_vllm and not found[0] <= TIE * peer[0]
        cells = [f"{error:.4f}" for error in (*found, *peer)] + ["-"] * (2 - len(peer))
        kind = "e4m3" if e4m3 else "bfloat16"
        print(f"| {kind} | {deviation} | {mean} | {keys:,} | {' | '.join(cells)} |")
    print(f"\nLatentia ran {attention.decode_kernel}.")
    return int(is_worse)


if __name__ == "__main__":
    sys.exit(main())
