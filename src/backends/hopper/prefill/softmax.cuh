// The online softmax. A math thread holds a quarter of the columns of two rows.
#pragma once

#include "backends/cuda/ptx/weight_range.cuh"
#include "backends/hopper/prefill/layout.cuh"

namespace latentia::detail::hopper::prefill {

// Where element `index` of a wgmma accumulator lies: in which of the thread's two rows, and how
// many columns after the thread's first column.
__device__ constexpr int row_of(int index) { return index / 2 % 2; }
__device__ constexpr int column_of(int index) { return index / 4 * 8 + index % 2; }

// Weights are 2^(score - reference), where the reference follows an earlier maximum. It is
// updated only when a score somewhere in the warp exceeds its row's reference by more than kSlack,
// so most steps need no shuffles and no rescaling of the output.
template <class Element>
struct Softmax {
  static constexpr float kBias = WeightRange<Element, true>::kIsNarrow ? 8 : 0;
  static constexpr float kSlack = kBias == 0 ? 8 : 15;  // The weights then still fit float16.
  static constexpr float kLowest = -1e30F;  // It is finite, so a masked row avoids inf - inf.

  float reference[2] = {kLowest, kLowest};
  float total[2] = {0, 0};  // The sum of the weights in this thread's columns only.

  // Updates the references if the scores have outgrown them. In that case it returns true in every
  // lane, and the caller must multiply its output accumulators by `shrink`.
  template <int kCount>
  __device__ bool follow(const float (&scores)[kCount], float scale, float (&shrink)[2]) {
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int index = 4; index < kCount; ++index) {
      largest[index % 4] = fmaxf(largest[index % 4], scores[index]);
    }
    float peak[2] = {fmaxf(largest[0], largest[1]) * scale, fmaxf(largest[2], largest[3]) * scale};
    if (!__any_sync(kAllLanes, fmaxf(peak[0] - reference[0], peak[1] - reference[1]) > kSlack)) {
      return false;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      peak[row] = fmaxf(peak[row], __shfl_xor_sync(kAllLanes, peak[row], 1));
      peak[row] = fmaxf(peak[row], __shfl_xor_sync(kAllLanes, peak[row], 2));
      peak[row] = fmaxf(peak[row] - kBias, reference[row]);
      shrink[row] = fast_exp2(reference[row] - peak[row]);
      total[row] *= shrink[row];
      reference[row] = peak[row];
    }
    return true;
  }

  // Turns scores into weights.
  template <int kCount>
  __device__ void weigh(float (&scores)[kCount], float scale) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      scores[index] = fast_exp2(fmaf(scores[index], scale, -reference[row_of(index)]));
      total[row_of(index)] += scores[index];
    }
  }
};

// Masks a step's columns before `first`, which lie before the request's first key.
template <int kCount>
__device__ inline void mask_before(float (&scores)[kCount], int first) {
  const int limit = first - thread_lane() % 4 * 2;
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    if (column_of(index) < limit) scores[index] = -kInfinity;
  }
}

// Applies the causal mask. `visible` is the number of columns that the warp's first row sees.
template <int kCount>
__device__ inline void mask_future(float (&scores)[kCount], int visible) {
  const int limit = visible + thread_lane() / 4 - thread_lane() % 4 * 2;
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    if (column_of(index) - 8 * row_of(index) >= limit) scores[index] = -kInfinity;
  }
}

}  // namespace latentia::detail::hopper::prefill
