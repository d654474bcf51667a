#include "api/workspace.hpp"

#include <bit>
#include <cstdint>

namespace latentia::detail {
namespace {

constexpr std::size_t kAlignment = 256;

}  // namespace

std::size_t WorkspaceLayout::aligned(std::size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

std::size_t WorkspaceLayout::bytes() const {
  std::size_t total = 2 * kAlignment;  // One unit aligns the start, and one holds the fault word.
  for (const auto& [operation, size] : region_bytes_) total += size;
  return total;
}

FaultWord* WorkspaceLayout::fault(void* memory) {
  const auto address = std::bit_cast<std::uintptr_t>(memory);
  void* start = static_cast<std::byte*>(memory) + (aligned(address) - address);
  return static_cast<FaultWord*>(start);
}

std::byte* WorkspaceLayout::scratch(void* memory, Operation operation) const {
  auto* region = static_cast<std::byte*>(static_cast<void*>(fault(memory))) + kAlignment;
  for (const auto& [earlier, size] : region_bytes_) {
    if (earlier < operation) region += size;
  }
  return region;
}

}  // namespace latentia::detail
