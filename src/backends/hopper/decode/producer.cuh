// What the producer warpgroup does for every key source: it copies queries, and leaves notes.
//
// A key source's parameters name its `Loader`, which has start_block(), prefetch(),
// load_first_queries() and run().
#pragma once

#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/ptx/ring.cuh"
#include "backends/hopper/decode/tile.cuh"

namespace latentia::detail::hopper {

// Each producer warp loads these of every tile.
constexpr int kWarpKeys = kTileKeys / kWarpgroupWarps;
constexpr int kWarpGroups = kWarpKeys / kGroupRows;
constexpr unsigned kWholeGroup = (1U << kGroupRows) - 1;

// Where a kernel's rows come from and go. A key source may overload it.
template <class Params>
__device__ const Output& output_of(const Params& params) {
  return params.decode.output;
}

// The keys of a tile that were loaded. Each producer warp writes a quarter.
union PresentKeys {
  KeySet all;
  std::uint16_t of_warp[kWarpgroupWarps];
};

// What the producer tells the consumers beside the tiles themselves.
template <int kSlots, int kListTokens>
struct TileNotes {
  static constexpr int kPieces = 8;  // More than can be under way at once.

  Piece pieces[kPieces];
  PresentKeys present[kSlots][kListTokens];  // For each token that shares the list.
  RingBarriers<kSlots> ring;

  __device__ static int next(unsigned piece) { return (piece + 1) % kPieces; }
  __device__ const Piece* after(const Piece* piece) const {
    return piece + 1 == pieces + kPieces ? pieces : piece + 1;
  }

  // For a whole warp. Every block of the cluster may write the slot next.
  __device__ void release(int slot, int cluster_blocks, int arrivals = 1) {
    if (const int lane = lane_index(); lane < cluster_blocks) {
      arrive_in_block(ring.emptied[slot], lane, arrivals);
    }
  }
};

// `Shared` has `notes`, key_tile(), query_tile() and query_ring(), which may be the keys' ring.
template <class Shared>
class Producer {
 protected:
  __device__ Producer(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  // Both halves of the warp look up the same keys.
  __device__ int own_key(int tile_begin) const {
    return tile_begin + warp_ * kWarpKeys + lane_index() % kWarpKeys;
  }

  __device__ auto& query_cursor() {
    if constexpr (Shared::kHasOneRing) {
      return keys_;
    } else {
      return queries_;
    }
  }

  // What `write_notes` stores reaches the consumers with the queries.
  template <class Params, class WriteNotes>
  __device__ void copy_queries(const Params& params, const Piece& piece, WriteNotes write_notes) {
    const ProductParams& products = params.decode.products;
    const auto& output = output_of(params);
    const int slot = shared_.query_ring().claim(query_cursor());
    const auto tile = shared_.query_tile(slot);
    Barrier& filled = shared_.query_ring().filled[slot];
    const int first = static_cast<int>(blockIdx.x) * Shared::kRows;
#pragma unroll 1
    for (int base = warp_ * kCopyRows; base < Shared::kRows; base += kWarpgroupWarps * kCopyRows) {
      const int row = base + lane_copy_row();
      const int index = output.batch_row(piece, first + row);
      tile.load_row(row, products.q_latent.row(index, products.heads),
                    products.q_rope.row(index, products.heads), products.rope_dim,
                    output.is_live(piece, first + row));
    }
    filled.hold_for_copies();
    write_notes();
    __syncwarp();
    if (elect_one()) filled.arrive();
  }

  Shared& shared_;
  const int warp_;
  RingCursor<Shared::kSlots> keys_;
  RingCursor<Shared::kQuerySlots> queries_;
};

}  // namespace latentia::detail::hopper
