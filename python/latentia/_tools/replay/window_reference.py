"""One token's output of a layer with a window, in float64, from the weights and token ids alone."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from latentia._layers.model import Model
from latentia._layers.window_step import layer_kind

# This many tokens are pooled at a time, which bounds the memory for a long request.
_CHUNK_TOKENS = 2**16
_INDEXER = "compressor.indexer."


class WindowReference:
    def __init__(
        self, model: Model, index: int, weights: Mapping[str, Tensor], embedding: Tensor
    ) -> None:
        self.kind, self.ratio = layer_kind(model, index), model.compress_ratios[index]
        self._model = model
        self._weights = {name: weight.double() for name, weight in weights.items()}
        self._embedding = embedding.double()
        frequencies = model.inverse_frequencies if self.ratio else model.window_inverse_frequencies
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device=embedding.device)
        self._rotary_scale = model.rotary_scale if self.ratio else 1
        # A token's values and gates depend on its id alone, so each is computed once.
        self._by_id = {
            name: self._embedding @ weight.T
            for name, weight in self._weights.items()
            if name.endswith(("kv_proj.weight", "gate_proj.weight"))
        }

    def compressed_rows(
        self, token_ids: Tensor, rows: Tensor, owner: str = "compressor."
    ) -> Tensor:
        chunks = rows.split(max(_CHUNK_TOKENS // self.ratio, 1))
        return torch.cat([self._pool(token_ids, chunk, owner) for chunk in chunks])

    def index_scores(self, token_ids: Tensor) -> Tensor:
        """Each row's score for the last token, in the units of `ReferenceLayer.index_scores`."""
        rows = torch.arange(len(token_ids) // self.ratio, device=token_ids.device)
        hidden, latent = self._last_token(token_ids)
        queries = self._weights[f"{_INDEXER}q_b_proj.weight"] @ latent
        queries = queries.view(-1, self._model.indexer_dim)
        queries = self._rotate(queries, rows.new_tensor([len(token_ids) - 1]))
        keys = self.compressed_rows(token_ids, rows, _INDEXER)
        weights = self._weights[f"{_INDEXER}scorer.weights_proj.weight"] @ hidden
        spread = (weights[:, None] * queries).norm() * keys.square().mean().sqrt()
        scores: Tensor = (keys @ queries.T).relu_() @ weights / spread
        return scores

    def last_output(self, token_ids: Tensor, picked: Tensor | None) -> Tensor:
        """The output for the last of a request's tokens. `picked` marks an indexer's rows."""
        model, weights = self._model, self._weights
        positions = torch.arange(len(token_ids), device=token_ids.device)[-model.window :]
        keys = self._by_id["kv_proj.weight"][token_ids[positions]]
        keys = self._rotate(self._normalise(keys) * weights["kv_norm.weight"], positions)
        if self.ratio:
            rows = torch.arange(len(token_ids) // self.ratio, device=token_ids.device)
            keys = torch.cat(
                [keys, self.compressed_rows(token_ids, rows if picked is None else rows[picked])]
            )
        query = (weights["q_b_proj.weight"] @ self._last_token(token_ids)[1]).view(
            -1, model.value_dim
        )
        logits = self._rotate(self._normalise(query), positions[-1:]) @ keys.T * model.softmax_scale
        attention = torch.cat([logits, weights["sinks"][:, None]], 1).softmax(1)[:, :-1]
        heads = self._rotate(attention @ keys, -positions[-1:])
        down = weights["o_a_proj.weight"].unflatten(0, (-1, model.output_rank))
        grouped: Tensor = down @ heads.view(len(down), -1, 1)
        return weights["o_b_proj.weight"] @ grouped.flatten()

    def _last_token(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Its input, and its query's latent."""
        hidden = self._embedding[token_ids[-1]]
        latent = self._normalise(self._weights["q_a_proj.weight"] @ hidden)
        return hidden, latent * self._weights["q_a_norm.weight"]

    def _pool(self, token_ids: Tensor, rows: Tensor, owner: str) -> Tensor:
        starts = rows * self.ratio
        own = starts[:, None] + torch.arange(self.ratio, device=rows.device)

        def members(positions: Tensor, channels: slice) -> tuple[Tensor, Tensor]:
            ids = token_ids[positions.clamp(min=0)]
            gates = self._by_id[f"{owner}gate_proj.weight"][:, channels][ids]
            gates += self._weights[f"{owner}position_bias"][:, channels]
            gates.masked_fill_(positions[..., None] < 0, -math.inf)
            return self._by_id[f"{owner}kv_proj.weight"][:, channels][ids], gates

        norm_weight = self._weights[f"{owner}kv_norm.weight"]
        values, gates = members(own, slice(-len(norm_weight), None))
        if self.kind == "indexed":
            earlier_values, earlier_gates = members(own - self.ratio, slice(len(norm_weight)))
            values, gates = (
                torch.cat([earlier_values, values], 1),
                torch.cat([earlier_gates, gates], 1),
            )
        return self._rotate(
            self._normalise((values * gates.softmax(1)).sum(1)) * norm_weight, starts
        )

    def _normalise(self, values: Tensor) -> Tensor:
        return values * (values.square().mean(-1, keepdim=True) + self._model.norm_epsilon).rsqrt()

    def _rotate(self, values: Tensor, positions: Tensor) -> Tensor:
        # The model's angle is a float32 product. At a million tokens, rounding shows.
        angles = (positions[:, None].float() * self._frequencies).double()
        cos, sin = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale
        rope_dim = self._model.rope_dim
        first, second = values[:, -rope_dim::2], values[:, 1 - rope_dim :: 2]
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], 2)
        return torch.cat([values[:, :-rope_dim], turned.flatten(1)], 1)
