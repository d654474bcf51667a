// The e4m3 operands of rounded.cuh: keys as the cache stores them, and queries once rounded.
#pragma once

#include "backends/hopper/decode/tile.cuh"
#include "formats/layout.hpp"

namespace latentia::detail::hopper {

// Four values as e4m3, the first at the lowest address. Larger ones than it holds become 448.
__device__ inline std::uint32_t pack_e4m3(float2 low, float2 high) {
  std::uint32_t bytes;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y));
  return bytes;
}

// An `fp8` cache's keys, laid out as Tile is, but in panels of bytes.
struct ByteTile {
  static constexpr bool kIsSwizzled = true;
  static constexpr int kPanels = 9;
  static constexpr int kGroupBytes = kPanels * kBytePanelGroup;
  static constexpr int kBoxBytes = kGroupBytes;
  static constexpr int kBytes = kTileKeys / kGroupRows * kGroupBytes;

  std::uint32_t address;

  __device__ std::uint32_t group(unsigned index) const { return address + index * kGroupBytes; }

  __device__ std::uint32_t chunk(unsigned key, unsigned panel, unsigned index) const {
    return group(key / kGroupRows) + panel * kBytePanelGroup +
           byte_swizzled(key % kGroupRows, index);
  }

  __device__ ByteOperand operand() const { return ByteOperand(address, kGroupBytes); }

  // Eight lanes start copying one row in, two panels at a time, or zeros unless `valid`.
  __device__ void load_key(int key, const std::byte* source, int /*rope_dim*/, bool valid,
                           CachePolicy policy) const {
    const unsigned own = lane_index() % kPanelChunks;
    const std::uint32_t destination = chunk(key, own / 4, own % 4);
    source = opaque(source + own * kChunkBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; panel += 2) {
      if (panel + own / 4 < kPanels) {
        copy_async(destination + panel * kBytePanelGroup, source + panel * kPanelColumns, valid,
                   policy);
      }
    }
  }
};

// Eight lanes round one row of queries in place, into the first half of its panels. The result
// turns the row's products into multiples of `unit`, and is positive, as the softmax needs.
template <class Element, class QueryTile>
__device__ float round_queries(QueryTile queries, int row, float unit) {
  using Pair = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;
  constexpr float kLeastScale = 0x1p-100F;
  const unsigned own = lane_index() % kPanelChunks;
  uint4 chunks[ByteTile::kPanels];
  Pair magnitudes = {};
#pragma unroll
  for (int panel = 0; panel < ByteTile::kPanels; ++panel) {
    const uint4 chunk = chunks[panel] = load_shared<uint4>(queries.chunk(row, panel, own));
    for (const std::uint32_t pair : {chunk.x, chunk.y, chunk.z, chunk.w}) {
      magnitudes = __hmax2(magnitudes, __habs2(reinterpret_cast<const Pair&>(pair)));
    }
  }
  float largest = fmaxf(__low2float(magnitudes), __high2float(magnitudes));
  for (const int distance : {1, 2, 4}) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  // With a power of two, queries that were e4m3 values already lose nothing.
  const float scale = block_scale(largest, kLeastScale);
  const float factor = copysignf(fast_reciprocal(scale), unit);
  const auto scaled = [&](std::uint32_t pair) {
    const float2 values = unpack_pair<Element>(pair);
    return float2{values.x * factor, values.y * factor};
  };
  __syncwarp();
#pragma unroll
  for (int panel = 0; panel < ByteTile::kPanels; ++panel) {
    const uint4 chunk = chunks[panel];
    store_shared(queries.chunk(row, panel / 2, panel % 2 * 4 + own / 2) + own % 2 * 8,
                 uint2{pack_e4m3(scaled(chunk.x), scaled(chunk.y)),
                       pack_e4m3(scaled(chunk.z), scaled(chunk.w))});
  }
  return fmaxf(fabsf(unit) * scale, std::numeric_limits<float>::min());
}

}  // namespace latentia::detail::hopper
