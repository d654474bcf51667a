// How decode's tiles are loaded from the cache. The kernels only see full tiles, with zeros
// wherever there is no key, so nothing that the cache holds past a length can reach them.
//
// Each warp of the producer warpgroup loads two groups of every tile. A group of eight keys in one
// page goes through TMA as a box; any other is copied row by row.
#pragma once

#include "backends/hopper/decode/box_target.cuh"
#include "backends/hopper/decode/producer.cuh"

namespace latentia::detail::hopper {

template <class Shared, class Params>
class PagedLoader;

struct PagedDecodeParams {
  static constexpr bool kIsSparse = false;
  static constexpr int kListTokens = 1;
  template <class Shared>
  using Loader = PagedLoader<Shared, PagedDecodeParams>;

  CUtensorMap cache_map;  // Axes: a panel's columns, a page's keys, panels, pages.
  DecodeParams decode;
  PagedWork work;
  bool has_dense_pages;
  bool has_boxes;
  bool has_only_boxes;  // Whether every tile before a piece's last comes wholly through TMA.
  int gang_blocks;      // Neighbouring blocks that attend different rows to the same keys.
  int cluster_blocks;   // 2 if pairs of them load each box once for both, else 1.
};

// For the plans of stacked_plan.hpp.
struct StackedDecodeParams : PagedDecodeParams {
  template <class Shared>
  using Loader = PagedLoader<Shared, StackedDecodeParams>;

  StackedOutput output;
};

__device__ inline const StackedOutput& output_of(const StackedDecodeParams& params) {
  return params.output;
}

// Call before wgmma reads a tile, which may have come by copy_async().
__device__ inline void fence_keys(const PagedDecodeParams& params, bool is_last) {
  if (is_last || !params.has_only_boxes) fence_async_proxy();
}

template <class Shared, class Params>
class PagedLoader : Producer<Shared> {
 public:
  __device__ PagedLoader(const Params& params, Shared& shared, int warp)
      : Producer<Shared>(shared, warp), params_(params) {}

  // What the whole block does before its warps part ways. False if it has no piece.
  __device__ static bool start_block(const Params& params, Shared& shared) {
    if constexpr (std::is_same_v<Params, StackedDecodeParams>) {
      // This kernel follows the plain one, which lets it start only once the plan can be read. If
      // that one has the work, a single block stays, so that the merge waits for both.
      if (__ldcg(&params.work.plan.header->signature) != params.work.plan.signature) {
        let_next_kernel_start();
        if (blockIdx.y == 0) wait_for_previous_kernel();
        return false;
      }
    }
    if (threadIdx.x == 0) {
      if (Shared::KeyTile::kIsSwizzled && params.has_boxes) prefetch_map(params.cache_map);
      shared.init_barriers(params.cluster_blocks);
      publish_barriers();
    }
    fetch_parameters(params);
    __syncthreads();
    if (params.cluster_blocks > 1) sync_cluster();
    wait_for_previous_kernel();
    let_next_kernel_start();
    return params.work.has_work(*first_piece(params));
  }

  // For an idle warp. It starts a few keys on their way while the producer still looks up their
  // page. More would delay the queries. Each block of a gang takes its own.
  __device__ static void prefetch(const Params& params) {
    constexpr int kKeys = 16;
    const Piece& piece = *first_piece(params);
    const PagedKeys& source = params.work.keys;
    const int page_size = source.page_size.value();
    const int skipped = static_cast<int>(blockIdx.x) * kKeys;
    const int offset =
        piece.key_begin - source.page_size.quotient(piece.key_begin) * page_size + skipped;
    const int keys = min(min(kKeys, page_size - offset), piece.key_end - piece.key_begin - skipped);
    const bool exists =
        static_cast<unsigned>(piece.likely_page) < static_cast<unsigned>(source.pages);
    if (params.has_dense_pages && exists && keys > 0 && elect_one()) {
      prefetch_bytes(source.key_row({piece.likely_page, offset}),
                     keys * static_cast<int>(source.key_bytes));
    }
  }

  // Warps that are still idle call this, since copying queries would keep the first keys waiting.
  __device__ void load_first_queries() {
    load_queries(*first_piece(params_), shared_.notes.pieces[0]);
  }

  __device__ void run() {
    const PagedWork& work = params_.work;
    const Piece* piece = first_piece(params_);
    this->query_cursor().advance();
    for (int record = 0, is_first = true;; record = shared_.notes.next(record), is_first = false) {
      int begin = warp_uniform(piece->key_begin);
      is_reread_ = warp_uniform(piece->is_reread) != 0;
      int entry = work.keys.table_entry(*piece, own_key(begin));
      if (!is_first) load_queries(*piece, shared_.notes.pieces[record]);
      for (int tiles = warp_uniform(tile_count(*piece)); tiles > 0; --tiles) {
        const KeyPlace place = work.keys.place(*piece, own_key(begin), entry);
        begin += kTileKeys;
        // Before the copies, or it would come back only after them.
        entry = work.keys.table_entry(*piece, own_key(begin));
        load_keys(place);
      }
      if (piece->next == Piece::kNone) break;
      piece = work.plan.pieces + piece->next;
    }
    if (params_.cluster_blocks == 1) return;
    // The block must outlive the other block's last arrival at its barriers.
    for (int slot = 0; slot < Shared::kSlots; ++slot, keys_.advance()) {
      shared_.notes.ring.wait_until_empty(keys_);
    }
  }

 private:
  using KeyTile = typename Shared::KeyTile;
  using Producer<Shared>::keys_;
  using Producer<Shared>::own_key;
  using Producer<Shared>::shared_;
  using Producer<Shared>::warp_;

  __device__ static const Piece* first_piece(const Params& params) {
    return params.work.plan.first_pieces + blockIdx.y;
  }

  __device__ void load_queries(const Piece& piece, Piece& record) {
    this->copy_queries(params_, piece, [&] {
      if (warp_ == 0 && lane_index() < static_cast<int>(sizeof(Piece) / sizeof(int))) {
        reinterpret_cast<int*>(&record)[lane_index()] =
            reinterpret_cast<const int*>(&piece)[lane_index()];
        params_.work.report_if_cut_short(piece, params_.decode.output.tokens);
      }
    });
  }

  // Both halves of the warp hold the places of its 16 keys.
  __device__ void load_keys(KeyPlace place) {
    const unsigned present = __ballot_sync(kAllLanes, place.page >= 0);
    const unsigned may_end_box =
        present & __ballot_sync(kAllLanes, params_.has_boxes && place.offset >= kGroupRows - 1);
    shared_.notes.ring.wait_until_empty(keys_);
    Barrier& filled = shared_.notes.ring.filled[keys_.slot];
    const KeyTile tile = shared_.key_tile(keys_.slot);
    int boxes = 0;
    unsigned copied_groups = 0;
#pragma unroll 1
    for (int group = 0; group < kWarpGroups; ++group) {
      const int last_lane = (group + 1) * kGroupRows - 1;
      if (may_end_box >> last_lane & 1) {
        ++boxes;
        load_box(tile, group, place_of(place, group * kGroupRows), filled);
      } else if (!KeyTile::kIsSwizzled && (~present >> group * kGroupRows & kWholeGroup) == 0) {
        ++boxes;
        load_rows(tile, group, place, filled);
      } else {
        copied_groups |= 1U << group;
      }
    }
    if (copied_groups != 0) {
      copy_groups(tile, copied_groups, place, present);
      filled.hold_for_copies();
    }
    __syncwarp();
    if (elect_one()) {
      shared_.notes.present[keys_.slot][0].of_warp[warp_] = present;
      filled.arrive_expecting(boxes * KeyTile::kBoxBytes);
    }
    keys_.advance();
  }

  __device__ static KeyPlace place_of(KeyPlace place, int lane) {
    return {__shfl_sync(kAllLanes, place.page, lane), __shfl_sync(kAllLanes, place.offset, lane)};
  }

  // For a copy that serves this many blocks. The rest of the gang, or other pieces, will want the
  // keys from L2.
  __device__ CachePolicy policy(int blocks) const {
    return blocks == params_.gang_blocks && !is_reread_ ? CachePolicy::read_once()
                                                        : CachePolicy::reused();
  }

  __device__ void load_box(KeyTile tile, int group, KeyPlace first, Barrier& filled) const {
    const bool is_shared = params_.cluster_blocks > 1;
    if ((is_shared && group != cluster_rank()) || !elect_one()) return;
    const BoxTarget target{tile.group(warp_ * kWarpGroups + group), filled,
                           policy(params_.cluster_blocks), is_shared};
    if constexpr (KeyTile::kIsSwizzled) {
      target.load(params_.cache_map, first.offset, first.page);
    } else {
      target.load(params_.work.keys.key_row(first), KeyTile::kBoxBytes);
    }
  }

  // TMA can take rows that are not swizzled one by one too.
  __device__ void load_rows(KeyTile tile, int group, KeyPlace place, Barrier& filled) const {
    if constexpr (!KeyTile::kIsSwizzled) {
      if (const int lane = lane_index(); lane / kGroupRows == group) {
        const BoxTarget target{tile.row(warp_ * kWarpKeys + lane), filled, policy(1), false};
        target.load(params_.work.keys.key_row(place), KeyTile::kRowBytes);
      }
      __syncwarp();
    }
  }

  // Each lane finds its own key's row once, which leaves the loop little to do between copies.
  __device__ void copy_groups(KeyTile tile, unsigned groups, KeyPlace place,
                              unsigned present) const {
    static_assert(kWarpGroups == 2);
    const std::byte* own_row = params_.work.keys.key_row(place);
    const CachePolicy keeping = policy(1);
    const int end = groups & 2 ? kWarpKeys : kGroupRows;
#pragma unroll 1
    for (int base = groups & 1 ? 0 : kGroupRows; base < end; base += kCopyRows) {
      const int key = base + lane_copy_row();
      const std::byte* row = pointer_of_lane(own_row, key);
      tile.load_key(warp_ * kWarpKeys + key, row, params_.decode.products.rope_dim,
                    (present >> key & 1) != 0, keeping);
    }
  }

  const Params& params_;
  bool is_reread_ = false;
};

}  // namespace latentia::detail::hopper
