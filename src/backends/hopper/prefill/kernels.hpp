#pragma once

#include <vector>

#include "backends/interface/kernel.hpp"

namespace latentia::detail {

std::vector<KernelEntry> hopper_prefill_entries();

}  // namespace latentia::detail
