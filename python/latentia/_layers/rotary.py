"""The rotary embedding, for the cases that the fused cache write does not cover."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentia._core import Error
from latentia._layers.model import Model
from latentia._layers.step import Step


class Rotation(NamedTuple):
    """Each token's cosines and sines, [T, rope_dim / 2], with any scale already in them."""

    cos: Tensor
    sin: Tensor

    def apply(self, values: Tensor, style: str) -> None:
        """Rotates [T, H, rope_dim] in place. The products are float32, and are rounded once."""
        if style == "none":
            return
        axis, shape = (-1, (-1, 2)) if style == "interleaved" else (-2, (2, -1))
        pairs = values.unflatten(-1, shape)
        cos, sin = self.cos.float()[:, None], self.sin.float()[:, None]
        signed_sin = torch.stack([-sin, sin], axis)
        pairs.copy_(torch.addcmul(pairs * cos.unsqueeze(axis), pairs.flip(axis), signed_sin))


class Frequencies(NamedTuple):
    """A rotation that follows from the position alone."""

    inverse: Tensor
    scale: float

    def at(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self.inverse
        return Rotation(angles.cos() * self.scale, angles.sin() * self.scale)


def frequencies_vary(model: Model) -> bool:
    """Whether the frequencies depend on the request's length."""
    return bool(model.long_inverse_frequencies) or model.rope_type == "dynamic"


class Rotary:
    """A model's frequencies. They are not buffers, which `Module.to(dtype)` would round."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._inverse, self._long_inverse = (
            torch.tensor(values, dtype=torch.float32, device=device)
            for values in (model.inverse_frequencies, model.long_inverse_frequencies)
        )

    def for_step(self, step: Step, given: tuple[Tensor, Tensor] | None) -> Frequencies | Rotation:
        model = self._model
        if given is not None:
            return self._checked(given, step)
        fixed = Frequencies(self._inverse, model.rotary_scale)
        if model.rotary_style == "none" or step.attention.config.rope_dim == 0:
            return fixed
        if model.learned_rotary:
            raise Error(f"{model.name} learns its rotary frequencies; pass rotation=(cos, sin)")
        if not frequencies_vary(model):
            return fixed
        positions = step._planned().positions
        return Frequencies(self._for_lengths(step), model.rotary_scale).at(positions)

    def _for_lengths(self, step: Step) -> Tensor:
        """Each token's frequencies, as transformers has them when its request runs alone."""
        model, plan = self._model, step._planned()
        requests, _ = step._places(plan.requests, len(plan.positions))
        owners, ends = requests.long(), plan.positions + 1
        lengths = ends.new_zeros(max(plan.batch, 1)).scatter_reduce_(0, owners, ends, "amax")
        stretch = lengths[owners, None] / model.original_context
        if model.long_inverse_frequencies:
            return torch.where(stretch > 1, self._long_inverse, self._inverse)
        pairs = len(self._inverse)
        exponents = torch.arange(pairs, device=ends.device) / max(pairs - 1, 1)
        return self._inverse / (1 + model.rope_factor * (stretch - 1).clamp(min=0)) ** exponents

    def _checked(self, given: tuple[Tensor, Tensor], step: Step) -> Rotation:
        shape, device = (
            (len(step._planned().positions), self._model.rope_dim // 2),
            step.attention.device,
        )
        if not (
            isinstance(given, tuple | list)
            and len(given) == 2
            and all(isinstance(part, Tensor) for part in given)
            and all((part.shape, part.device) == (shape, device) for part in given)
        ):
            raise Error(f"rotation must be cosines and sines, each {list(shape)} on {device}")
        return Rotation(*given)
