// Copying ranges of the paged cache to dense rows.
//
// A block fills 16 output rows in three steps, with a barrier before each: find the request that
// owns each row, find each row's place in the cache, and copy, one warp to a row.
// Owners are found by reading every range, not by bisection, which one bad entry would mislead.
#pragma once

#include "backends/cuda/cache/cache_row.cuh"
#include "backends/interface/device_ops.hpp"
#include "base/request_rows.hpp"

namespace latentia::detail::gpu {

constexpr int kGatherRows = 16;
constexpr int kGatherThreads = 256;

struct GatherParams {
  Cache cache;
  Strided<const int> block_table, starts;
  const int* kv_indptr;
  Strided<Chunk> latent, rope;
  std::int64_t rows, table_width;
  int requests;
  FaultWord* fault;
};

// The result is null if the row lies before the request's range. It is also null, with a fault, if
// the key is outside the block table or its page is outside the cache.
__device__ inline StoredToken find_key(const GatherParams& params, int request, std::int64_t row) {
  const RequestRows range{params.kv_indptr[request], params.kv_indptr[request + 1]};
  if (row < range.begin) return {};
  const std::int64_t start = *params.starts.at(request);
  const std::int64_t key = start + row - range.begin;
  if (start < 0 || key >= params.table_width * params.cache.page_size) {
    const std::int64_t length = start < 0 ? start : start + range.size();
    report(params.fault, FaultKind::kv_len, request, saturate(length));
    return {};
  }
  const int page = *params.block_table.at(request, key / params.cache.page_size);
  if (page < 0 || page >= params.cache.pages) {
    report(params.fault, FaultKind::page, request, page);
    return {};
  }
  return params.cache.token(page, key % params.cache.page_size);
}

template <class Element>
__global__ void __launch_bounds__(kGatherThreads)
    gather_kernel(const __grid_constant__ GatherParams params) {
  // A row can only belong to the first request whose claim includes it. A request notes itself
  // at the last of the block's rows that it claims.
  __shared__ int claimants[kGatherRows];
  __shared__ StoredToken sources[kGatherRows];
  const int thread = static_cast<int>(threadIdx.x);
  const std::int64_t first_row = std::int64_t{blockIdx.x} * kGatherRows;
  const std::int64_t end_row = min(first_row + kGatherRows, params.rows);

  if (thread < kGatherRows) claimants[thread] = params.requests;
  __syncthreads();
  for (int request = thread; request < params.requests; request += kGatherThreads) {
    const auto range = RequestRows::read(params.kv_indptr, request, params.requests);
    const std::int64_t end = min(std::int64_t{range.claim(params.rows)}, end_row);
    if (end > first_row) atomicMin(&claimants[end - 1 - first_row], request);
    if (!range.lies_within(params.rows) && blockIdx.x == 0) {
      report(params.fault, FaultKind::kv_indptr, request, range.end);
    }
  }
  __syncthreads();
  if (thread < kGatherRows) {
    int owner = params.requests;
    for (int row = thread; row < kGatherRows; ++row) owner = min(owner, claimants[row]);
    sources[thread] =
        owner < params.requests ? find_key(params, owner, first_row + thread) : StoredToken{};
  }
  __syncthreads();

  const int latent_chunks = chunks_of(params.cache.layout.latent);
  const int chunks = latent_chunks + chunks_of(params.cache.layout.rope);
  for (std::int64_t row = first_row + thread / kWarpThreads; row < end_row;
       row += kGatherThreads / kWarpThreads) {
    const StoredToken source = sources[row - first_row];
    Chunk* latent = params.latent.at(row);
    Chunk* rope = params.rope.at(row);
    for (int chunk = thread % kWarpThreads; chunk < chunks; chunk += kWarpThreads) {
      Chunk* target = chunk < latent_chunks ? latent + chunk : rope + (chunk - latent_chunks);
      *target = source.row == nullptr ? Chunk{} : load_chunk<Element>(params.cache, source, chunk);
    }
  }
}

}  // namespace latentia::detail::gpu
