// Tensors as kernels see them: typed, with 64-bit offsets, and read in 16-byte chunks.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/primitives.cuh"
#include "latentia/tensor.hpp"

namespace latentia::detail::gpu {

using Chunk = uint4;

// A tensor indexed by its first one or two axes. `Item` may be wider than the tensor's elements.
template <class Item>
class Strided {
 public:
  explicit Strided(const TensorView& view)
      : data_(static_cast<char*>(view.data)),
        outer_bytes_(view.strides[0] * element_bytes(view.dtype)),
        inner_bytes_(view.strides[1] * element_bytes(view.dtype)) {}

  __device__ Item* at(std::int64_t outer, std::int64_t inner = 0) const {
    return reinterpret_cast<Item*>(data_ + outer * outer_bytes_ + inner * inner_bytes_);
  }

 private:
  char* data_;
  std::int64_t outer_bytes_;
  std::int64_t inner_bytes_;
};

// The length of a tensor's last axis.
inline int row_chunks(const TensorView& view) {
  return static_cast<int>(view.shape[view.rank - 1] * element_bytes(view.dtype) / sizeof(Chunk));
}

// For a fault's value, which has 32 bits.
__device__ inline int saturate(std::int64_t value) {
  return static_cast<int>(min(value, std::int64_t{std::numeric_limits<int>::max()}));
}

// A chunk's values in float32.
template <class Element>
struct Unpacked {
  static constexpr int kCount = sizeof(Chunk) / sizeof(Element);
  float values[kCount];

  __device__ explicit Unpacked(Chunk chunk) {
    const std::uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if constexpr (std::is_same_v<Element, float>) {
        values[word] = __uint_as_float(words[word]);
      } else {
        const float2 pair = unpack_pair<Element>(words[word]);
        values[2 * word] = pair.x;
        values[2 * word + 1] = pair.y;
      }
    }
  }

  [[nodiscard]] __device__ Chunk pack() const {
    const auto word = [this](int index) {
      if constexpr (std::is_same_v<Element, float>) {
        return __float_as_uint(values[index]);
      } else {
        return pack_pair<Element>(values[2 * index], values[2 * index + 1]);
      }
    };
    return {word(0), word(1), word(2), word(3)};
  }
};

}  // namespace latentia::detail::gpu
