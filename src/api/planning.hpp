// The public queries that run nothing, for a device that is only described and need not be here.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "backends/interface/entry.hpp"
#include "latentia/dispatch.hpp"
#include "latentia/indexer.hpp"

namespace latentia::detail {

std::size_t workspace_bytes(const Config& config, const DeviceInfo& device);
std::size_t workspace_bytes(const IndexerConfig& config, const DeviceInfo& device);

std::vector<KernelReport> explain(const Config& config, const DeviceInfo& device,
                                  const BatchShape& shape, const Dispatch& dispatch,
                                  const std::vector<Operation>& operations);
std::vector<KernelReport> explain(const IndexerConfig& config, const DeviceInfo& device,
                                  const BatchShape& shape, std::string_view backend);

}  // namespace latentia::detail
