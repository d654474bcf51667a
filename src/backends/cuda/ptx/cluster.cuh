// Reaching the shared memory of the other blocks of a cluster. A plain launch has clusters of one.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/barrier.cuh"

namespace latentia::detail::gpu {

__device__ inline int cluster_rank() { return static_cast<int>(__clusterRelativeBlockRank()); }

// Where block `rank` keeps what this block keeps at `address`.
__device__ inline std::uint32_t address_in_block(std::uint32_t address, int rank) {
  std::uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ inline void arrive_in_block(Barrier& barrier, int rank, int arrivals = 1) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(
                   address_in_block(barrier.address(), rank)),
               "r"(arrivals)
               : "memory");
}

// Stores a word in block `rank`, whose `barrier` counts the four bytes.
__device__ inline void send_to_block(int& destination, int value, Barrier& barrier, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   address_in_block(shared_address(&destination), rank)),
               "r"(value), "r"(address_in_block(barrier.address(), rank))
               : "memory");
}

// Makes this thread's Barrier::init() calls visible to whoever passes the next sync_cluster().
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Waits for every thread of the cluster. It does not order ordinary stores.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

}  // namespace latentia::detail::gpu
