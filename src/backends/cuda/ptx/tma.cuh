// The bulk tensor copy engine: maps of 16-bit tensors, and copies between them and panels.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <string>

#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/launch.cuh"

namespace latentia::detail::gpu {

struct TensorAxis {
  std::int64_t size;
  std::int64_t stride;  // In elements.
  int box;              // How much of the axis one copy moves.
};

// Resolves the driver's encoder at run time, so that the library loads where there is no driver.
class TensorMapEncoder {
 public:
  TensorMapEncoder() {
    constexpr const char* kName = "cuTensorMapEncodeTiled";
    auto** function = reinterpret_cast<void**>(&encode_);
    // CUDA 12.5 brought the first call, and CUDA 13 removed the second.
#if CUDART_VERSION >= 12050
    constexpr int kFirstVersionWithTensorMaps = 12000;
    const cudaError_t status = cudaGetDriverEntryPointByVersion(
        kName, function, kFirstVersionWithTensorMaps, cudaEnableDefault);
#else
    const cudaError_t status = cudaGetDriverEntryPoint(kName, function, cudaEnableDefault);
#endif
    require(status, "find the tensor map encoder");
  }

  // Axes run from the dense one outwards, and none is empty. What lies outside the tensor reads as
  // zero.
  template <std::size_t kRank>
  CUtensorMap encode(void* data, const TensorAxis (&axes)[kRank],
                     CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) const {
    constexpr int kValueBytes = 2;
    constexpr int kAlignment = 16;
    std::array<cuuint64_t, kRank> sizes{};
    std::array<cuuint64_t, kRank> strides{};
    std::array<cuuint32_t, kRank> box{};
    std::array<cuuint32_t, kRank> steps{};
    for (std::size_t axis = 0; axis < kRank; ++axis) {
      sizes[axis] = axes[axis].size;
      // An axis of one element may carry any stride, but the encoder checks it all the same.
      strides[axis] = axes[axis].size == 1 ? kAlignment : axes[axis].stride * kValueBytes;
      box[axis] = axes[axis].box;
      steps[axis] = 1;
    }
    CUtensorMap map;
    const auto describe = [&] {
      return encode_(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, data, sizes.data(), &strides[1],
                     box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    CUresult status = describe();
    if (status == CUDA_ERROR_INVALID_CONTEXT) {
      // A thread has no context until the runtime first needs one in it.
      int device = 0;
      require(cudaGetDevice(&device), "find the current GPU");
      require(cudaSetDevice(device), "select a GPU");
      status = describe();
    }
    if (status != CUDA_SUCCESS) {
      throw Error("CUDA could not describe a tensor to the copy engine: driver error " +
                  std::to_string(status));
    }
    return map;
  }

 private:
  decltype(&cuTensorMapEncodeTiled) encode_ = nullptr;
};

// How long L2 should keep what a copy reads.
struct CachePolicy {
  std::uint64_t bits;

  __device__ static CachePolicy read_once() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy.bits));
    return policy;
  }

  __device__ static CachePolicy reused() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(policy.bits));
    return policy;
  }
};

__device__ inline void copy_async(std::uint32_t destination, const void* source, bool valid,
                                  CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                   destination),
               "l"(source), "r"(valid ? 16 : 0), "l"(policy.bits)
               : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Into L2.
__device__ inline void prefetch_bytes(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// Where a box of a four-axis map begins, from the dense axis outwards. Any may be negative.
struct BoxCorner {
  int column, row, middle, outer;
};

// Starts one box on its way; `barrier` counts its bytes.
__device__ inline void load_box(std::uint32_t destination, const CUtensorMap& map, BoxCorner corner,
                                Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(destination),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.middle), "r"(corner.outer),
      "r"(barrier.address())
      : "memory");
}

// The same, into each block of the cluster whose bit is set in `blocks`, and to its own barrier.
__device__ inline void multicast_box(std::uint32_t destination, const CUtensorMap& map,
                                     BoxCorner corner, Barrier& barrier, std::uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.middle), "r"(corner.outer),
      "r"(barrier.address()), "h"(blocks)
      : "memory");
}

}  // namespace latentia::detail::gpu
