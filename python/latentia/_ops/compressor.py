"""What DeepSeek-V4's layer does around `Attention.sparse`.

Shapes use T tokens, H heads and B requests. Calls run on PyTorch's current stream, allocate
nothing and read nothing back, so a CUDA graph can capture them. Autograd does not see them.
"""

import torch
from torch import Tensor

from latentia import _core
from latentia._ops.config import Config, IndexerConfig
from latentia._ops.device import DeviceLike, resolve_device


def rotate(
    rows: Tensor,
    positions: Tensor,
    inverse_frequencies: Tensor,
    *,
    rotary_scale: float = 1.0,
    inverse: bool = False,
    norm_epsilon: float | None = None,
    norm_weight: Tensor | None = None,
) -> Tensor:
    """Rotates the pairs (2i, 2i + 1) at the end of `rows` [T, H, D] in place, and returns `rows`.

    `inverse_frequencies` is float32, with a value for each pair that turns. With `norm_epsilon`
    each row is first RMS-normalised, and multiplied by any float32 `norm_weight` [D].
    """
    transform = inverse_frequencies, rotary_scale, norm_epsilon, norm_weight
    _core.rotate(rows, positions, *transform, bool(inverse))
    return rows


def list_window(
    requests: Tensor,
    positions: Tensor,
    table: Tensor,
    page_size: int,
    slots: Tensor,
    lengths: Tensor,
) -> None:
    """Fills `slots` [T, N] with each token's slot and those before it, newest first and then -1.

    All tensors are int32. `requests` and `positions` [T] are `Attention.locate`'s, and `lengths`
    [T] gets the number of slots. `table` [B, W] is a ring: position p is in column
    p // page_size % W. A missing page gives a slot outside every cache, which its user reports.
    """
    _core.list_window(requests, positions, table, page_size, slots, lengths)


def list_compressed(
    requests: Tensor,
    positions: Tensor,
    table: Tensor,
    page_size: int,
    ratio: int,
    new_slots: Tensor,
    slots: Tensor,
    lengths: Tensor,
) -> None:
    """As `list_window`, for a cache with a row for each `ratio` tokens. The table is no ring.

    `new_slots` [T] gets the slot of the row that a token completes, or -1. `lengths` gets the
    number of rows that it sees, at most N, and the leading entries of `slots` [T, N] their slots.
    """
    _core.list_compressed(requests, positions, table, page_size, ratio, new_slots, slots, lengths)


class Compressor:
    """Writes compressed rows into the caches of an `Attention` or an `Indexer` with this config."""

    def __init__(self, config: Config | IndexerConfig, device: DeviceLike) -> None:
        self._config = config
        self._device = resolve_device(device)
        self._native = _core.Compressor(config, self._device, isinstance(config, IndexerConfig))

    @property
    def config(self) -> Config | IndexerConfig:
        return self._config

    @property
    def device(self) -> torch.device:
        return self._device

    def compress(
        self,
        cache: Tensor,
        state: Tensor,
        values: Tensor,
        gates: Tensor,
        scale: Tensor | None = None,
        *,
        position_bias: Tensor,
        positions: Tensor,
        window: Tensor,
        new_slots: Tensor,
        inverse_frequencies: Tensor,
        rotary_scale: float = 1.0,
        norm_epsilon: float | None = None,
        norm_weight: Tensor | None = None,
    ) -> None:
        """Stores `values` and `gates` [T, C] in `state`, and writes the rows that they complete.

        A row is the mean of a group's values under a softmax of gates + float32 `position_bias`
        [ratio, C], for each channel. It then goes through `rotate` at the group's first position.
        C is a row's width. If it is twice that, a row pools the first halves of the previous
        group with the second halves of its own.

        `state` [window pages, page size, 2 C] is paged like the window, and `window` is the result
        of `list_window`. `new_slots` is that of `list_compressed`. `cache` and `state` may be views
        of one pool, if no page in use is in both.
        """
        lists = positions, window, new_slots
        transform = inverse_frequencies, rotary_scale, norm_epsilon, norm_weight
        self._native.compress(cache, scale, state, values, gates, position_bias, *lists, *transform)

    def check(self) -> None:
        """Synchronise, and raise if a slot was outside its cache since the last check."""
        self._native.check()
