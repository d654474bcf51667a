// A tile's scores with the rows on wgmma's M axis. A quad of lanes holds two rows, its two halves.
#pragma once

#include "backends/hopper/decode/tile.cuh"

namespace latentia::detail::hopper {

using RowScores = float[kTileKeys / 2];

__device__ inline void hide_keys(RowScores& scores, int half, KeySet visible) {
  visible >>= lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kTileKeys / 4; ++i) {
    if ((visible & KeySet{1} << (i / 2 * 8 + i % 2)) == 0)
      scores[i / 2 * 4 + half * 2 + i % 2] = -kInfinity;
  }
}

// Among this thread's keys.
__device__ inline float own_highest(const RowScores& scores, int half) {
  float even = scores[half * 2];
  float odd = scores[half * 2 + 1];
#pragma unroll
  for (int i = 4; i < kTileKeys / 2; i += 4) {
    even = fmaxf(even, scores[i + half * 2]);
    odd = fmaxf(odd, scores[i + half * 2 + 1]);
  }
  return fmaxf(even, odd);
}

__device__ inline float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ inline float highest_of(const RowScores& scores, int half) {
  return quad_max(own_highest(scores, half));
}

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

}  // namespace latentia::detail::hopper
