// Checks of everything that the host can see of a tensor. They build no strings unless they fail.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>

#include "backends/interface/cache.hpp"
#include "latentia/attention.hpp"

namespace latentia::detail {

constexpr std::int64_t kAnySize = -1;
constexpr std::int64_t kMaxInt32 = std::numeric_limits<std::int32_t>::max();

// The shape that an argument must have, and how the documentation spells it.
struct Shape {
  const char* spelling;
  std::initializer_list<std::int64_t> sizes;
};

// Each check returns the view that kernels get. A caller's stride for an axis of one element, or
// for a tensor of none, may be anything, so it is replaced by one that is aligned.
class Arguments {
 public:
  Arguments(Device device, DType dtype) : device_(device), dtype_(dtype) {}

  // Rows of the model's dtype: dense, and aligned to 16 bytes on a GPU.
  TensorView input(const char* name, const TensorView& view, const Shape& shape) const;
  // The same, with no element stored twice.
  TensorView output(const char* name, const TensorView& view, const Shape& shape) const;
  // Dense on the last axis, with no alignment beyond the element's own.
  TensorView plain(const char* name, const TensorView& view, DType dtype, const Shape& shape) const;
  // The same, to be written to.
  TensorView plain_output(const char* name, const TensorView& view, DType dtype,
                          const Shape& shape) const;
  // The row offsets that set a call's number of requests.
  TensorView indptr(const char* name, const TensorView& view, int max_batch) const;
  // One int32 or int64 for each token.
  TensorView indices(const char* name, const TensorView& view, std::int64_t tokens) const;
  // float32 [T, H] to go with `out`, with any strides.
  TensorView lse(const char* name, const TensorView& view, const TensorView& out) const;
  // The same, to be written to.
  TensorView lse_output(const char* name, const TensorView& view, const TensorView& out) const;
  // At least `needed` dense uint8.
  TensorView bytes(const char* name, const TensorView& view, std::int64_t needed) const;

  // [pages, page_size, row] in this format and layout. `page_size` may be kAnySize.
  [[nodiscard]] Cache cache(const char* name, const TensorView& view, const Format& format,
                            const CacheLayout& layout, std::int64_t page_size, bool written) const;
  // The address of the cache's scale; null if the format has none.
  [[nodiscard]] const float* scale(const std::optional<TensorView>& view,
                                   const Format& format) const;

  // `out` and `lse` of a call that writes `shape`.
  [[nodiscard]] Output result(const Output& given, const Shape& shape) const;

 private:
  TensorView strided(const char* name, const TensorView& view, DType dtype,
                     const Shape& shape) const;

  Device device_;
  DType dtype_;
};

template <class Settings>
const Settings& validated(const Settings& config) {
  validate(config);
  return config;
}

// Requires that `name` has no more than `limit` of `what`.
void require_at_most(const char* name, std::int64_t count, const char* what, const char* limit_name,
                     std::int64_t limit);

void require_pages(std::int64_t pages, int page_size);

}  // namespace latentia::detail
