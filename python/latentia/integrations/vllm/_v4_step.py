"""vLLM's back ends for DeepSeek-V4's caches, and the kernels and slot lists that its layers share.

vLLM pages the window and the compressors' states apart, and spreads each over several block tables.
So each cache has its own list of slots, where `WindowStep` has one for all of them.
"""

import dataclasses
import weakref
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4SparseMLABackend
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend
from vllm.v1.kv_cache_interface import AttentionSpec

from latentia._ops.attention import Attention
from latentia._ops.compressor import Compressor, list_compressed, list_window
from latentia._ops.config import Config, IndexerConfig
from latentia._ops.indexer import Indexer
from latentia.integrations.vllm._config import DTYPES, step_limits
from latentia.integrations.vllm._decode import OncePerPass
from latentia.integrations.vllm._sparse import batch_of, require_causal
from latentia.integrations.vllm._workspace import reserve

PAGE_TOKENS = 256  # The tokens that a page of compressed rows stands for.
INDEXED_RATIO, DENSE_RATIO = 4, 128


class Lists(NamedTuple):
    """The results of `list_compressed`. `list_window` leaves `new_slots` unused."""

    new_slots: Tensor
    slots: Tensor
    lengths: Tensor

    @classmethod
    def empty(cls, tokens: int, width: int, device: torch.device) -> "Lists":
        shapes = (tokens,), (tokens, width), (tokens,)
        return cls(*(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes))

    def first(self, tokens: int, width: int | None = None) -> "Lists":
        return Lists(self.new_slots[:tokens], self.slots[:tokens, :width], self.lengths[:tokens])


@dataclasses.dataclass
class CacheMetadata(AttentionMetadata):
    common: CommonAttentionMetadata
    page_size: int
    window: Lists | None
    """Room for the slots of a cache that keeps only the latest tokens."""

    @property
    def batch(self) -> tuple[Tensor, Tensor, Tensor]:
        return batch_of(self.common)


class Kernels:
    """One rank's kernels and scratch. The first layer of a pass that needs a list fills it."""

    def __init__(self, config: Config, keys: IndexerConfig, device: torch.device) -> None:
        self.attention = reserve(config, device, 1).lend(Attention, config)
        self.indexer = reserve(keys, device, 1).lend(Indexer, keys)
        self.row_compressor = Compressor(config, device)
        self.key_compressor = Compressor(keys, device)
        tokens = config.max_tokens
        widths = {INDEXED_RATIO: keys.top_k, DENSE_RATIO: config.max_context // DENSE_RATIO or 1}
        self._rows = {ratio: Lists.empty(tokens, width, device) for ratio, width in widths.items()}
        self._located = torch.empty(2, tokens, dtype=torch.int32, device=device)
        self._unused_slots = torch.empty(tokens, dtype=torch.int64, device=device)
        # A bound method would make a cycle, and so keep the workspaces after the last layer.
        self._locate_once = OncePerPass(Kernels._locate)
        self._filled: dict[int, tuple[CacheMetadata, Lists]] = {}

    def begin(self, window: CacheMetadata) -> None:
        """Finds each token's request and its place there, once in a forward pass."""
        self._locate_once(self, window)

    def _locate(self, window: CacheMetadata) -> None:
        tokens = window.common.num_actual_tokens
        self._requests, self.places = self._located[:, :tokens]
        slots = self._unused_slots[:tokens]
        self.attention.locate(*window.batch, self.places, slots, requests=self._requests)
        # vLLM marks the tokens that must write nothing, such as a dummy step's, only by this slot.
        self._requests.masked_fill_(window.common.slot_mapping[:tokens] < 0, -1)
        self._filled.clear()

    def window(self, step: CacheMetadata) -> Lists:
        assert step.window is not None
        if (lists := self._current(step.window, step)) is None:
            lists = step.window.first(len(self.places))
            list_window(self._requests, self.places, step.batch[2], step.page_size, *lists[1:])
            self._filled[id(step.window)] = step, lists
        return lists

    def rows(self, step: CacheMetadata, ratio: int) -> Lists:
        """For an indexed layer this also plans the indexer, whose picks then replace the slots."""
        room = self._rows[ratio]
        if (lists := self._current(room, step)) is None:
            width = None
            if ratio == INDEXED_RATIO:
                self.indexer.plan(*step.batch, step.common.max_query_len, ratio)
            elif not (room.slots.is_cuda and torch.cuda.is_current_stream_capturing()):
                width = step.common.max_seq_len // ratio or 1  # A graph serves any length.
            lists = room.first(len(self.places), width)
            table = step.batch[2]
            list_compressed(self._requests, self.places, table, step.page_size, ratio, *lists)
            self._filled[id(room)] = step, lists
        return lists

    def check(self) -> None:
        for part in (self.attention, self.indexer, self.row_compressor, self.key_compressor):
            part.check()

    def _current(self, room: Lists, step: CacheMetadata) -> Lists | None:
        filled_for, lists = self._filled.get(id(room), (None, None))
        return lists if filled_for is step else None


_shared: weakref.WeakValueDictionary[object, Kernels] = weakref.WeakValueDictionary()


def shared_kernels(config: Config, keys: IndexerConfig, device: torch.device) -> Kernels:
    """A model's layers and its draft's run one after another, so one set serves them all."""
    kernels = _shared.get((config, keys, device))
    if kernels is None:
        kernels = _shared[config, keys, device] = Kernels(config, keys, device)
    return kernels


class CacheMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._window: Lists | None = None

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CacheMetadata:
        require_causal(common_attn_metadata)
        return CacheMetadata(common_attn_metadata, self.kv_cache_spec.block_size, self._window)


class WindowMetadataBuilder(CacheMetadataBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        caches = self.vllm_config.compilation_config.static_forward_context
        [width] = {caches[name].window_size for name in self.layer_names}
        self._window = Lists.empty(step_limits(self.vllm_config)["max_tokens"], width, self.device)


class WindowBackend(AttentionBackend):
    """For the window, and for the compressors' states."""

    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES

    @override
    @staticmethod
    def get_name() -> str:
        return "LATENTIA_WINDOW"

    @override
    @staticmethod
    def get_builder_cls() -> type[WindowMetadataBuilder]:
        return WindowMetadataBuilder

    @override
    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError  # vLLM takes this to mean that the layer runs the kernels.


class RowBackend(DeepseekV4SparseMLABackend):
    """For the compressed rows, and for the indexer's keys."""

    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES

    @override
    @staticmethod
    def get_name() -> str:
        return "LATENTIA_COMPRESSED"

    @override
    @staticmethod
    def get_builder_cls() -> type[CacheMetadataBuilder]:
        return CacheMetadataBuilder

    @override
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_TOKENS]

    @override
    @classmethod
    def supported_kv_cache_layouts(cls) -> Any:
        # Pages of different sizes fit one pool only if a block holds several layers' pages.
        return DeepseekV4IndexerBackend.supported_kv_cache_layouts()
