// The CPU back end: one decode and one prefill kernel for each instruction set, best first.
#pragma once

#include <vector>

#include "backends/interface/device_ops.hpp"
#include "backends/interface/kernel.hpp"

namespace latentia::detail {

std::vector<DecodeEntry> cpu_decode_entries();
std::vector<PrefillEntry> cpu_prefill_entries();
const DeviceOps& cpu_ops();

}  // namespace latentia::detail
