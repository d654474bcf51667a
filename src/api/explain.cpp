#include <algorithm>

#include "api/planning.hpp"
#include "base/message.hpp"
#include "dispatch/dispatcher.hpp"

namespace latentia {

std::vector<KernelReport> explain(const Config& config, Device device, const BatchShape& shape,
                                  const Dispatch& dispatch,
                                  const std::vector<Operation>& operations) {
  const detail::DeviceInfo info = detail::builtin_registry().info(device);
  return detail::explain(config, info, shape, dispatch, operations);
}

std::vector<KernelReport> detail::explain(const Config& config, const DeviceInfo& device,
                                          const BatchShape& shape, const Dispatch& dispatch,
                                          const std::vector<Operation>& operations) {
  validate(config);
  const Dispatcher dispatcher(builtin_registry(), config, device, dispatch);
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
