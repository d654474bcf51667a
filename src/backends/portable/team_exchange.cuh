// What the four warps of a decode team pass to each other through shared memory.
//
// An octet is eight rows, one for each quad of lanes. Warp w takes the softmax of octet w. Its
// inbox first receives the other warps' shares of that octet's scores, and then holds its weights.
#pragma once

#include "backends/portable/attend.cuh"
#include "backends/portable/decode_schedule.hpp"

namespace latentia::detail::gpu::portable {

constexpr int kOctetRows = kWarpThreads / kQuadLanes;
constexpr int kTeamThreads = kTeamWarps * kWarpThreads;

// The first row of this thread's team within a piece. It is read anew at each call, which saves a
// register in the loop over tiles.
__device__ inline int team_first_row() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(blockIdx.x * kBlockRows + thread / kTeamThreads * kTeamRows);
}

__device__ inline void sync_team() {
  sync_threads(1 + static_cast<int>(threadIdx.x / kTeamThreads), kTeamThreads);
}

template <int kKeys>
struct alignas(kPanelRowBytes) TeamExchange {
  static constexpr int kChunks = kKeys / kChunkColumns;

  union Inbox {
    // Warp w ^ d writes scores[d - 1].
    float2 scores[kTeamWarps - 1][kChunks][kWarpThreads];
    // Each chunk is a matrix for ldmatrix. Scaled blocks of columns need a version each.
    std::uint32_t weights[kTeamWarps][kChunks][kWarpThreads];
  };

  // A factor for each row, laid out so that a lane reads those of its four rows at once.
  struct alignas(sizeof(float4)) RowFactors {
    float factors[kOctetRows][kTeamWarps];

    __device__ void write(int octet, float factor) {
      if (quad_lane() == 0) factors[row_of_half(0)][octet] = factor;
    }

    __device__ void read(float (&own)[kTeamWarps]) const {
      const float4 all = *reinterpret_cast<const float4*>(factors[row_of_half(0)]);
      memcpy(own, &all, sizeof(all));
    }
  };

  Inbox inboxes[kTeamWarps];
  RowFactors decays;
  RowFactors normalisers;

  // What this lane gives load_weights() to read a version.
  [[nodiscard]] __device__ std::uint32_t weights_address(int version) const {
    const int lane = thread_lane();
    return shared_address(inboxes[lane / 8 % 2].weights[version][lane / 16] +
                          lane % 8 * kQuadLanes);
  }

  // The weights of 16 rows and 16 keys, as a left operand.
  __device__ static void load_weights(Fragment& fragment, std::uint32_t address, int square,
                                      int key) {
    constexpr int kMatrixBytes = sizeof(Inbox::weights[0][0]);
    load_matrices(fragment,
                  address + 2 * square * sizeof(Inbox) + key / kChunkColumns * kMatrixBytes);
  }
};

}  // namespace latentia::detail::gpu::portable
