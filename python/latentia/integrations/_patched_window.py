"""The patch's parts for DeepSeek-V4: its cache, its calls, its steps and its attention module."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from latentia._core import Error
from latentia._layers.model import Model
from latentia._layers.rotary import Frequencies
from latentia._layers.step import Step
from latentia._layers.weights import is_unaltered
from latentia._layers.window_layer import WindowLayer, make_window_parts
from latentia._layers.window_step import LayerCache, WindowStep, layer_kind
from latentia._ops.attention import Attention
from latentia._ops.config import Config
from latentia.integrations._paged_cache import (
    _MOST_TOKENS_TAKEN_BACK,
    PagedLayer,
    _grown,
    block_table,
)
from latentia.integrations._patched_attention import PatchedAttention, Steps
from latentia.integrations._patched_call import Call

_RINGS = ("window", "state", "indexer_state")
# The kernels read these modules' weights, and never call them.
_UNCALLED = (
    "q_b_norm",
    "kv_norm",
    "compressor",
    "compressor.kv_norm",
    "compressor.rotary_emb",
    "compressor.indexer",
    "compressor.indexer.kv_norm",
    "compressor.indexer.rotary_emb",
    "compressor.indexer.scorer",
)


class WindowCall(Call):
    """`positions` are the caller's, or None. `rotary` is the decoder's rotary module."""

    def __init__(
        self,
        caches: dict[int, PagedLayer],
        mask: Tensor,
        new: int,
        positions: Tensor | None,
        rotary: Any,
        steps: Steps,
    ) -> None:
        if not is_unaltered(rotary) or not hasattr(rotary, "compress_inv_freq"):
            raise Error(
                "rotary_emb is replaced or hooked, but a patched model reads its frequencies"
            )
        # transformers' window counts columns, so a gap would take the place of real tokens.
        if ((mask.int().diff(dim=1) > 0).sum(1) + mask[:, :1].sum(1) > 1).any():
            raise Error("attention_mask has padding between tokens; pad at the start instead")
        if positions is None:
            positions = (mask.cumsum(1)[:, mask.shape[1] - new :] - 1).clamp(min=0)
        config = steps.config
        super().__init__(caches, mask, positions, None, config.max_tokens, config.page_size)
        self.rotary = rotary
        step_tokens = min(new, config.max_tokens) + _MOST_TOKENS_TAKEN_BACK
        self.ring_pages = steps.model.window_pages(config.page_size, step_tokens)


class WindowedLayer(PagedLayer):  # type: ignore[no-untyped-call]
    """Each sequence's window and states are a ring of pages, as long as the latest call needs."""

    def reset(self) -> None:
        super().reset()
        self.tensors: dict[str, Tensor] = {}  # [pages of each sequence, B, rows, row]

    def hold(self, layer: WindowLayer, call: WindowCall) -> LayerCache:
        """Makes room for the call's tokens."""
        batch, page_size = len(call.mask), layer.step.attention.config.page_size
        if not self.get_seq_length():
            self.reset()
            empty = layer.new_cache(0, call.ring_pages * batch)._asdict()
            self.tensors = {
                name: tensor.unflatten(0, (len(tensor) // batch, batch))
                for name, tensor in empty.items()
                if tensor is not None
            }
        for name, tensor in self.tensors.items():
            if name in _RINGS:
                self.tensors[name] = self._resized(tensor, call.ring_pages, page_size)
            else:
                self.tensors[name] = _grown(
                    tensor,
                    lambda pages, name=name: getattr(layer.new_cache(pages, 0), name),  # type: ignore[misc]
                    batch,
                    call.pages_each,
                )
        self.mask, self.is_initialized = call.mask, True
        self._most_columns = max(self._most_columns, call.mask.shape[1])
        return LayerCache(**{name: tensor.flatten(0, 1) for name, tensor in self.tensors.items()})

    def _resized(self, ring: Tensor, pages: int, page_size: int) -> Tensor:
        """Each sequence's latest pages, in their columns of a ring of `pages`."""
        if len(ring) == pages:
            return ring
        last = (self.mask.sum(1).to(ring.device) - 1) // page_size
        columns = torch.arange(pages, device=ring.device)[:, None]
        sequences = torch.arange(ring.shape[1], device=ring.device)
        return ring[(last - (last - columns) % pages) % len(ring), sequences]

    def crop(self, tokens_to_remove: int) -> None:
        columns = self.mask[:, : tokens_to_remove or None].shape[1]
        if 0 < columns < self._most_columns - _MOST_TOKENS_TAKEN_BACK:
            raise Error(f"a window can be cropped by {_MOST_TOKENS_TAKEN_BACK} tokens at most")
        super().crop(tokens_to_remove)

    def batch_select_indices(self, indices: Tensor) -> None:
        indices = torch.as_tensor(indices)
        for name, tensor in self.tensors.items():
            self.tensors[name] = tensor[:, indices.to(tensor.device)].contiguous()
        super().batch_select_indices(indices)


class WindowSteps(Steps):
    def _new_step(self, config: Config, device: torch.device) -> Step:
        return WindowStep(self.model, Attention(config, device, backend=self.backend))


class PatchedWindowAttention(PatchedAttention, WindowLayer):  # type: ignore[misc]
    q_b_norm: Any

    def _attend(self, call: Call, padded: Tensor, embeddings: Any) -> Tensor:
        assert isinstance(call, WindowCall)
        _check_uncalled(self, self._original_type)
        device, dtype = padded.device, padded.dtype
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        shared = self._steps.find(self, device, dtype, len(call.mask), call.longest)
        shared.follow_other_streams()
        assert isinstance(shared.step, WindowStep)
        self.step = shared.step
        paged = call.caches.get(self._index) or WindowedLayer()
        assert isinstance(paged, WindowedLayer)
        cache, placed = paged.hold(self, call), call.on(device)
        kind = "main" if layer_kind(self._model, self._index) == "window" else "compress"
        frequencies = Frequencies(
            getattr(call.rotary, f"{kind}_inv_freq").to(device),
            getattr(call.rotary, f"{kind}_attention_scaling"),
        )

        hidden, outs = placed.select(padded.flatten(0, 1)), []
        for part in call.parts:
            if shared.part is None or shared.part() is not part:
                shared.part = None
                self.step.plan(
                    part.q_lens,
                    part.kv_lens,
                    placed.table,
                    window_table=block_table(len(call.mask), call.ring_pages, device),
                    positions=placed.positions[part.tokens],
                )
                shared.part = weakref.ref(part)
            outs.append(self._run_window(hidden[part.tokens], cache, None, frequencies))
        return placed.padded(outs, padded)

    def _query_epsilon(self) -> float:
        return self._epsilon(self.q_b_norm)

    def _epsilon(self, norm: Any) -> float:
        return float(norm.variance_epsilon)


def check_window_attention(module: Any, model: Model) -> None:
    """Refuses a module whose weights are not those of the layer that the config describes."""
    _check_uncalled(module, type(module))
    parts = make_window_parts(model, module.layer_idx, model.config(), torch.device("meta"))
    expected = nn.Module()
    for name, part in parts.items():
        setattr(expected, name, part)
    found, wanted = _owners_of_weights(module), _owners_of_weights(expected)
    for name in sorted(found ^ wanted):
        raise Error(
            f"layer {module.layer_idx}'s attention {'has' if name in found else 'lacks'} {name}, "
            f"unlike the layer that {model.name}'s config describes"
        )


def _owners_of_weights(module: nn.Module) -> set[str]:
    """A projection counts as one part, whatever its quantisation or adapter keeps inside it."""
    names = set()
    for name, _ in module.named_parameters():
        before, projection, _ = name.partition("_proj")
        names.add(before + projection)
    return names


def _check_uncalled(attention: nn.Module, own_type: type) -> None:
    for name in _UNCALLED:
        module: Any = attention
        for part in name.split("."):
            module = getattr(module, part, None)
        if module is not None and not (
            type(module).__module__ == own_type.__module__ and is_unaltered(module)
        ):
            raise Error(
                f"{name} is replaced, hooked or offloaded, but a patched model never calls it"
            )
