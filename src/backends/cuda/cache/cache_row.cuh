// One token's row of the cache, in any format, written and read as 16-bit values.
//
// native:     latent, rotary part.
// fp8:        both as e4m3, divided by the cache's scale.
// fp8_block:  latent as e4m3, a float32 scale for each 128 of its values, rotary part as bfloat16.
// FP8 rows are moved 8 bytes at a time, as those of fp8_block need not be multiples of 16.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/ptx/strided.cuh"
#include "latentia/config.hpp"

namespace latentia::detail::gpu {

struct RowLayout {
  static constexpr int kChunkValues = 8;
  static constexpr int kChunksPerScale = 128 / kChunkValues;

  CacheFormat format;
  int latent_chunks, rope_chunks;  // Of 16-bit values.
  const float* scale;

  [[nodiscard]] __device__ int latent_bytes() const {
    return latent_chunks * (format == CacheFormat::native ? 2 * kChunkValues : kChunkValues);
  }

  [[nodiscard]] __device__ int rope_offset() const {
    const int scales =
        format == CacheFormat::fp8_block ? ceil_div(latent_chunks, kChunksPerScale) : 0;
    return latent_bytes() + scales * static_cast<int>(sizeof(float));
  }
};

// Four 16-bit values.
using HalfChunk = uint2;

template <class From, class To>
__device__ inline HalfChunk convert(HalfChunk values) {
  if constexpr (std::is_same_v<From, To>) return values;
  const float2 low = unpack_pair<From>(values.x);
  const float2 high = unpack_pair<From>(values.y);
  return {pack_pair<To>(low.x, low.y), pack_pair<To>(high.x, high.y)};
}

// A true division, so that the bytes are those of any other writer of the format.
template <class Element>
__device__ inline std::uint32_t quantise(HalfChunk values, float scale) {
  if (scale == 0) scale = 1;  // That of a block of zeros.
  const auto pair = [scale](std::uint32_t bits) -> std::uint32_t {
    const float2 both = unpack_pair<Element>(bits);
    return __nv_cvt_float2_to_fp8x2({both.x / scale, both.y / scale}, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(values.x) | pair(values.y) << 16;
}

template <class Element>
__device__ inline HalfChunk dequantise(std::uint32_t stored, float scale) {
  const auto pair = [scale](std::uint16_t bits) {
    const float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(bits, __NV_E4M3));
    return pack_pair<Element>(both.x * scale, both.y * scale);
  };
  return {pair(stored), pair(stored >> 16)};
}

template <class Element>
class RowWriter {
 public:
  // Writes nothing if `row` is null.
  __device__ RowWriter(const RowLayout& layout, std::byte* row) : layout_(layout), row_(row) {}

  // A whole warp calls this, each lane with the chunk after its neighbour's. Chunks past the
  // latent's end must be zeros.
  __device__ void store_latent(int index, Chunk values) const {
    if (row_ == nullptr) return;
    const bool exists = index < layout_.latent_chunks;
    if (layout_.format == CacheFormat::native) {
      if (exists) reinterpret_cast<Chunk*>(row_)[index] = values;
      return;
    }
    const float scale = layout_.format == CacheFormat::fp8 ? *layout_.scale : block_scale(values);
    if (!exists) return;
    if (layout_.format == CacheFormat::fp8_block && index % RowLayout::kChunksPerScale == 0) {
      auto* scales = reinterpret_cast<float*>(row_ + layout_.latent_bytes());
      scales[index / RowLayout::kChunksPerScale] = scale;
    }
    reinterpret_cast<uint2*>(row_)[index] = {quantise<Element>({values.x, values.y}, scale),
                                             quantise<Element>({values.z, values.w}, scale)};
  }

  __device__ void store_rope(int index, HalfChunk values) const {
    if (row_ == nullptr) return;
    std::byte* rope = row_ + layout_.rope_offset();
    if (layout_.format == CacheFormat::fp8) {
      reinterpret_cast<std::uint32_t*>(rope)[index] = quantise<Element>(values, *layout_.scale);
    } else {
      reinterpret_cast<HalfChunk*>(rope)[index] =
          layout_.format == CacheFormat::native ? values : convert<Element, __nv_bfloat16>(values);
    }
  }

  // `threads` threads call this, numbered by `thread`.
  __device__ void copy_rope(const Chunk* rope, int thread, int threads) const {
#pragma unroll 1
    for (int index = thread; index < 2 * layout_.rope_chunks; index += threads) {
      store_rope(index, reinterpret_cast<const HalfChunk*>(rope)[index]);
    }
  }

 private:
  // Finite even for an infinite value, which then saturates instead of giving inf / inf.
  __device__ static float block_scale(Chunk values) {
    constexpr float kLargestStored = 448;
    float largest = 0;
    for (const float value : Unpacked<Element>(values).values) {
      largest = fmaxf(largest, fabsf(value));
    }
    for (int distance = 1; distance < RowLayout::kChunksPerScale; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    return fminf(largest, std::numeric_limits<float>::max()) / kLargestStored;
  }

  const RowLayout& layout_;
  std::byte* row_;
};

// Chunk `index` of a row's real values: the latent's chunks, then the rotary part's.
template <class Element>
__device__ Chunk load_chunk(const RowLayout& layout, const std::byte* row, int index) {
  if (layout.format == CacheFormat::native)
    return __ldg(reinterpret_cast<const Chunk*>(row) + index);
  HalfChunk low, high;
  if (layout.format == CacheFormat::fp8_block && index >= layout.latent_chunks) {
    const auto* rope = reinterpret_cast<const HalfChunk*>(row + layout.rope_offset());
    low = convert<__nv_bfloat16, Element>(__ldg(rope + 2 * (index - layout.latent_chunks)));
    high = convert<__nv_bfloat16, Element>(__ldg(rope + 2 * (index - layout.latent_chunks) + 1));
  } else {
    const auto* scales = reinterpret_cast<const float*>(row + layout.latent_bytes());
    const float scale =
        __ldg(layout.format == CacheFormat::fp8 ? layout.scale
                                                : scales + index / RowLayout::kChunksPerScale);
    const uint2 stored = __ldg(reinterpret_cast<const uint2*>(row) + index);
    low = dequantise<Element>(stored.x, scale);
    high = dequantise<Element>(stored.y, scale);
  }
  return {low.x, low.y, high.x, high.y};
}

}  // namespace latentia::detail::gpu
