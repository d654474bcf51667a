"""A transformers attention module that runs as a `Layer`, and the steps that such modules share."""

import dataclasses
import inspect
import threading
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from latentia._core import Error
from latentia._layers import parts
from latentia._layers.layer import Layer
from latentia._layers.model import Model
from latentia._layers.rotary import Frequencies, Rotation
from latentia._layers.step import Step
from latentia._layers.weights import dequantise, is_unaltered
from latentia._ops.attention import Attention
from latentia._ops.config import Config
from latentia._ops.indexer import Indexer
from latentia.integrations._paged_cache import PagedLayer
from latentia.integrations._patched_call import Call, Part, Placed


@dataclass
class _SharedStep:
    step: Step
    part: "weakref.ref[Part] | None" = None
    stream: torch.cuda.Stream | None = None

    def follow_other_streams(self) -> None:
        """Another thread's stream may still be using the workspace."""
        if self.step.attention.device.type == "cuda":
            current = torch.cuda.current_stream(self.step.attention.device)
            if self.stream is not None and self.stream != current:
                current.wait_stream(self.stream)
            self.stream = current

    def plan(self, part: Part, placed: Placed) -> None:
        if self.part is None or self.part() is not part:
            self.part = None
            positions = placed.positions[part.tokens]
            self.step.plan(part.q_lens, part.kv_lens, placed.table, positions=positions)
            self.part = weakref.ref(part)


class Steps:
    """A patched model's steps: one for each device, dtype and layer shape that calls have used.

    Hold `lock` while using one. A copy of this starts without any.
    """

    def __init__(self, model: Model, backend: str, limits: dict[str, Any]) -> None:
        self.model, self.backend, self.limits = model, backend, limits
        self.config = model.config(**limits)
        self.lock = threading.RLock()
        self._steps: dict[tuple[Any, ...], _SharedStep] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.backend, self.limits)

    def check(self, batch: int, longest: int) -> None:
        """The limits that the caller set hold. The others grow with need."""
        if batch > self.limits.get("max_batch", batch):
            raise Error(f"the batch has {batch} sequences; max_batch is {self.config.max_batch}")
        if longest > self.limits.get("max_context", longest):
            raise Error(
                f"a sequence has {longest} tokens; max_context is {self.config.max_context}"
            )

    def find(
        self, module: Any, device: torch.device, dtype: torch.dtype, batch: int, longest: int
    ) -> _SharedStep:
        key = device, dtype, module.scaling, module.layer_idx in self.model.layers_without_rope
        shared = self._steps.get(key)
        old = shared.step.attention.config if shared else self.config
        if shared and batch <= old.max_batch and longest <= old.max_context:
            return shared
        if shared:
            shared.follow_other_streams()
        config = dataclasses.replace(
            self.model.config(layer=module.layer_idx, **self.limits),
            dtype=dtype,
            softmax_scale=module.scaling,
            max_batch=old.max_batch if batch <= old.max_batch else 2 * batch,
            max_context=old.max_context if longest <= old.max_context else 2 * longest,
        )
        shared = self._steps[key] = _SharedStep(self._new_step(config, device))
        shared.follow_other_streams()
        return shared

    def _new_step(self, config: Config, device: torch.device) -> Step:
        indexer = None
        if self.model.indexer_layers:
            # A kernel's name, such as portable_decode_32, says nothing about the indexer.
            backend = "auto" if "_" in self.backend else self.backend
            indexer = Indexer(self.model.indexer_config(config), device, backend=backend)
        return Step(
            Attention(config, device, backend=self.backend), indexer=indexer, shared_prefixes=False
        )


class _NoGradient(torch.autograd.Function):
    """Without this, a backward pass would skip attention in silence."""

    @staticmethod
    def forward(context: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise Error("a patched model has no backward pass; Latentia is for inference")


class PatchedAttention(Layer):
    """`adopt` makes one out of a model's own module, so its submodules and hooks stay in force."""

    layer_idx: int
    attention_dropout: float
    _steps: Steps
    _original_type: type[nn.Module]
    _more_results: tuple[None, ...]

    # Quantised and adapted modules load their own weights.
    _load_from_state_dict = nn.Module._load_from_state_dict

    @classmethod
    def adopt(cls, module: Any, steps: Steps) -> None:
        original = module._original_type = type(module)
        # Models whose layers reuse picks pass them on as a third result.
        passes_picks = "prev_topk_indices" in inspect.signature(original.forward).parameters
        module._more_results = (None,) * (1 + passes_picks)
        module._steps, module._model, module._index = steps, steps.model, module.layer_idx
        module.group, module.rank, module.ranks = None, 0, 1
        module.__class__ = cls
        if "_old_forward" in vars(module):  # accelerate's wrapper for a device_map calls this.
            module._old_forward = cls.forward.__get__(module)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "step"}

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, *args: Any, latentia_call: Call | None = None, **kwargs: Any
    ) -> Any:
        if latentia_call is None:
            # Continuous batching brings its own paged cache, which only transformers' code reads.
            original = object.__new__(self._original_type)
            original.__dict__ = self.__dict__
            return self._original_type.forward(original, hidden_states, *args, **kwargs)
        if self.training and self.attention_dropout:
            raise Error("attention_dropout is not supported; call model.eval()")
        if self.has_indexer or self._model.learned_query_scaling:
            check_containers(self, self._original_type)
        with torch.no_grad(), self._steps.lock:
            out = self._attend(latentia_call, hidden_states, kwargs.get("position_embeddings"))
        if torch.is_grad_enabled():
            inputs = [each for each in (hidden_states, *self.parameters()) if each.requires_grad]
            if inputs:
                out = _NoGradient.apply(out, *inputs)  # type: ignore[no-untyped-call]
        return out, *self._more_results

    def _attend(self, call: Call, padded: Tensor, embeddings: Any) -> Tensor:
        device, dtype = padded.device, padded.dtype
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        shared = self._steps.find(self, device, dtype, len(call.mask), call.longest)
        shared.follow_other_streams()
        self.step = step = shared.step
        paged, cache = self._extend_caches(call)
        indexer_cache = paged.indexer_pages.flatten(0, 1) if self.has_indexer else None
        placed = call.on(device)
        hidden = placed.select(padded.flatten(0, 1))
        rotary = placed.frequencies or self._read_rotation(embeddings, padded, placed)

        outs = []
        for part in call.parts:
            shared.plan(part, placed)
            if part.picks is not None and not self.has_indexer:
                step.picks = part.picks.to(device)
            own = rotary
            if isinstance(rotary, Rotation):
                own = Rotation(rotary.cos[part.tokens], rotary.sin[part.tokens])
            state = paged.indexer_state
            outs.append(self._run(hidden[part.tokens], cache, None, own, indexer_cache, state))
            if self._model.indexer_layers < self._model.layers:
                part.picks = step.picks
        return placed.padded(outs, padded)

    def _extend_caches(self, call: Call) -> tuple[PagedLayer, Tensor]:
        """This layer's own entry, and the latent cache that it attends to."""
        index, source = self._index, parts.cache_source(self._model, self._index)
        paged = call.caches.get(index) or PagedLayer()
        if index in self._model.cache_sources:
            call.caches[index] = paged  # Later layers read it, even in a call without a cache.
        paged.extend(self, call.mask, call.pages_each, owns_latents=source == index)
        if source == index:
            return paged, paged.pages.flatten(0, 1)
        return paged, call.caches[source].pages.flatten(0, 1).to(self.step.attention.device)

    def _read_rotation(
        self, embeddings: Any, padded: Tensor, placed: Placed
    ) -> Frequencies | Rotation:
        """The rotary module's output is complex, or is cosines and sines with each half alike."""
        if self._model.rotary_style == "none":
            return Frequencies(padded.new_empty(0, dtype=torch.float32), 1.0)
        tables = (embeddings.real, embeddings.imag) if torch.is_tensor(embeddings) else embeddings
        shape = *padded.shape[:2], self._model.rope_dim // 2
        cos, sin = (table[..., : shape[2]].to(padded.device).expand(shape) for table in tables)
        return Rotation(placed.select(cos.flatten(0, 1)), placed.select(sin.flatten(0, 1)))

    def _plain_norm_epsilon(self, norm: Any) -> float | None:
        own = type(norm).__module__ == self._original_type.__module__
        plain = own and type(norm).__name__.endswith("RMSNorm") and is_unaltered(norm)
        return norm.variance_epsilon if plain else None

    def _up_weight(self, hidden: Tensor) -> Tensor:
        module = self.kv_b_proj
        if (
            type(module).__name__ == "FP8Linear"
            and module.weight.dtype == torch.float8_e4m3fn
            and module.bias is None
            and is_unaltered(module)
        ):
            dtype, scales = self.step.attention.config.dtype, module.weight_scale_inv
            return dequantise("kv_b_proj", module.weight, scales, module.block_size, dtype)
        return super()._up_weight(hidden)


def check_containers(attention: nn.Module, own_type: type) -> None:
    """Only the weights and submodules of these are used, so their own code must be the model's."""
    indexer = getattr(attention, "indexer", None)
    for name, container in (
        ("indexer", indexer),
        ("softmax_scaling", getattr(attention, "softmax_scaling", None)),
        ("indexer.softmax_scaling", getattr(indexer, "softmax_scaling", None)),
    ):
        if container is not None and not (
            type(container).__module__ == own_type.__module__ and is_unaltered(container)
        ):
            raise Error(
                f"{name} is replaced, hooked or offloaded, but a patched model never calls it"
            )
