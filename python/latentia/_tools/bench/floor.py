"""The yardstick: how long this device needs only to read a case's bytes or to do its arithmetic."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from latentia import _core
from latentia._tools.bench.inputs import WORKING_SET_BYTES, RandomPool
from latentia._tools.bench.results import Rates
from latentia._tools.bench.timing import time_calls
from latentia._tools.bench.workloads.base import Workload
from latentia._tools.bench.workloads.decode import DecodeWorkload

_REPEATS = 3
_FP8_SPEEDUP = 2  # The tensor cores' nominal rate in FP8 over that in bfloat16.


def _read_time(vectors: Iterable[Tensor], device: torch.device) -> float:
    if device.type == "cuda":
        calls = [partial(_core.read_on_gpu, vector) for vector in vectors]
        return time_calls(calls, device, _REPEATS)
    return time_calls([vector.view(torch.int32).max for vector in vectors], device, _REPEATS)


def _product_rate(pool: RandomPool, size: int, dtype: torch.dtype) -> float:
    (operands,) = pool.take(2, [(size, size)], torch.bfloat16)
    left, right = operands.to(dtype)
    call = partial(torch.mm, left, right.T, out=torch.empty_like(left))
    return 2 * size**3 / time_calls([call], pool.device, _REPEATS) / 1e6


def measure_rates(pool: RandomPool) -> Rates:
    on_gpu = pool.device.type == "cuda"
    read_bytes = 2**30 if on_gpu else WORKING_SET_BYTES
    (vectors,) = pool.take(2 if on_gpu else 1, [(read_bytes // 2,)], torch.bfloat16)
    gb_per_s = read_bytes / _read_time(vectors, pool.device) / 1e3
    if on_gpu:
        return Rates(gb_per_s, _product_rate(pool, 8192, torch.bfloat16))
    dtypes = (torch.bfloat16, torch.float32)
    return Rates(gb_per_s, max(_product_rate(pool, 1536, dtype) for dtype in dtypes))


def floor_microseconds(workload: Workload, rates: Rates) -> float:
    case, tflops = workload.case, rates.tflops
    is_fp8 = case.fp8_products or (case.operation == "indexer" and case.cache == "fp8")
    if is_fp8 and workload.device.type == "cuda":
        tflops *= _FP8_SPEEDUP
    times = [workload.bytes_moved / rates.read_gb_per_s / 1e3, workload.flops / tflops / 1e6]
    if isinstance(workload, DecodeWorkload):
        caches = workload.cache.flatten(1).view(torch.uint8)[:, : workload.cache_bytes // 16 * 16]
        times.append(_read_time(caches, workload.device))
    return max(times)
