// A set of the values of a small enum, which constant expressions can use.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace latentia::detail {

template <class Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> values) {
    for (const Enum value : values) insert(value);
  }

  // The enum's first `count` values.
  static constexpr EnumSet first(std::size_t count) { return with_bits((1U << count) - 1); }

  constexpr void insert(Enum value) { bits_ |= bit(value); }
  [[nodiscard]] constexpr bool contains(Enum value) const { return (bits_ & bit(value)) != 0; }
  [[nodiscard]] constexpr bool empty() const { return bits_ == 0; }
  constexpr EnumSet operator|(EnumSet other) const { return with_bits(bits_ | other.bits_); }
  constexpr EnumSet operator-(EnumSet other) const { return with_bits(bits_ & ~other.bits_); }

  [[nodiscard]] std::vector<Enum> members() const {
    std::vector<Enum> values;
    for (std::uint32_t left = bits_; left != 0; left &= left - 1) {
      values.push_back(static_cast<Enum>(std::countr_zero(left)));
    }
    return values;
  }

 private:
  static constexpr std::uint32_t bit(Enum value) { return 1U << static_cast<unsigned>(value); }

  static constexpr EnumSet with_bits(std::uint32_t bits) {
    EnumSet set;
    set.bits_ = bits;
    return set;
  }

  std::uint32_t bits_ = 0;
};

}  // namespace latentia::detail
