#include "api/self_check/self_check.hpp"

#include <algorithm>
#include <map>

#include "api/self_check/trial.hpp"
#include "base/message.hpp"

namespace latentia::detail::checking {
namespace {

// One operation's trials. Its kernels share them, since the reference takes most of the time.
class Trials {
 public:
  Trials(const Config& config, const Dispatcher& dispatcher)
      : config_(config), dispatcher_(dispatcher) {}

  // Tries a plain call, and then one with all the features that the kernel declares.
  KernelCheck judge(const KernelEntry& entry) {
    KernelCheck check{std::string(entry.traits.name), entry.traits.operation};
    const FeatureSet features = call_features(entry.traits);
    judge(entry, {}, check);
    if (check.failure.empty() && !features.empty()) judge(entry, features, check);
    if (check.failure.empty() && entry.traits.features.contains(Feature::shared_prefixes))
      judge(entry, {Feature::shared_prefixes}, check);
    return check;
  }

 private:
  void judge(const KernelEntry& entry, FeatureSet features, KernelCheck& check) {
    std::string names;
    for (const Feature feature : features.members()) append_item(names, name_of(feature));
    std::unique_ptr<Trial>& trial = trials_[names];
    if (!trial) trial = make_trial(entry.traits.operation, config_, features);
    try {
      trial->judge(entry, dispatcher_.device(), dispatcher_.ops(), check.error);
    } catch (const Error& error) {
      check.failure = names.empty() ? error.what() : message("with ", names, ", ", error.what());
    }
  }

  const Config& config_;
  const Dispatcher& dispatcher_;
  std::map<std::string, std::unique_ptr<Trial>> trials_;  // By the names of their features.
};

}  // namespace

std::vector<KernelCheck> self_check(const Registry& registry, const Config& config,
                                    Dispatcher& dispatcher) {
  // These come first, so that no kernel has been barred if they throw.
  const OpsEntry& ops = *std::ranges::find(registry.ops, &dispatcher.ops(), &OpsEntry::ops);
  std::vector<KernelCheck> checks = check_device_ops(ops, config, dispatcher.device().device);

  for (const Operation operation : kAttentionOperations) {
    Trials trials(config, dispatcher);
    const auto judge = [&](std::size_t index) { return trials.judge(registry.kernels[index]); };
    std::ranges::move(
        check_reachable([&] { return dispatcher.reachable(operation); }, judge, dispatcher),
        std::back_inserter(checks));
  }
  return checks;
}

}  // namespace latentia::detail::checking
