// Moving a tree's accepted tokens to its front in the cache.
//
// A block takes one request. Thread j finds token j's row. After a barrier each thread moves its
// own columns of every row, first token first: rows only move forward, so none is overwritten
// unread.
#pragma once

#include "backends/cuda/ptx/strided.cuh"
#include "backends/interface/device_ops.hpp"

namespace latentia::detail::gpu {

constexpr int kKeepThreads = 160;

struct KeepAcceptedParams {
  Cache cache;
  Strided<const int> block_table, starts;
  Strided<const std::uint64_t> accepted;
  std::int64_t table_width;
  FaultWord* fault;
};

template <class Word>
__device__ inline void move_words(std::byte* target, const std::byte* source, int bytes) {
#pragma unroll 1
  for (unsigned word = threadIdx.x; word < bytes / sizeof(Word); word += kKeepThreads) {
    reinterpret_cast<Word*>(target)[word] = reinterpret_cast<const Word*>(source)[word];
  }
}

__global__ void __launch_bounds__(kKeepThreads)
    keep_accepted_kernel(const KeepAcceptedParams params) {
  __shared__ StoredToken rows[kMaxTreeTokens];
  const int request = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  const std::uint64_t accepted = *params.accepted.at(request);
  if (accepted == 0) return;
  const int tokens = kMaxTreeTokens - __clzll(static_cast<long long>(accepted));
  const std::int64_t start = *params.starts.at(request);
  if (start < 0 || start + tokens > params.table_width * params.cache.page_size) {
    if (thread == 0) {
      report(params.fault, FaultKind::kv_len, request,
             saturate(start < 0 ? start : start + tokens));
    }
    return;
  }

  bool bad_page = false;
  if (thread < tokens) {
    const std::int64_t key = start + thread;
    const int page = *params.block_table.at(request, key / params.cache.page_size);
    bad_page = page < 0 || page >= params.cache.pages;
    if (bad_page) report(params.fault, FaultKind::page, request, page);
    rows[thread] = params.cache.token(page, key % params.cache.page_size);
  }
  if (__syncthreads_or(bad_page) != 0) return;

  int kept = 0;
  for (std::uint64_t left = accepted; left != 0; left &= left - 1, ++kept) {
    const int token = __ffsll(static_cast<long long>(left)) - 1;
    if (token == kept) continue;
    const CacheLayout& layout = params.cache.layout;
    move_words<uint2>(rows[kept].row, rows[token].row, layout.row_bytes);
    move_words<std::uint32_t>(rows[kept].scales, rows[token].scales, layout.scale_plane_bytes);
  }
}

}  // namespace latentia::detail::gpu
