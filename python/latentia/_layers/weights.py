"""Weights as matrices: from a checkpoint's FP8 blocks, or from whatever a module computes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from latentia._core import Error

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# A module that rounds its inputs to FP8 is off by 0.03, and still counts as linear.
_LINEARITY_TOLERANCE = 0.1


def dequantise(
    name: str, weight: Tensor, scales: Tensor, block: tuple[int, int] | None, dtype: torch.dtype
) -> Tensor:
    """An e4m3 matrix times a scale for each block, or one for all. Edge blocks may be partial."""
    if weight.dtype != torch.float8_e4m3fn or weight.dim() != 2:
        raise Error(f"{name} is quantised to {weight.dtype}; only float8_e4m3fn matrices are read")
    rows, columns = weight.shape
    height, width = (rows, columns) if block is None or scales.numel() == 1 else block
    grid = -(-rows // height), -(-columns // width)
    if scales.shape != grid and scales.numel() * grid[0] * grid[1] != 1:
        raise Error(
            f"{name} has {list(scales.shape)} scales; its {height} x {width} blocks "
            f"need {list(grid)}. The config's weight_block_size sets the blocks"
        )
    # A byte is the exponent of a power of two.
    factors = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    values = weight.to(dtype)
    if rows % height or columns % width:
        values = nn.functional.pad(values, (0, -columns % width, 0, -rows % height))
    blocks = values.reshape(grid[0], height, grid[1], width)
    blocks *= factors.to(weight.device).reshape(grid[0], 1, grid[1], 1)
    return blocks.reshape(values.shape)[:rows, :columns]


def is_unaltered(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward` and nothing else that counts."""
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    own = module.__dict__
    # Unless it offloads weights, accelerate's wrapper only moves the inputs to their device.
    return "forward" not in own or not getattr(own.get("_hf_hook"), "offload", True)


def is_plain_linear(module: Any) -> bool:
    return (
        type(module) is nn.Linear
        and is_unaltered(module)
        and type(module.weight) is nn.Parameter
        and module.weight.dtype in FLOAT_DTYPES
    )


def has_global_hooks() -> bool:
    """Whether calling any module runs a hook."""
    return bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def matrix_of(name: str, module: Any, width: int, like: Tensor) -> Tensor:
    """The matrix that `module` multiplies rows of `width` by, where it takes tensors like `like`.

    A wrapped module is applied to the identity on every call. No copy is kept, because nothing
    tells when an adapter is switched or updated.
    """
    if is_plain_linear(module) and module.bias is None:
        weight: Tensor = module.weight
        return weight
    place: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
    probe = torch.linspace(-1, 2, width, **place)[None]
    outputs = module(torch.cat([torch.eye(width, **place), probe]))
    if not torch.compiler.is_compiling() and not (
        like.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        found, expected = outputs[-1:].float(), probe.float() @ outputs[:-1].float()
        if (found - expected).norm() > _LINEARITY_TOLERANCE * found.norm():
            raise Error(f"{name} has a bias or is not linear, so attention cannot absorb it")
    transposed: Tensor = outputs[:-1].mT
    return transposed
