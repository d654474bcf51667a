// Decode for many rows. The queries stay in registers, which leaves room for three key tiles.
//
// Tiles:    64 rows x 64 keys. A piece's queries pass through the key ring as one more tile. A
//           tile's weights overwrite its rotary panel, or fill a spare one if that is a value too.
//           A piece's results overwrite its last tile.
// Warps:    a producer warpgroup (producer.cuh); a scorer, which holds the queries, does the
//           softmax and sums the last 64 columns; and a summer, which sums all the others. The
//           summer's products for one tile run while the scorer does the softmax of the next.
// Barriers: one ring, emptied by scorer and summer of every block in the cluster. For each tile
//           the scorer tells the summer first to rescale, then, once the next tile's scores are
//           under way, to multiply. Each slot has its own pair of named barriers for that.
#pragma once

#include "backends/cuda/ptx/stash.cuh"
#include "backends/cuda/ptx/weight_range.cuh"
#include "backends/hopper/decode/producer.cuh"
#include "backends/hopper/decode/row_scores.cuh"

namespace latentia::detail::hopper {

template <class Element, int kLatentDim, class Params>
struct WideDecode {
  static constexpr int kRows = 64;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kSlots = 3;
  // The panels that are values, and whose queries stay in registers.
  static constexpr int kPanels = value_panels(kLatentDim);
  static constexpr int kWeightPanel = kPanels;
  static constexpr bool kRopeInValue = kPanels * kPanelColumns > kLatentDim;
  using DecodeTile = Tile<kLatentDim, kRopeInValue ? 1 : 0>;
  using Cursor = RingCursor<kSlots>;
  using Range = WeightRange<Element, true>;
  static constexpr int kPanelValues = kPanelColumns / 2;  // Of an accumulator, in a thread.
  // Both consumers use one, since the stack frame would otherwise hold one for each.
  using SumStash = Stash<(kPanels - 1) * kPanelValues, 2, kTileKeys>;

  enum NamedBarrier { kScorer = 1, kSummer, kRescale, kMultiply = kRescale + kSlots };

  struct Shared {
    static constexpr int kRows = WideDecode::kRows;
    static constexpr int kSlots = WideDecode::kSlots;
    static constexpr int kQuerySlots = kSlots;
    static constexpr bool kHasOneRing = true;
    using KeyTile = DecodeTile;

    std::byte tiles[kSlots][DecodeTile::bytes(kTileKeys)];
    std::byte rotary_queries[kRows * kPanelRowBytes];
    TileNotes<kSlots, Params::kListTokens> notes;
    float2 rescales[kSlots][kRows / 2];  // For the two rows of each quad of lanes.
    float2 normalisers[kSlots][kRows / 2];
    float2 highest[Params::kIsSparse ? kRows / 2 : 1];  // Products, if max_logits is wanted.

    __device__ void init_barriers(int cluster_blocks) {
      notes.ring.init(2 * kWarpgroupWarps * cluster_blocks);
    }

    __device__ DecodeTile key_tile(int slot) { return {shared_address(tiles[slot])}; }
    __device__ DecodeTile query_tile(int slot) { return key_tile(slot); }
    __device__ RingBarriers<kSlots>& query_ring() { return notes.ring; }
  };

  __device__ static int first_row_of_block() { return static_cast<int>(blockIdx.x) * kRows; }

  // What scorer and summer have in common: a thread holds rows row_of(0) and row_of(1).
  class Consumer {
   public:
    __device__ Consumer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

   protected:
    __device__ int row_of(int half) const { return warp_ * 16 + half * 8 + lane_index() / 4; }
    __device__ int quad() const { return warp_ * 8 + lane_index() / 4; }

    // The address that this lane gives to move the first 16 x 16 block of the warp's rows.
    __device__ std::uint32_t first_block(DecodeTile tile) const {
      const unsigned lane = lane_index();
      return tile.chunk(warp_ * 16 + lane % 16, 0, lane / 16);
    }

    __device__ static std::uint32_t block_at(std::uint32_t corner, int panel, int step) {
      return (corner ^ step * 2 * kChunkBytes) + panel * kPanelAlignment;
    }

    __device__ void release(int slot, int arrivals = 1) const {
      shared_.notes.release(slot, params_.cluster_blocks, arrivals);
    }

    template <int kValues>
    __device__ static void scale(float (&sums)[kValues], float2 factors) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) sums[i] *= i / 2 % 2 == 0 ? factors.x : factors.y;
    }

    __device__ static bool changes_any_row(float2 factors) {
      return __any_sync(kAllLanes, factors.x != 1 || factors.y != 1);
    }

    template <int kValues>
    __device__ void store_panels(const float (&values)[kValues], DecodeTile tile,
                                 int first_panel) const {
      const std::uint32_t corner = first_block(tile);
#pragma unroll
      for (int block = 0; block < kValues / 8; ++block) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[i] = pack_pair<Element>(values[8 * block + 2 * i], values[8 * block + 2 * i + 1]);
        }
        store_matrices(block_at(corner, first_panel + block / kPanelSteps, block % kPanelSteps),
                       pairs);
      }
    }

    template <int kValues>
    __device__ static void add_values(float (&sums)[kValues], DecodeTile tile, int first_panel) {
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step) {
        multiply<Element>(sums, tile.template operand<Summed::along_rows>(kWeightPanel).step(step),
                          tile.template operand<Summed::down_columns>(first_panel).step(step),
                          true);
      }
    }

    // Copies the warp's rows of some panels out, and gives the tile back.
    template <int kFirstPanel, int kCount>
    __device__ void write_results(const Piece& piece, int slot) const {
      fence_async_proxy();
      __syncwarp();
      const int first = first_row_of_block();
      const int rows = output_of(params_).live_rows(piece) - first;
#pragma unroll
      for (int base = 0; base < 16; base += kCopyRows) {
        const int row = warp_ * 16 + base + lane_copy_row();
        if (row < rows) {
          shared_.key_tile(slot).template store_row<kCount>(
              row, kFirstPanel, output_of(params_).out_row(piece, first + row));
        }
      }
      __syncwarp();
      release(slot);
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;
  };

  class Scorer : Consumer {
   public:
    using Consumer::Consumer;

    __device__ void run(SumStash& stash) {
      Cursor at;
      // An index would take one more register, and spill.
      for (const Piece* record = shared_.notes.pieces;; record = shared_.notes.after(record)) {
        shared_.notes.ring.wait_until_full(at);
        const Piece& piece = *record;
        start(at.slot);
        at.advance();

        const int tiles = warp_uniform(tile_count(piece));
        const int open = open_tiles(params_.decode, piece, first_row_of_block());
        int previous = 0;
        for (int tile = 0; tile < tiles; ++tile) {
          shared_.notes.ring.wait_until_full(at);
          fence_keys(params_, tile == tiles - 1);
          const bool is_open = Params::kListTokens == 1 && tile < open &&
                               shared_.notes.present[at.slot][0].all == kAllKeys;
          float scores[kPanelValues];
          score(scores, shared_.key_tile(at.slot), tile > 0, previous);
          if (tile > 0) this->release(previous);
          if (!is_open) mask(scores, piece, tile, at.slot);
          if (wants_maxima()) note_highest(scores, tile == 0);
          share_weights(scores, at.slot, tile, stash);
          pin(sums_);
          begin_products();
          this->add_values(sums_, shared_.key_tile(at.slot), kPanels - 1);
          commit_products();
          previous = at.slot;
          at.advance();
        }
        const bool is_last = warp_uniform(piece.next == Piece::kNone);
        finish(piece, previous, tiles, stash);
        if (is_last) return;
      }
    }

   private:
    using Consumer::params_;
    using Consumer::shared_;
    using Consumer::warp_;

    // Those whose queries stay in shared memory.
    static constexpr int kRotarySteps = kRopeInValue ? 0 : kPanelSteps;

    __device__ auto each_sum() {
      return [this](auto visit) { visit_sums(sums_, visit); };
    }

    __device__ bool wants_maxima() const {
      return Params::kIsSparse && params_.decode.output.has_max_logits();
    }

    __device__ void start(int slot) {
      const std::uint32_t corner = this->first_block(shared_.key_tile(slot));
      const unsigned lane = lane_index();
#pragma unroll
      for (int step = 0; step < kRotarySteps; ++step) {
        std::uint32_t pairs[4];
        load_matrices(pairs, this->block_at(corner, DecodeTile::kRotaryPanel, step));
        store_matrices(shared_address(shared_.rotary_queries) +
                           swizzled(warp_ * 16 + lane % 16, 2 * step + lane / 16),
                       pairs);
      }
#pragma unroll
      for (int i = 0; i < kPanels * kPanelSteps; ++i) {
        load_matrices(queries_[i], this->block_at(corner, i / kPanelSteps, i % kPanelSteps));
      }
      pin(queries_);
      fence_async_proxy();
      sync_threads(kScorer, kWarpgroupThreads);
      this->release(slot, 2);  // For the summer too.
      for (float& sum : sums_) sum = 0;
      maxima_[0] = maxima_[1] = kLowestMaximum;
      totals_[0] = totals_[1] = 0;
    }

    // Also ends the previous tile's products, and starts the summer's.
    __device__ void score(float (&scores)[kPanelValues], DecodeTile keys, bool has_previous,
                          int previous) {
      const SharedOperand<Summed::along_rows> rotary(shared_address(shared_.rotary_queries));
      begin_products();
#pragma unroll
      for (int step = 0; step < kRotarySteps; ++step) {
        multiply<Element>(
            scores, rotary.step(step),
            keys.template operand<Summed::along_rows>(DecodeTile::kRotaryPanel).step(step),
            step > 0);
      }
#pragma unroll
      for (int i = 0; i < kPanels * kPanelSteps; ++i) {
        multiply<Element>(
            scores, queries_[i],
            keys.template operand<Summed::along_rows>(i / kPanelSteps).step(i % kPanelSteps),
            i + kRotarySteps > 0);
      }
      commit_products();
      arrive_threads_if(has_previous, kMultiply + previous, 2 * kWarpgroupThreads);
      wait_for_products();
      pin(scores);
      pin(sums_);
    }

    __device__ void mask(float (&scores)[kPanelValues], const Piece& piece, int tile,
                         int slot) const {
      const DecodeParams& decode = params_.decode;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row_of_block() + this->row_of(half);
        KeySet visible;
        if constexpr (Params::kIsSparse) {
          const int token = min(decode.mask.heads.quotient(row), Params::kListTokens - 1);
          visible = shared_.notes.present[slot][token].all;
        } else {
          visible = shared_.notes.present[slot][0].all &
                    decode.mask.visible_keys(piece, row, piece.key_begin + tile * kTileKeys,
                                             decode.mask.hidden_tokens(piece, row));
        }
        hide_keys(scores, half, visible);
      }
    }

    // The first lane of each quad keeps them.
    __device__ void note_highest(const float (&scores)[kPanelValues], bool is_first) const {
      const float2 own{highest_of(scores, 0), highest_of(scores, 1)};
      if (lane_index() % 4 != 0) return;
      float2& kept = shared_.highest[this->quad()];
      kept = is_first ? own : float2{fmaxf(own.x, kept.x), fmaxf(own.y, kept.y)};
    }

    // Moves one row's reference, and returns the factor for what was summed before.
    __device__ float move_reference(const float (&scores)[kPanelValues], int half, bool restarts) {
      const float scale = params_.decode.products.scale_log2;
      const float highest = __fmul_rn(highest_of(scores, half), scale);
      float maximum = Range::raised(maxima_[half], highest);
      if constexpr (Range::kAdapts) {
        const float usual = __fmul_rn(-quad_max(-own_highest(scores, half)), scale);
        const float level = maxima_[half] + __log2f(quad_sum(totals_[half]));
        maximum = Range::adapted(maxima_[half], highest, usual, level, restarts);
      }
      const float factor = fast_exp2(maxima_[half] - maximum);
      maxima_[half] = maximum;
      totals_[half] = __fmul_rn(totals_[half], factor);
      return factor;
    }

    // Returns the sums of this thread's weights for its two rows.
    __device__ float2 write_weights(const float (&scores)[kPanelValues], int slot) const {
      const std::uint32_t corner = this->first_block(shared_.key_tile(slot));
      float sums[2] = {-0.0F, -0.0F};  // Unlike zero, this takes no instruction to add.
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto weight = [&](int column) {
            return fast_exp2(fmaf(scores[8 * step + 2 * i + column],
                                  params_.decode.products.scale_log2, -maxima_[i % 2]));
          };
          const float2 weights{weight(0), weight(1)};
          sums[i % 2] += weights.x + weights.y;
          pairs[i] = pack_pair<Element>(weights.x, weights.y);
        }
        store_matrices(this->block_at(corner, kWeightPanel, step), pairs);
        if (Params::kIsSparse && step == 1) keep_order();  // Otherwise it spills.
      }
      return {sums[0], sums[1]};
    }

    // Writes the weights against the old references, and says whether they can stay. The fold is
    // here so that a piece's first tile, which skips all this, has no further code to jump over.
    __device__ bool try_old_references(const float (&scores)[kPanelValues], int slot, int tile,
                                       bool restarts, float2& totals, SumStash& stash) {
      totals = write_weights(scores, slot);
      const bool is_suspect =
          __any_sync(kAllLanes, fmaxf(totals.x, totals.y) > Range::kSuspectWeight);
      if (!is_suspect && !restarts && !stash.is_due(tile)) return true;
      stash.fold(tile, false, each_sum());
      return false;
    }

    __device__ void share_weights(const float (&scores)[kPanelValues], int slot, int tile,
                                  SumStash& stash) {
      // No warp may overwrite the rotary keys before all have scored them.
      if (!kRopeInValue) sync_threads(kScorer, kWarpgroupThreads);
      float2 factors{1, 1};
      float2 totals{};
      const bool restarts = Range::restarts_after(tile * kTileKeys);
      if (tile == 0 || !try_old_references(scores, slot, tile, restarts, totals, stash)) {
        factors = {move_reference(scores, 0, restarts), move_reference(scores, 1, restarts)};
        totals = write_weights(scores, slot);
        this->scale(sums_, {stash.rescale(tile, 0, factors.x), stash.rescale(tile, 1, factors.y)});
      }
      totals_[0] += totals.x;
      totals_[1] += totals.y;
      if (lane_index() % 4 == 0) shared_.rescales[slot][this->quad()] = factors;
      arrive_threads(kRescale + slot, 2 * kWarpgroupThreads);
      fence_async_proxy();
      __syncwarp();  // A warp's products read only its own rows of the weights.
    }

    __device__ void finish(const Piece& piece, int slot, int tiles, SumStash& stash) {
#pragma unroll
      for (float& total : totals_) total = quad_sum(total);
      const auto& output = output_of(params_);
      const auto factor = [&](int half) {
        if constexpr (!Params::kIsSparse) return reciprocal_or_zero(totals_[half]);
        return reciprocal_or_zero(totals_[half]) *
               output.sink_factor(piece, first_row_of_block() + this->row_of(half),
                                  log_sum(maxima_[half], totals_[half]));
      };
      const float2 factors{factor(0), factor(1)};
      if (lane_index() % 4 == 0) shared_.normalisers[slot][this->quad()] = factors;
      arrive_threads(kMultiply + slot, 2 * kWarpgroupThreads);

      const int half = lane_index() % 4;
      const int row = first_row_of_block() + this->row_of(half);
      if (wants_maxima()) __syncwarp();
      if (half < 2 && row < output.live_rows(piece)) {
        output.write_lse(
            piece, row,
            half == 0 ? log_sum(maxima_[0], totals_[0]) : log_sum(maxima_[1], totals_[1]));
        if (wants_maxima()) {
          const float2 highest = shared_.highest[this->quad()];
          output.write_max_logit(
              piece, row, (half == 0 ? highest.x : highest.y) * params_.decode.products.scale_log2);
        }
      }
      wait_for_products();
      pin(sums_);
      stash.fold(tiles, true, each_sum());
      sync_threads(kScorer, kWarpgroupThreads);
      this->scale(sums_, shared_.normalisers[slot][this->quad()]);
      this->store_panels(sums_, shared_.key_tile(slot), kPanels - 1);
      this->template write_results<kPanels - 1, 1>(piece, slot);
    }

    std::uint32_t queries_[kPanels * kPanelSteps][4];
    float sums_[kPanelValues];
    float maxima_[2];  // The references of WeightRange, in powers of two.
    float totals_[2];  // Over this thread's keys alone, until finish().
  };

  class Summer : Consumer {
   public:
    using Consumer::Consumer;

    __device__ void run(SumStash& stash) {
      Cursor at;
      const auto each_sum = [&](auto visit) {
        visit_sums(low_sums_, visit);
        if constexpr (kHighPanels > 0) visit_sums(high_sums_, visit, kLowPanels * kPanelValues);
      };
      for (int record = 0;; record = shared_.notes.next(record)) {
        at.advance();  // Past the queries.
        for (float& sum : low_sums_) sum = 0;
        for (float& sum : high_sums_) sum = 0;
        sync_threads(kRescale + at.slot, 2 * kWarpgroupThreads);
        const Piece& piece = shared_.notes.pieces[record];
        const int tiles = warp_uniform(tile_count(piece));
        for (int done = 1;; ++done) {
          sync_threads(kMultiply + at.slot, 2 * kWarpgroupThreads);
          add_tile(shared_.key_tile(at.slot));
          stash.fold(done, done == tiles, each_sum);
          if (done == tiles) break;
          this->release(at.slot);
          at.advance();
          sync_threads(kRescale + at.slot, 2 * kWarpgroupThreads);
          const float2 factors = shared_.rescales[at.slot][this->quad()];
          if (this->changes_any_row(factors) || stash.is_due(done)) {
            scale_sums({stash.rescale(done, 0, factors.x), stash.rescale(done, 1, factors.y)});
          }
        }
        const bool is_last = warp_uniform(piece.next == Piece::kNone);
        finish(piece, at.slot);
        if (is_last) return;
        at.advance();
      }
    }

   private:
    using Consumer::shared_;

    // One product is at most four panels wide.
    static constexpr int kLowPanels = 3;
    static constexpr int kHighPanels = kPanels - 1 - kLowPanels;

    __device__ void scale_sums(float2 factors) {
      this->scale(low_sums_, factors);
      if constexpr (kHighPanels > 0) this->scale(high_sums_, factors);
    }

    __device__ void pin_sums() {
      pin(low_sums_);
      if constexpr (kHighPanels > 0) pin(high_sums_);
    }

    __device__ void add_tile(DecodeTile tile) {
      pin_sums();
      begin_products();
      this->add_values(low_sums_, tile, 0);
      if constexpr (kHighPanels > 0) this->add_values(high_sums_, tile, kLowPanels);
      commit_products();
      wait_for_products();
      pin_sums();
    }

    __device__ void finish(const Piece& piece, int slot) {
      scale_sums(shared_.normalisers[slot][this->quad()]);
      sync_threads(kSummer, kWarpgroupThreads);  // Every warp has read the values.
      this->store_panels(low_sums_, shared_.key_tile(slot), 0);
      if constexpr (kHighPanels > 0)
        this->store_panels(high_sums_, shared_.key_tile(slot), kLowPanels);
      this->template write_results<0, kPanels - 1>(piece, slot);
    }

    float low_sums_[kLowPanels * kPanelValues];
    float high_sums_[kHighPanels > 0 ? kHighPanels* kPanelValues : 1];
  };
};

// The grid is gang_blocks x partitions.
template <class Element, int kLatentDim, class Params>
__global__ void __launch_bounds__(WideDecode<Element, kLatentDim, Params>::kThreads, 1)
    decode_wide(const __grid_constant__ Params params) {
  using Kernel = WideDecode<Element, kLatentDim, Params>;
  extern __shared__ __align__(kPanelAlignment) std::byte decode_memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(decode_memory);
  const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpThreads);
  using Loader = typename Params::template Loader<typename Kernel::Shared>;
  if (!Loader::start_block(params, shared)) return;
  typename Kernel::SumStash stash;
  if (warp < kWarpgroupWarps) {
    lower_register_limit<24>();
    Loader(params, shared, warp).run();
  } else if (warp < 2 * kWarpgroupWarps) {
    if (warp == kWarpgroupWarps) Loader::prefetch(params);
    raise_register_limit<224>();
    typename Kernel::Scorer(params, shared, warp % kWarpgroupWarps).run(stash);
  } else {
    Loader(params, shared, warp % kWarpgroupWarps).load_first_queries();
    raise_register_limit<256>();
    typename Kernel::Summer(params, shared, warp % kWarpgroupWarps).run(stash);
  }
}

}  // namespace latentia::detail::hopper
