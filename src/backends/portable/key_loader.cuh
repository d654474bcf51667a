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

// One kernel serves both key sources, which halves the time to compile.
struct PortableDecodeParams {
  DecodeParams decode;
  PagedWork paged;
  ListedWork listed;
  bool is_sparse;
};

// DeepSeek-V4's rows are attended as a latent of 512 without a rotary part.
constexpr CacheLayout kV4Layout{format_of(CacheFormat::fp8_v4), DType::bfloat16, 448, 64};

constexpr bool takes_v4(int latent, int rope) {
  return latent == kV4Layout.latent.values + kV4Layout.rope.values && rope == 0;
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
  static_assert(!takes_v4(kLatent, kRope) || kV4Layout.token_bytes() <= kStoredRowBytes);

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
  __device__ KeyLoader(const PortableDecodeParams& params, const Piece& piece, Stages& stages)
      : source_(params),
        params_(params.decode),
        piece_(piece),
        stages_(stages),
        entry_(entry_of(piece.key_begin + thread_lane())) {}

  // Returns a bit for each key that exists. The others become zeros: a zero weight would not clear
  // a stale NaN.
  __device__ std::uint32_t copy(int stage, int first_key) {
    const int key = first_key + thread_lane();
    const StoredToken own = find(key);
#pragma unroll 1
    for (int first_row = warp_index() * kWarpRows; first_row < kDecodeKeys;
         first_row += block_rows()) {
      const int row = first_row + thread_lane() / kRowThreads;
      const std::byte* source = pointer_of_lane(own.row, row);
      if (params_.products.format == CacheFormat::native) {
        stages_.tile(stage).template copy_row<0, kLatent + kRope>(
            row, reinterpret_cast<const Chunk*>(source), source != nullptr);
      } else if (params_.products.format == CacheFormat::fp8) {
        copy_stored<kLatent + kRope>(row, source, source != nullptr);
      } else if (is_v4()) {
        copy_stored<kV4RowBytes, sizeof(HalfChunk)>(row, source, source != nullptr);
      } else {
        copy_stored<Stages::kBlockRowBytes>(row, source, source != nullptr);
      }
    }
    if (is_v4() && warp_index() == 0) {
      copy_async_narrow<kExponentGroup>(
          shared_address(stages_.fp8.rows[thread_lane()]) + kV4RowBytes, own.scales,
          own.row != nullptr);
    }
    entry_ = entry_of(key + kDecodeKeys);
    return __ballot_sync(kAllLanes, own.row != nullptr);
  }

  // Turns the FP8 rows that have arrived into stage 0.
  __device__ void widen() const {
    if (is_v4()) return widen_v4();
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

  static constexpr int kV4RowBytes = kV4Layout.row_bytes;

  __device__ bool is_v4() const {
    return takes_v4(kLatent, kRope) && params_.products.format == CacheFormat::fp8_v4;
  }

  __device__ int entry_of(int key) const {
    return source_.is_sparse ? source_.listed.keys.slot_of(piece_, key)
                             : source_.paged.keys.table_entry(piece_, key);
  }

  __device__ StoredToken find(int key) const {
    if (source_.is_sparse) {
      return source_.listed.keys.find(ListedKeys::list_of(piece_, key), entry_, piece_.request);
    }
    const KeyPlace place = source_.paged.keys.place(piece_, key, entry_);
    if (place.page < 0) return {};
    return {const_cast<std::byte*>(source_.paged.keys.key_row(place))};
  }

  // Eight threads take a row, and each a chunk of every block.
  __device__ void widen_v4() const {
    constexpr int kBlocks = kV4Layout.blocks;
    constexpr int kRopeOffset = kV4Layout.rope.offset;
    const int thread = static_cast<int>(lane_index() % kRowThreads);
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x / kRowThreads); row < kDecodeKeys;
         row += block_rows()) {
      const std::byte* stored = stages_.fp8.rows[row];
      const auto put = [&](int block, HalfChunk low, HalfChunk high) {
        stages_.tile(0).store(row, block * kRowThreads + thread, {low.x, low.y, high.x, high.y});
      };
#pragma unroll 1
      for (int block = 0; block < kBlocks; ++block) {
        const float power =
            detail::power_of(std::to_integer<std::uint8_t>(stored[kV4RowBytes + block]));
        const uint2 codes = reinterpret_cast<const uint2*>(stored)[block * kRowThreads + thread];
        put(block, dequantise<Element>(codes.x, power), dequantise<Element>(codes.y, power));
      }
      const auto* rope = reinterpret_cast<const HalfChunk*>(stored + kRopeOffset) + 2 * thread;
      put(kBlocks, convert<__nv_bfloat16, Element>(rope[0]),
          convert<__nv_bfloat16, Element>(rope[1]));
    }
  }

  // Rows that are no multiple of 16 bytes are aligned only to 8.
  template <int kBytes, int kWord = kBytes % sizeof(Chunk) == 0 ? sizeof(Chunk) : sizeof(HalfChunk)>
  __device__ void copy_stored(int row, const std::byte* source, bool valid) const {
    const int own = static_cast<int>(lane_index() % kRowThreads) * kWord;
    const std::uint32_t target = shared_address(stages_.fp8.rows[row]) + own;
#pragma unroll
    for (int offset = 0; offset < kBytes; offset += kRowThreads * kWord) {
      if (offset + own >= kBytes) break;
      if constexpr (kWord == sizeof(Chunk)) {
        copy_async(target + offset, source + own + offset, valid);
      } else {
        copy_async_narrow<kWord>(target + offset, source + own + offset, valid);
      }
    }
  }

  const PortableDecodeParams& source_;
  const DecodeParams& params_;
  const Piece& piece_;
  Stages& stages_;
  int entry_;
};

}  // namespace latentia::detail::gpu::portable
