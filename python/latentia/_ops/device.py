import warnings

import torch

from latentia._core import CHIP_MEMORY, Error, has_gpu_kernels

DeviceLike = torch.device | str | int


def resolve_device(device: DeviceLike) -> torch.device:
    """The CPU, or a CUDA device with its index."""
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise Error(f"device is {device!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    if parsed.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Error(f"device is {device!r}, but PyTorch finds no CUDA device here; use 'cpu'")
    index = torch.cuda.current_device() if parsed.index is None else parsed.index
    if index >= torch.cuda.device_count():
        raise Error(f"device is {device!r}; the last one is cuda:{torch.cuda.device_count() - 1}")
    return torch.device("cuda", index)


def resolve_target(device: DeviceLike) -> torch.device | str:
    """For calls that run nothing: a device, or a name such as "h100" for a GPU that is not here."""
    if not (isinstance(device, str) and device in CHIP_MEMORY):
        return resolve_device(device)
    if not has_gpu_kernels():
        warnings.warn(
            f"this build has no GPU kernels, so the plan for {device} leaves out them and their "
            "workspace; install Latentia again with nvcc on PATH",
            stacklevel=1,
        )
    return device
