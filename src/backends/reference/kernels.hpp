// The oracle: float64 arithmetic on one CPU thread, for any sizes, written to be read.
#pragma once

#include <vector>

#include "backends/interface/device_ops.hpp"
#include "backends/interface/indexer_kernel.hpp"
#include "backends/interface/kernel.hpp"

namespace latentia::detail {

KernelEntry reference_entry(Operation operation);
std::vector<KernelEntry> reference_entries();
IndexerEntry reference_indexer_entry();
const DeviceOps& reference_ops();

}  // namespace latentia::detail
