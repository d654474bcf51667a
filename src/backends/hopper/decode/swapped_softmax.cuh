// The running softmax of swapped.cuh. A row's scores are spread over the whole warpgroup,
// so its maximum is costly to find. The weights are therefore first taken against the old maxima,
// and the warpgroup only votes on whether any came out too large. Mostly none has.
//
// A row's results depend on its own scores alone, so they have the same bits for every kRows.
#pragma once

#include "backends/cuda/ptx/weight_range.cuh"
#include "backends/hopper/decode/swapped_layout.cuh"

namespace latentia::detail::hopper {

template <class Products, bool kIsSparse>
class SwappedSoftmax {
  static constexpr int kRows = Products::kRows;
  using Layout = SwappedLayout<kRows>;
  using ValueScaler = typename Products::ValueScaler;
  // Memory limits a 16-bit cache here, which leaves time to give a dominant key an exact weight.
  using Range = WeightRange<typename Products::Operand, !Products::KeyTile::kIsNative>;

 public:
  // What the summers get beside a tile's weights.
  struct alignas(16) Weights {
    float factors[kRows];
    typename ValueScaler::Scales value_scales;
    int rescales;  // Whether the sums so far must be multiplied by `factors`.
  };

  // What the summers need to write a piece's rows.
  struct Results {
    float normalisers[kRows];
    std::byte* destinations[kRows];  // Null for a row that is not written.
  };

  struct alignas(8) RowState {
    float scale;    // From products to powers of two.
    float maximum;  // The reference of WeightRange, in powers of two.
  };

  struct alignas(16) Scratch {
    float4 highest[kRows];                  // For each warp.
    float4 totals[kRows];                   // Likewise.
    float4 peaks[kIsSparse ? kRows : 1];    // Likewise, over the whole piece, for max_logits.
    RowState rows[kWarpgroupWarps][kRows];  // A copy for each warp saves a barrier.
    KeySet visible[kRows];
    float levels[kWarpgroupWarps][Range::kAdapts ? kRows : 1];  // The highest references so far.
    typename ValueScaler::Scratch value_scaler;
  };

  __device__ SwappedSoftmax(const DecodeParams& params, const Piece& piece, int first_row,
                            Scratch& scratch, int warp)
      : params_(params),
        piece_(piece),
        scratch_(scratch),
        first_row_(first_row),
        warp_(warp),
        masked_tiles_(warp_uniform(tile_count(piece) - open_tiles(params, piece, first_row))) {
#pragma unroll
    for (int base = 0; base < kRows; base += kWarpThreads) {
      RowState& state = scratch_.rows[warp_][(base + lane_index()) % kRows];
      if constexpr (!Products::kScalesRows)
        state.scale = params.products.scale_log2 * Products::kScoreUnit;
      state.maximum = kLowestMaximum;
      if constexpr (Range::kAdapts)
        scratch_.levels[warp_][(base + lane_index()) % kRows] = kLowestMaximum;
    }
    __syncwarp();
  }

  __device__ bool has_begun() const { return done_keys_ > 0; }

  // For a quad of lanes. A barrier must follow.
  __device__ void set_scale(int row, float scale) {
    scratch_.rows[lane_index() % kWarpgroupWarps][row].scale = scale;
  }

  // Needs no keys, so it can be done while they load.
  __device__ void prepare_mask(int tiles_left) {
    if (is_open(tiles_left)) return;
    const int tile = tile_count(piece_) - tiles_left;
    if (const int row = warp_ * kWarpThreads + lane_index(); row < kRows) {
      scratch_.visible[row] =
          params_.mask.visible_keys(piece_, first_row_ + row, piece_.key_begin + tile * kTileKeys,
                                    params_.mask.hidden_tokens(piece_, first_row_ + row));
    }
    sync_threads(kScorerBarrier, kWarpgroupThreads);
  }

  // Turns products into weights, and writes them to `panel`.
  __device__ void weigh(float (&scores)[Layout::kValues], int tiles_left, KeySet present,
                        typename Products::KeyTile keys, Weights& weights, std::uint32_t panel) {
    if (const bool open = is_open(tiles_left);
        __any_sync(kAllLanes, !open | (present != kAllKeys))) {
      mask(scores, open, present);
    }
    const bool has_large_values = value_scaler_.read(keys, warp_);
    float sums[Layout::kThreadRows];
    const bool restarts = Range::restarts_after(done_keys_);
    bool rescales = !has_begun();
    if (has_begun()) {
      write_weights(scores, sums, weights, panel);
      float all = 0;
      for (const float sum : sums) all = fmaxf(all, sum);
      rescales = __any_sync(kAllLanes,
                            any_thread(restarts | has_large_values | (all > Range::kSuspectWeight),
                                       kScorerBarrier, kWarpgroupThreads));
    }
    if (rescales) {
      move_references(scores, weights, restarts);
      write_weights(scores, sums, weights, panel);
    }
    if (wants_maxima()) find_highest(scores, scratch_.peaks, has_begun());
    done_keys_ = Range::kAdapts ? done_keys_ + kTileKeys : 1;
    weights.rescales = rescales;
    Layout::for_rows([&](int slot, int /*row*/) { totals_[slot] += sums[slot]; });
  }

  // Also writes the LSEs.
  template <class Destination>
  __device__ void finish(const Destination& output, Results& results, float cache_scale) {
    Layout::reduce_keys(totals_, scratch_.totals, warp_, [](float a, float b) { return a + b; });
    sync_threads(kScorerBarrier, kWarpgroupThreads);
    if (const int row = warp_ * kWarpThreads + lane_index(); row < kRows) {
      const float4 warps = scratch_.totals[row];
      const float total = (warps.x + warps.y) + (warps.z + warps.w);
      const bool is_live = first_row_ + row < output.live_rows(piece_);
      const RowState state = scratch_.rows[warp_][row];
      const float lse = log_sum(state.maximum, total);
      float factor = reciprocal_or_zero(total) * (cache_scale * value_scaler_.unit());
      if (kIsSparse) factor *= output.sink_factor(piece_, first_row_ + row, lse);
      results.normalisers[row] = factor;
      results.destinations[row] = is_live ? output.out_row(piece_, first_row_ + row) : nullptr;
      if (is_live) output.write_lse(piece_, first_row_ + row, lse);
      if (is_live && wants_maxima()) {
        output.write_max_logit(piece_, first_row_ + row,
                               largest_of(scratch_.peaks[row]) * state.scale);
      }
    }
    __syncwarp();
  }

 private:
  __device__ bool wants_maxima() const { return kIsSparse && params_.output.has_max_logits(); }
  __device__ bool is_open(int tiles_left) const { return tiles_left > masked_tiles_; }

  __device__ void write_weights(const float (&scores)[Layout::kValues],
                                float (&sums)[Layout::kThreadRows], Weights& weights,
                                std::uint32_t panel) const {
    using Slab = SwappedLayout<16>;  // At a time, or all rows' states would be in registers.
#pragma unroll
    for (int slab = 0; slab < kRows / 16; ++slab) {
      float powers[Slab::kValues];
      Slab::for_rows([&](int slot, int row) {
        const RowState state = scratch_.rows[warp_][16 * slab + row];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int i = Slab::value_at(slot, half);
          powers[i] =
              fast_exp2(fmaf(scores[slab * Slab::kValues + i], state.scale, -state.maximum));
        }
        sums[slab * Slab::kThreadRows + slot] =
            powers[Slab::value_at(slot, 0)] + powers[Slab::value_at(slot, 1)];
      });
      Slab::store_transposed<typename Products::Operand>(powers, warp_, [&](int row, int index) {
        return panel + swizzled(16 * slab + row, index);
      });
    }
    value_scaler_.share(weights.value_scales, warp_);
  }

  __device__ void mask(float (&scores)[Layout::kValues], bool is_open, KeySet present) const {
    const int key = Products::first_key(warp_);
    Layout::for_rows([&](int slot, int row) {
      const auto visible =
          static_cast<unsigned>((is_open ? present : present & scratch_.visible[row]) >> key);
      if ((visible & 1) == 0) scores[Layout::value_at(slot, 0)] = -kInfinity;
      if ((visible >> Products::kKeyDistance & 1) == 0) {
        scores[Layout::value_at(slot, 1)] = -kInfinity;
      }
    });
  }

  __device__ static float largest_of(float4 warps) {
    return fmaxf(fmaxf(warps.x, warps.y), fmaxf(warps.z, warps.w));
  }

  __device__ void find_highest(const float (&scores)[Layout::kValues], float4* results,
                               bool continues) const {
    float highest[Layout::kThreadRows];
    Layout::for_rows([&](int slot, int /*row*/) {
      highest[slot] = fmaxf(scores[Layout::value_at(slot, 0)], scores[Layout::value_at(slot, 1)]);
    });
    Layout::reduce_keys(
        highest, results, warp_, [](float a, float b) { return fmaxf(a, b); }, continues);
  }

  __device__ void move_references(const float (&scores)[Layout::kValues], Weights& weights,
                                  bool restarts) {
    find_highest(scores, scratch_.highest, false);
    value_scaler_.propose(scratch_.value_scaler, warp_);
    sync_threads(kScorerBarrier, kWarpgroupThreads);
    const float value_factor = value_scaler_.agree(scratch_.value_scaler);

    // A lane works out one or two rows, and those that hold a row's scores fetch its factor.
#pragma unroll
    for (int base = 0; base < kRows; base += kWarpThreads) {
      const int own_row = (base + lane_index()) % kRows;
      const auto [scale, old] = scratch_.rows[warp_][own_row];
      const float4 warps = scratch_.highest[own_row];
      const float candidate = __fmul_rn(largest_of(warps), scale);
      float maximum = Range::raised(old, candidate);
      if constexpr (Range::kAdapts) {
        float& level = scratch_.levels[warp_][own_row];
        const float usual = fminf(fminf(warps.x, warps.y), fminf(warps.z, warps.w));
        maximum = Range::adapted(old, candidate, __fmul_rn(usual, scale), level, restarts);
        level = fmaxf(level, maximum);
      }
      const float factor = fast_exp2(old - maximum);
      Layout::for_rows([&](int slot, int row) {
        if (slot / 8 * kWarpThreads == base) {
          totals_[slot] = __fmul_rn(totals_[slot], __shfl_sync(kAllLanes, factor, row));
        }
      });
      scratch_.rows[warp_][own_row].maximum = maximum;
      if (warp_ == 0) weights.factors[own_row] = factor * value_factor;
    }
    __syncwarp();
  }

  const DecodeParams& params_;
  const Piece& piece_;
  Scratch& scratch_;
  const int first_row_;
  const int warp_;
  const int masked_tiles_;  // The last ones.
  unsigned done_keys_ = 0;  // Without restarts, only whether there are any.
  ValueScaler value_scaler_;
  float totals_[Layout::kThreadRows] = {};  // Over this thread's keys alone.
};

// The ValueScaler of formats whose values need no scale of their own.
struct UnscaledValues {
  static constexpr int kRegisters = 0;

  struct Scales {};
  struct Scratch {};

  template <class KeyTile>
  __device__ static bool read(KeyTile /*keys*/, int /*warp*/) {
    return false;
  }
  __device__ static void propose(Scratch& /*scratch*/, int /*warp*/) {}
  __device__ static float agree(const Scratch& /*scratch*/) { return 1; }
  __device__ static void share(Scales& /*scales*/, int /*warp*/) {}
  __device__ static float unit() { return 1; }
};

}  // namespace latentia::detail::hopper
