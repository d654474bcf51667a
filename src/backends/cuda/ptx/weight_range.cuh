// How large a softmax's weights are, as the 16-bit operand of a product.
//
// Weights are 2^(score - reference). float16 underflows early, so its reference lies some powers of
// two below the row's maximum. Otherwise one dominant key, such as an attention sink, would flush
// all the others to zero.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::gpu {

// With kIsLazy the reference rises only when a weight would pass about 2^15. Weights are then first
// taken against the old references, and rarely have to be taken again. Without it the reference
// follows the maximum, so that a dominant key's weight is exact.
template <class Operand, bool kIsLazy>
struct WeightRange {
  static constexpr bool kIsNarrow = std::is_same_v<Operand, __half>;
  // From a new reference up to the maximum that set it, in powers of two.
  static constexpr int kBias = !kIsNarrow ? 0 : kIsLazy ? 4 : 14;
  // How much higher a later maximum must be to move the reference.
  static constexpr float kMargin = !kIsLazy ? 0 : kIsNarrow ? 15.875F - kBias : 15;
  // It is just under 2^(kBias + kMargin), so that whether a row's reference moves never depends on
  // the rows beside it.
  static constexpr float kSuspectWeight = 0.99F * (!kIsLazy    ? 1 << kBias
                                                   : kIsNarrow ? 60096
                                                               : 32768);

  // The margin leaves float16 little room below. So its reference starts afresh at intervals, and a
  // dominant key can flush only the keys of its own interval.
  static constexpr bool kRestarts = kIsNarrow && kIsLazy;
  static constexpr unsigned kRestartKeys = 8192;

  __device__ static bool restarts_after(unsigned keys) {
    return kRestarts && keys % kRestartKeys == 0;
  }

  __device__ static float raised(float reference, float maximum) {
    const float proposed = kBias == 0 ? maximum : __fadd_rn(maximum, -kBias);
    return proposed > reference + kMargin ? proposed : reference;
  }

  // 2^level is the order of the weights so far, whose sums must stay finite in the new unit. A row
  // that sees no key here keeps its reference, as it would if it were alone.
  __device__ static float restarted(float reference, float maximum, float level) {
    constexpr float kDeepest = 24;
    return maximum > -kInfinity ? fmaxf(__fadd_rn(maximum, -kBias), level - kDeepest) : reference;
  }
};

}  // namespace latentia::detail::gpu
