// Decode on mma.sync. A block follows one partition's list of pieces (cuda/decode_plan.cuh).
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
#pragma once

#include "backends/cuda/decode_plan.cuh"
#include "backends/portable/attend.cuh"

namespace latentia::detail::gpu::portable {

constexpr int kDecodeKeys = 32;
constexpr int kPairThreads = 2 * kWarpThreads;
constexpr int kFewestDecodeRows = 32;
constexpr int kMostDecodeRows = 64;

constexpr int decode_threads(int rows) { return rows / kSquare * kPairThreads; }

// Two stages of keys, then each warp's scores.
constexpr int decode_shared_bytes(int depth, int rows) {
  return 2 * tile_bytes(kDecodeKeys, depth) +
         2 * rows * kDecodeKeys * static_cast<int>(sizeof(float));
}

// Copies a piece's keys from the paged cache, a tile at a time. It reads the block table one tile
// ahead, so that a copy never waits for its address.
template <int kDepth>
class KeyLoader {
  static constexpr int kMostPasses = kDecodeKeys * kRowThreads / decode_threads(kFewestDecodeRows);

 public:
  __device__ KeyLoader(const DecodeParams& params, const Piece& piece)
      : params_(params), piece_(piece) {
    look_up(piece.key_begin);
  }

  // Keys past the end, or on a bad page, become zeros: a zero weight would not clear a stale NaN.
  __device__ void copy(const Tile<kDecodeKeys, kDepth>& tile, int first_key) {
#pragma unroll
    for (int pass = 0; pass < kMostPasses; ++pass) {
      if (row(pass) >= kDecodeKeys) break;
      const int key = first_key + row(pass);
      const KeyPlace place = params_.place(piece_, key, entries_[pass]);
      tile.template copy_row<0, kDepth>(
          row(pass), reinterpret_cast<const Chunk*>(params_.key_row(place)), place.page >= 0);
    }
    look_up(first_key + kDecodeKeys);
  }

 private:
  __device__ static int row(int pass) {
    return static_cast<int>((threadIdx.x + pass * blockDim.x) / kRowThreads);
  }

  __device__ void look_up(int first_key) {
#pragma unroll
    for (int pass = 0; pass < kMostPasses; ++pass) {
      entries_[pass] = params_.table_entry(piece_, first_key + row(pass));
    }
  }

  const DecodeParams& params_;
  const Piece& piece_;
  int entries_[kMostPasses];
};

// One warp's share of a piece.
template <class Element, int kLatent, int kRope>
class DecodeWarp {
  static constexpr int kDepth = kLatent + kRope;
  static constexpr int kStepColumns = 2 * kSquare;
  static constexpr int kValueColumns = kLatent / 2;
  using Scores = Product<Element, kDecodeKeys>;

 public:
  using KeyTile = Tile<kDecodeKeys, kDepth>;

  __device__ DecodeWarp(const DecodeParams& params, const Piece& piece, int warp)
      : params_(params), piece_(piece), pair_(warp / 2), side_(warp % 2) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      limits_[half] = params.key_limit(piece, row(half));
      load_queries(half);
    }
  }

  __device__ void attend(const KeyTile& tile, int first_key, float4* mailboxes) {
    Scores scores;
    const auto keys = tile.keys(side_ * kSquare);
#pragma unroll
    for (int column = 0; column < kDepth; column += kStepColumns) {
#pragma unroll
      for (int key = 0; key < kDecodeKeys; key += kSquare) {
        Fragment right;
        keys.load(right, key, column);
        scores.add(key, queries_[column / kStepColumns], right);
      }
    }
    add_other_side(scores, mailboxes + pair_ * Scores::kChunks * kPairThreads + thread_lane());
#pragma unroll
    for (int half = 0; half < 2; ++half) scores.mask_from(half, limits_[half] - first_key);
    rows_.weigh(scores, params_.scale_log2);

    const auto values = tile.values(side_ * kValueColumns);
#pragma unroll
    for (int key = 0; key < kDecodeKeys; key += kSquare) {
      Fragment left;
      scores.round(left, key);
#pragma unroll
      for (int column = 0; column < kValueColumns; column += kSquare) {
        Fragment right;
        values.load(right, key, column);
        rows_.output.add(column, left, right);
      }
    }
  }

  __device__ void write_rows() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool valid = row(half) < piece_.rows;
      const float lse = rows_.finish(half);
      if (valid && side_ == 0 && quad_lane() == 0) *params_.lse_of(piece_, row(half)) = lse;
      auto* out = reinterpret_cast<Chunk*>(params_.out_row(piece_, row(half)));
      rows_.output.store_rounded(half, out + side_ * kValueColumns / kChunkColumns, valid);
    }
  }

 private:
  [[nodiscard]] __device__ int row(int half) const { return pair_ * kSquare + row_of_half(half); }

  // Straight into the layout of a left operand. Rows past the piece's last repeat it.
  __device__ void load_queries(int half) {
    const int index = piece_.first_row + min(row(half), piece_.rows - 1);
    const auto first_pair = [&](const RowTensor& tensor) {
      return reinterpret_cast<const std::uint32_t*>(tensor.row(index, params_.heads)) +
             side_ * kSquare / 2 + quad_lane();
    };
    const std::uint32_t* latent = first_pair(params_.q_latent);
    const std::uint32_t* rope = first_pair(params_.q_rope);
#pragma unroll
    for (int column = 0; column < kDepth; column += kStepColumns) {
      const std::uint32_t* pairs =
          column < kLatent ? latent + column / 2 : rope + (column - kLatent) / 2;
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
  int limits_[2];
  Fragment queries_[kDepth / kStepColumns];
  RunningSoftmax<Element, kValueColumns> rows_;
};

template <class Element, int kLatent, int kRope>
__global__ void __launch_bounds__(decode_threads(kMostDecodeRows), 1)
    decode_kernel(const __grid_constant__ DecodeParams params) {
  using Warp = DecodeWarp<Element, kLatent, kRope>;
  using KeyTile = typename Warp::KeyTile;
  extern __shared__ __align__(128) std::byte decode_tiles[];
  auto* mailboxes = reinterpret_cast<float4*>(decode_tiles + 2 * KeyTile::kBytes);
  const auto tile_of = [](int stage) {
    return KeyTile(shared_address(decode_tiles) + stage * KeyTile::kBytes);
  };
  const int warp = warp_index();

  wait_for_previous_kernel();
  let_next_kernel_start();
  const Piece* piece = params.plan.first_pieces + blockIdx.x;
  if (uniform(params.has_work(*piece)) == 0) return;

  int stage = 0;
  while (true) {
    if (threadIdx.x == 0) params.report_if_dropped(*piece);
    const int rows = uniform(params.live_rows(*piece));
    if (rows > 0) {
      const bool has_rows = warp / 2 * kSquare < rows;
      const int begin = uniform(piece->key_begin);
      const int end = uniform(piece->key_end);
      KeyLoader<kLatent + kRope> loader(params, *piece);
      if (begin < end) loader.copy(tile_of(stage), begin);
      Warp share(params, *piece, warp);
#pragma unroll 1
      for (int key = begin; key < end; key += kDecodeKeys, stage ^= 1) {
        finish_copies();
        if (key + kDecodeKeys < end) loader.copy(tile_of(stage ^ 1), key + kDecodeKeys);
        if (has_rows) share.attend(tile_of(stage), key, mailboxes);
      }
      if (has_rows) share.write_rows();
    }
    const int next = uniform(piece->next);
    if (next == Piece::kNone) return;
    piece = params.plan.pieces + next;
  }
}

}  // namespace latentia::detail::gpu::portable
