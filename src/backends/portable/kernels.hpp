// Tensor-core kernels for every NVIDIA GPU from sm_80 on.
#pragma once

#include <vector>

#include "backends/interface/kernel.hpp"

namespace latentia::detail {

std::vector<KernelEntry> portable_decode_entries();
std::vector<KernelEntry> portable_prefill_entries();

}  // namespace latentia::detail
