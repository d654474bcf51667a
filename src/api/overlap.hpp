// Kernels write results while other threads still read, so what a call writes needs its own memory.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>

#include "latentia/tensor.hpp"

namespace latentia::detail {

// A validated argument, and the addresses between which its bytes lie. The view must outlive this.
struct NamedMemory {
  NamedMemory(const char* name, const TensorView& view);
  NamedMemory(const char* name, const std::optional<TensorView>& view);

  const char* name;
  const TensorView* view = nullptr;
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;  // Zero if it has no elements.
};

// Whether a byte belongs to both. Views that interleave, as a matrix's columns do, share none.
[[nodiscard]] bool shares_memory(const NamedMemory& a, const NamedMemory& b);

// Requires that each of `written` shares no byte with another, or with any of `read`.
void require_apart(std::initializer_list<NamedMemory> written,
                   std::initializer_list<NamedMemory> read);

}  // namespace latentia::detail
