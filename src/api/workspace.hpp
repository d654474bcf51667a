// The workspace holds the fault word, and a region of scratch for each operation.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <vector>

#include "backends/interface/entry.hpp"

namespace latentia::detail {

// Sized for every kernel that can run, so that it does not depend on what dispatch prefers.
class WorkspaceLayout {
 public:
  template <class Settings>
  WorkspaceLayout(const std::vector<EntryOf<Settings>>& entries, const Settings& config,
                  const DeviceInfo& device) {
    for (const EntryOf<Settings>& entry : entries) {
      if (entry.refusal(config, device)) continue;
      std::size_t& size = region_bytes_[entry.traits.operation];
      size = std::max(size, aligned(entry.scratch_bytes(config, device)));
    }
  }

  [[nodiscard]] std::size_t bytes() const;
  // `memory` holds bytes() and needs no alignment.
  [[nodiscard]] static FaultWord* fault(void* memory);
  [[nodiscard]] std::byte* scratch(void* memory, Operation operation) const;

 private:
  static std::size_t aligned(std::size_t bytes);

  std::map<Operation, std::size_t> region_bytes_;
};

}  // namespace latentia::detail
