"""Random inputs, in enough copies that no cache of the device holds them."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

WORKING_SET_BYTES = 300 * 2**20


def count_sets(set_bytes: int, allowed: range) -> int:
    """The fewest sets of inputs that together pass the working set, within `allowed`."""
    return min(max(WORKING_SET_BYTES // set_bytes + 1, allowed[0]), allowed[-1])


class RandomPool:
    """Normal random numbers, drawn once and lent to one workload after another."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._values = torch.empty(0, device=device)

    def take(self, sets: int, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[Tensor]:
        """One tensor ``[sets, *shape]`` for each shape. They do not overlap, and are read-only."""
        sizes = [sets * math.prod(shape) for shape in shapes]
        starts = [0, *itertools.accumulate(-(-size // 512) * 512 for size in sizes)]
        if self._values.numel() < starts[-1] or self._values.dtype != dtype:
            self._values = torch.empty(0, device=self.device)  # Frees the old pool first.
            if self.device.type == "cuda":
                torch.cuda.empty_cache()
            generator = torch.Generator(self.device).manual_seed(0)
            self._values = torch.randn(
                starts[-1], dtype=dtype, device=self.device, generator=generator
            )
        return [
            self._values[start : start + size].view(sets, *shape)
            for start, size, shape in zip(starts, sizes, shapes, strict=False)
        ]
