// Reading the caller's tensors and the metadata that no one has checked yet.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "backends/interface/cache.hpp"
#include "base/fault.hpp"
#include "base/request_rows.hpp"
#include "latentia/tensor.hpp"

namespace latentia::detail::cpu {

inline std::byte* address(const TensorView& tensor, std::int64_t first, std::int64_t second = 0) {
  if (tensor.data == nullptr) return nullptr;  // It has no elements.
  const std::int64_t offset = first * tensor.strides[0] + second * tensor.strides[1];
  return static_cast<std::byte*>(tensor.data) + offset * element_bytes(tensor.dtype);
}

template <class Element>
Element& element(const TensorView& tensor, std::int64_t first, std::int64_t second = 0) {
  return static_cast<Element*>(tensor.data)[first * tensor.strides[0] + second * tensor.strides[1]];
}

inline std::ptrdiff_t row_bytes(const TensorView& tensor) {
  return tensor.shape[tensor.rank - 1] * element_bytes(tensor.dtype);
}

// Any thread may call it.
inline void report(FaultWord* fault, FaultKind kind, std::int64_t index, std::int64_t value) {
  using Limits = std::numeric_limits<std::int32_t>;
  const Fault found{
      kind, static_cast<std::int32_t>(std::min<std::int64_t>(index, Fault::kMaxIndex)),
      static_cast<std::int32_t>(std::clamp<std::int64_t>(value, Limits::min(), Limits::max()))};
#pragma omp critical(latentia_fault)
  *fault = std::max(*fault, found.pack());
}

// Reads a request's range, and records a fault unless it lies in order within `rows`.
inline RequestRows checked_rows(const TensorView& indptr, int request, std::int64_t rows,
                                FaultKind kind, FaultWord* fault) {
  const auto range = RequestRows::read(static_cast<const std::int32_t*>(indptr.data), request,
                                       static_cast<int>(indptr.shape[0] - 1));
  if (!range.lies_within(rows)) report(fault, kind, request, range.end);
  return range;
}

// A cache and its block table.
struct PagedCache {
  const Cache& cache;
  const TensorView& block_table;

  // Whether a request's keys from `first` to `end` all lie in the cache. If not, records a fault.
  bool check(int request, std::int64_t first, std::int64_t end, FaultWord* fault) const {
    const std::int64_t page_size = cache.page_size;
    if (first < 0 || end < first || end > block_table.shape[1] * page_size) {
      report(fault, FaultKind::kv_len, request, first < 0 ? first : end);
      return false;
    }
    for (std::int64_t column = first / page_size; column * page_size < end; ++column) {
      const int page = element<std::int32_t>(block_table, request, column);
      if (page < 0 || page >= cache.pages) {
        report(fault, FaultKind::page, request, page);
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] StoredToken token(int request, std::int64_t key) const {
    const std::int64_t page_size = cache.page_size;
    return cache.token(element<std::int32_t>(block_table, request, key / page_size),
                       key % page_size);
  }
};

}  // namespace latentia::detail::cpu
