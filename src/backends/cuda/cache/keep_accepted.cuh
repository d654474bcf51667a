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
  using Word = uint2;  // Divides the rows of every format.

  Strided<Word> cache;
  Strided<const int> block_table, starts;
  Strided<const std::uint64_t> accepted;
  std::int64_t pages, table_width;
  int page_size, row_words;
  FaultWord* fault;
};

__global__ void __launch_bounds__(kKeepThreads)
    keep_accepted_kernel(const KeepAcceptedParams params) {
  __shared__ KeepAcceptedParams::Word* rows[kMaxTreeTokens];
  const int request = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  const std::uint64_t accepted = *params.accepted.at(request);
  if (accepted == 0) return;
  const int tokens = kMaxTreeTokens - __clzll(static_cast<long long>(accepted));
  const std::int64_t start = *params.starts.at(request);
  if (start < 0 || start + tokens > params.table_width * params.page_size) {
    if (thread == 0) {
      report(params.fault, FaultKind::kv_len, request,
             saturate(start < 0 ? start : start + tokens));
    }
    return;
  }

  bool bad_page = false;
  if (thread < tokens) {
    const std::int64_t key = start + thread;
    const int page = *params.block_table.at(request, key / params.page_size);
    bad_page = page < 0 || page >= params.pages;
    if (bad_page) report(params.fault, FaultKind::page, request, page);
    rows[thread] = params.cache.at(page, key % params.page_size);
  }
  if (__syncthreads_or(bad_page) != 0) return;

  int kept = 0;
  for (std::uint64_t left = accepted; left != 0; left &= left - 1, ++kept) {
    const int token = __ffsll(static_cast<long long>(left)) - 1;
    if (token == kept) continue;
#pragma unroll 1
    for (int word = thread; word < params.row_words; word += kKeepThreads) {
      rows[kept][word] = rows[token][word];
    }
  }
}

}  // namespace latentia::detail::gpu
