// Integer arithmetic for the plain headers that GPU kernels share with the host's tests.
#pragma once

#include <algorithm>

#include "base/host_device.hpp"

namespace latentia::detail::gpu {

// CUDA declares its own min and max globally.
#ifndef __CUDACC__
using std::max;
using std::min;
#endif

template <class Integer>
LATENTIA_HOST_DEVICE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace latentia::detail::gpu
