#pragma once

#include "backends/interface/device_ops.hpp"

namespace latentia::detail {

// Safe to call with no GPU or driver: `info` then throws, with the cause.
const DeviceOps& cuda_ops();

}  // namespace latentia::detail
