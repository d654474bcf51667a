import math

import torch

from latentia import _core
from latentia._core import Error
from latentia._ops.config import Config


def step_workspace_bytes(config: Config, chunk_tokens: int | None = None) -> int:
    """What a `Step` reserves, beside its `Attention`'s workspace. No context needs more."""
    return _layout(config, chunk_tokens).bytes


def _layout(config: Config, chunk_tokens: int | None) -> _core.StepWorkspace:
    if chunk_tokens is not None and not (type(chunk_tokens) is int and abs(chunk_tokens) < 2**31):
        raise Error(f"chunk_tokens is {chunk_tokens!r}; it must be a 32-bit integer or None")
    return _core.StepWorkspace(config, chunk_tokens)


def _check_workspace(workspace: torch.Tensor, size: int, device: torch.device) -> None:
    if not (
        isinstance(workspace, torch.Tensor)
        and workspace.dtype == torch.uint8
        and workspace.device == device
        and workspace.dim() == 1
        and workspace.is_contiguous()
        and workspace.data_ptr() % 16 == 0
    ):
        raise Error(f"workspace must be a dense, 16-byte aligned 1-D uint8 tensor on {device}")
    if len(workspace) < size:
        raise Error(f"workspace has {len(workspace)} bytes; this step needs {size}")


class StepBuffers:
    """Typed views of a step's workspace, as latentia/step.hpp lays it out."""

    # Buffers made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def __init__(
        self,
        config: Config,
        device: torch.device,
        chunk_tokens: int | None,
        workspace: torch.Tensor | None,
    ) -> None:
        layout = _layout(config, chunk_tokens)
        if workspace is None:
            workspace = torch.empty(layout.bytes, dtype=torch.uint8, device=device)
        _check_workspace(workspace, layout.bytes, device)
        self.workspace = workspace
        self.chunk_tokens = layout.chunk_tokens

        def view(offset: int, *shape: int, dtype: torch.dtype = config.dtype) -> torch.Tensor:
            end = offset + math.prod(shape) * dtype.itemsize
            return workspace[offset:end].view(dtype).view(shape)

        tokens, keys, heads = config.max_tokens, layout.chunk_tokens, config.heads
        self.positions = view(layout.positions, tokens, dtype=torch.int32)
        self.slots = view(layout.slots, tokens, dtype=torch.int64)
        self.query = view(layout.query, tokens, heads, config.nope_dim + config.rope_dim)
        self.output = view(layout.output, tokens, heads, config.value_dim)
        self.lse = view(layout.lse, tokens, heads, dtype=torch.float32)
        self.latent_query = view(layout.latent_query, tokens, heads, config.latent_dim)
        self.latent_output = view(layout.latent_output, tokens, heads, config.latent_dim)
        self.latent = view(layout.latent, keys, config.latent_dim)
        self.rope = view(layout.rope, keys, config.rope_dim)
        self.keys_values = view(layout.keys_values, keys, heads, config.nope_dim + config.value_dim)
        self.chunk_output = view(layout.chunk_output, tokens, heads, config.value_dim)
        self.chunk_lse = view(layout.chunk_lse, tokens, heads, dtype=torch.float32)
