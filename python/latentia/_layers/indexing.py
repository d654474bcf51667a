"""A sparse layer's work before the top-k: the indexer's queries, weights and new keys."""

from typing import Any

import torch
from torch import Tensor, nn

from latentia._core import Error
from latentia._layers.model import Model
from latentia._layers.parts import learned_factors
from latentia._layers.picker import IndexerInputs
from latentia._layers.rotary import Rotation
from latentia._layers.step import Step


def project_for_indexer(
    modules: Any,
    model: Model,
    step: Step,
    hidden: Tensor,
    query_latent: Tensor | None,
    rotation: Rotation | None,
    cache: Tensor,
    state: Tensor | None,
) -> IndexerInputs:
    """`modules` has the parts of `IndexerWeights`. `query_latent` is normalised."""
    heads, dim, dtype = model.indexer_heads, model.indexer_dim, step.attention.config.dtype
    plan = step._planned()
    if query_latent is None:
        query_latent = _call_in_own_dtype(modules.q_input_norm, hidden).to(hidden.dtype)
    q = modules.wq_b(query_latent).to(dtype).unflatten(1, (heads, dim))
    k = _call_in_own_dtype(modules.k_norm, modules.wk(hidden)).to(dtype)
    weights = _call_in_own_dtype(modules.weights_proj, hidden).float() * (heads * dim) ** -0.5
    if model.learned_query_scaling:
        q *= learned_factors(modules.softmax_scaling, plan.positions)
    if rotation is not None:
        start = dim - model.rope_dim if model.indexer_rotates_last else 0
        for values in (q, k[:, None]):
            rotation.apply(values.narrow(2, start, model.rope_dim), model.indexer_rotary_style)
    if model.indexer_pool == 1:
        return IndexerInputs(q, weights, k, plan.slots, cache)

    gates = nn.functional.linear(hidden, modules.index_kpool_compress_gate).to(dtype)
    entries = torch.cat([k, gates], 1)
    state = _checked_state(state, entries, plan.batch, model.indexer_pool)
    if len(k) == 0 or plan.batch == 0:
        return IndexerInputs(q, weights, k[:0], plan.slots[:0], cache)
    requests, keys = (places.long() for places in step._places(plan.requests, len(k)))
    groups, last_rows, whole = _gather_groups(entries, state, requests, keys, model.indexer_pool)
    _remember(entries, state, requests, keys)
    members, logits = groups.float().chunk(2, 2)
    shares = (logits + modules.index_kpool_compress_ape).softmax(1)
    slots = torch.where(whole, plan.slots[last_rows] // model.indexer_pool, -1)
    return IndexerInputs(q, weights, (shares * members).sum(1).to(dtype), slots, cache)


def _call_in_own_dtype(module: Any, values: Tensor) -> Tensor:
    """Some models keep the indexer's small modules in float32."""
    weight = getattr(module, "weight", None)
    wide = weight is not None and weight.dtype == torch.float32
    result: Tensor = module(values.float() if wide else values)
    return result


def _checked_state(state: Tensor | None, entries: Tensor, batch: int, pool: int) -> Tensor:
    if not (
        isinstance(state, Tensor)
        and (state.dtype, state.device, state.dim()) == (entries.dtype, entries.device, 3)
        and (state.shape[0], state.shape[2]) == (batch, entries.shape[1])
        and state.shape[1] >= pool
    ):
        raise Error(
            f"indexer_state must be {entries.dtype} [{batch}, at least {pool}, {entries.shape[1]}] "
            f"on {entries.device}, a row for each request; see Layer.new_indexer_state"
        )
    return state


def _gather_groups(
    entries: Tensor, state: Tensor, requests: Tensor, keys: Tensor, pool: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The groups that this step completes, their last tokens, and which of them are not filler.

    Their number is a bound that the shapes give, so that a CUDA graph can capture this.
    """
    completes = (keys >= 0) & (keys % pool == pool - 1)
    last_rows = completes.int().argsort(descending=True)[: len(keys) // pool + len(state)]
    back = torch.arange(pool - 1, -1, -1, device=keys.device)
    rows = (last_rows[:, None] - back).clamp(min=0)
    owners, wanted = requests[last_rows, None], keys[last_rows, None] - back
    new = (requests[rows] == owners) & (keys[rows] == wanted)
    groups = torch.where(new[..., None], entries[rows], state[owners, wanted % state.shape[1]])
    return groups, last_rows, completes[last_rows]


def _remember(entries: Tensor, state: Tensor, requests: Tensor, keys: Tensor) -> None:
    """Each request's state is a ring of its latest tokens' entries, indexed by their places."""
    batch, ring = state.shape[:2]
    real = keys >= 0
    token_rows = torch.arange(len(keys), device=keys.device).masked_fill(~real, 0)
    last_rows = keys.new_zeros(batch).scatter_reduce_(0, requests, token_rows, "amax")
    counts = keys.new_zeros(batch).scatter_add_(0, requests, real.long())
    ages = (keys[last_rows, None] - torch.arange(ring, device=keys.device)) % ring
    latest = entries[(last_rows[:, None] - ages).clamp(min=0)]
    state.copy_(torch.where((ages < counts[:, None])[..., None], latest, state))
