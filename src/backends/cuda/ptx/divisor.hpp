#pragma once

#include <cstdint>

#include "base/host_device.hpp"

namespace latentia::detail::gpu {

// Divides numbers from 0 to 2^31 - 1 by a multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while ((std::int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = (((std::uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  LATENTIA_HOST_DEVICE int value() const { return value_; }
  LATENTIA_HOST_DEVICE int quotient(int number) const {
#ifdef __CUDA_ARCH__
    const std::uint32_t high = __umulhi(number, multiplier_);
#else
    const auto high = static_cast<std::uint32_t>(std::uint64_t{multiplier_} * number >> 32);
#endif
    return static_cast<int>((high + number) >> shift_);
  }

 private:
  int value_ = 1;
  std::uint32_t multiplier_ = 1;
  int shift_ = 0;
};

}  // namespace latentia::detail::gpu
