// Decode with keys on wgmma's M axis and rows on N. Few rows are then not padded to 64, and an FP8
// cache is the operand that may come from registers, where it is converted.
//
// Tiles:    64 keys x 16, 32 or 64 rows. scores = keys * queries^T; sums = values^T * weights.
//           `Products` (swapped_native.cuh, swapped_fp8.cuh) does both for one cache format.
// Warps:    a producer warpgroup (paged_loader.cuh); a scorer, which also does the softmax; and two
//           summers, each with half of the value columns. A piece's results leave through its last
//           key tile while the scorer starts the next piece.
// Barriers: three rings. Queries go from producer to scorer, weights from scorer to summers, and
//           keys from the producer to the scorer and back from the summers of the whole cluster.
#pragma once

#include "backends/hopper/paged_loader.cuh"
#include "backends/hopper/swapped_softmax.cuh"

namespace latentia::detail::hopper {

template <class Products>
struct SwappedDecode {
  static constexpr int kRows = Products::kRows;
  static constexpr int kThreads = (2 + kSummers) * kWarpgroupThreads;
  static constexpr int kWeightSlots = Products::kWeightSlots;
  using Layout = SwappedLayout<kRows>;
  using Softmax = SwappedSoftmax<Products>;
  using Weights = typename Softmax::Weights;

  struct Shared {
    static constexpr int kRows = Products::kRows;
    static constexpr int kSlots = Products::kSlots;
    static constexpr int kQuerySlots = Products::kQuerySlots;
    using KeyTile = typename Products::KeyTile;
    using QueryTile = typename Products::QueryTile;

    std::byte queries[kQuerySlots][QueryTile::bytes(kRows)];
    std::byte weight_panels[kWeightSlots][kRows * kPanelRowBytes];  // Rows x keys.
    std::byte keys[kSlots][KeyTile::bytes(kTileKeys)];
    TileNotes<kSlots> notes;
    Weights weights[kWeightSlots];
    typename Softmax::Scratch softmax;
    RingBarriers<kQuerySlots> query_ring;
    RingBarriers<kWeightSlots> weight_ring;

    __device__ void init_barriers(int cluster_blocks) {
      notes.ring.init(kSummers * kWarpgroupWarps * cluster_blocks);
      query_ring.init(kWarpgroupWarps);
      weight_ring.init(kSummers * kWarpgroupWarps);
    }

    __device__ KeyTile key_tile(int slot) { return {shared_address(keys[slot])}; }
    __device__ QueryTile query_tile(int slot) { return {shared_address(queries[slot])}; }

    __device__ Claim<QueryTile> claim_queries(RingCursor<kSlots>& /*keys*/,
                                              RingCursor<kQuerySlots>& at) {
      const int slot = query_ring.claim(at);
      return {query_tile(slot), &query_ring.filled[slot]};
    }
  };

  __device__ static int first_row_of_block() { return static_cast<int>(blockIdx.x) * kRows; }

  __device__ static void score(const DecodeParams& params, Shared& shared, int warp) {
    unsigned all_tiles = 0;
    const float cache_scale = Products::cache_scale(params);
    for (int record = 0;; record = shared.notes.next(record)) {
      const auto queries = RingCursor<Shared::kQuerySlots>::after(record);
      shared.query_ring.wait_until_full(queries);
      const Piece& piece = shared.notes.pieces[record];
      const auto query_tile = shared.query_tile(queries.slot);
      Softmax softmax(params, piece, first_row_of_block(), shared.softmax, warp);
      Products::prepare_queries(query_tile, params.scale_log2 * cache_scale,
                                shared.softmax.row_scales, warp);
      for (int left = warp_uniform(tile_count(piece)); left > 0; --left, ++all_tiles) {
 const auto keys = RingCursor<Shared::kSlots>::after(all_tiles);
        softmax.prepare_mask(left);
        shared.notes.ring.wait_until_full(keys);
        const auto key_tile = shared.key_tile(keys.slot);
        float scores[Layout::kValues];
        Products::score(scores, key_tile, query_tile, warp);
        if (left == 1) shared.query_ring.release(queries.slot);

        const auto at = RingCursor<kWeightSlots>::after(all_tiles);
        shared.weight_ring.wait_until_empty(at);
        softmax.weigh(scores, left, shared.notes.present[keys.slot].all, key_tile,
                      shared.weights[at.slot]);
        const std::uint32_t panel = shared_address(shared.weight_panels[at.slot]);
        Layout::template store_transposed<typename Products::Operand>(
            scores, warp, [&](int row, int index) { return panel + swizzled(row, index); });
        if (left == 1) softmax.finish(shared.weights[at.slot], cache_scale);
        fence_async_proxy();
        __syncwarp();
        if (elect_one()) shared.weight_ring.filled[at.slot].arrive();
      }
      if (warp_uniform(piece.next == Piece::kNone)) return;
    }
  }

  // `warp` counts through both summers.
  __device__ static void sum(const PagedDecodeParams& params, Shared& shared, int warp) {
    RingCursor<Shared::kSlots> keys;
    RingCursor<kWeightSlots> at;
    for (int record = 0;; record = shared.notes.next(record)) {
      float sums[Products::kSumTiles][Layout::kValues] = {};
      shared.weight_ring.wait_until_full(at);
      const Piece& piece = shared.notes.pieces[record];
      for (int tiles = warp_uniform(tile_count(piece));;) {
        Products::add_values(sums, shared.key_tile(keys.slot),
                             shared_address(shared.weight_panels[at.slot]),
                             shared.weights[at.slot].value_scales, warp);
        if (--tiles == 0) break;
        shared.notes.release(keys.slot, params.cluster_blocks);
        shared.weight_ring.release(at.slot);
        keys.advance();
        at.advance();
        shared.weight_ring.wait_until_full(at);
        const Weights& weights = shared.weights[at.slot];
        if (warp_uniform(weights.rescales)) {
          Layout::scale(sums, [&](int row) { return weights.factors[row]; });
        }
      }
      const bool is_last = warp_uniform(piece.next == Piece::kNone);
      const DecodeParams& decode = params.decode;
      const int first = first_row_of_block();
      const int rows = min(decode.live_rows(piece) - first, kRows);
      const Weights& weights = shared.weights[at.slot];
      Layout::scale(sums, [&](int row) { return weights.normaliser(row); });
      if (const int row = warp * kWarpThreads + lane_index(); row < rows) {
        *decode.lse_of(piece, first + row) = weights.lse(row);
      }
      shared.weight_ring.release(at.slot);
      Products::write_results(sums, shared.key_tile(keys.slot), rows, warp,
                              [&](int row) { return decode.out_row(piece, first + row); });
      __syncwarp();
      shared.notes.release(keys.slot, params.cluster_blocks);
      if (is_last) return;
      keys.advance();
      at.advance();
    }
  }
};

// The grid is gang_blocks x partitions.
template <class Products>
__global__ void __launch_bounds__(SwappedDecode<Products>::kThreads, 1)
    decode_swapped(const __grid_constant__ PagedDecodeParams params) {
  using Kernel = SwappedDecode<Products>;
  constexpr bool kMovesRegisters = Products::kRows == 64;
  extern __shared__ __align__(kPanelAlignment) std::byte decode_memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(decode_memory);
  const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpThreads);
  const Piece* first = start_block(params, shared);
  if (first == nullptr) return;
  if (warp < kWarpgroupWarps) {
    if constexpr (kMovesRegisters) lower_register_limit<24>();
    PagedLoader(params, shared, warp).run(first);
  } else if (warp < 2 * kWarpgroupWarps) {
    if constexpr (kMovesRegisters) raise_register_limit<136>();
    Kernel::score(params.decode, shared, warp - kWarpgroupWarps);
  } else {
    if constexpr (kMovesRegisters) raise_register_limit<176>();
    Kernel::sum(params, shared, warp - 2 * kWarpgroupWarps);
  }
}

}  // namespace latentia::detail::hopper
