#include <algorithm>

#include "base/message.hpp"
#include "dispatch/dispatcher.hpp"

namespace latentia {

std::vector<KernelReport> explain(const Config& config, Device device, const BatchShape& shape,
                                  const Dispatch& dispatch,
                                  const std::vector<Operation>& operations) {
  using namespace detail;
  const Registry& registry = builtin_registry();
  const DeviceInfo info = registry.info(device);
  validate(config);
  const Dispatcher dispatcher(registry, config, info, dispatch);
  std::vector<KernelReport> reports;
  for (const Operation operation : operations) {
    if (std::ranges::count(kAttentionOperations, operation) == 0) {
      fail("operations holds '", name_of(operation), "', which is no operation of an Attention");
    }
    std::ranges::move(dispatcher.report(operation, shape), std::back_inserter(reports));
  }
  return reports;
}

}  // namespace latentia
