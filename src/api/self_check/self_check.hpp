// Compares a device's kernels with the reference, on small steps at one config's sizes. The device
// must be the current one.
#pragma once

#include <algorithm>
#include <set>
#include <vector>

#include "dispatch/dispatcher.hpp"

namespace latentia::detail::checking {

// Judges each kernel that `reachable()` lists. One that fails is barred from `choice`, and those
// that take over are judged in turn.
template <class Reachable, class Judge, class Choice>
std::vector<KernelCheck> check_reachable(Reachable reachable, Judge judge, Choice& choice) {
  std::vector<KernelCheck> checks;
  std::set<std::size_t> checked;
  for (bool barred = true; barred;) {
    barred = false;
    for (const std::size_t index : reachable()) {
      if (!checked.insert(index).second) continue;
      const KernelCheck& check = checks.emplace_back(judge(index));
      if (check.failure.empty()) continue;
      choice.bar(index, check.failure);
      barred = true;
    }
  }
  return checks;
}

inline bool any_failed(const std::vector<KernelCheck>& checks) {
  return std::ranges::any_of(checks, [](const KernelCheck& one) { return !one.failure.empty(); });
}

// Checks the device's operations and every kernel that `dispatcher` can reach, with each feature
// that it declares.
std::vector<KernelCheck> self_check(const Registry& registry, const Config& config,
                                    Dispatcher& dispatcher);

// Throws if one fails, because a device has only one implementation of these.
std::vector<KernelCheck> check_device_ops(const OpsEntry& entry, const Config& config,
                                          Device device);

}  // namespace latentia::detail::checking
