#pragma once

#include <vector>

#include "backends/kernel.hpp"

namespace latentia::detail {

std::vector<PrefillEntry> hopper_prefill_entries();

}  // namespace latentia::detail
