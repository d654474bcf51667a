// Bringing decode's keys from the cache into shared memory, 32 at a time.
//
// A native cache is copied straight into a ring of tiles. An FP8 cache is copied as it is into the
// second tile's room, and widened from there into the first.
//
// Widening is exact: it applies only the power of two in a scale. The mantissa, from 1 to 2, is
// left for the products' float32 side.
#pragma once

#include "backends/cuda/cache/cache_row.cuh"
#include "backends/cuda/decode_params.cuh"
#include "backends/portable/decode_schedule.hpp"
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
  DecodeSchedule schedule;
};

// DeepSeek-V4's rows are attended as a latent of 512 without a rotary part.
constexpr CacheLayout kV4Layout{format_of(CacheFormat::fp8_v4), DType::bfloat16, 448, 64};

constexpr bool takes_v4(int latent, int rope) {
  return latent == kV4Layout.latent.values + kV4Layout.rope.values && rope == 0;
}

struct alignas(kPanelRowBytes) Lookups {
  // Each thread's next entry of the block table or the list.
  int entries[kMostTeams * kTeamWarps * kWarpThreads];
  // Whether each key exists, in a ring that spans a batch of tiles and all those in flight.
  bool presence[16 * kDecodeKeys];
};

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
  };
  static_assert(sizeof(Fp8) % kPanelRowBytes == 0);

  Lookups lookups;
  std::byte first[KeyTile::kBytes];
  Fp8 fp8;  // A native cache has its further tiles from here on.

  [[nodiscard]] __device__ KeyTile tile(int stage) const {
    return KeyTile(shared_address(first) + stage * KeyTile::kBytes);
  }
};

// Each loading warp copies the same four or eight rows of every tile, with eight threads to a row.
// Its lanes find those rows for a batch of eight or four tiles at once. The table is read one batch
// ahead, so that a copy never waits for its address. Tiles count from the piece's first.
template <class Element, int kLatent, int kRope, bool kIsFp8>
class KeyLoader {
  using Stages = KeyStages<kLatent, kRope>;
  static_assert(kMostStages <= 4, "The stages must not span more than a batch.");

 public:
  __device__ KeyLoader(const PortableDecodeParams& params, const Piece& piece, Stages& stages,
                       int warp, int tiles)
      : source_(params),
        params_(params.decode),
        piece_(piece),
        stages_(stages),
        warp_rows_(params.schedule.rows_per_loading_warp()),
        first_row_((warp - params.schedule.first_loading_team * kTeamWarps) * warp_rows_),
        tiles_(first_row_ >= 0 ? tiles : 0) {}

  // The result is for find_first_rows(), and nothing waits for it until then.
  [[nodiscard]] __device__ int first_entry() const {
    const int key = own_key(0);
    return tiles_ > 0 && key < piece_.key_end ? __ldg(entry_place(key)) : -1;
  }

  __device__ void find_first_rows(int entry) {
    if (tiles_ > 0) find_batch(own_key(0), entry);
  }

  // Must be called for each tile from the fifth on, between copying the tile before and copying it.
  // The copies of the fourth tile before it must have arrived.
  __device__ void find_rows(int tile) {
    if (first_lane(tile) != 0 || tile >= tiles_) return;
    const int key = own_key(tile);
    find_batch(key, key < piece_.key_end ? stages_.lookups.entries[threadIdx.x] : -1);
  }

  // Starts this warp's share of a tile as one group of copies, which is empty past the piece's end.
  // Keys that do not exist become zeros: a zero weight would not clear a stale NaN.
  __device__ void copy(int stage, int tile) const {
    start_copy(stage, tile);
    finish_copy(stage, tile);
  }

  // The same in two halves. Where every warp of two teams loads, the copies of a native cache are
  // all in the second, which has no branch and can hide among products. Otherwise the ring is
  // short, and they must start at once.
  __device__ void start_copy(int stage, int tile) const {
    if (!is_two_passes()) return;
    copy_pass(stage, tile, 0, true);
    copy_pass(stage, tile, 1, true);
  }

  __device__ void finish_copy(int stage, int tile) const {
    copy_pass(stage, tile, 0, !is_two_passes());
    const unsigned own_row = thread_lane() - first_lane(tile);
    if (is_v4() && tile < tiles_ && own_row < warp_rows_) {
      copy_async_narrow<kExponentGroup>(
          shared_address(stages_.fp8.rows[first_row_ + own_row]) + kV4RowBytes, own_.scales,
          own_.row != nullptr);
    }
    commit_copies();
  }

  // Whether key l of a tile that has arrived exists, in lane l.
  [[nodiscard]] __device__ bool is_present(int tile) const {
    return presence(tile * kDecodeKeys + thread_lane());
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
        stages_.fp8.mantissas[thread][row] = mantissa_of(scales[thread]);
      }
    }
  }

 private:
  static constexpr int kPassRows = kWarpThreads / kRowThreads;

  __device__ static int block_rows() { return static_cast<int>(blockDim.x / kRowThreads); }

  static constexpr int kV4RowBytes = kV4Layout.row_bytes;

  __device__ bool is_v4() const {
    return kIsFp8 && takes_v4(kLatent, kRope) && params_.products.format == CacheFormat::fp8_v4;
  }

  __device__ bool is_two_passes() const { return warp_rows_ > kPassRows; }

  // The lane that finds this warp's first row of a tile.
  __device__ int first_lane(unsigned tile) const { return tile * warp_rows_ % kWarpThreads; }

  // The key that this lane finds in the batch that starts with `tile`.
  __device__ int own_key(int tile) const {
    const int lane = static_cast<int>(lane_index());
    const int later = is_two_passes() ? lane / (2 * kPassRows) : lane / kPassRows;
    return piece_.key_begin + (tile + later) * kDecodeKeys + first_row_ + (lane & (warp_rows_ - 1));
  }

  __device__ bool& presence(unsigned index) const {
    return stages_.lookups.presence[index % sizeof(Lookups::presence)];
  }

  __device__ void copy_pass(int stage, int tile, int pass, bool is_wanted) const {
    is_wanted &= tile < tiles_;
    const int own = pass * kPassRows + thread_lane() / kRowThreads;
    const std::byte* source = pointer_of_lane(own_.row, first_lane(tile) + own);
    if constexpr (!kIsFp8) {
      stages_.tile(stage).copy_row_if(is_wanted, first_row_ + own,
                                      reinterpret_cast<const Chunk*>(source));
    } else if (is_wanted) {
      copy_fp8_row(first_row_ + own, source);
    }
  }

  __device__ void copy_fp8_row(int row, const std::byte* source) const {
    const bool valid = source != nullptr;
    if (params_.products.format == CacheFormat::fp8) {
      copy_stored<kLatent + kRope>(row, source, valid);
    } else if (is_v4()) {
      copy_stored<kV4RowBytes, sizeof(HalfChunk)>(row, source, valid);
    } else {
      copy_stored<Stages::kBlockRowBytes>(row, source, valid);
    }
  }

  __device__ const std::int32_t* entry_place(int key) const {
    return source_.is_sparse ? source_.listed.keys.entry_place(piece_, key)
                             : source_.paged.keys.entry_place(piece_, key);
  }

  // The next entry comes by cp.async, since ptxas would wait for a plain load within a tile.
  __device__ void find_batch(int key, int entry) {
    own_ = find(key, entry);
    presence(key - piece_.key_begin) = own_.row != nullptr;
    const int next_key = key + (is_two_passes() ? 4 : 8) * kDecodeKeys;
    if (next_key < piece_.key_end) {
      copy_async_narrow<sizeof(int)>(shared_address(stages_.lookups.entries + threadIdx.x),
                                     entry_place(next_key), true);
    }
  }

  __device__ StoredToken find(int key, int entry) const {
    if (source_.is_sparse) {
      return source_.listed.keys.find(ListedKeys::list_of(piece_, key), entry, piece_.request);
    }
    const KeyPlace place = source_.paged.keys.place(piece_, key, entry);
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
  const int warp_rows_;
  const int first_row_;
  const int tiles_;  // Zero if this warp loads none.
  StoredToken own_{};
};

}  // namespace latentia::detail::gpu::portable
