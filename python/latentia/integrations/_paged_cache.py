"""A layer of a transformers `Cache` that keeps latent rows, and an indexer's keys, in pages."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from latentia._core import Error
from latentia._layers.layer import Layer

# How far the cache of an indexer that pools its keys can be cropped.
_MOST_TOKENS_TAKEN_BACK = 64


def block_table(batch: int, pages_each: int, device: torch.device) -> Tensor:
    """The table of `PagedLayer.extend`'s pages. They interleave, so more leave it unchanged."""
    pages = torch.arange(batch * pages_each, dtype=torch.int32, device=device)
    return pages.view(pages_each, batch).T.contiguous()


def _grown(old: Tensor, new_cache: Callable[[int], Tensor], batch: int, pages_each: int) -> Tensor:
    if pages_each <= len(old):
        return old
    pages_each += pages_each // 16 + 1  # Spare pages keep the copies rare.
    pages: Tensor = new_cache(pages_each * batch).unflatten(0, (pages_each, -1))
    if len(old):
        pages[: len(old)] = old
    return pages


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
        self.indexer_pages = torch.empty(0, 0)
        self.indexer_state: Tensor | None = None
        self.mask = torch.empty(0, 0, dtype=torch.bool)  # [B, columns]
        self.is_initialized = False
        self._most_columns = 0

    def extend(self, layer: Layer, mask: Tensor, pages_each: int, owns_latents: bool) -> None:
        """Makes room for the tokens of `mask`."""
        if not self.get_seq_length():
            self.reset()
            self.indexer_state = layer.new_indexer_state(len(mask), _MOST_TOKENS_TAKEN_BACK)
        attention, indexer = layer.step.attention, layer.step.indexer
        if owns_latents:
            self.pages = _grown(self.pages, attention.new_cache, len(mask), pages_each)
        if indexer is not None and layer.has_indexer:
            self.indexer_pages = _grown(
                self.indexer_pages, indexer.new_cache, len(mask), pages_each
            )
        self.mask = mask
        self.is_initialized = True
        self._most_columns = max(self._most_columns, mask.shape[1])

    def get_seq_length(self) -> int:
        return self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length  # Its name in transformers 5.0.

    def crop(self, tokens_to_remove: int) -> None:
        # A negative count is removed. Older releases of transformers pass the length to keep.
        mask = self.mask[:, : tokens_to_remove or None]
        too_far = 0 < mask.shape[1] < self._most_columns - _MOST_TOKENS_TAKEN_BACK
        if too_far and self.indexer_state is not None:
            raise Error(
                f"a cache of pooled keys can be cropped by {_MOST_TOKENS_TAKEN_BACK} tokens at most"
            )
        self.mask = mask

    def batch_select_indices(self, indices: Tensor) -> None:
        if not self.get_seq_length():
            return
        indices = torch.as_tensor(indices)
        self.pages, self.indexer_pages = (
            pages[:, indices.to(pages.device)].contiguous() if len(pages) else pages
            for pages in (self.pages, self.indexer_pages)
        )
        if self.indexer_state is not None:
            self.indexer_state = self.indexer_state[indices.to(self.indexer_state.device)]
        self.mask = self.mask[indices.to(self.mask.device)]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.mask)).repeat_interleave(repeats))

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error("this cache was filled by a patched model, and no other model can use it")

    lazy_initialization = update


def paged_layers(
    cache: Cache, config: PreTrainedConfig, indices: Sequence[int], kind: type[PagedLayer]
) -> dict[int, PagedLayer]:
    """The cache's MLA layers. An empty `DynamicCache` is converted in place, for its owner to keep.

    A hybrid's other layers stay as they are.
    """
    if not isinstance(cache, DynamicCache) or cache.offloading:
        name = "an offloaded cache" if cache.offloading else type(cache).__name__
        raise Error(f"{name} is not supported; leave cache_implementation at its default")
    if not cache.layers:
        cache.layers = DynamicCache(config=config).layers
    own = [cache.layers[index] for index in indices if index < len(cache.layers)]
    if len(own) == len(indices) and all(_is_unused(layer) for layer in own):
        own = [kind() for _ in indices]
        for index, layer in zip(indices, own, strict=True):
            cache.layers[index] = layer
    paged = [layer for layer in own if isinstance(layer, PagedLayer) and type(layer) is kind]
    if len(paged) != len(indices):
        raise Error("the cache was filled by another model, or before this one was patched")
    return dict(zip(indices, paged, strict=True))


def _is_unused(layer: Any) -> bool:
    # A layer that reads another's cache has a placeholder, which has no length.
    return not isinstance(layer, PagedLayer) and not getattr(layer, "get_seq_length", int)()
