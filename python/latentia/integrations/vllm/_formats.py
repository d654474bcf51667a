"""vLLM's cache types as Latentia's formats."""

import torch

from latentia._core import Error

CACHE_FORMATS = {
    "auto": "native",
    "bfloat16": "native",
    "float16": "native",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_ds_mla": "fp8_block",
}


def cache_format(kv_cache_dtype: str, dtype: torch.dtype) -> str:
    """The format in which vLLM's kernels write the cache of a model of `dtype`."""
    if kv_cache_dtype not in CACHE_FORMATS:
        raise Error(f"kv_cache_dtype is {kv_cache_dtype}; it must be one of {list(CACHE_FORMATS)}")
    # vLLM copies the rotary part of an fp8_ds_mla row in the model's dtype, unconverted.
    stored = "bfloat16" if kv_cache_dtype == "fp8_ds_mla" else kv_cache_dtype
    if stored in ("bfloat16", "float16") and getattr(torch, stored) != dtype:
        raise Error(
            f"kv_cache_dtype {kv_cache_dtype} needs a {stored} model, and this one is {dtype}; "
            f"use dtype {stored}, or kv_cache_dtype auto or fp8"
        )
    return CACHE_FORMATS[kv_cache_dtype]


def v4_cache_format(kv_cache_dtype: str, dtype: torch.dtype) -> str:
    """As in vLLM's own layer, "auto" and "fp8" mean DeepSeek-V4's FP8 rows in a bfloat16 model."""
    if kv_cache_dtype == "auto":
        return "fp8_v4" if dtype == torch.bfloat16 else "native"
    if CACHE_FORMATS.get(kv_cache_dtype, "native") != "native":
        return "fp8_v4"
    return cache_format(kv_cache_dtype, dtype)
