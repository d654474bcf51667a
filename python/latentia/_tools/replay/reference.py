"""One token's output of a layer in float64, from the weights and the request's token ids alone.

It never sees a page, a slot or the cache, so it disagrees with the layer if any of them is wrong.
"""

from collections.abc import Mapping

import torch

from latentia._layers.model import Model


class ReferenceLayer:
    def __init__(
        self, model: Model, weights: Mapping[str, torch.Tensor], embedding: torch.Tensor
    ) -> None:
        self._model = model
        self._weights = {name: weight.double() for name, weight in weights.items()}
        self._embedding = embedding
        self._frequencies = torch.tensor(
            model.inverse_frequencies, dtype=torch.float64, device=embedding.device
        )
        # Before rotation a cache row depends on the token id alone, so each is computed once.
        rows = self._project("kv_a_proj_with_mqa", embedding.double())
        latents, self._rotary_keys = rows.split([model.latent_dim, model.rope_dim], dim=1)
        self._latents = self._normalise("kv_a_layernorm", latents)

    def cache_rows(self, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        keys = self._rotate(self._rotary_keys[token_ids], positions)
        return torch.cat([self._latents[token_ids], keys], dim=1)

    def index_scores(self, token_ids: torch.Tensor) -> torch.Tensor:
        """The indexer's score of each key for the last token, in units of their natural spread.

        That spread is what a score would have with random keys and no rectifier. Rounding errors
        are in proportion to it.
        """
        model = self._model
        positions = torch.arange(len(token_ids), device=token_ids.device)
        hidden = self._embedding[token_ids[-1:]].double()
        if model.q_lora_rank is None:
            latent = self._layer_norm("indexer.q_input_norm", hidden)
        else:
            latent = self._query_latent(hidden)
        queries = self._project("indexer.wq_b", latent).view(model.indexer_heads, -1)
        keys = self._project("indexer.wk", self._embedding.double())
        keys = self._layer_norm("indexer.k_norm", keys)[token_ids]
        start = model.indexer_dim - model.rope_dim if model.indexer_rotates_last else 0
        for values, places in ((queries, positions[-1:]), (keys, positions)):
            part = values.narrow(1, start, model.rope_dim)
            part.copy_(self._rotate(part, places, model.indexer_rotary_style))
        weights = self._project("indexer.weights_proj", hidden)[0]
        spread = (weights[:, None] * queries).norm() * keys.square().mean().sqrt()
        scores: torch.Tensor = (keys @ queries.T).relu() @ weights / spread
        return scores

    def last_output(
        self, token_ids: torch.Tensor, picked: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The output for the last of a request's tokens, over the keys that `picked` marks."""
        model = self._model
        positions = torch.arange(len(token_ids), device=token_ids.device)
        hidden = self._embedding[token_ids[-1:]].double()
        if model.q_lora_rank is None:
            query = self._project("q_proj", hidden)
        else:
            query = self._project("q_b_proj", self._query_latent(hidden))
        query = query.view(-1, model.nope_dim + model.rope_dim)
        q_nope, q_rope = query.split([model.nope_dim, model.rope_dim], dim=1)
        up = self._weights["kv_b_proj.weight"].view(len(query), -1, model.latent_dim)
        key_up, value_up = up.split([model.nope_dim, model.value_dim], dim=1)

        score_by_id = torch.einsum("hn,hnl->hl", q_nope, key_up) @ self._latents.T
        rotary_keys = self._rotate(self._rotary_keys[token_ids], positions)
        scores = score_by_id[:, token_ids] + self._rotate(q_rope, positions[-1:]) @ rotary_keys.T
        if picked is not None:
            scores = scores.masked_fill(~picked, -torch.inf)
        attention = (scores * model.softmax_scale).softmax(dim=1)
        attention_by_id = torch.zeros_like(score_by_id).index_add_(1, token_ids, attention)
        values = torch.einsum("hl,hvl->hv", attention_by_id @ self._latents, value_up)
        return self._project("o_proj", values.flatten())

    def _query_latent(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._normalise("q_a_layernorm", self._project("q_a_proj", hidden))

    def _layer_norm(self, name: str, values: torch.Tensor) -> torch.Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        epsilon = self._model.indexer_norm_epsilon
        return torch.nn.functional.layer_norm(values, weight.shape, weight, bias, epsilon)

    def _project(self, name: str, values: torch.Tensor) -> torch.Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        return torch.nn.functional.linear(values, weight, bias)

    def _normalise(self, name: str, values: torch.Tensor) -> torch.Tensor:
        mean_square = values.square().mean(dim=-1, keepdim=True)
        scale = self._weights[f"{name}.weight"]
        return values * (mean_square + self._model.norm_epsilon).rsqrt() * scale

    def _rotate(
        self, values: torch.Tensor, positions: torch.Tensor, style: str | None = None
    ) -> torch.Tensor:
        """`style` is the attention's unless given."""
        style = style or self._model.rotary_style
        if "none" in (style, self._model.rotary_style):
            return values
        interleaved = style == "interleaved"
        pair_axis = -1 if interleaved else -2
        first, second = values.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
        angles = positions[:, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_axis)
        return turned.flatten(-2) * self._model.rotary_scale
