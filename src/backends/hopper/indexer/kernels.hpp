#pragma once

#include "backends/interface/indexer_kernel.hpp"

namespace latentia::detail {

IndexerEntry hopper_indexer_entry();

}  // namespace latentia::detail
