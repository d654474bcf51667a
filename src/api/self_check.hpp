#pragma once

#include <vector>

#include "dispatch/dispatcher.hpp"

namespace latentia::detail {

// Runs every kernel that `dispatcher` can reach on a small step at the config's sizes, with large
// logits and empty rows, and compares it with the reference. A kernel that fails is barred, and
// those that take over are checked in turn. The device must be the current one.
std::vector<KernelCheck> self_check(const Registry& registry, const Config& config,
                                    Dispatcher& dispatcher);

}  // namespace latentia::detail
