#pragma once

#include "backends/cuda/ptx/launch.cuh"

namespace latentia::detail::gpu {

// Of the current device.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  require(cudaGetDevice(&device), "find the current device");
  require(cudaDeviceGetAttribute(&value, attribute, device), "describe the device");
  return value;
}

}  // namespace latentia::detail::gpu
