// How the tiles of sparse attention are loaded: key by key, with zeros wherever there is none. The
// producer also works out the block's pieces, so no planner runs first.
#pragma once

#include "backends/hopper/decode/box_target.cuh"
#include "backends/hopper/decode/list_union.hpp"
#include "backends/hopper/decode/producer.cuh"

namespace latentia::detail::hopper {

template <class Shared, class Params>
class ListedLoader;

// With kUnites, several tokens share the union of their lists, and count as one in the plan.
template <bool kUnites>
struct ListedDecodeParams {
  static constexpr bool kIsSparse = true;
  static constexpr int kListTokens = kUnites ? kMostUnitedTokens : 1;
  template <class Shared>
  using Loader = ListedLoader<Shared, ListedDecodeParams>;

  DecodeParams decode;
  ListedWork work;
  const UnitedKey* united;  // For each group of tokens, `united_stride` apart.
  const int* united_lengths;
  int united_stride;
  bool has_aligned_rows;  // To 16 bytes.
  bool reads_once;        // Whether L2 may drop the keys first.

  static constexpr int cluster_blocks = 1;
};

template <bool kUnites>
__device__ void fence_keys(const ListedDecodeParams<kUnites>& /*params*/, bool /*is_last*/) {
  fence_async_proxy();
}

template <class Shared, class Params>
class ListedLoader : Producer<Shared> {
 public:
  __device__ ListedLoader(const Params& params, Shared& shared, int warp)
      : Producer<Shared>(shared, warp), params_(params) {}

  __device__ static bool start_block(const Params& params, Shared& shared) {
    if (threadIdx.x == 0) shared.init_barriers(1);
    fetch_parameters(params);
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    return params.work.plan.has_piece(0, blockIdx.y);
  }

  // For an idle warp. Otherwise the first piece would wait for its sinks when it is nearly done.
  __device__ static void prefetch(const Params& params) {
    constexpr int kSectorValues = 8;
    const Output& output = params.decode.output;
    if (const int head = lane_index() * kSectorValues;
        output.sinks != nullptr && head < output.heads.value()) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(output.sinks + head));
    }
  }

  __device__ void load_first_queries() { load_queries(note_piece(0)); }

  __device__ void run() {
    this->query_cursor().advance();
    for (int round = 0;; ++round) {
      const Piece& piece = note_piece(round);
      int begin = warp_uniform(piece.key_begin);
      if (Shared::kHasOneRing && round > 0) load_queries(piece);
      if (piece.next != Piece::kNone && round > 0) prefetch_piece(round + 1);
      Entry entry = entry_of(piece, own_key(begin));
      do {
        shared_.notes.ring.wait_until_empty(keys_);
        const StoredToken key = find(piece, own_key(begin), entry);
        note_present(key, entry);
        // Before the copies, or it would come back only after them.
        entry = entry_of(piece, own_key(begin + kTileKeys));
        load_keys(key);
        // The queries' slot may be the last to fall free, and must not hold the keys up.
        if (!Shared::kHasOneRing && round > 0 && begin == piece.key_begin) load_queries(piece);
        begin += kTileKeys;
      } while (begin < warp_uniform(piece.key_end));
      if (warp_uniform(piece.next) == Piece::kNone) return;
      if (round == 0) prefetch_piece(1);  // Any sooner, it would delay the first keys.
    }
  }

 private:
  using KeyTile = typename Shared::KeyTile;
  using Producer<Shared>::keys_;
  using Producer<Shared>::own_key;
  using Producer<Shared>::shared_;
  using Producer<Shared>::warp_;
  static constexpr bool kUnites = Params::kListTokens > 1;
  using Entry = std::conditional_t<kUnites, UnitedKey, int>;

  // Each warp that needs the piece writes the same bytes, so that none waits for another.
  __device__ const Piece& note_piece(unsigned round) const {
    Piece& record = shared_.notes.pieces[round % shared_.notes.kPieces];
    Piece piece;
    if constexpr (kUnites) {
      piece = params_.work.plan.piece_at(round, blockIdx.y);
      params_.work.plan.fit(piece, params_.united_lengths[piece.request]);
    } else {
      piece = params_.work.piece(round, blockIdx.y);
    }
    if (lane_index() == 0) record = piece;
    __syncwarp();
    return record;
  }

  __device__ void load_queries(const Piece& piece) {
    this->copy_queries(params_, piece, [] {});
  }

  // Pieces are short, so the next one's queries and the start of its list come into L2 early.
  __device__ void prefetch_piece(int round) const {
    const ProductParams& products = params_.decode.products;
    const Piece piece = params_.work.plan.piece_at(round, blockIdx.y);
    const int rows = min(params_.decode.output.live_rows(piece),
                         static_cast<int>(blockIdx.x + 1) * Shared::kRows);
#pragma unroll 1
    for (int row = blockIdx.x * Shared::kRows + warp_ * kCopyRows + lane_copy_row(); row < rows;
         row += kWarpgroupWarps * kCopyRows) {
      const int index = piece.first_row + row;
      const int bytes = lane_index() % kPanelChunks * kPanelRowBytes;
      prefetch_line(bytes < products.latent_dim * kElementBytes
                        ? products.q_latent.row(index, products.heads) + bytes
                        : products.q_rope.row(index, products.heads));
    }
    if (const SlotList& list = params_.work.keys.lists[0]; !kUnites && list.top_k > 0) {
      prefetch_line(list.indices + piece.request * list.stride + min(own_key(0), list.top_k - 1));
    }
  }

  __device__ Entry entry_of(const Piece& piece, int key) const {
    if constexpr (kUnites) {
      uint2 words{~0U, 0};
      if (key < piece.key_end) {
        words = __ldcg(reinterpret_cast<const uint2*>(params_.united) +
                       static_cast<unsigned>(piece.request * params_.united_stride + key));
      }
      return {static_cast<int>(words.x), words.y};
    } else {
      return params_.work.keys.slot_of(piece, key);
    }
  }

  __device__ StoredToken find(const Piece& piece, int key, Entry entry) const {
    if constexpr (kUnites) {
      return params_.work.keys.find(entry.list(), entry.slot, 0);
    } else {
      return params_.work.keys.find(ListedKeys::list_of(piece, key), entry, piece.request);
    }
  }

  __device__ void note_present(StoredToken key, Entry entry) const {
    auto& present = shared_.notes.present[keys_.slot];
    if constexpr (kUnites) {
      // Each half of the warp votes for one token.
#pragma unroll 1
      for (int token = 0; token < kMostUnitedTokens; token += 2) {
        const int own = token + lane_index() / kWarpKeys;
        const unsigned votes = __ballot_sync(kAllLanes, entry.is_listed_by(own));
        if (lane_index() % kWarpKeys == 0) present[own].of_warp[warp_] = votes >> lane_index();
      }
    } else {
      const unsigned votes = __ballot_sync(kAllLanes, key.row != nullptr);
      if (lane_index() == 0) present[0].of_warp[warp_] = votes;
    }
  }

  // Both halves of the warp hold its 16 keys.
  __device__ void load_keys(StoredToken key) {
    Barrier& filled = shared_.notes.ring.filled[keys_.slot];
    const KeyTile tile = shared_.key_tile(keys_.slot);
    const int first = warp_ * kWarpKeys;
    const CachePolicy policy = !KeyTile::kIsNative && params_.reads_once ? CachePolicy::read_once()
                                                                         : CachePolicy::reused();
    int bulk_bytes = 0;
    // FP8 rows are not swizzled, so TMA can take them one by one.
    if constexpr (!KeyTile::kIsNative) {
      if (params_.has_aligned_rows && __all_sync(kAllLanes, key.row != nullptr)) {
        bulk_bytes = kWarpKeys * KeyTile::kKeyBytes;
        if (const int lane = lane_index(); lane < kWarpKeys) {
          BoxTarget{tile.row(first + lane), filled, policy, false}.load(key.row,
                                                                        KeyTile::kKeyBytes);
        }
        __syncwarp();
      }
    }
    if constexpr (KeyTile::kHasScalePlane) {
      if (const int lane = lane_index(); lane < kWarpKeys) {
        tile.load_scales(first + lane, key.scales, key.row != nullptr);
      }
    }
#pragma unroll 1
    for (int base = bulk_bytes > 0 ? kWarpKeys : 0; base < kWarpKeys; base += kCopyRows) {
      const int index = base + lane_copy_row();
      const std::byte* row = pointer_of_lane(key.row, index);
      if constexpr (KeyTile::kHasScalePlane) {
        if (!params_.has_aligned_rows) {
          tile.load_unaligned_key(first + index, row, row != nullptr);
          continue;
        }
      }
      tile.load_key(first + index, row, params_.decode.products.rope_dim, row != nullptr, policy);
    }
    filled.hold_for_copies();
    __syncwarp();
    if (elect_one()) filled.arrive_expecting(bulk_bytes);
    keys_.advance();
  }

  const Params& params_;
};

}  // namespace latentia::detail::hopper
