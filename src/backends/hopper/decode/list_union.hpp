// The union of the lists of a few neighbouring tokens.
//
// With few heads, sparse attention over a prompt is bound by the rate of L2, and the tensor cores
// are mostly idle. Neighbouring tokens list many of the same keys. So a group of them fills the 64
// rows of one unit, reads each key once, and masks it for the tokens that did not list it.
#pragma once

#include <cstdint>

namespace latentia::detail::hopper {

constexpr int kMostUnitedTokens = 8;
// The entries of all of a group's lists, which one block holds in shared memory.
constexpr int kMostUnitedEntries = 16384;

struct alignas(8) UnitedKey {
  static constexpr int kListBit = kMostUnitedTokens;

  int slot;
  std::uint32_t bits;  // One for each token that lists the key, and then which list that is.

  [[nodiscard]] constexpr int list() const { return static_cast<int>(bits >> kListBit); }
  [[nodiscard]] constexpr bool is_listed_by(int token) const { return (bits >> token & 1) != 0; }
};

}  // namespace latentia::detail::hopper
