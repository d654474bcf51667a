"""A layer of a transformers `Cache` that keeps latent rows in pages."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer

from latentia._core import Error
from latentia._ops.attention import Attention


def block_table(batch: int, pages_each: int, device: torch.device) -> Tensor:
    """The table of `PagedLayer.extend`'s pages. They interleave, so more leave it unchanged."""
    pages = torch.arange(batch * pages_each, dtype=torch.int32, device=device)
    return pages.view(pages_each, batch).T.contiguous()


class PagedLayer(CacheLayerMixin):
    """Stores real tokens only. `mask` says which of transformers' columns those are."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reset()

    def reset(self) -> None:
        self.pages = torch.empty(0, 0)  # [pages of each row, B, page_size, row]
        self.mask = torch.empty(0, 0, dtype=torch.bool)  # [B, columns]
        self.is_initialized = False

    def extend(self, attention: Attention, mask: Tensor, pages_each: int) -> Tensor:
        """Makes room for the tokens of `mask`, and returns the cache for a `Layer`."""
        if not self.get_seq_length():
            self.pages = torch.empty(0, 0)
        if pages_each > len(self.pages):
            old = self.pages
            pages_each += pages_each // 16 + 1  # Spare pages keep the copies rare.
            self.pages = attention.new_cache(pages_each * len(mask)).unflatten(0, (pages_each, -1))
            if len(old):
                self.pages[: len(old)] = old
        self.mask = mask
        self.is_initialized = True
        return self.pages.flatten(0, 1)

    def get_seq_length(self) -> int:
        return self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        # A negative count is removed. Older releases of transformers pass the length to keep.
        self.mask = self.mask[:, : tokens_to_remove or None]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.get_seq_length():
            self.pages = self.pages[:, indices].contiguous()
            self.mask = self.mask[indices]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx.to(self.mask.device))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.mask)).repeat_interleave(repeats))

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error("this cache was filled by a patched model, and no other model can use it")

    lazy_initialization = update


def paged_layers(cache: Cache, count: int) -> list[PagedLayer]:
    """The cache's layers. An empty `DynamicCache` is converted in place, for its owner to keep."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        name = "an offloaded cache" if cache.offloading else type(cache).__name__
        raise Error(f"{name} is not supported; leave cache_implementation at its default")
    if all(type(layer) is DynamicLayer and not layer.get_seq_length() for layer in cache.layers):
        cache.layers = [PagedLayer() for _ in range(count)]
    layers = [layer for layer in cache.layers if isinstance(layer, PagedLayer)]
    if len(layers) != count:
        raise Error("the cache was filled by another model, or before this one was patched")
    return layers
