// Joining two attention results over different keys.
//
// A row belongs to a power-of-two group of lanes in one warp, so a warp barrier between reading the
// two LSEs and writing the new one is all that merging in place needs.
#pragma once

#include "backends/cuda/ptx/strided.cuh"

namespace latentia::detail::gpu {

constexpr int kMergeThreads = 256;

struct MergeParams {
  Strided<const Chunk> out_a, out_b;
  Strided<const float> lse_a, lse_b;
  Strided<Chunk> out;
  Strided<float> lse;
  std::int64_t tokens, heads;
  int chunks, row_lanes;
};

template <class Element>
__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const MergeParams params) {
  const std::int64_t row = std::int64_t{blockIdx.x} * (kMergeThreads / params.row_lanes) +
                           threadIdx.x / params.row_lanes;
  const int lane = threadIdx.x % params.row_lanes;
  const std::int64_t token = row / params.heads;
  const std::int64_t head = row % params.heads;
  const bool in_range = token < params.tokens;
  const float lse_a = in_range ? *params.lse_a.at(token, head) : 0;
  const float lse_b = in_range ? *params.lse_b.at(token, head) : 0;
  __syncwarp();
  if (!in_range) return;

  const bool use_a = !isinf(lse_a);
  const bool use_b = !isinf(lse_b);
  const float largest = fmaxf(use_a ? lse_a : -kInfinity, use_b ? lse_b : -kInfinity);
  const float mass_a = use_a ? expf(lse_a - largest) : 0;
  const float mass_b = use_b ? expf(lse_b - largest) : 0;
  const float mass = use_a || use_b ? mass_a + mass_b : 1;
  if (lane == 0) *params.lse.at(token, head) = largest + logf(mass);

  const float weight_a = mass_a / mass;
  const float weight_b = mass_b / mass;
#pragma unroll 1
  for (int chunk = lane; chunk < params.chunks; chunk += params.row_lanes) {
    // An ignored side is never read: a zero weight would not clear its NaNs.
    Unpacked<Element> merged(use_a ? params.out_a.at(token, head)[chunk] : Chunk{});
    const Unpacked<Element> other(use_b ? params.out_b.at(token, head)[chunk] : Chunk{});
    for (int index = 0; index < Unpacked<Element>::kCount; ++index) {
      merged.values[index] = weight_a * merged.values[index] + weight_b * other.values[index];
    }
    params.out.at(token, head)[chunk] = merged.pack();
  }
}

}  // namespace latentia::detail::gpu
