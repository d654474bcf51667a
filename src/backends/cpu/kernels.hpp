// The CPU back end: one decode and one prefill kernel for each instruction set, best first.
#pragma once

#include <vector>

#include "backends/interface/device_ops.hpp"
#include "backends/interface/kernel.hpp"

namespace latentia::detail {

std::vector<KernelEntry> cpu_entries();
const DeviceOps& cpu_ops();

}  // namespace latentia::detail
