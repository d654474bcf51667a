#pragma once

#include <vector>

#include "backends/interface/kernel.hpp"

namespace latentia::detail {

// Each is named for the rows that it attends to one pass over the keys, and runs any batch.
std::vector<KernelEntry> hopper_decode_entries();
std::vector<KernelEntry> hopper_sparse_entries();

}  // namespace latentia::detail
