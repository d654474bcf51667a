// How decode's tiles are loaded from a paged cache. The kernels only see full tiles, with zeros
// wherever there is no key, so nothing that the cache holds past a length can reach them.
//
// Each warp of the producer warpgroup loads two groups of every tile. A group of eight keys in one
// page goes through the copy engine; any other is copied row by row.
#pragma once

#include "backends/hopper/cluster.cuh"
#include "backends/hopper/decode_tile.cuh"
#include "backends/hopper/tma.cuh"

namespace latentia::detail::hopper {

struct PagedDecodeParams {
  CUtensorMap cache_map;  // Axes: a panel's columns, a page's keys, panels, pages.
  DecodeParams decode;
  bool has_cache_map;
  int gang_blocks;     // Neighbouring blocks that attend different rows to the same keys.
  int cluster_blocks;  // 2 if pairs of them load each key once for both, else 1.
};

template <int kLatentDim>
class PagedLoader {
 public:
  using KeyTile = Tile<kLatentDim>;

  // Where one of a warp's 16 keys is; both halves of the warp hold the same.
  struct Location {
    int page;
    int offset;
    bool in_range;
  };

  __device__ PagedLoader(const PagedDecodeParams& params, int warp)
      : params_(params), warp_(warp) {}

  __device__ Location locate(const Piece& piece, int tile_begin) const {
    const Divisor& page_size = params_.decode.page_size;
    const int key = tile_begin + warp_ * kWarpKeys + lane_index() % kWarpKeys;
    const int index = page_size.quotient(key);
    const bool in_range = key < piece.key_end;
    return {in_range ? __ldg(piece.table + index) : -1, key - index * page_size.value(), in_range};
  }

  __device__ void load_keys(const Piece& piece, Location location, KeyTile tile,
                            Barrier& filled) const {
    if (location.in_range)
      location.page = params_.decode.place(piece, piece.key_begin, location.page).page;
    const unsigned box_ends = __ballot_sync(kAllLanes, location.page >= 0 && ends_box(location));
    int boxes = 0;
#pragma unroll 1
    for (int group = 0; group < kWarpGroups; ++group) {
      const int last_lane = (group + 1) * kGroupRows - 1;
      if (box_ends >> last_lane & 1) {
        ++boxes;
        const int page = __shfl_sync(kAllLanes, location.page, last_lane);
        const int offset = __shfl_sync(kAllLanes, location.offset, last_lane) - (kGroupRows - 1);
        if (elect_one()) load_box(tile, group, page, offset, filled);
      } else {
        copy_group(tile, group, location);
      }
    }
    if (boxes < kWarpGroups) filled.hold_for_copies();
    __syncwarp();
    if (elect_one()) filled.arrive_expecting(boxes * KeyTile::kGroupBytes);
  }

  // Loads `kRows` of the piece's rows from `first` on, and hands `record` a copy of the piece.
  template <int kRows>
  __device__ void load_queries(const Piece& piece, int first, KeyTile tile, Piece& record,
                               Barrier& filled) const {
    const DecodeParams& decode = params_.decode;
#pragma unroll 1
    for (int base = warp_ * kCopyRows; base < kRows; base += kWarpgroupWarps * kCopyRows) {
      const int row = base + lane_copy_row();
      const int index = piece.first_row + first + row;
      tile.load_row(row, decode.q_latent.row(index, decode.heads),
                    decode.q_rope.row(index, decode.heads), decode.rope_dim,
                    first + row < decode.live_rows(piece));
    }
    filled.hold_for_copies();
    if (warp_ == 0 && lane_index() < static_cast<int>(sizeof(Piece) / sizeof(int))) {
      reinterpret_cast<int*>(&record)[lane_index()] =
          reinterpret_cast<const int*>(&piece)[lane_index()];
      decode.report_if_dropped(piece);
    }
    __syncwarp();
    if (elect_one()) filled.arrive();
  }

  // The producer's whole life. `sink` says where tiles go, and waits until there is room.
  template <class Sink>
  __device__ void run(const Piece* piece, Sink& sink) const {
    while (true) {
      Location location = locate(*piece, piece->key_begin);
      sink.fill_queries(*this, *piece);
      for (int begin = piece->key_begin;;) {
        sink.fill_keys(*this, *piece, location);
        begin += kTileKeys;
        if (begin >= piece->key_end) break;
        location = locate(*piece, begin);
      }
      if (piece->next == Piece::kNone) return;
      piece = params_.decode.plan.pieces + piece->next;
    }
  }

 private:
  static constexpr int kWarpKeys = kTileKeys / kWarpgroupWarps;
  static constexpr int kWarpGroups = kWarpKeys / kGroupRows;

  // Whether this key closes a group whose eight keys lie in one page.
  __device__ bool ends_box(const Location& location) const {
    return params_.has_cache_map && lane_index() % kGroupRows == kGroupRows - 1 &&
           location.offset >= kGroupRows - 1;
  }

  __device__ void load_box(KeyTile tile, int group, int page, int offset, Barrier& filled) const {
    const std::uint32_t destination =
        tile.address + (warp_ * kWarpGroups + group) * KeyTile::kGroupBytes;
    const CachePolicy policy = params_.gang_blocks == params_.cluster_blocks
                                   ? CachePolicy::read_once()
                                   : CachePolicy::reused();
    if (params_.cluster_blocks == 1) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".L2::cache_hint [%0], [%1, {0, %2, 0, %3}], [%4], %5;" ::"r"(destination),
          "l"(&params_.cache_map), "r"(offset), "r"(page), "r"(filled.address()), "l"(policy.bits)
          : "memory");
    } else if (group == cluster_rank()) {
      constexpr std::uint16_t kBothBlocks = 0b11;
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster.L2::cache_hint [%0], [%1, {0, %2, 0, %3}], [%4], %5, %6;" ::"r"(
              destination),
          "l"(&params_.cache_map), "r"(offset), "r"(page), "r"(filled.address()), "h"(kBothBlocks),
          "l"(policy.bits)
          : "memory");
    }
  }

  __device__ void copy_group(KeyTile tile, int group, const Location& location) const {
    const DecodeParams& decode = params_.decode;
#pragma unroll 1
    for (int base = 0; base < kGroupRows; base += kCopyRows) {
      const int key = group * kGroupRows + base + lane_copy_row();
      const int page = __shfl_sync(kAllLanes, location.page, key);
      const int offset = __shfl_sync(kAllLanes, location.offset, key);
      const std::byte* row = decode.cache + page * decode.page_bytes + offset * decode.key_bytes;
      tile.load_row(warp_ * kWarpKeys + key, row, row + kLatentDim * DecodeParams::kElementBytes,
                    decode.rope_dim, page >= 0);
    }
  }

  const PagedDecodeParams& params_;
  const int warp_;
};

}  // namespace latentia::detail::hopper
