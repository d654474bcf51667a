from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from latentia._core import Error
from latentia._layers.model import Model
from latentia._layers.step import Step

# The axis along which a weight is divided between ranks. Every rank holds all of the others.
_HEAD_AXES = {"q_proj.weight": 0, "q_b_proj.weight": 0, "kv_b_proj.weight": 0, "o_proj.weight": 1}
_WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SHARED_SIZES = ("latent_dim", "rope_dim", "nope_dim", "value_dim", "softmax_scale")


def _refusal(model: Model) -> str | None:
    if model.indexer_layers:
        return f"a sparse indexer picks {model.indexer_top_k} keys for each query"
    if model.output_gate != "none":
        return "its attention has an output gate"
    if model.query_scaling_beta or (model.query_scale, model.latent_scale) != (1, 1):
        return "it scales its queries or its latent"
    if model.long_inverse_frequencies or model.rope_type == "dynamic":
        return "its rotary frequencies change with the request's length"
    return model.layer_refusal


class Layer(nn.Module):
    """A whole MLA layer for inference, with the parameter names of Hugging Face's DeepSeek.

    `step` sets the device, the dtype and this rank's share of the heads. With a `group` the ranks'
    outputs are summed; with only a `rank`, the output is that rank's term of the sum. `weights`
    is a state dict to use in place of random weights, without a copy where none is needed.
    `ignore_extras` accepts a model whose layer has parts that this one lacks, and leaves them out:
    the output is then good for timing only.
    """

    def __init__(
        self,
        model: Model,
        step: Step,
        *,
        weights: Mapping[str, torch.Tensor] | None = None,
        rank: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        ignore_extras: bool = False,
    ) -> None:
        super().__init__()
        if (reason := _refusal(model)) and not ignore_extras:
            raise Error(f"Layer does not implement {model.name}'s attention: {reason}")
        config, device = step.attention.config, step.attention.device
        for name in _SHARED_SIZES:
            if getattr(config, name) != getattr(model, name):
                raise Error(
                    f"the step's {name} is {getattr(config, name)}; the model's is "
                    f"{getattr(model, name)}. Build the Attention from model.config()"
                )
        self.step = step
        self.group = group
        self.ranks, self.rank = _find_rank(model.heads, config.heads, rank, group)

        # Not a buffer, which `to(dtype)` on an enclosing module would round.
        self._inverse_frequencies = torch.tensor(
            model.inverse_frequencies, dtype=torch.float32, device=device
        )
        self._rotary_scale = model.rotary_scale
        self._rotary_style = model.rotary_style
        self._norm_epsilon = model.norm_epsilon
        self._hidden_size = model.hidden_size
        self._query_shape = (config.heads, config.nope_dim + config.rope_dim)
        self._has_query_lora = model.q_lora_rank is not None
        self._add_projections(model, device if weights is None else torch.device("meta"))
        self.requires_grad_(False)
        if weights is not None:
            try:
                self.load_state_dict(weights, assign=True)
            except RuntimeError as error:
                raise Error(f"weights do not fit {model.name}: {error}") from None

    def _add_projections(self, model: Model, device: torch.device) -> None:
        config = self.step.attention.config
        place: dict[str, Any] = {"device": device, "dtype": config.dtype}
        hidden, bias, heads = model.hidden_size, model.attention_bias, config.heads
        query_width = heads * (config.nope_dim + config.rope_dim)
        if model.q_lora_rank is None:
            self.q_proj = nn.Linear(hidden, query_width, False, **place)
        else:
            self.q_a_proj = nn.Linear(hidden, model.q_lora_rank, bias, **place)
            self.q_a_layernorm = nn.RMSNorm(model.q_lora_rank, model.norm_epsilon, **place)
            self.q_b_proj = nn.Linear(model.q_lora_rank, query_width, False, **place)
        latent = config.latent_dim
        self.kv_a_proj_with_mqa = nn.Linear(hidden, latent + config.rope_dim, bias, **place)
        self.kv_a_layernorm = nn.RMSNorm(latent, model.norm_epsilon, **place)
        self.kv_b_proj = nn.Linear(
            latent, heads * (config.nope_dim + config.value_dim), False, **place
        )
        self.o_proj = nn.Linear(heads * config.value_dim, hidden, bias, **place)

    @torch.no_grad()
    def forward(
        self, hidden: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor | None = None
    ) -> torch.Tensor:
        """[T, hidden_size] in and out, for the planned step. Adds the tokens to `cache`.

        `scale` is that cache's, in the "fp8" format.
        """
        self._check_hidden(hidden)
        self.step._enter("projection")
        if self._has_query_lora:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)))
        else:
            q = self.q_proj(hidden)
        attended = self.step._attend(
            q.unflatten(1, self._query_shape),
            self.kv_a_proj_with_mqa(hidden),
            cache,
            scale,
            self.kv_b_proj.weight,
            self.kv_a_layernorm.weight,
            self._inverse_frequencies,
            self._norm_epsilon,
            self._rotary_scale,
            self._rotary_style,
        )
        self.step._enter("projection")
        bias = self.o_proj.bias if self.rank == 0 else None  # The sum must hold it once.
        out = nn.functional.linear(attended.flatten(1), self.o_proj.weight, bias)
        if self.group is not None:
            dist.all_reduce(out, group=self.group)
        self.step._enter(None)
        return out

    def _check_hidden(self, hidden: torch.Tensor) -> None:
        weight = self.o_proj.weight
        found = hidden.dtype, hidden.device, hidden.shape[1:]
        if found != (weight.dtype, weight.device, (self._hidden_size,)):
            raise Error(
                f"hidden is {hidden.dtype} {list(hidden.shape)} on {hidden.device}; "
                f"it must be {weight.dtype} [T, {self._hidden_size}] on {weight.device}"
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # PyTorch passes a copy of the caller's dict, and hands it on to the submodules.
        own = dict(self.named_parameters())
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name = key.removeprefix(prefix)
            if name == "rotary_emb.inv_freq":  # Older checkpoints store what the config implies.
                del state_dict[key]
            else:
                state_dict[key] = self._adapt_weight(name, state_dict[key], own.get(name))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _adapt_weight(
        self, name: str, weight: torch.Tensor, parameter: torch.Tensor | None
    ) -> torch.Tensor:
        """Takes this rank's heads. What would load into a wrong layer is refused, strict or not."""
        if weight.dtype not in _WEIGHT_DTYPES or "weight_scale" in name:
            raise Error(f"{name} belongs to a quantised weight; dequantise the checkpoint first")
        if parameter is None:
            names = ", ".join(dict(self.named_parameters()))
            raise Error(f"{name} is a weight that this Layer does not implement; it has {names}")
        axis = _HEAD_AXES.get(name)
        if axis is not None and self.ranks > 1 and weight.dim() == 2:
            share = parameter.shape[axis]
            if weight.shape[axis] == share * self.ranks:
                # A view would keep the other ranks' heads in memory.
                weight = weight.narrow(axis, share * self.rank, share).clone()
        attention = self.step.attention
        return weight.detach().to(attention.device, attention.config.dtype).contiguous()


def _find_rank(
    all_heads: int, heads: int, rank: int | None, group: "dist.ProcessGroup | None"
) -> tuple[int, int]:
    ranks, remainder = divmod(all_heads, heads)
    if remainder:
        raise Error(f"the step has {heads} heads, which does not divide the model's {all_heads}")
    if group is not None:
        if group.size() != ranks:
            raise Error(
                f"group has {group.size()} ranks; {heads} of {all_heads} heads each need {ranks}"
            )
        if rank not in (None, group.rank()):
            raise Error(f"rank is {rank}, but this process is rank {group.rank()} of group")
        return ranks, group.rank()
    if rank is not None and rank not in range(ranks):
        raise Error(f"rank is {rank!r}; it must be from 0 to {ranks - 1}")
    return ranks, rank or 0
