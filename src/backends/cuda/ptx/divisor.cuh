#pragma once

#include <cstdint>

namespace latentia::detail::gpu {

// Divides numbers from 0 to 2^31 - 1 by a multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while ((std::int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = (((std::uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  __device__ int value() const { return value_; }
  __device__ int quotient(int number) const {
    return static_cast<int>((__umulhi(number, multiplier_) + number) >> shift_);
  }

 private:
  int value_ = 1;
  std::uint32_t multiplier_ = 1;
  int shift_ = 0;
};

}  // namespace latentia::detail::gpu
