// Bad metadata that only a kernel can see, recorded for Attention::check().
#pragma once

#include <cstdint>

namespace latentia::detail {

enum class FaultKind : std::uint8_t {
  q_indptr = 1,  // Negative, falling, or past the query rows. Value: the request's end.
  kv_indptr,     // The same, for the rows of prefill's keys or of gather's output.
  kv_len,        // Negative, past the block table or past max_context. Value: the length.
  page,          // Outside the cache. Value: the page.
  slot,          // Outside the cache. The index is the token's. Value: the slot.
  stale_plan,    // A captured decode met a plan that was made for another kernel.
};

// One word, so that a kernel records a fault with a single atomic maximum. Zero means no fault,
// and the lowest index wins, whichever block reports first.
using FaultWord = unsigned long long;  // NOLINT(google-runtime-int): the type of CUDA's atomicMax

struct Fault {
  static constexpr std::int32_t kMaxIndex = (1 << 28) - 1;

  FaultKind kind;
  std::int32_t index;  // The request, unless the kind says otherwise.
  std::int32_t value;

  [[nodiscard]] constexpr FaultWord pack() const {
    return static_cast<FaultWord>(kMaxIndex - index) << 36 | static_cast<FaultWord>(kind) << 32 |
           static_cast<std::uint32_t>(value);
  }

  static constexpr Fault unpack(FaultWord word) {
    return {static_cast<FaultKind>(word >> 32 & 15),
            kMaxIndex - static_cast<std::int32_t>(word >> 36), static_cast<std::int32_t>(word)};
  }
};

}  // namespace latentia::detail
