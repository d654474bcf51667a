// The epilogue. Each math warp finishes its own 16 rows, and never waits for another warp.
#pragma once

#include "backends/hopper/prefill/softmax.cuh"

namespace latentia::detail::hopper::prefill {

// Saves this warp's result for one part of a split tile. The warp that is last to finish these rows
// merges all the parts into `sums` and `softmax`, and returns true. It reads its own part back from
// the scratch too, so that the order of addition does not depend on which warp was last.
template <class Shape, class Element>
__device__ bool merge_parts(const Params& params, const Work& work, int warp,
                            float (&sums)[Shape::kValue / 2], Softmax<Element>& softmax) {
  constexpr int kSumVectors = Shape::kPartVectors - 1;
  constexpr int kWarpVectors = Shape::kPartVectors * kWarpThreads;
  constexpr int kSlotVectors = kMathWarps * kWarpVectors;
  const int first = work.first_slot * kMathWarps + warp;
  const int parts = work.parts;
  float4* const saved = params.parts + first * kWarpVectors + thread_lane();

  float4* const own = saved + work.part * kSlotVectors;
  __stcg(own + kSumVectors * kWarpThreads,
         {softmax.reference[0], softmax.reference[1], softmax.total[0], softmax.total[1]});
#pragma unroll
  for (int vector = 0; vector < kSumVectors; ++vector) {
    const int index = 4 * vector;
    __stcg(own + vector * kWarpThreads,
           {sums[index], sums[index + 1], sums[index + 2], sums[index + 3]});
  }
  __threadfence();
  __syncwarp();
  int finished = 0;
  // The last increment wraps the count to zero for the next launch.
  if (thread_lane() == 0) finished = atomicInc(params.parts_finished + first, parts - 1);
  if (warp_uniform(finished) != parts - 1) return false;
  __threadfence();
  __syncwarp();

  softmax = {};
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int part = 0; part < parts; ++part) {
    const float4* const other = saved + part * kSlotVectors;
    const float4 state = __ldcg(other + kSumVectors * kWarpThreads);
    const float references[2] = {state.x, state.y};
    const float totals[2] = {state.z, state.w};
    float shrink[2];
    float weight[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float reference = fmaxf(softmax.reference[row], references[row]);
      shrink[row] = fast_exp2(softmax.reference[row] - reference);
      weight[row] = fast_exp2(references[row] - reference);
      softmax.reference[row] = reference;
      softmax.total[row] = softmax.total[row] * shrink[row] + totals[row] * weight[row];
    }
#pragma unroll
    for (int vector = 0; vector < kSumVectors; ++vector) {
      const float4 loaded = __ldcg(other + vector * kWarpThreads);
      const float values[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        float& sum = sums[4 * vector + index];
        sum = sum * shrink[row_of(index)] + values[index] * weight[row_of(index)];
      }
    }
  }
  return true;
}

// Normalises the sums and writes them and the LSE. They pass through `staging` 64 columns at a
// time, so that each store instruction covers whole 128-byte lines.
template <class Element, int kCount>
__device__ void write_rows(const Params& params, const Work& work, int warp,
                           const float (&sums)[kCount], const Softmax<Element>& softmax,
                           Panels<1, kWarpRows>& staging) {
  const int lane = thread_lane();
  const std::int64_t first_row = work.first_row + warp * kWarpRows;
  const int foreign_rows = work.foreign_rows - warp * kWarpRows;
  const int head = work.head;

  float factor[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float total = softmax.total[half];
    total += __shfl_xor_sync(kAllLanes, total, 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    factor[half] = total == 0 ? 0 : __fdividef(1, total);
    const int row = 8 * half + lane / 4;
    if (lane % 4 == 0 && row >= foreign_rows) {
      params.lse[(first_row + row) * params.lse_row_stride + head * params.lse_head_stride] =
          (softmax.reference[half] + __log2f(total)) * kLogOf2;
    }
  }

  constexpr int kRowChunks = kPanelRowBytes / kChunkBytes;
  constexpr int kStoreRows = kWarpThreads / kRowChunks;
  std::uint16_t* const out = params.out + head * params.out_head_stride +
                             (first_row + lane / kRowChunks) * params.out_row_stride;
#pragma unroll
  for (int panel = 0; panel < 2 * kCount / kPanelColumns; ++panel) {
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
      std::uint32_t pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int index = 4 * (panel * kRowChunks + chunk) + 2 * pair;
        pairs[pair] = pack_pair<Element>(sums[index] * factor[row_of(index)],
                                         sums[index + 1] * factor[row_of(index)]);
      }
      store_matrices(
          shared_address(&staging) + swizzled(lane % kWarpRows, chunk + lane / kWarpRows), pairs);
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kStoreRows) {
      const int row = first + lane / kRowChunks;
      const uint4 chunk =
          *reinterpret_cast<const uint4*>(&staging.bytes[0][swizzled(row, lane % kRowChunks)]);
      auto* line = reinterpret_cast<uint4*>(out + first * params.out_row_stride);
      if (row >= foreign_rows) line[panel * kRowChunks + lane % kRowChunks] = chunk;
    }
    __syncwarp();
  }
}

}  // namespace latentia::detail::hopper::prefill
