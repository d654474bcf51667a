// One warp's share of a decode team's work on a piece.
//
// Shared memory's bandwidth limits mma.sync, so a warp multiplies everything that it reads by all
// 32 of the team's rows. It scores a quarter of the keys' columns, takes the softmax of a quarter
// of the rows, and sums a quarter of the values' columns. Its `side` says which quarter.
#pragma once

#include "backends/portable/decode_queries.cuh"

namespace latentia::detail::gpu::portable {

template <class Element, int kLatent, int kRope, bool kIsFp8>
class DecodeWarp {
 public:
  using Stages = KeyStages<kLatent, kRope>;
  using Queries = DecodeQueries<kLatent, kRope>;
  using Exchange = TeamExchange<kDecodeKeys>;
  // The caller holds it apart, so that nothing else goes to local memory with it.
  using OwnStash = Stash<Queries::kColumns, kTeamWarps, kDecodeKeys>;

  // A lane's part of the scores of its warp's octet.
  struct Scores {
    float2 pairs[Exchange::kChunks];
  };

  __device__ DecodeWarp(const DecodeParams& params, const Piece& piece, const Stages& stages,
                        Exchange& exchange, const typename Queries::Loaded& queries, int side,
                        bool is_sparse)
      : params_(params),
        piece_(piece),
        stages_(stages),
        exchange_(exchange),
        side_(side),
        is_sparse_(is_sparse),
        open_tiles_(warp_uniform(
            (params.mask.open_limit(piece, team_first_row()) - piece.key_begin) / kDecodeKeys)),
        keys_{pinned(stages.tile(0).keys(side_ * kColumns).lane_address)},
        values_{pinned(stages.tile(0).values(side_ * kColumns).lane_address)},
        weights_(pinned(exchange.weights_address(has_blocks() ? block() : 0))),
        queries_(queries) {}

  // Returns this warp's share of its own scores, and sends the other warps theirs. It takes 16 keys
  // at a time, as the registers would not hold the sums of 32. `aside` runs among the products.
  template <class Aside>
  __device__ Scores score(int stage, Aside aside) const {
    const auto latent = keys_.in_tile(stage);
    const auto rope = latent.moved(side_ * kColumns, kLatent + (has_rope() ? side_ * kSquare : 0));
    constexpr int kSteps = Queries::kSteps;
    constexpr int kLoads = kDecodeKeys / kSquare * kSteps;
    // The compiler moves no load above a store to shared memory, so the loads run ahead here.
    Fragment keys[kLoads];
    const auto load = [&](int index) {
      const int key = index / kSteps * kSquare;
      const int step = index % kSteps;
      if (step < Queries::kLatentSteps) {
        latent.load(keys[index], key, step * kSquare);
      } else {
        rope.load(keys[index], key, 0);
      }
    };
#pragma unroll
    for (int index = 0; index < kLoadsAhead; ++index) load(index);

    Scores own;
#pragma unroll
    for (int key = 0; key < kDecodeKeys; key += kSquare) {
      Product<Element, kSquare> sums[kTeamSquares];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int index = key / kSquare * kSteps + step;
        if (index + kLoadsAhead < kLoads) load(index + kLoadsAhead);
        if (step < Queries::kLatentSteps || has_rope()) {
#pragma unroll
          for (int square = 0; square < kTeamSquares; ++square) {
            sums[square].add(0, queries_.fragments[square][step], keys[index]);
          }
        }
        if (step + 1 == Queries::kLatentSteps && has_blocks()) {
#pragma unroll
          for (auto& square : sums) square.scale_columns(stages_.fp8.mantissas[block()] + key);
        }
      }
      share_out(sums, key, own);
    }
    aside();
    return own;
  }

  // Completes the octet's scores, and leaves their weights for the whole team. Lane l says whether
  // the tile's key l exists.
  __device__ void weigh(Scores scores, int tile, bool is_present) {
    add_other_shares(scores);
    const std::uint32_t present = __ballot_sync(kAllLanes, is_present);
    const bool is_masked = (tile >= open_tiles_) | (present != kAllLanes);
    const float scale = params_.products.scale_log2 * cache_mantissa();
    float decay = 1;
    if (__any_sync(kAllLanes, is_masked | (own_peak(scores, scale) > reference_ + margin()))) {
      if (is_masked) {
        const int own_row = softmax_row();
        const int first_key = piece_.key_begin + tile * kDecodeKeys;
        const KeySet hidden = params_.mask.hidden_tokens(piece_, own_row);
        keep(scores, present & params_.mask.visible_keys(piece_, own_row, first_key, hidden));
      }
      decay = raise_reference(own_peak(scores, scale));
    }
    float added = 0;
#pragma unroll
    for (float2& pair : scores.pairs) {
      pair = {fast_exp2(fmaf(pair.x, scale, -reference_)),
              fast_exp2(fmaf(pair.y, scale, -reference_))};
      added += pair.x + pair.y;
    }
    mass_ = fmaf(mass_, decay, added);
    exchange_.decays.write(side_, decay);
    write_weights(scores);
  }

  // Waits for the team's weights, and adds the tile's values. `steps` counts the earlier calls.
  __device__ void sum(int stage, int steps, OwnStash& stash) {
    const auto values = values_.in_tile(stage);
    constexpr int kSteps = kColumns / kSquare;
    constexpr int kLoads = kDecodeKeys / kSquare * kSteps;
    Fragment columns[kLoads];
    const auto load = [&](int index) {
      values.load(columns[index], index / kSteps * kSquare, index % kSteps * kSquare);
    };
    Fragment weights[kDecodeKeys / kSquare][kTeamSquares];
    const auto load_weights = [&](int half) {
#pragma unroll
      for (int square = 0; square < kTeamSquares; ++square) {
        Exchange::load_weights(weights[half][square], weights_, square, half * kSquare);
      }
    };
#pragma unroll
    for (int index = 0; index < kLoadsAhead; ++index) load(index);
    sync_team();
    float decays[kTeamWarps];
    exchange_.decays.read(decays);
    load_weights(0);
    rescale(decays, steps, stash);
#pragma unroll
    for (int index = 0; index < kLoads; ++index) {
      if (index + kLoadsAhead < kLoads) load(index + kLoadsAhead);
      if (index + kLoadsAhead == kSteps) load_weights(1);
#pragma unroll
      for (int square = 0; square < kTeamSquares; ++square) {
        output_[square].add(index % kSteps * kSquare, weights[index / kSteps][square],
                            columns[index]);
      }
    }
  }

  // `steps` counts the calls to sum().
  __device__ void write_rows(int steps, OwnStash& stash) {
    const Output& output = params_.output;
    const int own_row = softmax_row();
    stash.fold(steps, true, each_sum());
    float total = mass_;
    total += __shfl_xor_sync(kAllLanes, total, 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    const float lse = log_sum(reference_, total);
    const float kept = cache_mantissa() * output.sink_factor(piece_, own_row, lse);
    exchange_.normalisers.write(side_, kept * reciprocal_or_zero(total));
    sync_team();

    const int rows = output.live_rows(piece_);
    if (own_row < rows && quad_lane() == 0) {
      output.write_lse(piece_, own_row, lse);
      if (output.has_max_logits()) {
        output.write_max_logit(piece_, own_row, reference_ + Range::kBias);
      }
    }
    float normalisers[kTeamWarps];
    exchange_.normalisers.read(normalisers);
#pragma unroll
    for (int octet = 0; octet < kTeamWarps; ++octet) {
      const int index = own_row + (octet - side_) * kOctetRows;
      if (!__any_sync(kAllLanes, index < rows)) break;
      multiply_output(octet, normalisers[octet]);
      auto* out = reinterpret_cast<Chunk*>(output.out_row(piece_, index));
      output_[octet / 2].store_rounded(octet % 2, out + side_ * kColumns / kChunkColumns,
                                       index < rows);
    }
  }

 private:
  using Range = WeightRange<Element, false>;
  static constexpr int kColumns = Queries::kColumns;
  static constexpr int kLoadsAhead = 2;
  static_assert(kScaleColumns % kColumns == 0);

  [[nodiscard]] __device__ int softmax_row() const {
    return team_first_row() + side_ * kOctetRows + row_of_half(0);
  }

  // How far the maximum may pass the reference, in powers of two, so that few tiles rescale.
  // float16 has no range to spare for that, and sparse attention reads max_logits from the
  // reference.
  [[nodiscard]] __device__ float margin() const {
    return Range::kIsNarrow || is_sparse_ ? 0 : WeightRange<Element, true>::kLimit;
  }

  // The reference that this lane's scores alone would set.
  __device__ static float own_peak(const Scores& scores, float scale) {
    const auto larger = [&](int chunk) {
      return fmaxf(scores.pairs[chunk].x, scores.pairs[chunk].y);
    };
    static_assert(Exchange::kChunks == 4);
    return __fmul_rn(fmaxf(fmaxf(larger(0), larger(1)), fmaxf(larger(2), larger(3))), scale) -
           Range::kBias;
  }

  // Returns the factor for what was summed before.
  __device__ float raise_reference(float peak) {
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
    const float old = reference_;
    if (peak > old + margin()) reference_ = peak;
    return fast_exp2(old - reference_);
  }

  [[nodiscard]] __device__ bool has_rope() const { return Queries::has_rope(side_); }

  [[nodiscard]] __device__ bool has_blocks() const {
    return kIsFp8 && params_.products.format == CacheFormat::fp8_block;
  }

  // The scaled block that this warp's columns lie in.
  [[nodiscard]] __device__ int block() const { return side_ / (kScaleColumns / kColumns); }

  [[nodiscard]] __device__ float cache_mantissa() const {
    return kIsFp8 && params_.products.format == CacheFormat::fp8
               ? mantissa_of(__ldg(params_.products.cache_scale))
               : 1;
  }

  __device__ void share_out(const Product<Element, kSquare> (&sums)[kTeamSquares], int key,
                            Scores& own) const {
#pragma unroll
    for (int index = 0; index < kSquare / kChunkColumns; ++index) {
      const int chunk = key / kChunkColumns + index;
      const auto pair_of = [&](int place) {
        const float* pair = sums[place / 2].sums[index] + place % 2 * 2;
        return float2{pair[0], pair[1]};
      };
      own.pairs[chunk] = pair_of(0);
#pragma unroll
      for (int place = 1; place < kTeamWarps; ++place) {
        exchange_.inboxes[side_ ^ place].scores[place - 1][chunk][thread_lane()] = pair_of(place);
      }
    }
  }

  // Addition commutes, so this grouping gives a row the same bits in whichever octet it lies.
  __device__ void add_other_shares(Scores& scores) const {
    const auto& shares = exchange_.inboxes[side_].scores;
#pragma unroll
    for (int chunk = 0; chunk < Exchange::kChunks; ++chunk) {
      const float2 second = shares[0][chunk][thread_lane()];
      const float2 third = shares[1][chunk][thread_lane()];
      const float2 fourth = shares[2][chunk][thread_lane()];
      float2& pair = scores.pairs[chunk];
      pair = {__fadd_rn(pair.x, second.x) + (third.x + fourth.x),
              __fadd_rn(pair.y, second.y) + (third.y + fourth.y)};
    }
  }

  // Masks the keys whose bits are clear.
  __device__ static void keep(Scores& scores, std::uint32_t keys) {
    const std::uint32_t own = keys >> 2 * quad_lane();
#pragma unroll
    for (int chunk = 0; chunk < Exchange::kChunks; ++chunk) {
      if ((own >> chunk * kChunkColumns & 1) == 0) scores.pairs[chunk].x = -kInfinity;
      if ((own >> chunk * kChunkColumns & 2) == 0) scores.pairs[chunk].y = -kInfinity;
    }
  }

  __device__ void write_weights(const Scores& weights) const {
    auto& versions = exchange_.inboxes[side_].weights;
    __syncwarp();  // The weights overwrite scores that other lanes have read.
    if (!has_blocks()) {
#pragma unroll
      for (int chunk = 0; chunk < Exchange::kChunks; ++chunk) {
        const float2 pair = weights.pairs[chunk];
        versions[0][chunk][thread_lane()] = pack_pair<Element>(pair.x, pair.y);
      }
      return;
    }
#pragma unroll
    for (int version = 0; version < Stages::kScales; ++version) {
      const auto* mantissas = reinterpret_cast<const float2*>(stages_.fp8.mantissas[version]);
      std::uint32_t rounded[Exchange::kChunks];
#pragma unroll
      for (int chunk = 0; chunk < Exchange::kChunks; ++chunk) {
        const float2 pair = weights.pairs[chunk];
        const float2 factors = mantissas[chunk * kQuadLanes + quad_lane()];
        rounded[chunk] = pack_pair<Element>(pair.x * factors.x, pair.y * factors.y);
      }
#pragma unroll
      for (int chunk = 0; chunk < Exchange::kChunks; ++chunk) {
        versions[version][chunk][thread_lane()] = rounded[chunk];
      }
    }
  }

  __device__ void rescale(float (&decays)[kTeamWarps], int steps, OwnStash& stash) {
    const float least = fminf(fminf(decays[0], decays[1]), fminf(decays[2], decays[3]));
    if (!__any_sync(kAllLanes, (least != 1) | stash.is_due(steps))) return;
    if (steps >= kStashKeys / kDecodeKeys) {
      stash.fold(steps, false, each_sum());
#pragma unroll
      for (int octet = 0; octet < kTeamWarps; ++octet) {
        decays[octet] = stash.rescale(steps, octet, decays[octet]);
      }
    }
#pragma unroll
    for (int octet = 0; octet < kTeamWarps; ++octet) {
      if (__any_sync(kAllLanes, decays[octet] != 1)) multiply_output(octet, decays[octet]);
    }
  }

  __device__ auto each_sum() {
    return [this](auto visit) {
      constexpr int kChunks = kColumns / kChunkColumns;
#pragma unroll
      for (int index = 0; index < kTeamSquares * kChunks; ++index) {
        const int square = index / kChunks;
        visit_sums(
            output_[square].sums[index % kChunks],
            [&](int place, int half, float& sum) { visit(place, 2 * square + half, sum); },
            4 * index);
      }
    };
  }

  __device__ void multiply_output(int octet, float factor) {
    output_[octet / 2].for_each(octet % 2, [=](float& value) { value *= factor; });
  }

  const DecodeParams& params_;
  const Piece& piece_;
  const Stages& stages_;
  Exchange& exchange_;
  const int side_;
  const bool is_sparse_;
  const int open_tiles_;  // The team's rows see all the keys of this many tiles.
  const typename Stages::KeyTile::template Reader<false> keys_;
  const typename Stages::KeyTile::template Reader<true> values_;
  const std::uint32_t weights_;
  const Queries queries_;
  Product<Element, kColumns> output_[kTeamSquares];
  float reference_ = kLowestMaximum;  // That of WeightRange, for this lane's row of its octet.
  float mass_ = 0;                    // This lane's share.
};

}  // namespace latentia::detail::gpu::portable
