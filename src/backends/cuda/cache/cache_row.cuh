// One token of the cache, in any format, written and read as 16-bit values.
//
// FP8 rows are moved at most 8 bytes at a time, as those of fp8_block need not be multiples of 16.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/ptx/strided.cuh"
#include "backends/interface/cache.hpp"

namespace latentia::detail::gpu {

constexpr int kChunkValues = 8;

// How many chunks a segment fills as 16-bit values.
__device__ constexpr int chunks_of(const Segment& segment) { return segment.values / kChunkValues; }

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
  // Writes nothing if the token's row is null.
  __device__ RowWriter(const Cache& cache, StoredToken token) : cache_(cache), token_(token) {}

  // A whole warp calls this, each lane with the chunk after its neighbour's. Chunks past the
  // latent's end must be zeros.
  __device__ void store_latent(int index, Chunk values) const {
    if (token_.row == nullptr) return;
    const CacheLayout& layout = cache_.layout;
    const bool exists = index < chunks_of(layout.latent);
    if (!layout.latent.is_e4m3()) {
      if (exists) reinterpret_cast<Chunk*>(token_.row)[index] = values;
      return;
    }
    float scale = cache_.whole_scale();
    if (layout.blocks > 0) {
      const int block_chunks = layout.block_values / kChunkValues;
      const float largest = largest_in_block(values, block_chunks);
      scale = block_scale(largest, layout.least_power);
      if (exists && index % block_chunks == 0) {
        layout.store_scale(index / block_chunks, largest, token_.scales);
      }
    }
    if (!exists) return;
    // An indexer's pages of an odd number of keys are aligned to only 4 bytes.
    auto* words = reinterpret_cast<std::uint32_t*>(token_.row) + 2 * index;
    words[0] = quantise<Element>({values.x, values.y}, scale);
    words[1] = quantise<Element>({values.z, values.w}, scale);
  }

  __device__ void store_rope(int index, HalfChunk values) const {
    if (token_.row == nullptr) return;
    const Segment& segment = cache_.layout.rope;
    std::byte* rope = token_.row + segment.offset;
    if (segment.is_e4m3()) {
      reinterpret_cast<std::uint32_t*>(rope)[index] =
          quantise<Element>(values, cache_.whole_scale());
    } else {
      reinterpret_cast<HalfChunk*>(rope)[index] =
          segment.type == DType::bfloat16 ? convert<Element, __nv_bfloat16>(values) : values;
    }
  }

  // `threads` threads call this, numbered by `thread`.
  __device__ void copy_rope(const Chunk* rope, int thread, int threads) const {
#pragma unroll 1
    for (int index = thread; index < 2 * chunks_of(cache_.layout.rope); index += threads) {
      store_rope(index, reinterpret_cast<const HalfChunk*>(rope)[index]);
    }
  }

 private:
  __device__ static float largest_in_block(Chunk values, int block_chunks) {
    float largest = 0;
    for (const float value : Unpacked<Element>(values).values) {
      largest = fmaxf(largest, fabsf(value));
    }
    for (int distance = 1; distance < block_chunks; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    return largest;
  }

  const Cache& cache_;
  StoredToken token_;
};

// Chunk `index` of a token's real values: the latent's chunks, then the rotary part's.
template <class Element>
__device__ Chunk load_chunk(const Cache& cache, StoredToken token, int index) {
  const CacheLayout& layout = cache.layout;
  if (!layout.latent.is_e4m3()) return __ldg(reinterpret_cast<const Chunk*>(token.row) + index);
  const bool is_rope = index >= chunks_of(layout.latent);
  const std::byte* segment = token.row + (is_rope ? layout.rope.offset : 0);
  if (is_rope) index -= chunks_of(layout.latent);
  HalfChunk low, high;
  if (is_rope && !layout.rope.is_e4m3()) {
    const auto* rope = reinterpret_cast<const HalfChunk*>(segment);
    low = convert<__nv_bfloat16, Element>(__ldg(rope + 2 * index));
    high = convert<__nv_bfloat16, Element>(__ldg(rope + 2 * index + 1));
  } else {
    const float scale = layout.scale_of(index * kChunkValues, token.scales, cache.whole_scale());
    const uint2 stored = __ldg(reinterpret_cast<const uint2*>(segment) + index);
    low = dequantise<Element>(stored.x, scale);
    high = dequantise<Element>(stored.y, scale);
  }
  return {low.x, low.y, high.x, high.y};
}

}  // namespace latentia::detail::gpu
