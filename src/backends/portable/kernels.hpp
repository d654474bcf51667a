// Tensor-core kernels for every NVIDIA GPU from sm_80 on.
#pragma once

#include <vector>

#include "backends/interface/kernel.hpp"

namespace latentia::detail {

std::vector<DecodeEntry> portable_decode_entries();
std::vector<PrefillEntry> portable_prefill_entries();

}  // namespace latentia::detail
