// The queries that one warp of a decode team keeps in registers: a quarter of the latent columns
// and 16 rotary ones, of all 32 rows.
//
// Warp w holds octet w ^ d in place d. The scores that it keeps are then always in place 0, and no
// register needs an index that is known only at run time.
#pragma once

#include "backends/portable/key_loader.cuh"
#include "backends/portable/team_exchange.cuh"

namespace latentia::detail::gpu::portable {

constexpr int kTeamSquares = kTeamRows / kSquare;

template <int kLatent, int kRope>
struct DecodeQueries {
  static constexpr int kColumns = kLatent / kTeamWarps;
  static constexpr int kLatentSteps = kColumns / kSquare;
  static constexpr int kSteps = kLatentSteps + (kRope > 0 ? 1 : 0);
  static constexpr int kQuadColumns = kQuadLanes * kChunkColumns;
  static_assert(kRope <= kTeamWarps * kSquare);

  __device__ static bool has_rope(int side) {
    return kRope == kTeamWarps * kSquare || side * kSquare < kRope;
  }

  // The queries as memory holds them. Nothing waits for these loads until they are arranged.
  struct Loaded {
    Chunk latent[kTeamWarps][kColumns / kQuadColumns] = {};
    std::uint32_t rope[kTeamWarps][2] = {};

    // Rows past the piece's last are zeros.
    __device__ Loaded(const DecodeParams& params, const Piece& piece, int side) {
      const int first_row = team_first_row();
      const ProductParams& products = params.products;
      const int latent_dim = takes_v4(kLatent, kRope) ? products.latent_dim : kLatent;
#pragma unroll
      for (int place = 0; place < kTeamWarps; ++place) {
        const int row = first_row + (side ^ place) * kOctetRows + row_of_half(0);
        if (!params.output.is_live(piece, row)) continue;
        const std::byte* latent_row = products.q_latent.row(piece.first_row + row, products.heads);
        const std::byte* rope_row = products.q_rope.row(piece.first_row + row, products.heads);
#pragma unroll
        for (int index = 0; index < kColumns / kQuadColumns; ++index) {
          const int column = side * kColumns + index * kQuadColumns;
          const std::byte* start = !takes_v4(kLatent, kRope) || column < latent_dim
                                       ? latent_row + column * kElementBytes
                                       : rope_row + (column - latent_dim) * kElementBytes;
          latent[place][index] = reinterpret_cast<const Chunk*>(start)[quad_lane()];
        }
        if (has_rope(side)) {
          const auto* pairs = reinterpret_cast<const std::uint32_t*>(rope_row) + side * kSquare / 2;
          rope[place][0] = pairs[quad_lane()];
          rope[place][1] = pairs[quad_lane() + kQuadLanes];
        }
      }
    }
  };

  Fragment fragments[kTeamSquares][kSteps];

  __device__ explicit DecodeQueries(const Loaded& loaded) {
#pragma unroll
    for (int place = 0; place < kTeamWarps; ++place) {
      const auto put = [&](int step, std::uint32_t low, std::uint32_t high) {
        fragments[place / 2][step][place % 2] = low;
        fragments[place / 2][step][place % 2 + 2] = high;
      };
#pragma unroll
      for (int index = 0; index < kColumns / kQuadColumns; ++index) {
        const Chunk& chunk = loaded.latent[place][index];
        Fragment pairs{chunk.x, chunk.y, chunk.z, chunk.w};
        transpose_in_quad(pairs);
        put(2 * index, pairs[0], pairs[1]);
        put(2 * index + 1, pairs[2], pairs[3]);
      }
      if constexpr (kRope > 0) put(kLatentSteps, loaded.rope[place][0], loaded.rope[place][1]);
    }
  }
};

}  // namespace latentia::detail::gpu::portable
