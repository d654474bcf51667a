// How a prefill block finds its tile, by scanning the indptrs for the request that has its place.
#pragma once

#include "backends/cuda/ptx/warp_rows.cuh"
#include "backends/portable/prefill_places.hpp"
#include "backends/portable/tile.cuh"

namespace latentia::detail::gpu::portable {

struct PrefillGrid {
  const int* q_indptr;
  const int* kv_indptr;
  std::int64_t key_rows;
  int tokens, requests;
  int places, group_heads, splits;
  FaultWord* fault;
};

// A mask with bits [begin, end) set. Either bound may lie outside 0 to 32.
__device__ inline std::uint32_t bits_between(int begin, int end) {
  const auto bits_below = [](int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); };
  return bits_below(end) & ~bits_below(begin);
}

// Each warp scans every request's range, because one bad entry would mislead a binary search.
template <int kRows>
__device__ PrefillWork find_work(const PrefillGrid& grid) {
  PrefillWork work = work_of_block(blockIdx.x, grid.places, grid.group_heads, grid.splits);

  const int lane = thread_lane();
  const int thread = static_cast<int>(threadIdx.x);
  const int warp_row = static_cast<int>(
      min(std::int64_t{work.place} * kRows + thread - lane, std::int64_t{grid.tokens}));
  std::uint32_t owned_rows = 0;
  int claimed = 0;
#pragma unroll 1
  for (int first = 0; first < grid.requests; first += kWarpThreads) {
    const int request = min(first + lane, grid.requests - 1);
    const auto queries = RequestRows::read(grid.q_indptr, request, grid.requests);
    const RequestRows keys{grid.kv_indptr[request], grid.kv_indptr[request + 1]};
    const bool queries_fit = queries.lies_within(grid.tokens);
    const bool keys_fit = keys.lies_within(grid.key_rows);
    if (blockIdx.x == 0) {
      if (!queries_fit) report(grid.fault, FaultKind::q_indptr, request, queries.end);
      if (!keys_fit) report(grid.fault, FaultKind::kv_indptr, request, keys.end);
    }

    const RequestRows owned =
        queries.owned(grid.tokens, claimed_before(queries.claim(grid.tokens), claimed));
    const int begin = owned.begin;
    const int end = owned.end;
    owned_rows |= bits_between(begin - warp_row, end - warp_row);

    const int tile = work.place - first_place(begin, request, kRows);
    const int owner =
        __ffs(__ballot_sync(kAllLanes, tile >= 0 && tile < ceil_div(end - begin, kRows))) - 1;
    if (owner >= 0) {
      work.first_token =
          __shfl_sync(kAllLanes, begin, owner) + __shfl_sync(kAllLanes, tile, owner) * kRows;
      work.end_token = __shfl_sync(kAllLanes, end, owner);
      work.tokens = min(work.end_token - work.first_token, kRows);
      work.first_key = __shfl_sync(kAllLanes, keys_fit ? keys.begin : 0, owner);
      work.keys = __shfl_sync(kAllLanes, keys_fit ? keys.size() : 0, owner);
    }
  }
  const bool owned = (__reduce_or_sync(kAllLanes, owned_rows) >> lane & 1) != 0;
  work.clears_row = !owned && thread < kRows && warp_row + lane < grid.tokens;
  return work;
}

}  // namespace latentia::detail::gpu::portable
