// The CPU back end: a kernel for each operation and instruction set, best first.
#pragma once

#include <vector>

#include "backends/interface/device_ops.hpp"
#include "backends/interface/indexer_kernel.hpp"
#include "backends/interface/kernel.hpp"

namespace latentia::detail {

std::vector<KernelEntry> cpu_entries();
std::vector<IndexerEntry> cpu_indexer_entries();
const DeviceOps& cpu_ops();

}  // namespace latentia::detail
