// The compiled decode kernels. Each family has a file of its own, so that they build side by side.
#pragma once

#include "backends/hopper/decode/paged_loader.cuh"

namespace latentia::detail::hopper {

struct KernelCode {
  void (*function)(PagedDecodeParams);
  int threads;
  std::size_t shared_bytes;

  template <class Kernel>
  static KernelCode of(void (*function)(PagedDecodeParams)) {
    constexpr std::size_t kMostSharedBytes = 227 * 1024;
    static_assert(sizeof(typename Kernel::Shared) <= kMostSharedBytes);
    return {function, Kernel::kThreads, sizeof(typename Kernel::Shared)};
  }
};

// `rows` are those of one block.
KernelCode swapped_code(const Config& config, int rows);
KernelCode fp8_code(const Config& config, int rows);
KernelCode wide_code(const Config& config);

}  // namespace latentia::detail::hopper
