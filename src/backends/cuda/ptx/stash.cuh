// Keeps sums over very many keys accurate.
//
// Tensor cores truncate when they add to an accumulator, so a sum loses a little of its size at
// every step: 0.6% over a million keys. After each run of kStashKeys keys the sums so far therefore
// move to the thread's local memory, where they are added with rounding, and the accumulators start
// again from zero. That memory is within the kilobyte of stack that CUDA reserves for every thread.
#pragma once

#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::gpu {

constexpr int kStashKeys = 1 << 17;

// A thread holds kValues sums of kRows rows. `steps` counts the steps of kStepKeys keys that the
// sums hold. `each(visit)` calls `visit(index, row, sum)` for every sum.
template <int kValues, int kRows, int kStepKeys>
class Stash {
 public:
  // Call after every step, or after every step but the last. No product may be running.
  template <class Each>
  __device__ void take(unsigned steps, Each each) {
    if (__builtin_expect(steps % kPeriod != 0, 1)) return;
    volatile float* kept = memory();
    each([&](int index, int row, float& sum) {
      kept[index] = steps == kPeriod ? sum : fmaf(kept[index], kept[kValues + row], sum);
      sum *= 0;  // Given a constant, ptxas allocates anew and spills in the producer warps.
    });
    for (int row = 0; row < kRows; ++row) kept[kValues + row] = 1;
  }

  // Call whenever a row's sums are multiplied. `steps` is that of the last take().
  __device__ void scale(unsigned steps, int row, float factor) {
    if (__builtin_expect(steps < kPeriod, 1)) return;
    volatile float& kept = memory()[kValues + row];
    kept = kept * factor;
  }

  // `steps` is that of the last take().
  template <class Each>
  __device__ void give_back(unsigned steps, Each each) {
    if (__builtin_expect(steps < kPeriod, 1)) return;
    const volatile float* kept = memory();
    each(
        [&](int index, int row, float& sum) { sum = fmaf(kept[index], kept[kValues + row], sum); });
  }

 private:
  static constexpr unsigned kPeriod = kStashKeys / kStepKeys;
  static_assert((kValues + kRows) * sizeof(float) <= 1024);

  // An index that the compiler cannot know to be zero keeps the array out of the registers.
  __device__ volatile float* memory() { return memory_ + unknown_zero(); }

  __device__ static unsigned unknown_zero() {
    unsigned block;
    asm volatile("mov.u32 %0, %%ctaid.z;" : "=r"(block));
    return block;
  }

  float memory_[kValues + kRows];  // The sums, then each row's factor since they were stored.
};

// Visits an accumulator of mma.sync or wgmma, whose values belong to two rows.
template <int kCount, class Visit>
__device__ void visit_sums(float (&sums)[kCount], Visit visit, int first_index = 0) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) visit(first_index + i, i / 2 % 2, sums[i]);
}

}  // namespace latentia::detail::gpu
