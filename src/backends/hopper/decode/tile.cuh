// The shared-memory layout of decode's queries, keys and results, and copies of rows in and out.
//
// A tile stores groups of eight rows one after another, and each group holds its slice of every
// panel. A group is thus one box for the copy engine and one contiguous run of the cache, whatever
// the page size. The rotary part's panel follows the latent's, padded with zeros.
#pragma once

#include <concepts>

#include "backends/cuda/decode_params.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/hopper/mma/wgmma.cuh"

namespace latentia::detail::hopper {

constexpr int kTileKeys = 64;
constexpr int kGroupRows = 8;
constexpr int kPanelChunks = kPanelRowBytes / kChunkBytes;
constexpr int kCopyRows = kWarpThreads / kPanelChunks;  // A warp copies these at once.

// The latent of DeepSeek-V4, whose rotary part is a value too.
constexpr int kV4LatentDim = 448;

constexpr int value_panels(int latent_dim) {
  return latent_dim / kPanelColumns + (latent_dim == kV4LatentDim ? 1 : 0);
}

// The row of a warp's kCopyRows that this lane helps to copy.
__device__ inline int lane_copy_row() { return lane_index() / kPanelChunks; }

// Spare panels are left to the kernel.
template <int kLatentDim, int kSparePanels = 0>
struct Tile {
  static constexpr bool kIsNative = true;
  static constexpr bool kIsSwizzled = true;
  static constexpr bool kHasScalePlane = false;
  static constexpr int kLatentPanels = kLatentDim / kPanelColumns;
  static constexpr int kRotaryPanel = kLatentPanels;
  static constexpr int kGroupBytes = (kLatentPanels + 1 + kSparePanels) * kPanelAlignment;
  static constexpr int kBoxBytes = kGroupBytes;

  static constexpr int bytes(int rows) { return rows / kGroupRows * kGroupBytes; }

  std::uint32_t address;

  __device__ std::uint32_t group(std::uint32_t index) const {
    return address + index * kGroupBytes;
  }

  __device__ std::uint32_t chunk(std::uint32_t row, int panel, std::uint32_t index) const {
    return group(row / kGroupRows) + swizzled(row % kGroupRows, index) + panel * kPanelAlignment;
  }

  template <Summed kSummed>
  __device__ SharedOperand<kSummed> operand(int panel) const {
    return SharedOperand<kSummed>(address, kPanelAlignment, kGroupBytes)
        .offset(panel * kPanelAlignment);
  }

  // Eight lanes start copying one row in, or zeros unless `valid`. Queries give no policy, since
  // even a neutral one slows them.
  __device__ void load_row(int row, const std::byte* latent, const std::byte* rope, int rope_dim,
                           bool valid, std::same_as<CachePolicy> auto... policy) const {
    const int index = lane_index() % kPanelChunks;
    const std::uint32_t destination = chunk(row, 0, index);
    latent = opaque(latent + index * kChunkBytes);
#pragma unroll
    for (int panel = 0; panel < kLatentPanels; ++panel) {
      copy_async(destination + panel * kPanelAlignment, latent + panel * kPanelRowBytes, valid,
                 policy...);
    }
    copy_async(destination + kRotaryPanel * kPanelAlignment, rope + index * kChunkBytes,
               valid && index * kChunkBytes < rope_dim * kElementBytes, policy...);
  }

  __device__ void load_key(int row, const std::byte* key, int rope_dim, bool valid,
                           CachePolicy policy) const {
    load_row(row, key, key + kLatentPanels * kPanelRowBytes, rope_dim, valid, policy);
  }

  // Eight lanes copy some panels of one row out, unless `destination` is null.
  template <int kPanels>
  __device__ void store_row(int row, int first_panel, std::byte* destination) const {
    const int index = lane_index() % kPanelChunks;
    uint4 values[kPanels];
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      values[i] = load_shared<uint4>(chunk(row, first_panel + i, index));
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      store_global_if(destination != nullptr,
                      destination + (first_panel + i) * kPanelRowBytes + index * kChunkBytes,
                      values[i]);
    }
  }
};

// An empty piece still has one tile, of zeros, so that it takes the same path as any other.
__device__ inline int tile_count(const Piece& piece) {
  return max(1, ceil_div(piece.key_end - piece.key_begin, kTileKeys));
}

// How many of a piece's tiles hide no key from `first_row` or any later row.
__device__ inline int open_tiles(const DecodeParams& params, const Piece& piece, int first_row) {
  const int limit = params.mask.open_limit(piece, first_row);
  return warp_uniform(limit < piece.key_end ? (limit - piece.key_begin) / kTileKeys
                                            : tile_count(piece));
}

}  // namespace latentia::detail::hopper
