"""The ways to compute a step's attention. Each is set up once, and run by every layer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from latentia import _core
from latentia._layers.picker import Picker
from latentia._layers.step_buffers import StepBuffers
from latentia._ops.attention import Attention, merge
from latentia._ops.projection import project_heads

PhaseHook = Callable[[str | None], None]


class AbsorbedForm:
    """Queries are projected into the latent space, and attend to the cache where it lies."""

    def __init__(self, attention: Attention, buffers: StepBuffers, tokens: int) -> None:
        self._attention = attention
        self._query = buffers.latent_query[:tokens]
        self._output = buffers.latent_output[:tokens]
        self._lse = buffers.lse[:tokens]

    def __call__(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        scale: torch.Tensor | None,
        up_weight: torch.Tensor,
        out: torch.Tensor,
        phase: PhaseHook,
    ) -> None:
        config = self._attention.config
        # Batched products take any strides over heads, so neither weights nor rows are copied.
        key_weight, value_weight = up_weight.unflatten(0, (config.heads, -1)).split_with_sizes(
            (config.nope_dim, config.value_dim), 1
        )
        q_nope, q_rope = q.split_with_sizes((config.nope_dim, config.rope_dim), 2)
        phase("up_projection")
        project_heads(q_nope, key_weight.mT, self._query, config.batch_invariant)
        phase("attention")
        self._attend(q_rope, cache, scale)
        phase("up_projection")
        project_heads(self._output, value_weight, out, config.batch_invariant)

    def _attend(
        self, q_rope: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor | None
    ) -> None:
        self._attention.decode(self._query, q_rope, cache, scale, out=self._output, lse=self._lse)


class SparseForm(AbsorbedForm):
    """The absorbed form over the keys that the latest indexer picked."""

    def __init__(self, attention: Attention, buffers: StepBuffers, picker: Picker) -> None:
        super().__init__(attention, buffers, len(picker.lengths))
        self._picker = picker

    def _attend(
        self, q_rope: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor | None
    ) -> None:
        picks, lengths = self._picker.picks, self._picker.lengths
        assert picks is not None
        self._attention.sparse(
            self._query, q_rope, cache, picks, scale, self._output, self._lse, lengths=lengths
        )


@dataclass(frozen=True)
class _Chunk:
    q_indptr: torch.Tensor
    kv_indptr: torch.Tensor
    starts: torch.Tensor
    block_table: torch.Tensor
    rows: slice
    queries: int
    keys: int


class ExpandedForm:
    """The keys are gathered and projected up to each head's, a chunk at a time."""

    def __init__(
        self,
        attention: Attention,
        buffers: StepBuffers,
        chunks: list[_core.Chunk],
        arrays: Iterator[torch.Tensor],
        block_table: torch.Tensor,
    ) -> None:
        self._attention = attention
        self._buffers = buffers
        self._chunks = [
            _Chunk(
                q_indptr=next(arrays),
                kv_indptr=next(arrays),
                starts=next(arrays),
                block_table=block_table[chunk.requests],
                rows=slice(chunk.first_query, chunk.first_query + chunk.queries),
                queries=chunk.queries,
                keys=chunk.keys,
            )
            for chunk in chunks
        ]

    def __call__(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        scale: torch.Tensor | None,
        up_weight: torch.Tensor,
        out: torch.Tensor,
        phase: PhaseHook,
    ) -> None:
        buffers = self._buffers
        first, *earlier = self._chunks
        lse = buffers.lse[: first.queries]
        self._attend(first, q, cache, scale, up_weight, out, lse, phase, causal=True)
        for chunk in earlier:
            part = buffers.chunk_output[: chunk.queries], buffers.chunk_lse[: chunk.queries]
            self._attend(chunk, q[chunk.rows], cache, scale, up_weight, *part, phase, causal=False)
            total = out[chunk.rows], lse[chunk.rows]
            merge(*total, *part, *total)

    def _attend(
        self,
        chunk: _Chunk,
        q: torch.Tensor,
        cache: torch.Tensor,
        scale: torch.Tensor | None,
        up_weight: torch.Tensor,
        out: torch.Tensor,
        lse: torch.Tensor,
        phase: PhaseHook,
        causal: bool,
    ) -> None:
        attention, buffers = self._attention, self._buffers
        latent, rope = buffers.latent[: chunk.keys], buffers.rope[: chunk.keys]
        keys_values = buffers.keys_values[: chunk.keys]
        phase("attention")
        attention.gather(
            cache, chunk.block_table, chunk.starts, chunk.kv_indptr, latent, rope, scale
        )
        phase("up_projection")
        torch.mm(latent, up_weight.mT, out=keys_values.flatten(1))
        phase("attention")
        k_nope, v = keys_values.tensor_split((attention.config.nope_dim,), 2)
        attention.prefill(
            q, k_nope, rope, v, chunk.q_indptr, chunk.kv_indptr, causal=causal, out=out, lse=lse
        )
