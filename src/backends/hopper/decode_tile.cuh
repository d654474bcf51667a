// The shared-memory layout of decode's queries, keys and results, and copies of rows in and out.
//
// A tile stores groups of eight rows one after another, and each group holds its slice of every
// panel. A group is thus one box for the copy engine and one contiguous run of the cache, whatever
// the page size. The last panel is the rotary part, padded with zeros.
#pragma once

#include "backends/cuda/decode_plan.cuh"
#include "backends/hopper/wgmma.cuh"

namespace latentia::detail::hopper {

constexpr int kTileKeys = 64;
constexpr int kGroupRows = 8;
constexpr int kWarpgroupWarps = kWarpgroupThreads / kWarpThreads;
constexpr int kPanelChunks = kPanelRowBytes / kChunkBytes;
constexpr int kPanelSteps = kPanelColumns / kProductDepth;
constexpr int kCopyRows = kWarpThreads / kPanelChunks;  // A warp copies these at once.

// The row of a warp's kCopyRows that this lane helps to copy.
__device__ inline int lane_copy_row() { return lane_index() / kPanelChunks; }

template <int kLatentDim>
struct Tile {
  static constexpr int kLatentPanels = kLatentDim / kPanelColumns;
  static constexpr int kRotaryPanel = kLatentPanels;
  static constexpr int kGroupBytes = (kLatentPanels + 1) * kPanelAlignment;

  static constexpr int bytes(int rows) { return rows / kGroupRows * kGroupBytes; }

  std::uint32_t address;

  __device__ std::uint32_t chunk(std::uint32_t row, int panel, std::uint32_t index) const {
    return address + row / kGroupRows * kGroupBytes + swizzled(row % kGroupRows, index) +
           panel * kPanelAlignment;
  }

  template <Summed kSummed>
  __device__ SharedOperand<kSummed> operand(int panel) const {
    return SharedOperand<kSummed>(address, kPanelAlignment, kGroupBytes)
        .offset(panel * kPanelAlignment);
  }

  // Eight lanes start copying one row in, or zeros unless `valid`.
  __device__ void load_row(int row, const std::byte* latent, const std::byte* rope, int rope_dim,
                           bool valid) const {
    const int index = lane_index() % kPanelChunks;
    const std::uint32_t destination = chunk(row, 0, index);
#pragma unroll
    for (int panel = 0; panel < kLatentPanels; ++panel) {
      copy_async(destination + panel * kPanelAlignment,
                 latent + index * kChunkBytes + panel * kPanelRowBytes, valid);
    }
    copy_async(destination + kRotaryPanel * kPanelAlignment, rope + index * kChunkBytes,
               valid && index * kChunkBytes < rope_dim * DecodeParams::kElementBytes);
  }

  // Eight lanes copy some panels of one row out.
  template <int kFirstPanel, int kPanels>
  __device__ void store_row(int row, std::byte* destination) const {
    const int index = lane_index() % kPanelChunks;
    uint4 values[kPanels];
#pragma unroll
    for (int i = 0; i < kPanels; ++i) values[i] = load_chunk(chunk(row, kFirstPanel + i, index));
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      __stcg(reinterpret_cast<uint4*>(destination) + (kFirstPanel + i) * kPanelChunks + index,
             values[i]);
    }
  }

  __device__ static uint4 load_chunk(std::uint32_t source) {
    uint4 value;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(source)
                 : "memory");
    return value;
  }
};

// An empty piece still has one tile, of zeros, so that it takes the same path as any other.
__device__ inline int tile_count(const Piece& piece) {
  return max(1, ceil_div(piece.key_end - piece.key_begin, kTileKeys));
}

// A position in a ring of buffers that a producer fills and consumers empty.
template <int kSlots>
struct RingCursor {
  int slot = 0;
  std::uint32_t parity = 0;

  __device__ void advance() {
    if (++slot < kSlots) return;
    slot = 0;
    parity ^= 1;
  }
};

template <int kSlots>
struct RingBarriers {
  Barrier filled[kSlots];
  Barrier emptied[kSlots];

  // Each warp that fills or empties a slot arrives once.
  __device__ void init(int emptying_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(kWarpgroupWarps);
      emptied[slot].init(emptying_warps);
    }
  }

  __device__ void wait_until_empty(RingCursor<kSlots> at) { emptied[at.slot].wait(at.parity ^ 1); }

  __device__ void wait_until_full(RingCursor<kSlots> at) {
    filled[at.slot].wait(at.parity);
    fence_async_proxy();  // Rows may have come by copy_async().
  }
};

}  // namespace latentia::detail::hopper
