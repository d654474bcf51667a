"""Times calls through FlashMLA's API against the native calls, on the same tensors.

If vLLM can be imported, its copy of FlashMLA runs on the same bytes too. The exit status is 1 if an
output differs from the native call's, or from vLLM's by more than the two may err.
"""

import argparse
import importlib
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import torch

import latentia as lt
from latentia._tools.bench.timing import time_calls
from latentia.integrations import flash_mla

SCALE = 192**-0.5
PAGE = 64
V4 = {"latent_dim": 448, "rope_in_value": True}
BYTES_PAST_L2 = 300 << 20
# Relative to the norm. FlashMLA's dense FP8 kernel rounds the softmax weights to e4m3.
OUTPUT_LIMIT = {"dense_fp8": 0.06}
USUAL_OUTPUT_LIMIT = 0.01
LSE_LIMIT = 0.02


@dataclass(frozen=True)
class Case:
    kind: str
    batch: int
    q_len: int
    heads: int
    keys: int
    top_k: int = 0


CASES = [
    Case("dense", 128, 1, 16, 4096),
    Case("dense", 64, 2, 128, 4096),
    Case("dense", 1, 1, 16, 32768),
    Case("dense", 1, 1, 16, 1024),
    Case("dense", 8, 1, 16, 2048),
    Case("dense_fp8", 128, 1, 16, 4096),
    Case("sparse", 64, 2, 128, 8192, 2048),
    Case("sparse", 4, 1, 64, 8192, 2048),
    Case("sparse_prefill", 1, 2048, 64, 8192, 2048),
    Case("v4", 64, 1, 64, 8192, 512),
    Case("v4", 4, 2, 128, 8192, 1024),
    Case("v4_prefill", 1, 2048, 64, 8192, 640),
]


def vllms_copy():
    try:
        importlib.import_module("vllm._flashmla_extension_C")
        module = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
    except ImportError:
        return None
    kernels = torch.ops._flashmla_extension_C

    def dense_fp8(q, cache, table, lengths, width, metadata, splits, scale, causal, *descales):
        step = lengths, table, scale, causal, metadata, splits
        return kernels.fwd_kvcache_mla_fp8(q, cache, width, *step, *descales)

    return SimpleNamespace(
        **vars(module),
        get_mla_metadata_dense_fp8=kernels.get_mla_decoding_metadata_dense_fp8,
        flash_mla_with_kvcache_fp8=dense_fp8,
    )


class Workload:
    """`native(i)` attends to input set i, and `through(api)` gives the same call in that API.

    All return the output and the LSE by token.
    """

    def __init__(self, case, **fields):
        self.case, self.tokens = case, case.batch * case.q_len
        limits = {"max_batch": case.batch, "max_tokens": self.tokens}
        self.config = lt.Config(heads=case.heads, softmax_scale=SCALE, **limits, **fields)
        self.attention = lt.Attention(self.config, torch.get_default_device())
        self.widths = [self.config.latent_dim, self.config.rope_dim]
        self.scale = torch.full((1,), 0.25) if self.config.cache_format == "fp8" else None
        read = case.batch * min(case.keys, case.q_len * case.top_k or case.keys)
        moved = read * self.config.cache_row_bytes + self.tokens * case.heads * 2048
        self.sets = min(max(BYTES_PAST_L2 // moved, 4), 64) if torch.cuda.is_available() else 1
        self.q = torch.randn(
            self.sets, case.batch, case.q_len, case.heads, sum(self.widths)
        ).bfloat16()
        self.caches = self.random_caches(case.batch * case.keys)

    def random_caches(self, rows):
        """[sets, pages, PAGE, 1, row]. FlashMLA wants V4's pages padded to 576 bytes."""
        cache = self.attention.new_cache(rows // PAGE)
        values = torch.randn(rows, sum(self.widths), dtype=torch.bfloat16)
        self.attention.append(cache, *values.split(self.widths, 1), torch.arange(rows), self.scale)
        size = cache[0].numel()
        padding = -size % 576 if self.config.cache_format == "fp8_v4" else 0
        pages = cache.new_zeros(self.sets, len(cache), size + padding)[..., :size]
        return pages.copy_(cache.flatten(1)).unflatten(2, (PAGE, 1, -1))

    def random_slots(self, keys, top_k):
        picks = torch.rand(self.case.batch, self.case.q_len, keys).topk(top_k).indices
        return (picks + keys * torch.arange(self.case.batch)[:, None, None]).int()

    def native_inputs(self, i):
        return *self.q[i].flatten(0, 1).split(self.widths, 2), self.caches[i, :, :, 0]


def by_token(out, lse):
    return out.flatten(0, 1), lse.mT


class Dense(Workload):
    def __init__(self, case):
        super().__init__(case, cache_format="fp8" if case.kind == "dense_fp8" else "native")
        self.lengths = torch.full((case.batch,), case.keys, dtype=torch.int32)
        self.table = torch.randperm(case.batch * case.keys // PAGE).int().view(case.batch, -1)
        self.q_indptr = torch.arange(case.batch + 1, dtype=torch.int32) * case.q_len
        if self.scale is not None:
            self.q8 = self.q.to(torch.float8_e4m3fn)
            self.q = self.q8.bfloat16() * 0.25

    def native(self, i):
        if i == 0:  # The API plans once in each graph, so this side must too.
            self.attention.plan(self.q_indptr, self.lengths, self.table, self.case.q_len)
        return self.attention.decode(*self.native_inputs(i), self.scale)

    def through(self, api):
        step = self.table, self.lengths, 512
        if self.scale is None:
            step += (*api.get_mla_metadata(), SCALE, True)
            return lambda i: by_token(*api.flash_mla_with_kvcache(self.q[i], self.caches[i], *step))
        rows = self.case.q_len * self.case.heads
        step += (
            *api.get_mla_metadata_dense_fp8(self.lengths, rows, 1),
            SCALE,
            True,
            self.scale,
            self.scale,
        )
        caches = self.caches.view(torch.float8_e4m3fn)
        return lambda i: by_token(*api.flash_mla_with_kvcache_fp8(self.q8[i], caches[i], *step))


class SparseDecode(Workload):
    """For V4, the picks are the first list and a window of 128 keys is the second."""

    def __init__(self, case):
        self.is_v4 = case.kind == "v4"
        super().__init__(
            case, **V4 | {"cache_format": "fp8_v4"} if self.is_v4 else {"cache_format": "fp8_block"}
        )
        self.slots = self.random_slots(case.keys, case.top_k)
        if self.is_v4:
            self.sinks = torch.randn(case.heads)
            self.lengths = torch.randint(case.top_k // 2, case.top_k, (case.batch,)).int()
            self.token_lengths = self.lengths.repeat_interleave(case.q_len)
            self.windows, self.near = (
                self.random_caches(case.batch * 192),
                self.random_slots(192, 128),
            )

    def native(self, i):
        options = {}
        if self.is_v4:
            extra = self.windows[i, :, :, 0], self.near.flatten(0, 1), None
            options = {"lengths": self.token_lengths, "sinks": self.sinks, "extra": extra}
        return self.attention.sparse(*self.native_inputs(i), self.slots.flatten(0, 1), **options)

    def through(self, api):
        step = None, None, 512, *api.get_mla_metadata(), SCALE, False, True, self.slots

        def call(i):
            more = (self.sinks, self.windows[i], self.near, self.lengths) if self.is_v4 else ()
            return by_token(*api.flash_mla_with_kvcache(self.q[i], self.caches[i], *step, *more))

        return call


class SparsePrefill(Workload):
    def __init__(self, case):
        super().__init__(case, **V4 if case.kind == "v4_prefill" else {})
        self.slots = self.random_slots(case.keys, case.top_k)[0]
        self.sinks = torch.randn(case.heads) if self.config.rope_in_value else None

    def native(self, i):
        return self.attention.sparse(*self.native_inputs(i), self.slots, sinks=self.sinks)

    def through(self, api):
        def call(i):
            inputs = self.q[i, 0], self.caches[i].flatten(0, 1), self.slots[:, None]
            out, largest, lse = api.flash_mla_sparse_fwd(*inputs, SCALE, 512, self.sinks)
            return out, lse, largest

        return call


WORKLOADS = {
    "dense": Dense,
    "dense_fp8": Dense,
    "sparse": SparseDecode,
    "v4": SparseDecode,
    "sparse_prefill": SparsePrefill,
    "v4_prefill": SparsePrefill,
}


def distances(got, expected):
    """The output's relative distance, and the largest difference of an LSE or a largest logit."""
    out, wanted = got[0].float(), expected[0].float()
    logs = [
        (a.flatten() - b.flatten()).abs().max() for a, b in zip(got[1:], expected[1:], strict=False)
    ]
    return ((out - wanted).norm() / wanted.norm()).item(), torch.stack(logs).max().item()


def measure(case, peer, device):
    """A line of the table, and whether the results agree."""
    workload = WORKLOADS[case.kind](case)
    calls = {"native": workload.native, "api": workload.through(flash_mla)}
    if peer:
        calls["vllm"] = workload.through(peer)
    results = {name: call(0) for name, call in calls.items()}
    times = {
        name: time_calls([lambda i=i, call=call: call(i) for i in range(workload.sets)], device)
        for name, call in calls.items()
    }
    line = f"{case.kind:15}{case.batch:6}{case.q_len:6}{case.heads:6}"
    line += f"{times['native']:9.1f}{times['api']:9.1f}{times['api'] / times['native']:7.3f}"
    out, lse = distances(results["api"], results["native"])
    agrees = out <= USUAL_OUTPUT_LIMIT and lse <= LSE_LIMIT
    if peer:
        out, lse = distances(results["api"], results["vllm"])
        agrees &= out <= OUTPUT_LIMIT.get(case.kind, USUAL_OUTPUT_LIMIT) and lse <= LSE_LIMIT
        line += f"{times['vllm']:9.1f}{out:10.5f}{lse:10.5f}"
    return line + ("" if agrees else "  DIFFERS"), agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny cases, which the CPU can run")
    small = parser.parse_args().small
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_default_device(device)
    torch.manual_seed(0)
    peer = vllms_copy() if device.type == "cuda" else None
    print("Microseconds a call." + ("" if peer else " vLLM's FlashMLA is not available."))
    header = f"{'case':15}{'batch':>6}{'q_len':>6}{'heads':>6}{'native':>9}{'API':>9}{'ratio':>7}"
    print(header + (f"{'vLLM':>9}{'out error':>10}{'LSE error':>10}" if peer else ""))
    all_agree = True
    for case in CASES:
        if small:
            case = Case(
                case.kind, min(case.batch, 2), min(case.q_len, 2), 64, 256, min(case.top_k, 128)
            )
        line, agrees = measure(case, peer, device)
        print(line, flush=True)
        all_agree &= agrees
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
