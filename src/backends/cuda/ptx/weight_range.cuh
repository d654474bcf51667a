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

// With kIsLazy the reference rises only when a weight would pass 2^15 or so. Weights are then first
// taken against the old references, and rarely have to be taken again. Without it the reference
// follows the maximum, so that a dominant key's weight is exact.
template <class Operand, bool kIsLazy>
struct WeightRange {
  static constexpr bool kIsNarrow = std::is_same_v<Operand, __half>;
  // From a new reference up to the maximum that set it, in powers of two; at most, if kAdapts.
  static constexpr int kBias = kIsNarrow ? 14 : 0;

  // A lazy reference needs the top of float16's range as its margin. So it lies far below the
  // maximum only if the keys beside that do. It also starts afresh at intervals, so that a dominant
  // key can flush only the keys of its own interval.
  static constexpr bool kAdapts = kIsNarrow && kIsLazy;
  static constexpr unsigned kRestartKeys = 8192;

  // How far above the reference a later maximum must be to move it.
  static constexpr float kLimit = !kIsLazy ? kBias : kIsNarrow ? 15.875F : 15;
  // It is just under 2^kLimit, so that whether a row's reference moves never depends on the rows
  // beside it.
  static constexpr float kSuspectWeight = 0.99F * (kAdapts ? 60096 : 1 << static_cast<int>(kLimit));

  __device__ static bool restarts_after(unsigned keys) {
    return kAdapts && keys % kRestartKeys == 0;
  }

  __device__ static float raised(float reference, float maximum) {
    const float proposed = kBias == 0 ? maximum : __fadd_rn(maximum, -kBias);
    return proposed > reference + (kLimit - kBias) ? proposed : reference;
  }

  // In place of raised(), if kAdapts. `usual` is the least of the maxima of a tile's four quarters.
  // 2^level is the order of the weights so far, whose sums must stay finite in the new unit. A row
  // that sees no key here keeps its reference, as it would if it were alone.
  __device__ static float adapted(float reference, float maximum, float usual, float level,
                                  bool restarts) {
    constexpr float kUsualDepth = 12;  // Such a weight is still a normal float16.
    constexpr float kDeepest = 24;
    const float proposed = fminf(fmaxf(usual + kUsualDepth, maximum - kBias), maximum - 1);
    const bool moves = maximum > (restarts ? -kInfinity : reference + kLimit);
    return moves ? fmaxf(proposed, level - kDeepest) : reference;
  }
};

}  // namespace latentia::detail::gpu
