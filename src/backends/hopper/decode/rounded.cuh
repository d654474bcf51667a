// Decode on the FP8 tensor cores, for Config::fp8_products. Queries and weights are rounded to
// e4m3.
//
// Tiles:    64 rows x 64 keys. scores = queries * keys^T, straight from shared memory, and
//           sums = values^T * weights^T, since FP8 values can be transposed only on their way
//           through the registers. e4m3 has little range, so each tile's weights are relative to
//           its own maximum. These tensor cores also add in fewer bits than float32, so each tile's
//           product starts from zero, and is added to the sums as they are rescaled.
// Warps:    a producer warpgroup (producer.cuh); a scorer, which also does the softmax; and two
//           summers, each with half of the value columns.
// Barriers: the four rings of swapped.cuh.
#pragma once

#include "backends/hopper/decode/paged_loader.cuh"
#include "backends/hopper/decode/rounded_operands.cuh"
#include "backends/hopper/decode/row_scores.cuh"
#include "backends/hopper/decode/swapped_layout.cuh"

namespace latentia::detail::hopper {

template <class Element>
struct RoundedDecode {
  static constexpr int kRows = 64;
  static constexpr int kThreads = (2 + kSummers) * kWarpgroupThreads;
  static constexpr int kWeightSlots = 2;
  using Params = PagedDecodeParams;
  using Layout = SwappedLayout<kRows>;
  using QueryTile = Tile<512>;

  struct Shared {
    static constexpr int kRows = RoundedDecode::kRows;
    static constexpr int kSlots = 4;
    static constexpr int kQuerySlots = 1;
    static constexpr bool kHasOneRing = false;
    using KeyTile = ByteTile;

    std::byte queries[QueryTile::bytes(kRows)];
    std::byte keys[kSlots][ByteTile::kBytes];
    std::byte weights[kWeightSlots][kRows * kTileKeys];
    float4 factors[kWeightSlots][kRows / 16][4];  // For the sums so far, by a summer's lane % 4.
    float normalisers[kRows];
    std::byte* destinations[kRows];  // Null for a row that is not written.
    TileNotes<kSlots, 1> notes;
    RingBarriers<1> query_barriers;
    RingBarriers<kWeightSlots> weight_ring;
    RingBarriers<1> result_ring;

    __device__ void init_barriers(int cluster_blocks) {
      constexpr int kSummingWarps = kSummers * kWarpgroupWarps;
      notes.ring.init(kSummingWarps * cluster_blocks);
      weight_ring.init(kSummingWarps);
      result_ring.init(kSummingWarps);
      query_barriers.init(kWarpgroupWarps);
    }

    __device__ ByteTile key_tile(int slot) { return {shared_address(keys[slot])}; }
    __device__ QueryTile query_tile(int /*slot*/) { return {shared_address(queries)}; }
    __device__ RingBarriers<1>& query_ring() { return query_barriers; }
  };

  // A warp has 16 rows, and needs nothing from the other warps.
  class Scorer {
   public:
    __device__ Scorer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    __device__ void run() {
      const float cache_scale = *params_.decode.products.cache_scale;
      unsigned all_tiles = 0;
      for (int record = 0;; record = shared_.notes.next(record)) {
        shared_.query_ring().wait_until_full(RingCursor<1>::after(record));
        const Piece& piece = shared_.notes.pieces[record];
        start(params_.decode.products.scale_log2 * cache_scale);
        const int tiles = warp_uniform(tile_count(piece));
        const int open = open_tiles(params_.decode, piece, first_row());
        RowScores scores;
        Exponents exponents;
        const auto end_scores = [&](int tile) {
          wait_for_products();
          pin(scores);
          const KeySet present = shared_.notes.present[all_tiles % Shared::kSlots][0].all;
          if (tile >= open || present != kAllKeys) mask(scores, piece, tile, present);
          find_exponents(scores, exponents);
        };
        // A tile's weights are taken while the next tile is scored.
        start_scores(scores, all_tiles, tiles == 1);
        end_scores(0);
        for (int tile = 1; tile < tiles; ++tile) {
          start_scores(scores, all_tiles + 1, tile == tiles - 1);
          pin(exponents.of_keys);
          share_weights(exponents, RingCursor<kWeightSlots>::after(all_tiles++));
          end_scores(tile);
        }
        shared_.query_ring().release(0);
        share_weights(exponents, RingCursor<kWeightSlots>::after(all_tiles++));
        const bool is_last = warp_uniform(piece.next == Piece::kNone);
        shared_.result_ring.wait_until_empty(RingCursor<1>::after(record));
        finish(piece, cache_scale);
        if (is_last) return;
      }
    }

   private:
    static constexpr float kTopPower = 8;  // A tile's largest weight is the largest power in e4m3.
    // The reference stays this near the row's maximum, so that the sums stay finite.
    static constexpr float kDeepest = 32;

    struct Row {
      float scale;  // From products to powers of two.
      float maximum = kLowestMaximum;
      float reference = kLowestMaximum;
      float total = 0;  // Over this thread's keys alone.
    };

    // A tile's weights are 2 to the power of these.
    struct Exponents {
      RowScores of_keys;
      float factors[2];  // For what each row has summed before.
    };

    __device__ static int first_row() { return static_cast<int>(blockIdx.x) * kRows; }
    __device__ int row_of(int half) const { return warp_ * 16 + half * 8 + lane_index() / 4; }

    __device__ void start(float unit) {
      rows_[0] = rows_[1] = {};
#pragma unroll 1
      for (int base = 0; base < 16; base += kCopyRows) {
        const int quad = lane_index() / 4;
        const float scale =
            __shfl_sync(kAllLanes,
                        round_queries<Element>(shared_.query_tile(0),
                                               warp_ * 16 + base + lane_copy_row(), unit),
                        quad % kCopyRows * kPanelChunks);
        if (quad / kCopyRows * kCopyRows == base) rows_[0].scale = scale;
        if (quad / kCopyRows * kCopyRows + 8 == base) rows_[1].scale = scale;
      }
      fence_async_proxy();
      sync_threads(kScorerBarrier, kWarpgroupThreads);
    }

    // `index` counts through all the block's tiles.
    __device__ void start_scores(RowScores& scores, unsigned index, bool is_last) const {
      const auto at = RingCursor<Shared::kSlots>::after(index);
      shared_.notes.ring.wait_until_full(at);
      fence_keys(params_, is_last);
      const ByteTile keys = shared_.key_tile(at.slot);
      const QueryTile queries = shared_.query_tile(0);
      begin_products();
#pragma unroll
      for (int i = 0; i < ByteTile::kPanels * kBytePanelSteps; ++i) {
        multiply_e4m3(scores,
                      queries.operand<Summed::along_rows>(i / kPanelSteps).step(i % kPanelSteps),
                      keys.operand().at(i / kBytePanelSteps, i % kBytePanelSteps), i > 0);
      }
      commit_products();
    }

    __device__ void mask(RowScores& scores, const Piece& piece, int tile, KeySet present) const {
      const Mask& mask = params_.decode.mask;
      const int first_key = piece.key_begin + tile * kTileKeys;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row() + row_of(half);
        hide_keys(
            scores, half,
            present & mask.visible_keys(piece, row, first_key, mask.hidden_tokens(piece, row)));
      }
    }

    // Returns the factor for what was summed before. A row that sees none of the tile's keys keeps
    // its bits, as if the tile were not there.
    __device__ static float move_reference(Row& row, float highest) {
      highest = __fmul_rn(highest, row.scale);
      row.maximum = fmaxf(row.maximum, highest);
      const float old = row.reference;
      if (highest > -kInfinity) row.reference = fmaxf(highest, row.maximum - kDeepest) - kTopPower;
      return fast_exp2(old - row.reference);
    }

    __device__ void find_exponents(const RowScores& scores, Exponents& exponents) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        exponents.factors[half] = move_reference(rows_[half], highest_of(scores, half));
      }
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        exponents.of_keys[i] = fmaf(scores[i], rows_[i / 2 % 2].scale, -rows_[i / 2 % 2].reference);
      }
      pin(exponents.of_keys);
    }

    // A thread's keys 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16 become neighbours. That is also the
    // order in which the summers get the values.
    __device__ void share_weights(const Exponents& exponents, RingCursor<kWeightSlots> at) {
      const float(&factors)[2] = exponents.factors;
      std::uint32_t words[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float total = -0.0F;
        const auto weigh = [&](int index) {
          const float2 pair{fast_exp2(exponents.of_keys[index]),
                            fast_exp2(exponents.of_keys[index + 1])};
          total += pair.x + pair.y;
          return pair;
        };
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 early = weigh(8 * i + 2 * half);
          words[half][i] = pack_e4m3(early, weigh(8 * i + 2 * half + 4));
        }
        rows_[half].total = fmaf(rows_[half].total, factors[half], total);
      }
      shared_.weight_ring.wait_until_empty(at);
      const unsigned lane = lane_index();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        store_matrices(shared_address(shared_.weights[at.slot]) +
                           (2 * warp_ + half) * kBytePanelGroup + byte_swizzled(lane % 8, lane / 8),
                       words[half]);
      }
      if (const unsigned half = lane % 4; half < 2) {
        auto* four = reinterpret_cast<float*>(&shared_.factors[at.slot][warp_][lane / 8]);
        four[2 * half + lane / 4 % 2] = half == 0 ? factors[0] : factors[1];
      }
      fence_async_proxy();
      __syncwarp();
      if (elect_one()) shared_.weight_ring.filled[at.slot].arrive();
    }

    __device__ void finish(const Piece& piece, float cache_scale) {
      const Output& output = params_.decode.output;
      for (Row& row : rows_) row.total = quad_sum(row.total);
      if (const int half = lane_index() % 4; half < 2) {
        const Row own = half == 0 ? Row(rows_[0]) : Row(rows_[1]);
        const int row = first_row() + row_of(half);
        const bool is_live = output.is_live(piece, row);
        shared_.normalisers[row_of(half)] = reciprocal_or_zero(own.total) * cache_scale;
        shared_.destinations[row_of(half)] = is_live ? output.out_row(piece, row) : nullptr;
        if (is_live) output.write_lse(piece, row, log_sum(own.reference, own.total));
      }
      __syncwarp();
      if (elect_one()) shared_.result_ring.filled[0].arrive();
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;
    Row rows_[2];
  };

  // A warp has one panel of the values. Each accumulator takes a chunk of it.
  class Summer {
   public:
    // `warp` counts through both summers.
    __device__ Summer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    __device__ void run() {
      unsigned all_tiles = 0;
      for (int record = 0;; record = shared_.notes.next(record), ++all_tiles) {
        Sums sums = {};
        shared_.weight_ring.wait_until_full(RingCursor<kWeightSlots>::after(all_tiles));
        const Piece& piece = shared_.notes.pieces[record];
        for (int left = warp_uniform(tile_count(piece));;) {
          add_tile(sums, shared_.key_tile(all_tiles % Shared::kSlots), all_tiles % kWeightSlots);
          shared_.weight_ring.release(all_tiles % kWeightSlots);
          if (--left == 0) break;
          shared_.notes.release(all_tiles % Shared::kSlots, params_.cluster_blocks);
          shared_.weight_ring.wait_until_full(RingCursor<kWeightSlots>::after(++all_tiles));
        }
        const bool is_last = warp_uniform(piece.next == Piece::kNone);
        shared_.result_ring.wait_until_full(RingCursor<1>::after(record));
        write_results(sums, shared_.key_tile(all_tiles % Shared::kSlots));
        shared_.result_ring.release(0);
        shared_.notes.release(all_tiles % Shared::kSlots, params_.cluster_blocks);
        if (is_last) return;
      }
    }

   private:
    static constexpr int kChunks = kPanelColumns / kChunkBytes;
    using Sums = float[kChunks][Layout::kValues];

    __device__ void add_tile(Sums& sums, ByteTile keys, int slot) const {
      const ByteOperand weights(shared_address(shared_.weights[slot]));
      const std::uint32_t corner = keys.chunk(lane_index(), warp_, 0);
      std::uint32_t bytes[kBytePanelSteps][4];
      const auto read = [&](int chunk) {
#pragma unroll
        for (int step = 0; step < kBytePanelSteps; ++step) {
          load_matrices<true>(bytes[step],
                              (corner ^ chunk * kChunkBytes) + step * (ByteTile::kBytes / 2));
        }
      };
      read(0);
      float4 factors[kRows / 16];
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) factors[i] = shared_.factors[slot][i][lane_index() % 4];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        // A transposing ldmatrix gives two columns of two keys. Rows g and g + 8 of the operand
        // become value columns 2g and 2g + 1.
        std::uint32_t values[kBytePanelSteps][4];
#pragma unroll
        for (int i = 0; i < 4 * kBytePanelSteps; ++i) {
          values[i / 4][i % 4] = __byte_perm(bytes[i / 4][i & 2], bytes[i / 4][(i & 2) + 1],
                                             i % 2 == 0 ? 0x6420 : 0x7531);
        }
        pin(values);
        float product[Layout::kValues];
        begin_products();
#pragma unroll
        for (int step = 0; step < kBytePanelSteps; ++step) {
          multiply_e4m3(product, values[step], weights.at(0, step), step > 0);
        }
        commit_products();
        if (chunk + 1 < kChunks) read(chunk + 1);
        wait_for_products();
        pin(product);
#pragma unroll
        for (int i = 0; i < Layout::kValues; ++i) {
          const float factor = reinterpret_cast<const float*>(factors)[Layout::slot_of(i)];
          sums[chunk][i] = fmaf(sums[chunk][i], factor, product[i]);
        }
        pin(sums[chunk]);
      }
    }

    // The results pass through the panel that this warp alone has read. Each group of keys holds
    // two rows, shifted into other banks than its neighbours'.
    __device__ void write_results(Sums& sums, ByteTile tile) const {
      Layout::scale(sums, [&](int /*slot*/, int row) { return shared_.normalisers[row]; });
      const auto address = [&](unsigned row, unsigned byte) {
        return tile.group(row % 8) + warp_ * kBytePanelGroup + row % 8 * kChunkBytes +
               row / 8 % 2 * kPanelRowBytes + byte;
      };
      Layout::write_column_pairs<Element, 16>(sums, address, shared_.destinations, warp_);
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;
  };
};

// The grid is gang_blocks x partitions.
template <class Element>
__global__ void __launch_bounds__(RoundedDecode<Element>::kThreads, 1)
    decode_rounded(const __grid_constant__ PagedDecodeParams params) {
  using Kernel = RoundedDecode<Element>;
  using Loader = PagedDecodeParams::Loader<typename Kernel::Shared>;
  extern __shared__ __align__(kPanelAlignment) std::byte decode_memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(decode_memory);
  const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpThreads);
  if (!Loader::start_block(params, shared)) return;
  if (warp < kWarpgroupWarps) {
    lower_register_limit<24>();
    Loader(params, shared, warp).run();
  } else if (warp < 2 * kWarpgroupWarps) {
    lower_register_limit<88>();
    Loader(params, shared, warp - kWarpgroupWarps).load_first_queries();
    typename Kernel::Scorer(params, shared, warp - kWarpgroupWarps).run();
  } else {
    if (warp == 2 * kWarpgroupWarps) Loader::prefetch(params);
    raise_register_limit<200>();
    typename Kernel::Summer(params, shared, warp - 2 * kWarpgroupWarps).run();
  }
}

}  // namespace latentia::detail::hopper
