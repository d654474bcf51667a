// Decode on mma.sync. A block follows one partition's list of pieces (cuda/plan/piece.hpp).
//
// Tiles:     32 or 64 rows by 32 keys. Shared memory holds two stages of keys (72 KB at 512 + 64),
//            which serve as the values too. There is no room for the queries; they stay in
//            registers.
// Warps:     a pair for each 16 rows, so the launch sets the row count. Each warp of a pair scores
//            every other 16 columns of the keys. The two add their scores through shared memory,
//            both take the softmax, and each sums half of the value columns. All warps load keys.
// Barriers:  one for the block to a key tile, which says that this stage has arrived and the other
//            is free. Then one for each pair, with id 1 + its number, between writing and reading
//            scores. Stages keep alternating from piece to piece, so a piece needs no barrier.
//            An FP8 cache adds one for the block to a tile, once that is widened.
#pragma once

#include "backends/portable/attend.cuh"
#include "backends/portable/key_loader.cuh"

namespace latentia::detail::gpu::portable {

constexpr int kPairThreads = 2 * kWarpThreads;
constexpr int kFewestDecodeRows = 32;
constexpr int kMostDecodeRows = 64;

constexpr int decode_threads(int rows) { return rows / kSquare * kPairThreads; }

// Two stages of keys, then each warp's scores.
constexpr int decode_shared_bytes(int depth, int rows) {
  return 2 * tile_bytes(kDecodeKeys, depth) +
         2 * rows * kDecodeKeys * static_cast<int>(sizeof(float));
}

// One warp's share of a piece.
template <class Element, int kLatent, int kRope>
class DecodeWarp {
  static constexpr int kDepth = kLatent + kRope;
  static constexpr int kStepColumns = 2 * kSquare;
  static constexpr int kV4Latent = kV4Layout.latent.values;
  static constexpr int kValueColumns = kLatent / 2;
  using Scores = Product<Element, kDecodeKeys>;

 public:
  using Stages = KeyStages<kLatent, kRope>;
  using Rows = RunningSoftmax<Element, kValueColumns, kDecodeKeys>;

  __device__ DecodeWarp(const DecodeParams& params, const Piece& piece, int warp)
      : params_(params),
        piece_(piece),
        pair_(warp / 2),
        side_(warp % 2),
        open_limit_(warp_uniform(params.mask.open_limit(piece, pair_ * kSquare))) {
    load_queries(0);
    load_queries(1);
  }

  // `present` has a bit for each of the tile's keys that exists.
  __device__ void attend(const Stages& stages, int stage, int first_key, std::uint32_t present,
                         float4* mailboxes, typename Rows::OwnStash& stash) {
    const bool has_blocks = params_.products.format == CacheFormat::fp8_block;
    Scores scores;
    const auto keys = stages.tile(stage).keys(side_ * kSquare);
#pragma unroll
    for (int column = 0; column < kDepth; column += kStepColumns) {
#pragma unroll
      for (int key = 0; key < kDecodeKeys; key += kSquare) {
        Fragment right;
        keys.load(right, key, column);
        scores.add(key, queries_[column / kStepColumns], right);
      }
      // The sums so far take the next block's unit, which saves a second set of them.
      if (column < kLatent && (column + kStepColumns) % kScaleColumns == 0 && has_blocks) {
        scores.scale_columns(stages.fp8.ratios[column / kScaleColumns]);
      }
    }
    add_other_side(scores, mailboxes + pair_ * Scores::kChunks * kPairThreads + thread_lane());
    if (first_key + kDecodeKeys > open_limit_ || present != kAllLanes) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const KeySet hidden = params_.mask.hidden_tokens(piece_, row(half));
        scores.keep(half,
                    present & params_.mask.visible_keys(piece_, row(half), first_key, hidden));
      }
    }
    rows_.weigh(scores, params_.products.scale_log2 * cache_mantissa(), steps_++, stash);

    const auto values = stages.tile(stage).values(side_ * kValueColumns);
#pragma unroll
    for (int key = 0; key < kDecodeKeys; key += kSquare) {
#pragma unroll
      for (int first = 0; first < kValueColumns; first += kScaleColumns) {
        auto weights = scores.square(key);
        if (has_blocks) {
          weights.scale_columns(
              stages.fp8.mantissas[(side_ * kValueColumns + first) / kScaleColumns] + key);
        }
        Fragment left;
        weights.round(left, 0);
#pragma unroll
        for (int column = first; column < first + kScaleColumns; column += kSquare) {
          Fragment right;
          values.load(right, key, column);
          rows_.output.add(column, left, right);
        }
      }
    }
  }

  __device__ void write_rows(typename Rows::OwnStash& stash) {
    rows_.complete(steps_, stash);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool valid = row(half) < params_.output.live_rows(piece_);
      const Output& output = params_.output;
      const float lse = rows_.finish(half, [&](float own_lse) {
        return cache_mantissa() * output.sink_factor(piece_, row(half), own_lse);
      });
      if (valid && side_ == 0 && quad_lane() == 0) {
        output.write_lse(piece_, row(half), lse);
        if (output.has_max_logits()) output.write_max_logit(piece_, row(half), rows_.maximum(half));
      }
      auto* out = reinterpret_cast<Chunk*>(params_.output.out_row(piece_, row(half)));
      rows_.output.store_rounded(half, out + side_ * kValueColumns / kChunkColumns, valid);
    }
  }

 private:
  [[nodiscard]] __device__ int row(int half) const { return pair_ * kSquare + row_of_half(half); }

  [[nodiscard]] __device__ float cache_mantissa() const {
    return params_.products.format == CacheFormat::fp8
               ? mantissa_of(__ldg(params_.products.cache_scale))
               : 1;
  }

  // Straight into the layout of a left operand. Rows past the piece's last repeat it.
  __device__ void load_queries(int half) {
    const int index = piece_.first_row + min(row(half), params_.output.live_rows(piece_) - 1);
    const auto first_pair = [&](const RowTensor& tensor) {
      return reinterpret_cast<const std::uint32_t*>(tensor.row(index, params_.products.heads)) +
             side_ * kSquare / 2 + quad_lane();
    };
    const std::uint32_t* latent = first_pair(params_.products.q_latent);
    const std::uint32_t* rope = first_pair(params_.products.q_rope);
#pragma unroll
    for (int column = 0; column < kDepth; column += kStepColumns) {
      const int latent_dim =
          takes_v4(kLatent, kRope) && column >= kV4Latent ? params_.products.latent_dim : kLatent;
      const std::uint32_t* pairs =
          column < latent_dim ? latent + column / 2 : rope + (column - latent_dim) / 2;
      queries_[column / kStepColumns][half] = pairs[0];
      queries_[column / kStepColumns][half + 2] = pairs[kQuadLanes];
    }
  }

  // Addition commutes, so both warps end with the same bits.
  __device__ void add_other_side(Scores& scores, float4* mailbox) const {
#pragma unroll
    for (int chunk = 0; chunk < Scores::kChunks; ++chunk) {
      const auto& sums = scores.sums[chunk];
      mailbox[chunk * kPairThreads + side_ * kWarpThreads] = {sums[0], sums[1], sums[2], sums[3]};
    }
    sync_threads(1 + pair_, kPairThreads);
#pragma unroll
    for (int chunk = 0; chunk < Scores::kChunks; ++chunk) {
      const float4 other = mailbox[chunk * kPairThreads + (1 - side_) * kWarpThreads];
      auto& sums = scores.sums[chunk];
      sums[0] += other.x;
      sums[1] += other.y;
      sums[2] += other.z;
      sums[3] += other.w;
    }
  }

  const DecodeParams& params_;
  const Piece& piece_;
  const int pair_;
  const int side_;
  const int open_limit_;
  Fragment queries_[kDepth / kStepColumns];
  Rows rows_;
  int steps_ = 0;
};

template <class Element, int kLatent, int kRope>
__global__ void __launch_bounds__(decode_threads(kMostDecodeRows), 1)
    decode_kernel(const __grid_constant__ PortableDecodeParams source) {
  const DecodeParams& params = source.decode;
  using Warp = DecodeWarp<Element, kLatent, kRope>;
  extern __shared__ __align__(128) std::byte decode_tiles[];
  auto& stages = *reinterpret_cast<typename Warp::Stages*>(decode_tiles);
  auto* mailboxes = reinterpret_cast<float4*>(&stages + 1);
  const int warp = warp_index();

  wait_for_previous_kernel();
  let_next_kernel_start();
  const Piece* piece = source.paged.plan.first_pieces + blockIdx.x;
  if (warp_uniform(source.is_sparse ? source.listed.plan.has_piece(0, blockIdx.x)
                                    : source.paged.has_work(*piece)) == 0) {
    return;
  }

  __shared__ Piece listed_piece;
  typename Warp::Rows::OwnStash stash;
  int stage = 0;
  for (int next = 0;;) {
    if (source.is_sparse) {
      __syncthreads();
      if (threadIdx.x == 0) listed_piece = source.listed.piece(next, blockIdx.x);
      __syncthreads();
      piece = &listed_piece;
    } else if (threadIdx.x == 0) {
      source.paged.report_if_cut_short(*piece, params.output.tokens);
    }
    const int rows = warp_uniform(params.output.live_rows(*piece));
    if (rows > 0) {
      const bool has_rows = warp / 2 * kSquare < rows;
      const int begin = warp_uniform(piece->key_begin);
      const int end = warp_uniform(piece->key_end);
      KeyLoader<Element, kLatent, kRope> loader(source, *piece, stages);
      std::uint32_t arriving = begin < end ? loader.copy(stage, begin) : 0;
      Warp share(params, *piece, warp);
#pragma unroll 1
      for (int key = begin; key < end; key += kDecodeKeys) {
        finish_copies();
        const int ready = stage;
        if (params.products.format == CacheFormat::native) {
          stage ^= 1;
        } else {
          loader.widen();
          __syncthreads();
        }
        const std::uint32_t present = arriving;
        if (key + kDecodeKeys < end) arriving = loader.copy(stage, key + kDecodeKeys);
        if (has_rows) share.attend(stages, ready, key, present, mailboxes, stash);
      }
      if (has_rows) share.write_rows(stash);
    }
    next = warp_uniform(piece->next);
    if (next == Piece::kNone) return;
    piece = source.paged.plan.pieces + next;
  }
}

}  // namespace latentia::detail::gpu::portable
