// What every portable kernel asks of a device and a config.
#pragma once

#include <optional>
#include <string>

#include "backends/interface/kernel.hpp"
#include "base/message.hpp"

namespace latentia::detail::gpu::portable {

// What sm_86, sm_89 and sm_120 give a block; the other chips give more.
constexpr int kSharedBytesLimit = 99 * 1024;

template <class Settings>
Refusal common_refusal(const Settings& config, const DeviceInfo& device) {
  if (device.device.type != DeviceType::cuda) return "device is the CPU; it must be a CUDA GPU";
  if (device.compute_capability < 80) {
    return message("the GPU is sm_", device.compute_capability, "; it must be sm_80 or later");
  }
  if (config.dtype != DType::bfloat16 && config.dtype != DType::float16) {
    return message("dtype is ", name_of(config.dtype), "; it must be bfloat16 or float16");
  }
  return std::nullopt;
}

}  // namespace latentia::detail::gpu::portable
