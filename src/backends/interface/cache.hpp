// One layer's paged cache, as back ends get it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/layout.hpp"
#include "latentia/tensor.hpp"

namespace latentia::detail {

// A token's row in the first plane of its page, and its block scales.
struct StoredToken {
  std::byte* row;
  std::byte* scales;
};

// Kernels take it by value, so it holds no more than they need.
struct Cache {
  std::byte* data = nullptr;
  std::int64_t page_bytes = 0;   // From one page to the next.
  std::int64_t token_bytes = 0;  // The stride of the tensor's second axis.
  int pages = 0;
  int page_size = 1;
  CacheLayout layout;
  const float* scale = nullptr;  // On the device. Only Scaling::per_cache has one.

  Cache() = default;

  // `tensor` is [pages, page_size, layout.tensor_width()].
  Cache(const TensorView& tensor, const CacheLayout& tensor_layout,
        const float* cache_scale = nullptr)
      : data(static_cast<std::byte*>(tensor.data)),
        page_bytes(tensor.strides[0] * element_bytes(tensor.dtype)),
        token_bytes(tensor.strides[1] * element_bytes(tensor.dtype)),
        pages(static_cast<int>(tensor.shape[0])),
        page_size(static_cast<int>(tensor.shape[1])),
        layout(tensor_layout),
        scale(cache_scale) {}

  // Validation keeps it below 2^31.
  [[nodiscard]] constexpr int slots() const { return pages * page_size; }
  [[nodiscard]] constexpr bool has_dense_pages() const {
    return token_bytes == layout.token_bytes();
  }

  // Only code on the cache's device may call it.
  [[nodiscard]] constexpr float whole_scale() const { return scale != nullptr ? *scale : 1; }

  [[nodiscard]] constexpr StoredToken token(std::int64_t page, std::int64_t offset) const {
    const TokenOffsets offsets = layout.offsets(offset, page_size, token_bytes);
    std::byte* const start = data + page * page_bytes;
    return {start + offsets.row, start + offsets.scales};
  }

  [[nodiscard]] constexpr StoredToken at_slot(int slot) const {
    return token(slot / page_size, slot % page_size);
  }
};

}  // namespace latentia::detail
