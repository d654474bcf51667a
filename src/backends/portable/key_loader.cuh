// Bringing decode's keys from the cache into shared memory, 32 at a time.
//
// A native cache is copied straight into two tiles that take turns. An FP8 cache is copied as it is
// into the second tile's room, and widened from there into the first.
//
// Widening is exact: it applies only the power of two in a scale. The mantissa, from 1 to 2, is
// left for the products' float32 side.
#pragma once

#include "backends/cuda/cache/cache_row.cuh"
#include "backends/cuda/decode_params.cuh"
#include "backends/portable/tile.cuh"

namespace latentia::detail::gpu::portable {

constexpr int kDecodeKeys = kWarpThreads;
constexpr int kScaleColumns = format_of(CacheFormat::fp8_block).block_values;
constexpr int kScaleChunks = kScaleColumns / kChunkColumns;

__device__ inline float power_of(float scale) {
  return __uint_as_float(__float_as_uint(scale) & 0xff800000U);
}

__device__ inline float mantissa_of(float scale) {
  return __uint_as_float((__float_as_uint(scale) & 0x007fffffU) | __float_as_uint(1));
}

template <int kLatent, int kRope>
struct alignas(kPanelRowBytes) KeyStages {
  using KeyTile = Tile<kDecodeKeys, kLatent + kRope>;
  static constexpr CacheLayout kBlockLayout{format_of(CacheFormat::fp8_block), DType::bfloat16,
                                            kLatent, kRope};
  static constexpr int kScales = kBlockLayout.blocks;
  static constexpr int kBlockRopeOffset = kBlockLayout.rope.offset;
  static constexpr int kBlockRowBytes = kBlockLayout.row_bytes;
  // Neighbouring rows start half of the banks apart.
  static constexpr int kStoredRowBytes =
      ceil_div(kBlockRowBytes, kPanelRowBytes) * kPanelRowBytes + kPanelRowBytes / 2;

  struct Fp8 {
    std::byte rows[kDecodeKeys][kStoredRowBytes];
    float mantissas[kScales][kDecodeKeys];
    float ratios[kScales][kDecodeKeys];  // Of each mantissa to the next, or to 1 after the last.
  };
  static_assert(sizeof(Fp8) <= KeyTile::kBytes);

  std::byte first[KeyTile::kBytes];
  union {
    std::byte second[KeyTile::kBytes];
    Fp8 fp8;
  };

  [[nodiscard]] __device__ KeyTile tile(int stage) const {
    return KeyTile(shared_address(first) + stage * KeyTile::kBytes);
  }
};

// Lane l of every warp finds a tile's key l, and eight threads copy each row. The table is read one
// tile ahead, so that a copy never waits for its address.
template <class Element, int kLatent, int kRope>
class KeyLoader {
  using Stages = KeyStages<kLatent, kRope>;

 public:
  __device__ KeyLoader(const DecodeParams& params, const Piece& piece, Stages& stages)
      : params_(params),
        piece_(piece),
        stages_(stages),
        entry_(params.keys.table_entry(piece, piece.key_begin + thread_lane())) {}

  // Returns a bit for each key that exists. The others become zeros: a zero weight would not clear
  // a stale NaN.
  __device__ std::uint32_t copy(int stage, int first_key) {
    const int key = first_key + thread_lane();
    const KeyPlace own = params_.keys.place(piece_, key, entry_);
#pragma unroll 1
    for (int first_row = warp_index() * kWarpRows; first_row < kDecodeKeys;
         first_row += block_rows()) {
      const int row = first_row + thread_lane() / kRowThreads;
      const KeyPlace place{__shfl_sync(kAllLanes, own.page, row),
                           __shfl_sync(kAllLanes, own.offset, row)};
      const std::byte* source = params_.keys.key_row(place);
      if (params_.products.format == CacheFormat::native) {
        stages_.tile(stage).template copy_row<0, kLatent + kRope>(
            row, reinterpret_cast<const Chunk*>(source), place.page >= 0);
      } else if (params_.products.format == CacheFormat::fp8) {
        copy_stored<kLatent + kRope>(row, source, place.page >= 0);
      } else {
        copy_stored<Stages::kBlockRowBytes>(row, source, place.page >= 0);
      }
    }
    entry_ = params_.keys.table_entry(piece_, key + kDecodeKeys);
    return __ballot_sync(kAllLanes, own.page >= 0);
  }

  // Turns the FP8 rows that have arrived into stage 0.
  __device__ void widen() const {
    const bool has_blocks = params_.products.format == CacheFormat::fp8_block;
    const float cache_power = has_blocks ? 0 : power_of(*params_.products.cache_scale);
    const int thread = static_cast<int>(lane_index() % kRowThreads);
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x / kRowThreads); row < kDecodeKeys;
         row += block_rows()) {
      const std::byte* stored = stages_.fp8.rows[row];
      const auto* scales = reinterpret_cast<const float*>(stored + kLatent);
      const auto put = [&](int chunk, HalfChunk low, HalfChunk high) {
        stages_.tile(0).store(row, chunk, {low.x, low.y, high.x, high.y});
      };
      const auto widen_chunk = [&](int chunk, float power) {
        const uint2 codes = reinterpret_cast<const uint2*>(stored)[chunk];
        put(chunk, dequantise<Element>(codes.x, power), dequantise<Element>(codes.y, power));
      };

#pragma unroll 1
      for (int block = 0; block < Stages::kScales; ++block) {
        const float power = has_blocks ? power_of(scales[block]) : cache_power;
        widen_chunk(block * kScaleChunks + thread, power);
        widen_chunk(block * kScaleChunks + kRowThreads + thread, power);
      }
      if (thread < kRope / kChunkColumns) {
        const int chunk = kLatent / kChunkColumns + thread;
        const auto* rope = reinterpret_cast<const HalfChunk*>(stored + Stages::kBlockRopeOffset);
        if (has_blocks) {
          put(chunk, convert<__nv_bfloat16, Element>(rope[2 * thread]),
              convert<__nv_bfloat16, Element>(rope[2 * thread + 1]));
        } else {
          widen_chunk(chunk, cache_power);
        }
      }
      if (has_blocks && thread < Stages::kScales) {
        const float mantissa = mantissa_of(scales[thread]);
        const float next = thread + 1 < Stages::kScales ? mantissa_of(scales[thread + 1]) : 1;
        stages_.fp8.mantissas[thread][row] = mantissa;
        stages_.fp8.ratios[thread][row] = __fdividef(mantissa, next);
      }
    }
  }

 private:
  static constexpr int kWarpRows = kWarpThreads / kRowThreads;

  __device__ static int block_rows() { return static_cast<int>(blockDim.x / kRowThreads); }

  // Rows that are no multiple of 16 bytes are aligned only to 8.
  template <int kBytes>
  __device__ void copy_stored(int row, const std::byte* source, bool valid) const {
    constexpr int kWord = kBytes % sizeof(Chunk) == 0 ? sizeof(Chunk) : sizeof(HalfChunk);
    const int own = static_cast<int>(lane_index() % kRowThreads) * kWord;
    const std::uint32_t target = shared_address(stages_.fp8.rows[row]) + own;
#pragma unroll
    for (int offset = 0; offset < kBytes; offset += kRowThreads * kWord) {
      if (offset + own >= kBytes) break;
      if constexpr (kWord == sizeof(Chunk)) {
        copy_async(target + offset, source + own + offset, valid);
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target + offset),
                     "l"(source + own + offset), "r"(valid ? kWord : 0)
                     : "memory");
      }
    }
  }

  const DecodeParams& params_;
  const Piece& piece_;
  Stages& stages_;
  int entry_;
};

}  // namespace latentia::detail::gpu::portable
