// A tile of an FP8 cache in shared memory, and how its keys reach the registers.
//
// Rows keep the cache's bytes, followed by the scales if those have a plane of their own. Groups of
// eight keys lie one chunk more than their size apart, and an 8 x 8 matrix takes one key from each
// group, so that ldmatrix meets no bank twice. Row g of matrix j is thus key 8g + j, and stands at
// place 8j + g on the products' axis of keys.
#pragma once

#include "backends/hopper/decode/tile.cuh"
#include "formats/layout.hpp"

namespace latentia::detail::hopper {

template <CacheFormat kFormat>
struct Fp8Tile {
  static constexpr bool kIsNative = false;
  static constexpr bool kIsSwizzled = false;
  static constexpr int kLatentDim = kFormat == CacheFormat::fp8_v4 ? kV4LatentDim : 512;
  static constexpr CacheLayout kLayout{format_of(kFormat), DType::bfloat16, kLatentDim, 64};
  static constexpr int kBlocks = kLayout.blocks;
  static constexpr bool kHasBlocks = kBlocks > 0;
  static constexpr int kBlockColumns = kHasBlocks ? kLayout.block_values : kLatentDim;
  static constexpr int kRotaryOffset = kLayout.rope.offset;
  static constexpr bool kHasScalePlane = kLayout.has_planes();
  static constexpr int kKeyBytes = kLayout.row_bytes;
  static constexpr int kRowBytes = kKeyBytes + (kHasScalePlane ? kChunkBytes : 0);
  static constexpr int kBoxBytes = kGroupRows * kRowBytes;
  static constexpr int kGroupBytes = kBoxBytes + kChunkBytes;

  static constexpr int bytes(int rows) { return rows / kGroupRows * kGroupBytes; }

  std::uint32_t address;

  __device__ std::uint32_t group(unsigned index) const { return address + index * kGroupBytes; }

  __device__ std::uint32_t row(unsigned key) const {
    return group(key / kGroupRows) + key % kGroupRows * kRowBytes;
  }

  // What this lane gives ldmatrix for two chunks at places 16 * step to 16 * step + 15.
  __device__ std::uint32_t matrices(int step, int chunk_distance = kChunkBytes) const {
    const unsigned lane = lane_index();
    return group(lane % 8) + (2 * step + lane / 8 % 2) * kRowBytes + lane / 16 * chunk_distance;
  }

  // A scoring thread holds this key and the next.
  __device__ static int first_key(int warp) { return lane_index() / 4 * 8 + 2 * warp; }

  // Eight lanes start copying one row in, or zeros unless `valid`.
  __device__ void load_key(int key, const std::byte* source, int /*rope_dim*/, bool valid,
                           CachePolicy policy) const {
    const int own = lane_index() % kPanelChunks * kChunkBytes;
    const std::uint32_t destination = row(key) + own;
    source = opaque(source + own);
#pragma unroll
    for (int offset = 0; offset < kKeyBytes; offset += kPanelRowBytes) {
      if (offset + own < kKeyBytes)
        copy_async(destination + offset, source + offset, valid, policy);
    }
  }

  // The same for a row of a page that is aligned to only 8 bytes.
  __device__ void load_unaligned_key(int key, const std::byte* source, bool valid) const {
#pragma unroll 1
    for (int offset = lane_index() % kPanelChunks * 8; offset < kKeyBytes; offset += 64) {
      copy_async_narrow<8>(row(key) + offset, source + offset, valid);
    }
  }

  __device__ void load_scales(int key, const std::byte* source, bool valid) const {
    copy_async_narrow<kLayout.scale_plane_bytes>(row(key) + kKeyBytes, source, valid);
  }
};

// A thread's share of 64 columns of a tile's keys: as they are stored, and as an operand.
using KeyBytes = std::uint32_t[kPanelSteps / 2][4];
using KeyPanel = std::uint32_t[kPanelSteps][4];

__device__ inline void read_keys(KeyBytes& bytes, std::uint32_t matrices) {
  load_matrices(bytes[0], matrices);
  load_matrices(bytes[1], matrices + 2 * kChunkBytes);
}

template <class Operand, int kValues, class QueryTile>
__device__ void multiply_panel(float (&scores)[kValues], KeyPanel& keys, QueryTile queries,
                               int panel) {
  pin(keys);
  begin_products();
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    multiply<Operand>(scores, keys[step],
                      queries.template operand<Summed::along_rows>(panel).step(step),
                      panel > 0 || step > 0);
  }
  commit_products();
}

// A 16-bit factor for each block of each key's values, from the scorer to the summers.
template <int kBlocks>
struct alignas(16) ValueScales {
  std::uint16_t of_place[kBlocks][kTileKeys];

  // Those of a scoring thread's two keys.
  __device__ void set(int block, int warp, std::uint16_t first, std::uint16_t second) {
    const unsigned lane = lane_index();
    std::uint16_t* own = of_place[block] + 16 * warp + lane / 8 * 4 + lane / 4 % 2;
    own[0] = first;
    own[2] = second;
  }

  // Those of a summing thread's early and late pair of keys.
  __device__ uint2 pairs(int block, int step) const {
    return reinterpret_cast<const uint2*>(of_place[block])[4 * step + lane_index() % 4];
  }
};

}  // namespace latentia::detail::hopper
