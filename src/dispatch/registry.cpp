#include "dispatch/registry.hpp"

#include "backends/cpu/kernels.hpp"
#include "backends/reference/kernels.hpp"
#include "base/message.hpp"

#ifdef LATENTIA_WITH_CUDA
#include "backends/cuda/ops.hpp"
#include "backends/portable/kernels.hpp"
#endif

#ifdef LATENTIA_WITH_HOPPER
#include "backends/hopper/decode/kernels.hpp"
#include "backends/hopper/indexer/kernels.hpp"
#include "backends/hopper/prefill/kernels.hpp"
#endif

namespace latentia::detail {
namespace {

template <class Entry>
void add(std::vector<Entry>& entries, const std::vector<Entry>& more) {
  entries.insert(entries.end(), more.begin(), more.end());
}

Registry collect_kernels() {
  Registry registry;
#ifdef LATENTIA_WITH_HOPPER
  add(registry.kernels, hopper_decode_entries());
  add(registry.kernels, hopper_sparse_entries());
  add(registry.kernels, hopper_prefill_entries());
  registry.indexers.push_back(hopper_indexer_entry());
#endif

#ifdef LATENTIA_WITH_CUDA
  add(registry.kernels, portable_decode_entries());
  add(registry.kernels, portable_prefill_entries());
  registry.indexers.push_back(portable_indexer_entry());
  registry.ops.push_back({"cuda", DeviceType::cuda, &cuda_ops()});
#endif

  add(registry.kernels, cpu_entries());
  add(registry.indexers, cpu_indexer_entries());
  registry.ops.push_back({"cpu", DeviceType::cpu, &cpu_ops()});

  add(registry.kernels, reference_entries());
  registry.indexers.push_back(reference_indexer_entry());
  registry.ops.push_back({"reference", DeviceType::cpu, &reference_ops()});
  return registry;
}

}  // namespace

const DeviceOps& Registry::ops_for(DeviceType type, std::string_view backend) const {
  for (const OpsEntry& entry : ops) {
    if (entry.device == type && (backend == "auto" || backend == entry.backend)) return *entry.ops;
  }
  std::string valid;
  for (const OpsEntry& entry : ops) {
    if (entry.device == type) append_item(valid, entry.backend);
  }
  if (valid.empty()) {
    fail("device is cuda, but Latentia was built without CUDA; install it again with nvcc on PATH");
  }
  fail("backend is '", backend, "'; on this device it must be one of auto, ", valid);
}

const DeviceOps& Registry::ops_beside(DeviceType type, std::string_view backend) const {
  for (const OpsEntry& entry : ops) {
    if (entry.device == type && entry.backend == backend) return *entry.ops;
  }
  return ops_for(type);
}

DeviceInfo Registry::info(Device device) const {
  if (device.type == DeviceType::cpu && device.index != 0) {
    fail("device is cpu with index ", device.index, "; the CPU's index must be 0");
  }
  return ops_for(device.type).info(device.index);
}

const CompressorOps& compressor_ops_for([[maybe_unused]] DeviceType type) {
#ifdef LATENTIA_WITH_CUDA
  if (type == DeviceType::cuda) return cuda_compressor_ops();
#endif
  return cpu_compressor_ops();
}

const Registry& builtin_registry() {
  static const Registry registry = collect_kernels();
  return registry;
}

}  // namespace latentia::detail
