import enum
from typing import Any

import torch
from torch import Tensor

from latentia._config import Config
from latentia._model import Model

class Error(ValueError): ...

def validate(config: Config, /) -> None: ...
def cache_row_bytes(config: Config, /) -> int: ...
def workspace_bytes(config: Config, device: torch.device, /) -> int: ...
def require_pages(pages: int, config: Config, /) -> None: ...
def leading_size(tensor: Tensor, name: str) -> int: ...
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

class Dispatch:
    def __init__(
        self, backend: str, decode_backend: str, prefill_backend: str, tuning_table: str, /
    ) -> None: ...

def explain(
    config: Config, device: torch.device, requests: int, max_q_len: int, dispatch: Dispatch, /
) -> list[tuple[str, str, str, str, str, float | None]]: ...

class Attention:
    def __init__(
        self, config: Config, device: torch.device, dispatch: Dispatch, workspace: Tensor, /
    ) -> None: ...
    @property
    def decode_kernel(self) -> str: ...
    @property
    def prefill_kernel(self) -> str: ...
    def append(self, cache: Tensor, latent: Tensor, rope: Tensor, slots: Tensor, /) -> None: ...
    def fused_append(
        self,
        cache: Tensor,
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
        block_table: Tensor,
        starts: Tensor,
        kv_indptr: Tensor,
        latent: Tensor,
        rope: Tensor,
        /,
    ) -> None: ...
    def plan(
        self,
        q_indptr: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        max_q_len: int,
        causal: bool,
        /,
    ) -> None: ...
    def decode(
        self, q_latent: Tensor, q_rope: Tensor, cache: Tensor, out: Tensor, lse: Tensor, /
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
    def explain(self) -> str: ...

def model_from_json(text: str, /) -> dict[str, Any]: ...
def model_from_config(source: bytes, /) -> dict[str, Any]: ...
def model_presets() -> list[str]: ...
def model_config(model: Model, tensor_parallel: int, /) -> Config: ...
def model_cache_bytes_per_token(model: Model, cache_format: str, /) -> int: ...

class Form(enum.Enum):
    absorbed = 0
    expanded = 1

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
    def pack_arrays(self) -> tuple[bytearray, list[int]]: ...

class StepPlanner:
    def __init__(
        self, config: Config, costs: FormCosts, form: Form | None, chunk_tokens: int
    ) -> None: ...
    def plan(self, q_lens: list[int], kv_lens: list[int], /) -> StepPlan: ...
