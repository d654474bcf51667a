// Decode on mma.sync. A block follows one partition's list of pieces (cuda/plan/piece.hpp).
//
// Tiles:     32 or 64 rows by 32 keys. Shared memory holds two to four stages of keys, of 36 KB
//            each at 512 + 64. They serve as the values too. The queries stay in registers.
// Grid:      y is the partition. Along x a gang of up to three blocks takes different rows of each
//            piece at the same time, so that all but one find its keys in L2.
// Warps:     a team of four for each 32 rows (decode_warp.cuh), so the launch sets the row count.
// Barriers:  a team meets before each phase (decode_schedule.hpp), and between writing and reading
//            weights. Once for each tile, one of those meetings is the whole block's, and says that
//            the next tile has arrived. An FP8 cache adds another, once the tile is widened.
#pragma once

#include "backends/portable/decode_warp.cuh"

namespace latentia::detail::gpu::portable {

// Staggered teams meet at different places in the code, which __syncthreads() does not allow.
__device__ inline void sync_block() {
  asm volatile("bar.sync %0;" ::"n"(1 + kMostTeams) : "memory");
}

// The same place in shared memory. On sm_90 ptxas would otherwise ask the hardware for the block's
// place in its cluster before each access.
template <class Value>
__device__ Value& pinned_shared(void* place) {
  const unsigned address = warp_uniform(static_cast<int>(shared_address(place)));
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

template <class Element, int kLatent, int kRope, bool kIsFp8>
__device__ __forceinline__ void attend_piece(
    const PortableDecodeParams& source, const Piece& piece, int warp,
    typename DecodeWarp<Element, kLatent, kRope, kIsFp8>::OwnStash& stash) {
  using Warp = DecodeWarp<Element, kLatent, kRope, kIsFp8>;
  extern __shared__ __align__(128) std::byte decode_tiles[];
  const DecodeParams& params = source.decode;
  const DecodeSchedule& schedule = source.schedule;
  const int team = warp / kTeamWarps;
  auto& stages = pinned_shared<typename Warp::Stages>(decode_tiles);
  auto& exchange = pinned_shared<typename Warp::Exchange>(decode_tiles + schedule.key_bytes +
                                                          team * sizeof(typename Warp::Exchange));
  const bool has_rows = warp_uniform(team_first_row() < params.output.live_rows(piece)) != 0;
  const int tiles = warp_uniform(ceil_div(max(piece.key_end - piece.key_begin, 0), kDecodeKeys));
  // An FP8 cache has one stage of stored rows and one of widened keys.
  const int lead = kIsFp8 ? 1 : schedule.lead(team);
  const bool is_late = !kIsFp8 && schedule.is_late(team);

  KeyLoader<Element, kLatent, kRope, kIsFp8> loader(source, piece, stages, warp, tiles);
  const int first_entry = loader.first_entry();
  const typename Warp::Queries::Loaded queries(params, piece, warp % kTeamWarps);
  loader.find_first_rows(first_entry);
#pragma unroll 1
  for (int tile = 0; tile < lead; ++tile) loader.copy(tile, tile);
  Warp share(params, piece, stages, exchange, queries, warp % kTeamWarps, source.is_sparse);

  const auto start_phase = [&](bool awaits_tile) {
    if (!awaits_tile) return sync_team();
    wait_for_copies(lead - 1);
    sync_block();
  };
  if (is_late) start_phase(true);
  int stage = 0;
  const auto later_stage = [&](int distance) {
    if (kIsFp8) return 0;
    return stage + distance - (stage + distance < schedule.stages ? 0 : schedule.stages);
  };
  // Each branch costs a warp about as much as five products, so a team without rows has a loop of
  // its own.
  const auto take_tiles = [&](auto attends) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      start_phase(!is_late);
      if constexpr (kIsFp8) {
        loader.widen();
        sync_block();
      }
      const auto finish_copy = [&] { loader.finish_copy(later_stage(lead), tile + lead); };
      loader.start_copy(later_stage(lead), tile + lead);
      if constexpr (kIsFp8 || !attends) finish_copy();
      typename Warp::Scores scores;
      if constexpr (attends) {
        scores = share.score(stage, [&] {
          if constexpr (!kIsFp8) finish_copy();
        });
      }
      loader.find_rows(tile + lead + 1);

      start_phase(is_late);
      if constexpr (attends) {
        share.weigh(scores, tile, loader.is_present(tile));
        share.sum(stage, tile, stash);
      }
      stage = later_stage(1);
    }
  };
  if (has_rows) {
    take_tiles(std::true_type());
  } else {
    take_tiles(std::false_type());
  }
  if (schedule.is_early(team)) sync_block();
  if (has_rows) share.write_rows(tiles, stash);
}

template <class Element, int kLatent, int kRope, bool kIsFp8>
__global__ void __launch_bounds__(kMostTeams* kTeamThreads, 1)
    decode_kernel(const __grid_constant__ PortableDecodeParams source) {
  const int warp = warp_index();
  const int partition = static_cast<int>(blockIdx.y);
  const int block_row = static_cast<int>(blockIdx.x) * kBlockRows;

  fetch_parameters(source);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const PlanView& plan = source.paged.plan;
  if (warp_uniform(source.is_sparse ? source.listed.plan.has_piece(0, partition)
                                    : source.paged.has_work(plan.first_pieces[partition])) == 0) {
    return;
  }

  __shared__ Piece piece;
  typename DecodeWarp<Element, kLatent, kRope, kIsFp8>::OwnStash stash;
  const Piece* planned = plan.first_pieces + partition;
  for (int next = 0;;) {
    if (threadIdx.x == 0) {
      if (source.is_sparse) {
        piece = source.listed.piece(next, partition);
      } else {
        piece = *planned;
        source.paged.report_if_cut_short(piece, source.decode.output.tokens);
        if (piece.next != Piece::kNone) {
          asm volatile("prefetch.global.L1 [%0];" ::"l"(plan.pieces + piece.next));
        }
      }
    }
    __syncthreads();
    if (block_row < warp_uniform(source.decode.output.live_rows(piece))) {
      attend_piece<Element, kLatent, kRope, kIsFp8>(source, piece, warp, stash);
    }
    next = warp_uniform(piece.next);
    if (next == Piece::kNone) return;
    planned = plan.pieces + next;
    __syncthreads();
  }
}

}  // namespace latentia::detail::gpu::portable
