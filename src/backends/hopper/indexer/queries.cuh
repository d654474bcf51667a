// A group's queries as the right operand of the products, with their weights.
//
// A head is numbered token * heads + head within its pass. Each lane of a quad holds a quarter of a
// product's columns, and the heads are placed so that those are consecutive ones. In a full pass
// the sum over a token's heads then stays within one thread, or two for 64 heads.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/ptx/strided.cuh"
#include "backends/hopper/indexer/work.hpp"
#include "backends/hopper/mma/wgmma.cuh"
#include "formats/layout.hpp"

namespace latentia::detail::hopper::indexer {

struct Queries {
  Strided<const Chunk> q;
  Strided<const float> weights;
  DType type;  // uint8 stands for e4m3.
};

constexpr int kHeadLanes = kDim / kChunkBytes;

struct RoundedHead {
  Chunk codes;  // This lane's.
  float scale;
};

// Eight lanes round one head to e4m3.
__device__ inline RoundedHead round_head(Chunk first, Chunk second, DType type) {
  const std::uint32_t pairs[] = {first.x,  first.y,  first.z,  first.w,
                                 second.x, second.y, second.z, second.w};
  float2 values[8];
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] = type == DType::float16 ? unpack_pair<__half>(pairs[i])
                                       : unpack_pair<__nv_bfloat16>(pairs[i]);
    largest = fmaxf(largest, fmaxf(fabsf(values[i].x), fabsf(values[i].y)));
  }
#pragma unroll
  for (int distance = 1; distance < kHeadLanes; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  const float scale = block_scale(largest, kLeastPower);
  const float inverse = fast_reciprocal(scale);  // Exact for a power of two.
  const auto word = [&](int i) {
    const float4 scaled{values[i].x * inverse, values[i].y * inverse, values[i + 1].x * inverse,
                        values[i + 1].y * inverse};
    return __nv_fp8x4_e4m3(scaled).__x;
  };
  return {{word(0), word(2), word(4), word(6)}, scale};
}

template <int kHeads>
struct alignas(kPanelAlignment) PassQueries {
  std::byte panel[kPassColumns][kDim];
  alignas(
      sizeof(float4)) float weights[kPassColumns];  // Times half the scale of the rounded query.

  // For a whole warpgroup, and a product of kColumns. Heads past the first `tokens` are zeros.
  template <int kColumns>
  __device__ void load(const Queries& queries, int first_token, int tokens) {
    constexpr int kSteps = kColumns / kStepHeads;
    const bool is_rounded = queries.type == DType::uint8;
    const unsigned part = threadIdx.x % kHeadLanes;
    const unsigned first_head = threadIdx.x % kWarpgroupThreads / kHeadLanes;
    Chunk chunks[kSteps][2] = {};
    float factors[kSteps] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int token = step * kStepHeads / kHeads;
      const int head = step * kStepHeads % kHeads + first_head;
      if (token >= tokens) continue;
      const Chunk* row = queries.q.at(first_token + token, head);
      chunks[step][0] = row[is_rounded ? part : 2 * part];
      if (!is_rounded) chunks[step][1] = row[2 * part + 1];
      factors[step] = *queries.weights.at(first_token + token, head);
    }
    if (!is_rounded) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const RoundedHead head = round_head(chunks[step][0], chunks[step][1], queries.type);
        chunks[step][0] = head.codes;
        factors[step] *= head.scale;
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      constexpr unsigned kLaneColumns = kColumns / 4;
      const unsigned head = step * kStepHeads + first_head;
      const unsigned column = head % kLaneColumns / 2 * 8 + head / kLaneColumns * 2 + head % 2;
      store_shared(shared_address(panel) + swizzled(column, part), chunks[step][0]);
      if (part == 0) weights[head] = factors[step] / 2;
    }
  }

 private:
  static constexpr int kStepHeads = kWarpgroupThreads / kHeadLanes;
};

}  // namespace latentia::detail::hopper::indexer
