// The workspace holds the fault word, and a region each for decode, prefill and sparse attention.
#pragma once

#include <cstddef>

#include "dispatch/registry.hpp"

namespace latentia::detail {

struct Regions {
  FaultWord* fault = nullptr;
  std::byte* decode = nullptr;
  std::byte* prefill = nullptr;
  std::byte* sparse = nullptr;
};

// Sized for every kernel that can run, so that it does not depend on what dispatch prefers.
class WorkspaceLayout {
 public:
  WorkspaceLayout(const Registry& registry, const Config& config, const DeviceInfo& device);

  [[nodiscard]] std::size_t bytes() const;
  // `memory` holds bytes() and needs no alignment.
  [[nodiscard]] Regions divide(void* memory) const;

 private:
  std::size_t decode_bytes_;
  std::size_t prefill_bytes_;
  std::size_t sparse_bytes_;
};

}  // namespace latentia::detail
