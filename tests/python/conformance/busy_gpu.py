"""Holds half of a GPU's multiprocessors, and loads its memory, while a test runs."""

import contextlib
import ctypes
import functools
import time

import torch

# Each block sets its flag, then waits until the host sets flag 0 or three seconds pass.
HOLD = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry hold(.param .u64 flags) {
  .reg .u64 %flags, %own_flag, %start, %elapsed;
  .reg .u32 %block, %released;
  .reg .pred %waiting;
  ld.param.u64 %flags, [flags];
  mov.u32 %block, %ctaid.x;
  mad.wide.u32 %own_flag, %block, 4, %flags;
  st.volatile.u32 [%own_flag + 4], 1;
  mov.u64 %start, %globaltimer;
wait:
  nanosleep.u32 20000;
  ld.volatile.u32 %released, [%flags];
  mov.u64 %elapsed, %globaltimer;
  sub.u64 %elapsed, %elapsed, %start;
  setp.eq.u32 %waiting, %released, 0;
  setp.lt.and.u64 %waiting, %elapsed, 3000000000, %waiting;
  @%waiting bra wait;
  ret;
}
"""
MAX_DYNAMIC_SHARED_BYTES = 8  # Of CUfunction_attribute.


def call_driver(function, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    assert status == 0, f"{function} returned {status}"


@functools.cache
def load_hold_kernel(shared_bytes):
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    call_driver("cuModuleLoadData", ctypes.byref(module), HOLD)
    call_driver("cuModuleGetFunction", ctypes.byref(kernel), module, b"hold")
    call_driver("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return kernel


@contextlib.contextmanager
def half_the_gpu_held():
    """Fails unless the body's work ends while the multiprocessors are still held.

    The body must not allocate or load code, either of which would wait for the holder.
    """
    chip = torch.cuda.get_device_properties(torch.cuda.current_device())
    blocks = chip.multi_processor_count // 2
    # A block that takes all the shared memory has its multiprocessor to itself.
    shared_bytes = chip.shared_memory_per_multiprocessor - 1024
    source, target = torch.empty(2, 2**28, dtype=torch.uint8, device="cuda")
    target.copy_(source)
    kernel = load_hold_kernel(shared_bytes)
    flags = torch.zeros(1 + blocks, dtype=torch.int32, pin_memory=True)
    holder, copier = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()

    address = ctypes.c_void_p(flags.data_ptr())
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    shape = (blocks, 1, 1, 1, 1, 1, shared_bytes)
    stream = ctypes.c_void_p(holder.cuda_stream)
    call_driver("cuLaunchKernel", kernel, *shape, stream, parameters, None)
    try:
        while not flags[1:].all() and not holder.query():
            time.sleep(0.0005)
        with torch.cuda.stream(copier):
            for _ in range(100):
                target.copy_(source)
        yield
        torch.cuda.current_stream().synchronize()
        assert not holder.query(), "the work ended only when the multiprocessors were given back"
    finally:
        flags[0] = 1
        torch.cuda.synchronize()
