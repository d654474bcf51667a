// Loading and launching kernels, with CUDA's failures turned into Error.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <string>

#include "latentia/error.hpp"
#include "latentia/tensor.hpp"

namespace latentia::detail::gpu {

inline void require(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the caller's next, unrelated check would fail too.
  throw Error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

// CUDA loads a kernel at its first use, which may allocate and synchronise. This is that use.
template <class Params>
void load_kernel(void (*kernel)(Params), std::size_t shared_bytes = 0) {
  require(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_bytes)),
          "load a kernel");
}

struct LaunchShape {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
  int cluster_blocks = 1;
  // Lets the kernel start before the previous one ends (sm_90 and later). It must then call
  // wait_for_previous_kernel() before it touches global memory.
  bool start_early = false;
};

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params, Stream stream) {
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{.gridDim = shape.blocks,
                            .blockDim = shape.threads,
                            .dynamicSmemBytes = shape.shared_bytes,
                            .stream = static_cast<cudaStream_t>(stream),
                            .attrs = attributes,
                            .numAttrs = 0};
  if (shape.start_early) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  }
  require(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
}

}  // namespace latentia::detail::gpu
