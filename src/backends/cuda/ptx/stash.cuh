// Keeps sums over very many keys accurate.
//
// Tensor cores truncate when they add to an accumulator, so a sum loses a little of its size at
// every step: 0.6% over a million keys. After each run of kStashKeys keys the sums so far therefore
// move to the thread's local memory, where they are added with rounding, and the accumulators start
// again from zero. That memory is within the kilobyte of stack that CUDA reserves for every thread.
//
// Even code that never runs slows a short call, by crowding the instruction cache. So the sums move
// in vectors, and the softmax's rescaling is what clears them.
#pragma once

#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::gpu {

constexpr int kStashKeys = 1 << 17;

// A thread holds kValues sums of kRows rows. `steps` counts the steps of kStepKeys keys that the
// sums hold. `each(visit)` calls `visit(index, row, sum)` for every sum, in order.
template <int kValues, int kRows, int kStepKeys>
class Stash {
 public:
  // If so, fold() and then rescale() must be called before the next step.
  __device__ static bool is_due(unsigned steps) { return steps % kPeriod == 0; }

  // Adds to the sums what was set aside, if that is due or they are complete. No product may be
  // running.
  template <class Each>
  __device__ void fold(unsigned steps, bool is_last, Each each) {
    if (steps < kPeriod || !(is_last || is_due(steps))) return;
    float4* kept = memory_ + unknown_zero();
    if (steps == kPeriod) {
#pragma unroll 1
      for (int i = 0; i < kVectors; ++i) kept[i] = {};
    }
    float factors[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      factors[row] = factor_of(row);
      factor_of(row) = 1;
    }
    float four[4];
    each([&](int index, int row, float& sum) {
      if (index % 4 == 0) memcpy(four, kept + index / 4, sizeof(four));
      four[index % 4] = sum = fmaf(four[index % 4], factors[row], sum);
      if (index % 4 == 3) kept[index / 4] = {four[0], four[1], four[2], four[3]};
      if (index % 8 == 7) __syncwarp();  // Loads that ran ahead would not fit in the registers.
    });
  }

  // Multiplies what was set aside of a row, and returns the factor for its sums.
  [[nodiscard]] __device__ float rescale(unsigned steps, int row, float factor) {
    if (steps < kPeriod) return factor;
    factor_of(row) *= factor;
    return is_due(steps) ? 0 : factor;
  }

  // In place of the calls above, for a kernel that loops over whole runs. The sums are in units of
  // 2^reference. After the last run they are complete, and after any other they are zero.
  template <class Each>
  __device__ void end_run(bool is_first, bool is_last, const float (&references)[kRows],
                          Each each) {
    // Between runs, a row's factor holds the reference of what was set aside.
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      factor_of(row) = is_first ? 0 : fast_exp2(factor_of(row) - references[row]);
    }
    // Of the steps, fold() needs to know only whether they make up the first run or a later one.
    fold(is_first ? kPeriod : 2 * kPeriod, true, each);
#pragma unroll
    for (int row = 0; row < kRows; ++row) factor_of(row) = references[row];
    each([&](int, int, float& sum) { sum = is_last ? sum : 0; });
  }

 private:
  static constexpr unsigned kPeriod = kStashKeys / kStepKeys;
  static constexpr int kVectors = (kValues + kRows + 3) / 4;
  static_assert(kValues % 4 == 0 && kVectors * sizeof(float4) <= 1024);

  // The product of a row's factors since its sums were set aside.
  __device__ float& factor_of(int row) {
    return reinterpret_cast<float*>(memory_ + unknown_zero())[kValues + row];
  }

  // An index that the compiler cannot know to be zero keeps the array out of the registers.
  __device__ static unsigned unknown_zero() {
    unsigned block;
    asm volatile("mov.u32 %0, %%ctaid.z;" : "=r"(block));
    return block;
  }

  float4 memory_[kVectors];  // The sums, and then the factors.
};

// Visits an accumulator of mma.sync or wgmma, whose values belong to two rows.
template <int kCount, class Visit>
__device__ void visit_sums(float (&sums)[kCount], Visit visit, int first_index = 0) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) visit(first_index + i, i / 2 % 2, sums[i]);
}

}  // namespace latentia::detail::gpu
