#include "api/workspace.hpp"

#include <algorithm>
#include <memory>

#include "latentia/attention.hpp"

namespace latentia {
namespace detail {
namespace {

constexpr std::size_t kAlignment = 256;

template <class Entry, class Size>
std::size_t largest_scratch(const std::vector<Entry>& entries, Size Entry::*size,
                            const Config& config, const DeviceInfo& device) {
  std::size_t bytes = 0;
  for (const Entry& entry : entries) {
    if (entry.*size != nullptr && !entry.refusal(config, device)) {
      bytes = std::max(bytes, (entry.*size)(config, device));
    }
  }
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

WorkspaceLayout::WorkspaceLayout(const Registry& registry, const Config& config,
                                 const DeviceInfo& device)
    : decode_bytes_(largest_scratch(registry.decode, &DecodeEntry::scratch_bytes, config, device)),
      prefill_bytes_(
          largest_scratch(registry.prefill, &PrefillEntry::scratch_bytes, config, device)),
      sparse_bytes_(
          largest_scratch(registry.decode, &DecodeEntry::sparse_scratch_bytes, config, device)) {}

std::size_t WorkspaceLayout::bytes() const {
  // One unit to align the start, and one for the fault word.
  return 2 * kAlignment + decode_bytes_ + prefill_bytes_ + sparse_bytes_;
}

Regions WorkspaceLayout::divide(void* memory) const {
  std::size_t space = bytes();
  void* start = std::align(kAlignment, bytes() - kAlignment, memory, space);
  std::byte* decode = static_cast<std::byte*>(start) + kAlignment;
  std::byte* prefill = decode + decode_bytes_;
  return {static_cast<FaultWord*>(start), decode, prefill, prefill + prefill_bytes_};
}

}  // namespace detail

std::size_t workspace_bytes(const Config& config, Device device) {
  validate(config);
  const detail::Registry& registry = detail::builtin_registry();
  return detail::WorkspaceLayout(registry, config, registry.info(device)).bytes();
}

}  // namespace latentia
