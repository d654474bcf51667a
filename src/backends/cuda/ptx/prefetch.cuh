#pragma once

#include "backends/cuda/ptx/tma.cuh"

namespace latentia::detail::gpu {

// Brings 16-byte aligned memory into L2, on the GPUs where a kernel can start early. This is safe
// before wait_for_previous_kernel(), since that kernel's writes go to L2 as well.
__device__ inline void prefetch_early(const void* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  prefetch_bytes(source, bytes);
#endif
}

}  // namespace latentia::detail::gpu
