#pragma once

#include "backends/cuda/ptx/tma.cuh"
#include "backends/hopper/mma/wgmma.cuh"

namespace latentia::detail::hopper {

// Where a box of keys goes: to this block, or to the same place in both blocks of the cluster.
struct BoxTarget {
  static constexpr std::uint16_t kBothBlocks = 0b11;

  std::uint32_t address;
  Barrier& filled;
  CachePolicy policy;
  bool is_shared;

  __device__ void load(const CUtensorMap& map, int offset, int page) const {
    if (is_shared) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster.L2::cache_hint [%0], [%1, {0, %2, 0, %3}], [%4], %5, %6;" ::"r"(
              address),
          "l"(&map), "r"(offset), "r"(page), "r"(filled.address()), "h"(kBothBlocks),
          "l"(policy.bits)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".L2::cache_hint [%0], [%1, {0, %2, 0, %3}], [%4], %5;" ::"r"(address),
          "l"(&map), "r"(offset), "r"(page), "r"(filled.address()), "l"(policy.bits)
          : "memory");
    }
  }

  __device__ void load(const std::byte* source, int bytes) const {
    if (is_shared) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster.L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(address),
          "l"(source), "r"(bytes), "r"(filled.address()), "h"(kBothBlocks), "l"(policy.bits)
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(address),
          "l"(source), "r"(bytes), "r"(filled.address()), "l"(policy.bits)
          : "memory");
    }
  }
};

}  // namespace latentia::detail::hopper
