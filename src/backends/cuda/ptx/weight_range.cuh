// How large a softmax's weights are, as the 16-bit operand of a product.
//
// Weights are 2^(score - reference). float16 underflows early, so its reference lies some powers of
// two below the row's maximum. Otherwise one dominant key, such as an attention sink, would flush
// all the others to zero.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

namespace latentia::detail::gpu {

// With kIsLazy the reference moves only when a weight would pass 2^15. Weights are then first taken
// against the old references, and rarely have to be taken again. Without it the reference follows
// the maximum, so that a dominant key's weight is exact.
template <class Operand, bool kIsLazy>
struct WeightRange {
  static constexpr bool kIsNarrow = std::is_same_v<Operand, __half>;
  // From a new reference up to the maximum that set it, in powers of two.
  static constexpr int kBias = !kIsNarrow ? 0 : kIsLazy ? 8 : 14;
  // How much higher a later maximum must be to move the reference.
  static constexpr int kMargin = kIsLazy ? 15 - kBias : 0;

  // It is just under the limit, so that whether a row's reference moves never depends on the rows
  // beside it.
  static constexpr float kSuspectWeight = 0.99F * (1 << (kBias + kMargin));

  __device__ static float raised(float reference, float maximum) {
    const float proposed = kBias == 0 ? maximum : __fadd_rn(maximum, -kBias);
    return proposed > reference + kMargin ? proposed : reference;
  }
};

}  // namespace latentia::detail::gpu
