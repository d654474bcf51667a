"""The native calls as PyTorch operators, which only `torch.compile` goes through.

An operator takes tensors and numbers alone, so it finds its Attention, Indexer or Step by a handle.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latentia import _core

_library = torch.library.Library("latentia", "DEF")
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count()

# The arguments of _core.Attention's methods. `!` marks those that a call writes.
_ATTENTION_CALLS = {
    "locate": (
        "Tensor q_indptr, Tensor kv_lens, Tensor block_table, Tensor? tree_mask, "
        "Tensor(a!) positions, Tensor(b!) slots, Tensor(c!)? requests, int rank, int ranks, "
        "int interleave"
    ),
    "append": "Tensor(a!) cache, Tensor? scale, Tensor latent, Tensor rope, Tensor slots",
    "fused_append": (
        "Tensor(a!) cache, Tensor? scale, Tensor(b!) latent, Tensor(c!) rope, Tensor slots, "
        "Tensor(d!) q_rope, Tensor positions, Tensor norm_weight, Tensor? inverse_frequencies, "
        "float norm_epsilon, float rotary_scale, str rotary_style"
    ),
    "gather": (
        "Tensor cache, Tensor? scale, Tensor block_table, Tensor starts, Tensor kv_indptr, "
        "Tensor(a!) latent, Tensor(b!) rope"
    ),
    "keep_accepted": "Tensor(a!) cache, Tensor block_table, Tensor starts, Tensor accepted",
    "decode": (
        "Tensor q_latent, Tensor q_rope, Tensor cache, Tensor? scale, Tensor(a!) out, "
        "Tensor(b!) lse"
    ),
    "sparse": (
        "Tensor q_latent, Tensor q_rope, Tensor cache, Tensor? scale, Tensor indices, "
        "Tensor(a!) out, Tensor(b!) lse, Tensor? lengths, Tensor? sinks, Tensor? extra_cache, "
        "Tensor? extra_indices, Tensor? extra_lengths, Tensor(c!)? max_logits"
    ),
    "prefill": (
        "Tensor q, Tensor k_nope, Tensor k_rope, Tensor v, Tensor q_indptr, Tensor kv_indptr, "
        "Tensor(a!) out, Tensor(b!) lse, bool causal"
    ),
}
_INDEXER_CALLS = {
    "append": "Tensor(a!) keys, Tensor k, Tensor slots",
    "select": "Tensor q, Tensor weights, Tensor keys, bool slots, Tensor(a!) out",
}


def new_handle(owner: object) -> int:
    handle = next(_handles)
    _owners[handle] = owner
    return handle


class TracedCalls:
    """Stands in for a `_core.Attention` or `_core.Indexer` while a function is being compiled."""

    def __init__(self, handle: int, prefix: str = "") -> None:
        self._handle = handle
        self._prefix = prefix

    def __getattr__(self, name: str) -> Callable[..., None]:
        operator = getattr(torch.ops.latentia, self._prefix + name)
        return lambda *arguments: operator(self._handle, *arguments)


def _define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any] = lambda *arguments: None
) -> None:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"latentia::{name}", fake, lib=_library)


def _native_call(name: str) -> Callable[..., None]:
    return lambda handle, *arguments: getattr(_owners[handle]._native, name)(*arguments)


def _layer_output(handle: int, q: Tensor, *arguments: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], _owners[int(handle)].attention.config.value_dim)


for _name, _arguments in _ATTENTION_CALLS.items():
    _define(f"{_name}(SymInt handle, {_arguments}) -> ()", _native_call(_name))
for _name, _arguments in _INDEXER_CALLS.items():
    _define(f"indexer_{_name}(SymInt handle, {_arguments}) -> ()", _native_call(_name))
_define(
    "merge(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, "
    "Tensor(b!) lse, str backend) -> ()",
    _core.merge,
)
# One operator for all that depends on the plan, so that a new plan needs no new compilation.
_define(
    "layer_attention(SymInt handle, Tensor(a!) q, Tensor(b!)? kv, Tensor(c!) cache, Tensor? scale, "
    "Tensor up_weight, Tensor? norm_weight, Tensor? inverse_frequencies, float norm_epsilon, "
    "float rotary_scale, str rotary_style, Tensor? sinks, Tensor? indexer_q, "
    "Tensor? indexer_weights, Tensor? new_keys, Tensor? new_slots, Tensor(d!)? indexer_cache"
    ") -> Tensor",
    lambda handle, *arguments: _owners[handle]._attend(*arguments),
    _layer_output,
)
