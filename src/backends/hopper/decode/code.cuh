// The compiled decode kernels. Each family and key source has a file of its own in code/, so that
// they build side by side.
#pragma once

#include "backends/hopper/decode/listed_loader.cuh"
#include "backends/hopper/decode/paged_loader.cuh"

namespace latentia::detail::hopper {

using ListedParams = ListedDecodeParams<false>;
using UnitedParams = ListedDecodeParams<true>;

constexpr int kMostBlockRows = 64;
constexpr int kMostSwappedRows = 32;  // Of a 16-bit cache; more would saturate shared memory.

template <class Params>
struct KernelCode {
  void (*function)(Params);
  int threads;
  std::size_t shared_bytes;

  template <class Kernel>
  static KernelCode of(void (*function)(Params)) {
    constexpr std::size_t kMostSharedBytes = 227 * 1024;
    static_assert(sizeof(typename Kernel::Shared) <= kMostSharedBytes);
    return {function, Kernel::kThreads, sizeof(typename Kernel::Shared)};
  }
};

// `rows` are those of one block.
template <class Params>
KernelCode<Params> swapped_code(const Config& config, int rows);
template <class Params>
KernelCode<Params> fp8_code(const Config& config, int rows);
template <class Params>
KernelCode<Params> wide_code(const Config& config);
KernelCode<ListedParams> fp8_v4_code(int rows);
KernelCode<PagedDecodeParams> rounded_code(const Config& config);

}  // namespace latentia::detail::hopper
