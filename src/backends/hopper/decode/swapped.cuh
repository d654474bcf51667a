// Decode with keys on wgmma's M axis and rows on N. Few rows are then not padded to 64, and an FP8
// cache is the operand that may come from registers, where it is converted.
//
// Tiles:    64 keys x 16, 32 or 64 rows. scores = keys * queries^T; sums = values^T * weights.
//           `Products` (swapped_native.cuh, swapped_fp8.cuh, swapped_v4.cuh) does both for one
//           cache format.
// Warps:    a producer warpgroup (producer.cuh); a scorer, which also does the softmax; and two
//           summers, each with half of the value columns. A piece's results leave through its last
//           key tile while the scorer starts the next piece.
// Barriers: four rings. Queries go from producer to scorer; weights and a piece's normalisers from
//           scorer to summers; and keys from the producer to the scorer and back from the summers
//           of the whole cluster.
#pragma once

#include "backends/cuda/ptx/stash.cuh"
#include "backends/hopper/decode/producer.cuh"
#include "backends/hopper/decode/swapped_softmax.cuh"

namespace latentia::detail::hopper {

template <class Products, class Params>
struct SwappedDecode {
  static constexpr int kRows = Products::kRows;
  static constexpr int kThreads = (2 + kSummers) * kWarpgroupThreads;
  static constexpr int kWeightSlots = Products::kWeightSlots;
  // Where the tensor cores are the limit, the summers wait for the next tile's scores, and so run
  // during its softmax.
  static constexpr bool kSumsLate = kRows == 64;
  using Layout = SwappedLayout<kRows>;
  using Softmax = SwappedSoftmax<Products, Params::kIsSparse>;
  using Weights = typename Softmax::Weights;

  struct Shared {
    static constexpr int kRows = Products::kRows;
    static constexpr int kSlots = Products::kSlots;
    static constexpr int kQuerySlots = Products::kQuerySlots;
    static constexpr bool kHasOneRing = false;
    using KeyTile = typename Products::KeyTile;
    using QueryTile = typename Products::QueryTile;

    std::byte queries[kQuerySlots][QueryTile::bytes(kRows)];
    std::byte weight_panels[kWeightSlots][kRows * kPanelRowBytes];  // Rows x keys.
    std::byte keys[kSlots][KeyTile::bytes(kTileKeys)];
    TileNotes<kSlots, 1> notes;
    Weights weights[kWeightSlots];
    typename Softmax::Results results;
    typename Softmax::Scratch softmax;
    RingBarriers<kQuerySlots> query_barriers;
    RingBarriers<kWeightSlots> weight_ring;
    RingBarriers<1> result_ring;

    __device__ void init_barriers(int cluster_blocks) {
      notes.ring.init(kSummers * kWarpgroupWarps * cluster_blocks);
      query_barriers.init(kWarpgroupWarps);
      weight_ring.init(kSummers * kWarpgroupWarps);
      result_ring.init(kSummers * kWarpgroupWarps);
    }

    __device__ KeyTile key_tile(int slot) { return {shared_address(keys[slot])}; }
    __device__ QueryTile query_tile(int slot) { return {shared_address(queries[slot])}; }
    __device__ RingBarriers<kQuerySlots>& query_ring() { return query_barriers; }
  };

  __device__ static int first_row_of_block() { return static_cast<int>(blockIdx.x) * kRows; }

  __device__ static void score(const Params& source, Shared& shared, int warp) {
    const DecodeParams& params = source.decode;
    const auto hand_over = [&](unsigned tile, bool condition) {
      shared.weight_ring.filled[tile % kWeightSlots].arrive_if(condition & (lane_index() == 0));
    };
    unsigned all_tiles = 0;
    const float cache_scale = Products::cache_scale(params);
    for (int record = 0;; record = shared.notes.next(record)) {
      const auto queries = RingCursor<Shared::kQuerySlots>::after(record);
      shared.query_ring().wait_until_full(queries);
      const Piece& piece = shared.notes.pieces[record];
      const auto query_tile = shared.query_tile(queries.slot);
      Softmax softmax(params, piece, first_row_of_block(), shared.softmax, warp);
      Products::prepare_queries(query_tile, params.products.scale_log2 * cache_scale, warp,
                                [&](int row, float scale) { softmax.set_scale(row, scale); });
      for (int left = warp_uniform(tile_count(piece)); left > 0; --left, ++all_tiles) {
        const auto keys = RingCursor<Shared::kSlots>::after(all_tiles);
        softmax.prepare_mask(left);
        shared.notes.ring.wait_until_full(keys);
        const auto key_tile = shared.key_tile(keys.slot);
        if constexpr (Shared::KeyTile::kIsNative) fence_keys(source, left == 1);
        float scores[Layout::kValues];
        Products::score(scores, key_tile, query_tile, warp, [&](int index) {
          if (kSumsLate && index % 2 == 0)
            hand_over(all_tiles - 1, softmax.has_begun() & (index == 8));
        });
        if (left == 1) shared.query_ring().release(queries.slot);

        const auto at = RingCursor<kWeightSlots>::after(all_tiles);
        shared.weight_ring.wait_until_empty(at);
        softmax.weigh(scores, left, shared.notes.present[keys.slot][0].all, key_tile,
                      shared.weights[at.slot], shared_address(shared.weight_panels[at.slot]));
        fence_async_proxy();
        __syncwarp();
        hand_over(all_tiles, !kSumsLate || left == 1);
      }
      // While the last tile is summed.
      shared.result_ring.wait_until_empty(RingCursor<1>::after(record));
      softmax.finish(output_of(source), shared.results, cache_scale);
      if (elect_one()) shared.result_ring.filled[0].arrive();
      if (warp_uniform(piece.next == Piece::kNone)) return;
    }
  }

  // `warp` counts through both summers.
  __device__ static void sum(const Params& params, Shared& shared, int warp) {
    RingCursor<Shared::kSlots> keys;
    RingCursor<kWeightSlots> at;
    Stash<Products::kSumTiles * Layout::kValues, Layout::kThreadRows, kTileKeys> stash;
    for (int record = 0;; record = shared.notes.next(record)) {
      float sums[Products::kSumTiles][Layout::kValues] = {};
      const auto each_sum = [&](auto visit) { Layout::visit(sums, visit); };
      shared.weight_ring.wait_until_full(at);
      const Piece& piece = shared.notes.pieces[record];
      const int tiles = warp_uniform(tile_count(piece));
      for (int done = 1;; ++done) {
        Products::add_values(sums, shared.key_tile(keys.slot),
                             shared_address(shared.weight_panels[at.slot]),
                             shared.weights[at.slot].value_scales, warp);
        stash.fold(done, done == tiles, each_sum);
        if (done == tiles) break;
        shared.notes.release(keys.slot, params.cluster_blocks);
        shared.weight_ring.release(at.slot);
        keys.advance();
        at.advance();
        shared.weight_ring.wait_until_full(at);
        const Weights& weights = shared.weights[at.slot];
        if (const bool rescales = warp_uniform(weights.rescales); rescales || stash.is_due(done)) {
          Layout::scale(sums, [&](int slot, int row) {
            return stash.rescale(done, slot, rescales ? weights.factors[row] : 1);
          });
        }
      }
      const bool is_last = warp_uniform(piece.next == Piece::kNone);
      shared.weight_ring.release(at.slot);
      shared.result_ring.wait_until_full(RingCursor<1>::after(record));
      Layout::scale(sums, [&](int /*slot*/, int row) { return shared.results.normalisers[row]; });
      Products::write_results(sums, shared.key_tile(keys.slot), shared.results.destinations, warp);
      shared.result_ring.release(0);
      shared.notes.release(keys.slot, params.cluster_blocks);
      if (is_last) return;
      keys.advance();
      at.advance();
    }
  }
};

// The grid is gang_blocks x partitions.
template <class Products, class Params>
__global__ void __launch_bounds__(SwappedDecode<Products, Params>::kThreads, 1)
    decode_swapped(const __grid_constant__ Params params) {
  using Kernel = SwappedDecode<Products, Params>;
  constexpr bool kMovesRegisters = Products::kRows == 64;
  constexpr int kScorerExtra = Products::ValueScaler::kRegisters;
  extern __shared__ __align__(kPanelAlignment) std::byte decode_memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(decode_memory);
  const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpThreads);
  using Loader = typename Params::template Loader<typename Kernel::Shared>;
  if (!Loader::start_block(params, shared)) return;
  if (warp < kWarpgroupWarps) {
    if constexpr (kMovesRegisters) lower_register_limit<32 - kScorerExtra>();
    Loader(params, shared, warp).run();
  } else if (warp < 2 * kWarpgroupWarps) {
    Loader(params, shared, warp - kWarpgroupWarps).load_first_queries();
    if constexpr (kMovesRegisters && kScorerExtra > 0) raise_register_limit<128 + kScorerExtra>();
    Kernel::score(params, shared, warp - kWarpgroupWarps);
  } else {
    if (warp == 2 * kWarpgroupWarps) Loader::prefetch(params);
    if constexpr (kMovesRegisters) raise_register_limit<176>();
    Kernel::sum(params, shared, warp - 2 * kWarpgroupWarps);
  }
}

}  // namespace latentia::detail::hopper
