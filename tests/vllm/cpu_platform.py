"""A vLLM platform plug-in that lets its CUDA wheel serve an MLA model on the CPU.

The engine, model runner, metadata builders and layers are vLLM's own, and its Triton kernels run
in Triton's interpreter. Its three CUDA kernels that copy cache rows are written in PyTorch here.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum


def select():
    return None if torch.cuda.is_available() else f"{__name__}.MlaCpuPlatform"


class MlaCpuPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT  # As CPU, layers would call kernels that only the CPU wheel has.

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(8, 0)  # Without one, vLLM ignores mla_prefill_backend.

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=cls.get_device_capability(), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # CpuPlatform would also switch chunked prefill off.
        vllm_config.parallel_config.worker_cls = "cpu_worker.Worker"
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_device_communicator_cls(cls):
        return super(CpuPlatform, cls).get_device_communicator_cls()

    @classmethod
    def import_kernels(cls):
        for name, kernel in KERNELS.items():
            namespace, name = name.split("::")
            setattr(getattr(torch.ops, namespace), name, kernel)
        Unpinned().__enter__()


class Unpinned(torch.overrides.TorchFunctionMode):
    """Only a GPU's driver can pin memory."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def store(latent, rope, cache, slots, cache_dtype, scale, skip_scale=False):
    rows = torch.cat([latent, rope], 1)[: len(slots)][slots >= 0]
    if cache_dtype == "fp8":
        rows = (
            (rows if skip_scale else rows / scale)
            .clamp(-448, 448)
            .to(torch.float8_e4m3fn)
            .view(torch.uint8)
        )
    cache.flatten(0, 1)[slots[slots >= 0]] = rows


def gather(cache, out, block_table, kv_indptr, batch, starts):
    for pages, start, begin, end in zip(
        block_table, starts, kv_indptr, kv_indptr[1:], strict=False
    ):
        out[begin:end] = cache[pages].flatten(0, 1)[start : start + end - begin]


def gather_scaled(cache, out, block_table, kv_indptr, owners, tokens, cache_dtype, scale, starts):
    if cache_dtype == "fp8":
        cache = cache.view(torch.float8_e4m3fn).float() * scale
    gather(cache, out, block_table, kv_indptr, len(starts), starts)


KERNELS = {
    "_C::init_cpu_memory_env": lambda nodes: None,
    "_C_cache_ops::concat_and_cache_mla": store,
    "_C_cache_ops::cp_gather_cache": gather,
    "_C_cache_ops::gather_and_maybe_dequant_cache": gather_scaled,
}
