// Decode for few rows. Keys lie on wgmma's M axis and rows on N, so nothing is padded to 64 rows.
//
// Tiles:    64 keys x kRows rows. scores = keys * queries^T; sums = values^T * weights.
// Warps:    a producer warpgroup (paged_loader.cuh) and one consumer warpgroup. Memory is the
//           limit, so the consumer takes its steps in turn while the next tile loads.
// Barriers: a ring of two key tiles and a ring of two query tiles, filled by the producer and
//           emptied by the consumer. A finished piece's results leave through its query tile.
#pragma once

#include "backends/hopper/paged_loader.cuh"

namespace latentia::detail::hopper {

template <class Element, int kLatentDim, int kRows>
struct NarrowDecode {
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  static constexpr int kSlots = 2;
  using DecodeTile = Tile<kLatentDim>;
  using Loader = PagedLoader<kLatentDim>;
  using Cursor = RingCursor<kSlots>;

  struct Shared {
    std::byte keys[kSlots][DecodeTile::bytes(kTileKeys)];
    std::byte queries[kSlots][DecodeTile::bytes(kRows)];
    std::byte weights[kRows * kPanelRowBytes];  // One panel: rows x keys.
    Piece pieces[kSlots];
    float4 warp_maxima[kRows];
    float4 warp_totals[kRows];
    RingBarriers<kSlots> key_ring;
    RingBarriers<kSlots> query_ring;

    __device__ DecodeTile key_tile(Cursor at) { return {shared_address(keys[at.slot])}; }
    __device__ DecodeTile query_tile(Cursor at) { return {shared_address(queries[at.slot])}; }
  };

  struct Sink {
    Shared& shared;
    Cursor keys, queries;

    __device__ void fill_queries(const Loader& loader, const Piece& piece) {
      shared.query_ring.wait_until_empty(queries);
      loader.template load_queries<kRows>(piece, 0, shared.query_tile(queries),
                                          shared.pieces[queries.slot],
                                          shared.query_ring.filled[queries.slot]);
      queries.advance();
    }

    __device__ void fill_keys(const Loader& loader, const Piece& piece,
                              const typename Loader::Location& location) {
      shared.key_ring.wait_until_empty(keys);
      loader.load_keys(piece, location, shared.key_tile(keys), shared.key_ring.filled[keys.slot]);
      keys.advance();
    }
  };

  class Consumer {
   public:
    __device__ Consumer(const DecodeParams& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp), lane_(lane_index()) {}

    __device__ void run() {
      Cursor keys;
      for (Cursor queries;; queries.advance()) {
        shared_.query_ring.wait_until_full(queries);
        const Piece& piece = shared_.pieces[queries.slot];
        const bool is_last = piece.next == Piece::kNone;
        start(piece);
        int begin = piece.key_begin;
        for (int tiles = warp_uniform(tile_count(piece)); tiles > 0; --tiles) {
          shared_.key_ring.wait_until_full(keys);
          attend(shared_.query_tile(queries), shared_.key_tile(keys), begin);
          if (elect_one()) shared_.key_ring.emptied[keys.slot].arrive();
          keys.advance();
          begin += kTileKeys;
        }
        finish(piece, shared_.query_tile(queries));
        if (warp_uniform(is_last)) return;
        if (elect_one()) shared_.query_ring.emptied[queries.slot].arrive();
      }
    }

   private:
    static constexpr int kValues = kRows / 2;      // Of one accumulator, in a thread.
    static constexpr int kThreadRows = kRows / 4;  // That those values belong to.
    static constexpr int kPanels = DecodeTile::kLatentPanels;

    __device__ static constexpr int row_slot(int value) { return value / 4 * 2 + value % 2; }
    __device__ int row_of(int slot) const { return slot / 2 * 8 + lane_ % 4 * 2 + slot % 2; }
    __device__ static void sync() { sync_threads(1, kWarpgroupThreads); }

    __device__ void start(const Piece& piece) {
#pragma unroll
      for (int slot = 0; slot < kThreadRows; ++slot) {
        limits_[slot] = params_.key_limit(piece, row_of(slot));
        maxima_[slot] = kLowestMaximum;
        totals_[slot] = 0;
      }
#pragma unroll
      for (int i = 0; i < kPanels * kValues; ++i) sums_[i / kValues][i % kValues] = 0;
    }

    // Reduces each row over all 64 keys of the warpgroup.
    template <class Reduce>
    __device__ void reduce_rows(float (&values)[kThreadRows], float4* exchange, Reduce reduce) {
#pragma unroll
      for (int slot = 0; slot < kThreadRows; ++slot) {
        for (int step = 4; step < kWarpThreads; step *= 2) {
          values[slot] = reduce(values[slot], __shfl_xor_sync(kAllLanes, values[slot], step));
        }
      }
      if (lane_ < 4) {
#pragma unroll
        for (int slot = 0; slot < kThreadRows; ++slot) {
          reinterpret_cast<float*>(&exchange[row_of(slot)])[warp_] = values[slot];
        }
      }
      sync();
#pragma unroll
      for (int slot = 0; slot < kThreadRows; ++slot) {
        const float4 warps = exchange[row_of(slot)];
        values[slot] = reduce(reduce(warps.x, warps.y), reduce(warps.z, warps.w));
      }
    }

    // Writes an accumulator transposed. `chunk_at(row, index)` gives the addresses.
    template <class ChunkAt>
    __device__ void store_transposed(const float (&values)[kValues], ChunkAt chunk_at) const {
#pragma unroll
      for (int first = 0; first < kValues; first += 8) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[i] = pack_pair<Element>(values[first + 2 * i], values[first + 2 * i + 1]);
        }
        store_matrices<true>(
            chunk_at(2 * first + lane_ / 16 * 8 + lane_ % 8, 2 * warp_ + lane_ / 8 % 2), pairs);
      }
    }

    __device__ void attend(DecodeTile queries, DecodeTile keys, int first_key) {
      float scores[kValues];
      begin_products();
#pragma unroll
      for (int i = 0; i < (kPanels + 1) * kPanelSteps; ++i) {
        const int panel = i / kPanelSteps;
        const int step = i % kPanelSteps;
        multiply<Element>(scores, keys.template operand<Summed::along_rows>(panel).step(step),
                          queries.template operand<Summed::along_rows>(panel).step(step), i > 0);
      }
      commit_products();
      wait_for_products();
      pin(scores);

      update_softmax(scores, first_key + warp_ * 16 + lane_ / 4);
      const std::uint32_t weights = shared_address(shared_.weights);
      store_transposed(scores, [&](int row, int index) { return weights + swizzled(row, index); });
      fence_async_proxy();
      sync();

      pin(sums_);
      begin_products();
#pragma unroll
      for (int i = 0; i < kPanels * kPanelSteps; ++i) {
        const int panel = i % kPanels;
        const int step = i / kPanels;
        multiply<Element>(sums_[panel],
                          keys.template operand<Summed::down_columns>(panel).step(step),
                          SharedOperand<Summed::along_rows>(weights).step(step), true);
      }
      commit_products();
      wait_for_products();
      pin(sums_);
    }

    // Turns scores into weights. The thread holds keys `key` and `key + 8`.
    __device__ void update_softmax(float (&scores)[kValues], int key) {
      float highest[kThreadRows];
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const int slot = row_slot(i);
        const bool is_second = i / 2 % 2 == 1;
        if (key + (is_second ? 8 : 0) >= limits_[slot]) scores[i] = -kInfinity;
        highest[slot] = is_second ? fmaxf(highest[slot], scores[i]) : scores[i];
      }
      reduce_rows(highest, shared_.warp_maxima, [](float a, float b) { return fmaxf(a, b); });
      float factors[kThreadRows];
#pragma unroll
      for (int slot = 0; slot < kThreadRows; ++slot) {
        const float maximum = fmaxf(maxima_[slot], highest[slot] * params_.scale_log2);
        factors[slot] = fast_exp2(maxima_[slot] - maximum);
        maxima_[slot] = maximum;
        totals_[slot] *= factors[slot];
      }
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        scores[i] = fast_exp2(scores[i] * params_.scale_log2 - maxima_[row_slot(i)]);
        totals_[row_slot(i)] += scores[i];
      }
      scale_sums(factors);
    }

    __device__ void scale_sums(const float (&factors)[kThreadRows]) {
#pragma unroll
      for (int i = 0; i < kPanels * kValues; ++i) {
        sums_[i / kValues][i % kValues] *= factors[row_slot(i % kValues)];
      }
    }

    __device__ void finish(const Piece& piece, DecodeTile results) {
      reduce_rows(totals_, shared_.warp_totals, [](float a, float b) { return a + b; });
      float factors[kThreadRows];
#pragma unroll
      for (int slot = 0; slot < kThreadRows; ++slot) {
        factors[slot] = reciprocal_or_zero(totals_[slot]);
      }
      scale_sums(factors);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        store_transposed(sums_[panel],
                         [&](int row, int index) { return results.chunk(row, panel, index); });
      }
      // Every quad of lanes knows all rows; quad s of the first warp writes those of slot s.
      const int rows = params_.live_rows(piece);
      float lse = -kInfinity;
#pragma unroll
      for (int slot = 0; slot < kThreadRows; ++slot) {
        const float candidate = log_sum(maxima_[slot], totals_[slot]);
        if (slot == lane_ / 4) lse = candidate;
      }
      if (const int row = row_of(lane_ / 4); warp_ == 0 && row < rows) {
        *params_.lse_of(piece, row) = lse;
      }
      sync();
#pragma unroll
      for (int base = 0; base < kRows; base += kWarpgroupWarps * kCopyRows) {
        const int row = base + warp_ * kCopyRows + lane_copy_row();
        if (row < rows) results.template store_row<0, kPanels>(row, params_.out_row(piece, row));
      }
      __syncwarp();
    }

    const DecodeParams& params_;
    Shared& shared_;
    const int warp_;
    const int lane_;
    int limits_[kThreadRows];
    float maxima_[kThreadRows];  // Scaled, in powers of two.
    float totals_[kThreadRows];  // Over this thread's keys alone, until finish().
    float sums_[kPanels][kValues];
  };
};

template <class Element, int kLatentDim, int kRows>
__global__ void __launch_bounds__(NarrowDecode<Element, kLatentDim, kRows>::kThreads, 1)
    decode_narrow(const __grid_constant__ PagedDecodeParams params) {
  using Kernel = NarrowDecode<Element, kLatentDim, kRows>;
  extern __shared__ __align__(kPanelAlignment) std::byte decode_memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(decode_memory);
  if (threadIdx.x == 0) {
    if (params.has_cache_map) prefetch_map(params.cache_map);
    shared.key_ring.init(kWarpgroupWarps);
    shared.query_ring.init(kWarpgroupWarps);
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpThreads);
  const Piece* first = params.decode.plan.first_pieces + blockIdx.y;

  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!params.decode.has_work(*first)) return;
  if (warp < kWarpgroupWarps) {
    typename Kernel::Sink sink{shared};
    typename Kernel::Loader(params, warp).run(first, sink);
  } else {
    typename Kernel::Consumer(params.decode, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace latentia::detail::hopper
