#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx/divisor.hpp"
#include "latentia/tensor.hpp"

namespace latentia::detail::gpu {

constexpr int kElementBytes = 2;  // Of the queries and the outputs.

// A [tokens, heads, ...] tensor.
struct RowTensor {
  std::byte* data;
  std::int64_t token_bytes;
  std::int64_t head_bytes;

  static RowTensor of(const TensorView& view) {
    const std::int64_t bytes = element_bytes(view.dtype);
    return {static_cast<std::byte*>(view.data), view.strides[0] * bytes, view.strides[1] * bytes};
  }

  __device__ std::byte* row(int index, const Divisor& heads) const {
    const int token = heads.quotient(index);
    return data + token * token_bytes + (index - token * heads.value()) * head_bytes;
  }
};

}  // namespace latentia::detail::gpu
