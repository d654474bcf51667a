import enum
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from latentia._layers.model import Model
from latentia._ops.config import Config, IndexerConfig

class Error(ValueError): ...

def set_config_class(config_class: type[Config], /) -> None: ...
def validate(config: Config, /) -> None: ...
def cache_row_bytes(config: Config, /) -> int: ...
def workspace_bytes(config: Config, device: torch.device | str, /) -> int: ...
def require_pages(pages: int, page_size: int, /) -> None: ...
def require_tensor(tensor: Tensor, name: str) -> None: ...
def merge(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    out: Tensor,
    lse: Tensor,
    backend: str,
    /,
) -> None: ...

TUNING_TABLE_VERSION: int

def chip_name(device: torch.device | str, /) -> str: ...
def has_gpu_kernels() -> bool: ...

CHIP_MEMORY: dict[str, int]

def capture_id(device: torch.device, /) -> int: ...

class Dispatch:
    def __init__(
        self, backend: str, decode_backend: str, prefill_backend: str, tuning_table: bytes, /
    ) -> None: ...

_KernelRow = tuple[
    str, str, str, str, str, float | None, tuple[str, ...], tuple[str, ...], int, float
]

def explain(
    config: Config, device: torch.device | str, requests: int, max_q_len: int, dispatch: Dispatch, /
) -> list[_KernelRow]: ...

class Attention:
    def __init__(
        self, config: Config, device: torch.device, dispatch: Dispatch, workspace: Tensor, /
    ) -> None: ...
    @property
    def decode_kernel(self) -> str: ...
    @property
    def sparse_kernel(self) -> str: ...
    @property
    def prefill_kernel(self) -> str: ...
    def locate(
        self,
        q_indptr: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        tree_mask: Tensor | None,
        positions: Tensor,
        slots: Tensor,
        requests: Tensor | None,
        rank: int,
        ranks: int,
        interleave: int,
        /,
    ) -> None: ...
    def append(
        self, cache: Tensor, scale: Tensor | None, latent: Tensor, rope: Tensor, slots: Tensor, /
    ) -> None: ...
    def fused_append(
        self,
        cache: Tensor,
        scale: Tensor | None,
        latent: Tensor,
        rope: Tensor,
        slots: Tensor,
        q_rope: Tensor,
        positions: Tensor,
        norm_weight: Tensor,
        inverse_frequencies: Tensor | None,
        norm_epsilon: float,
        rotary_scale: float,
        rotary_style: str,
        /,
    ) -> None: ...
    def gather(
        self,
        cache: Tensor,
        scale: Tensor | None,
        block_table: Tensor,
        starts: Tensor,
        kv_indptr: Tensor,
        latent: Tensor,
        rope: Tensor,
        /,
    ) -> None: ...
    def keep_accepted(
        self, cache: Tensor, block_table: Tensor, starts: Tensor, accepted: Tensor, /
    ) -> None: ...
    def plan(
        self,
        q_indptr: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        max_q_len: int,
        causal: bool,
        tree_mask: Tensor | None,
        shared_prefixes: bool,
        /,
    ) -> None: ...
    def outputs(
        self, queries: Tensor, name: str, width: int, out: Tensor | None, lse: Tensor | None, /
    ) -> tuple[Tensor, Tensor]: ...
    def decode(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        scale: Tensor | None,
        out: Tensor,
        lse: Tensor,
        /,
    ) -> None: ...
    def sparse(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        scale: Tensor | None,
        indices: Tensor,
        out: Tensor,
        lse: Tensor,
        lengths: Tensor | None,
        sinks: Tensor | None,
        extra_cache: Tensor | None,
        extra_indices: Tensor | None,
        extra_lengths: Tensor | None,
        max_logits: Tensor | None,
        /,
    ) -> None: ...
    def prefill(
        self,
        q: Tensor,
        k_nope: Tensor,
        k_rope: Tensor,
        v: Tensor,
        q_indptr: Tensor,
        kv_indptr: Tensor,
        out: Tensor,
        lse: Tensor,
        causal: bool,
        /,
    ) -> None: ...
    def check(self) -> None: ...
    def self_check(self, list_all: bool = False) -> list[tuple[str, str, float, str]]: ...
    def explain(self) -> str: ...
    def use_positive_empty_lse(self) -> None: ...

def set_indexer_config_class(config_class: type[IndexerConfig], /) -> None: ...
def validate_indexer(config: IndexerConfig, /) -> None: ...
def indexer_row_bytes(config: IndexerConfig, /) -> int: ...
def indexer_workspace_bytes(config: IndexerConfig, device: torch.device | str, /) -> int: ...
def explain_indexer(
    config: IndexerConfig,
    device: torch.device | str,
    requests: int,
    max_q_len: int,
    backend: str,
    /,
) -> list[_KernelRow]: ...

class Indexer:
    def __init__(
        self, config: IndexerConfig, device: torch.device, backend: str, workspace: Tensor, /
    ) -> None: ...
    @property
    def kernel(self) -> str: ...
    def append(self, keys: Tensor, k: Tensor, slots: Tensor, /) -> None: ...
    def plan(
        self, q_indptr: Tensor, kv_lens: Tensor, block_table: Tensor, max_q_len: int, ratio: int, /
    ) -> None: ...
    def output(self, q: Tensor, /) -> Tensor: ...
    def select(
        self, q: Tensor, weights: Tensor, keys: Tensor, slots: bool, out: Tensor, /
    ) -> None: ...
    def check(self) -> None: ...
    def self_check(self) -> list[tuple[str, str, float, str]]: ...
    def explain(self) -> str: ...

class Compressor:
    def __init__(
        self, config: Config | IndexerConfig, device: torch.device, is_for_indexer: bool, /
    ) -> None: ...
    def compress(self, *arguments: Tensor | float | None) -> None: ...
    def check(self) -> None: ...

def rotate(*arguments: Tensor | float | None) -> None: ...
def list_window(*arguments: Tensor | int) -> None: ...
def list_compressed(*arguments: Tensor | int) -> None: ...
def load_projections(device: torch.device, /) -> None: ...
def project(
    rows: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    outs: list[Tensor],
    norm_weight: Tensor | None,
    norm_epsilon: float,
    /,
) -> bool: ...
def read_on_gpu(tensor: Tensor, /) -> None: ...
def set_model_class(model_class: type[Model], /) -> None: ...
def model_from_json(text: str, /) -> dict[str, Any]: ...
def model_from_config(source: bytes, /) -> dict[str, Any]: ...
def model_window_reach(model: Model, /) -> int: ...
def model_window_pages(model: Model, page_size: int, new_tokens: int, /) -> int: ...
def require_windowed(model: Model, config: Config, /) -> None: ...
def model_presets() -> list[str]: ...
def model_config(model: Model, tensor_parallel: int, /) -> Config: ...
def model_layer_config(model: Model, layer: int, tensor_parallel: int, /) -> Config: ...
def model_cache_bytes_per_token(model: Model, cache_format: str, /) -> int: ...

class Form(enum.Enum):
    absorbed = 0
    expanded = 1
    sparse = 2

class FormCosts:
    absorbed_launch: float
    absorb_flop: float
    decode_flop: float
    expanded_launch: float
    gather_byte: float
    expand_flop: float
    prefill_flop: float
    prefill_tile: int

def measured_form_costs(device: torch.device, /) -> FormCosts: ...
def form_seconds(
    config: Config, costs: FormCosts, form: Form, q_len: int, kv_len: int, /
) -> float: ...

class StepWorkspace:
    chunk_tokens: int
    bytes: int
    positions: int
    slots: int
    query: int
    output: int
    lse: int
    latent_query: int
    latent_output: int
    latent: int
    rope: int
    keys_values: int
    chunk_output: int
    chunk_lse: int
    def __init__(self, config: Config, chunk_tokens: int | None) -> None: ...

class Chunk:
    requests: slice
    first_query: int
    queries: int
    keys: int

class StepPlan:
    forms: list[Form]
    max_q_len: int
    chunks: list[Chunk]
    absorbed_slice: slice | None
    expanded_slice: slice | None
    sparse_max_q_len: int
    sparse_slice: slice | None
    def pack_arrays(self) -> tuple[bytearray, list[int]]: ...

class Planners:
    def add_this_thread(self) -> None: ...
    def require_own_plan(self, owner: str, /) -> None: ...

class StepPlanner:
    def __init__(
        self,
        config: Config,
        costs: FormCosts,
        form: Form | None,
        chunk_tokens: int,
        top_k: int | None = None,
    ) -> None: ...
    def plan(self, q_lens: list[int], kv_lens: list[int], /) -> StepPlan: ...

class PoolFull(Error): ...

class PagePool:
    def __init__(self, pages: int) -> None: ...
    def allocate(self, count: int, prefix: Sequence[int] = ()) -> tuple[list[int], int]: ...
    def publish(self, page: int, key: int) -> None: ...
    def published_run(self, prefix: Sequence[int]) -> int: ...
    def retain(self, pages: Sequence[int]) -> None: ...
    def release(self, pages: Sequence[int]) -> None: ...
    @property
    def pages(self) -> int: ...
    @property
    def used(self) -> int: ...
    @property
    def peak_used(self) -> int: ...
    @property
    def available(self) -> int: ...

class Window:
    def __init__(self, reach: int, page_size: int) -> None: ...
    def slide(self, pool: PagePool, pages: list[int], cached: int, new_tokens: int) -> None: ...
    def resume(self, pool: PagePool, keys: Sequence[int]) -> list[int]: ...
    def release(self, pool: PagePool, pages: list[int]) -> None: ...
    @property
    def reach(self) -> int: ...
    @property
    def page_size(self) -> int: ...

def size_cache(
    model: Model, config: Config, budget: object, total: int, workspace: int, activations: int, /
) -> dict[str, Any]: ...

class StepShape:
    batch: int
    q_lens: list[int]
    kv_lens: list[int]
    tokens: int
    max_q_len: int
    outputs: int
    new_table: bool

class StepLayout:
    table_width: int
    q_indptr: int
    kv_lens: int
    token_ids: int
    positions: int
    output_rows: int
    slots: int
    window_width: int
    window_table: int
    block_table: int
    size: int
    def __init__(self, config: Config, window_reach: int = 0, /) -> None: ...
    def write(
        self,
        pages: int,
        requests: Iterable[object],
        buffer: Tensor,
        output_rows: Sequence[int] | None,
        max_output_rows: int | None,
        window_pages: int | None = None,
        /,
    ) -> StepShape: ...

class Trace:
    def __init__(self, block_size: int, /) -> None: ...
    def add(
        self, line: int, input_length: int, output_length: int, hash_ids: list[int], /
    ) -> None: ...
    @staticmethod
    def built_in(requests: int, /) -> Trace: ...
    def line(self, request: int, /) -> int: ...
    def cached_lengths(self) -> list[int]: ...
    def write_token_ids(self, request: int, vocabulary: int, out: Tensor, /) -> None: ...

class Probe:
    request: int
    position: int
    batch_row: int
    token_row: int

class ScheduledStep:
    shape: StepShape
    probes: list[Probe]

class SkippedRequest:
    line: int
    reason: str

class ServedTotals:
    requests: int
    prompt_tokens: int
    shared_tokens: int
    output_tokens: int
    computed_tokens: int

class Scheduler:
    skipped: list[SkippedRequest]
    totals: ServedTotals
    def __init__(
        self,
        trace: Trace,
        layout: StepLayout,
        pool: PagePool,
        vocabulary: int,
        probes: int,
        seed: int,
        context_limit: int,
        window_pool: PagePool | None = None,
        /,
    ) -> None: ...
    def next(self, buffer: Tensor, /) -> ScheduledStep | None: ...
