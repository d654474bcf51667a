// The kernels of a build. A registry is a plain value: a test copies one and adds its own.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "backends/interface/compressor_ops.hpp"
#include "backends/interface/device_ops.hpp"
#include "backends/interface/indexer_kernel.hpp"
#include "backends/interface/kernel.hpp"

namespace latentia::detail {

struct OpsEntry {
  std::string_view backend;
  DeviceType device;
  const DeviceOps* ops;
};

// Without measurements, earlier rows are preferred.
struct Registry {
  std::vector<KernelEntry> kernels;
  std::vector<OpsEntry> ops;
  std::vector<IndexerEntry> indexers;

  // `backend` is "auto" or the name of a row of `ops`.
  [[nodiscard]] const DeviceOps& ops_for(DeviceType type, std::string_view backend = "auto") const;
  // Those of `backend` if it has its own, and otherwise the device's first.
  [[nodiscard]] const DeviceOps& ops_beside(DeviceType type, std::string_view backend) const;
  [[nodiscard]] DeviceInfo info(Device device) const;
};

const Registry& builtin_registry();

// For a type of device that `Registry::ops_for` accepts.
const CompressorOps& compressor_ops_for(DeviceType type);

template <class Entry>
bool has_kernel(const std::vector<Entry>& entries, std::string_view name) {
  return std::ranges::any_of(entries, [name](const Entry& one) { return one.traits.name == name; });
}

}  // namespace latentia::detail
