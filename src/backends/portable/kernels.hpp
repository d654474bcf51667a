// Tensor-core kernels for every NVIDIA GPU from sm_80 on.
#pragma once

#include <vector>

#include "backends/interface/indexer_kernel.hpp"
#include "backends/interface/kernel.hpp"

namespace latentia::detail {

std::vector<KernelEntry> portable_decode_entries();
std::vector<KernelEntry> portable_prefill_entries();
IndexerEntry portable_indexer_entry();

}  // namespace latentia::detail
