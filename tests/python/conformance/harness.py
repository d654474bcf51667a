"""What lets one test run on any kernel and device."""

import gc
from dataclasses import dataclass

import pytest
import torch

import latentia as lt

from . import support
from .formats import NAN_BYTE

NAN = float("nan")


def make_config(**fields):
    defaults = {"heads": 16, "softmax_scale": 0.135234, "max_batch": 64, "max_tokens": 256}
    return lt.Config(**defaults | fields)


def make_indexer_config(**fields):
    defaults = {"heads": 32, "top_k": 64, "max_batch": 64, "max_tokens": 256}
    return lt.IndexerConfig(**defaults | fields)


@dataclass(frozen=True)
class Target:
    """A kernel or back end, forced by name."""

    name: str
    operation: str
    device: str

    def size(self, gpu, cpu):
        return gpu if self.device == "cuda" else cpu

    def reports(self, config):
        reports = lt.explain(config, self.device, backend=self.name, operations=[self.operation])
        support.assert_nothing_is_missing(reports, config, support.chip_of(self.device))
        return reports

    def refusal(self, config):
        reports = self.reports(config)
        if any(report.verdict == "chosen" for report in reports):
            return None
        return "; ".join(r.reason for r in reports if self.name in (r.name, r.backend, "auto"))

    def is_first_choice(self, config):
        """Whether its own back end would choose it for one token."""
        backend = next(r.backend for r in lt.explain(config, self.device) if r.name == self.name)
        reports = lt.explain(config, self.device, backend=backend)
        return any(r.name == self.name and r.verdict == "chosen" for r in reports)

    def build(self, kind, config, needs=()):
        """Skips if the kernel refuses the config, or lacks a feature that the test `needs`.

        The workspace is poisoned and unaligned.
        """
        if reason := self.refusal(config):
            pytest.skip(f"{self.name}: {reason}")
        if missing := self.lacks(config, needs):
            pytest.skip(f"{self.name} does not take {missing}")
        size = lt.workspace_bytes(config, self.device) + 1
        workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device)[1:]
        return kind(config, self.device, workspace, backend=self.name)

    def lacks(self, config, features):
        chosen = next(report for report in self.reports(config) if report.verdict == "chosen")
        return sorted(set(features) - set(chosen.features))

    def attention(self, needs=(), **fields):
        return self.build(lt.Attention, make_config(**fields), needs)

    def indexer(self, **fields):
        return self.build(lt.Indexer, make_indexer_config(**fields))


def int32(values, device):
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def seeded(device, seed=0):
    return torch.Generator(device).manual_seed(seed)


def normal(generator, *shape, dtype=torch.bfloat16, deviation=1.0):
    values = torch.empty(shape, dtype=dtype, device=generator.device)
    return values.normal_(std=deviation, generator=generator)


def poisoned(*shape, like, dtype=None):
    return like.new_full(
        shape, NAN_BYTE if (dtype or like.dtype) == torch.uint8 else NAN, dtype=dtype
    )


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def assert_same_bits(got, expected):
    for left, right in zip(got, expected, strict=True):
        assert torch.equal(bits(left), bits(right))


def count_differences(got, expected):
    """Without synchronising, so that the next run follows at once."""
    return sum((bits(a) != bits(b)).sum() for a, b in zip(got, expected, strict=True))


def captured(function, device):
    """A CUDA graph's replay; on the CPU, the function itself.

    There is no warm-up, and a capture fails if anything in it allocates or synchronises.
    """
    if torch.device(device).type == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        gc.disable()  # Destroying an earlier graph would spoil the capture.
        graph.capture_begin()
        try:
            function()
        finally:
            gc.enable()
            graph.capture_end()
    graph.function = function  # The graph reads tensors that only the function may hold.
    return graph.replay


def padded_view(tensor, extra):
    """The same values in rows that are `extra` wider, with NaN between them."""
    wide = poisoned(*tensor.shape[:-1], tensor.shape[-1] + extra, like=tensor)
    return wide[..., extra:].copy_(tensor)


def spaced_pages(cache, extra):
    """The same pages with `extra` elements of poison after each."""
    size = cache[0].numel()
    wide = poisoned(len(cache), size + extra, like=cache)
    return wide[:, :size].unflatten(1, cache.shape[1:]).copy_(cache)


def transposed_view(tensor):
    """The same values with the first two axes swapped in memory."""
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def spread_past_4_gib(*tensors):
    """Copies in one buffer, whose last rows start more than 2**31 elements in.

    The first tensor has the most rows. Only what is copied is touched.
    """
    most = tensors[0].shape[0]
    room = 2**31 + 2**26
    buffer = tensors[0].new_empty(room + sum(tensor[0].numel() for tensor in tensors))
    unit = room // (most - 1) // 64 * 64
    views, offset = [], 0
    for tensor in tensors:
        stride = unit * ((most - 1) // (tensor.shape[0] - 1))
        assert stride * (tensor.shape[0] - 1) > 2**31
        inner = tensor.contiguous().stride()[1:]
        views.append(buffer.as_strided(tensor.shape, (stride, *inner), offset).copy_(tensor))
        offset += tensor[0].numel()
    assert offset <= unit
    return views
