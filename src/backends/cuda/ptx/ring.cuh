// A ring of buffers in shared memory between a producer warpgroup and its consumers.
#pragma once

#include "backends/cuda/ptx/barrier.cuh"

namespace latentia::detail::gpu {

// A position in a ring of buffers that a producer fills and consumers empty.
template <int kSlots>
struct RingCursor {
  int slot = 0;
  std::uint32_t parity = 0;

  __device__ static RingCursor after(unsigned steps) {
    return {static_cast<int>(steps % kSlots), steps / kSlots % 2};
  }

  __device__ void advance() {
    if (++slot < kSlots) return;
    slot = 0;
    parity ^= 1;
  }
};

template <int kSlots>
struct RingBarriers {
  Barrier filled[kSlots];
  Barrier emptied[kSlots];

  // Each warp that fills or empties a slot arrives once.
  __device__ void init(int emptying_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(kWarpgroupWarps);
      emptied[slot].init(emptying_warps);
    }
  }

  __device__ void wait_until_empty(RingCursor<kSlots> at) { emptied[at.slot].wait(at.parity ^ 1); }

  __device__ void wait_until_full(RingCursor<kSlots> at) { filled[at.slot].wait(at.parity); }

  // Waits for the next slot to fill, and moves past it.
  __device__ int claim(RingCursor<kSlots>& at) {
    const int slot = at.slot;
    wait_until_empty(at);
    at.advance();
    return slot;
  }

  // For a whole warp.
  __device__ void release(int slot) {
    __syncwarp();
    if (elect_one()) emptied[slot].arrive();
  }
};

}  // namespace latentia::detail::gpu
