// Finds, from the block table alone, which requests start with the same pages.
//
// Each request is linked to the earlier one with which it has the most leading keys in common. The
// links form a forest, and two requests have at least as many keys in common as the weakest link
// between them. Every link is verified entry by entry, so a poor choice costs only speed.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/arithmetic.hpp"
#include "backends/cuda/ptx/divisor.hpp"

namespace latentia::detail::gpu {

struct alignas(8) PrefixLink {
  int parent;
  int keys;  // Zero if it has no parent.
};

// A step's metadata, which may hold anything.
struct StepTables {
  const std::int32_t* q_indptr;
  const std::int32_t* kv_lens;
  const std::int32_t* block_table;
  std::int64_t table_stride;
  Divisor page_size;
  int batch;
  int max_keys;

  LATENTIA_HOST_DEVICE const std::int32_t* table(int request) const {
    return block_table + request * table_stride;
  }

  // The keys before the request's new tokens, which no mask hides from any of its rows.
  LATENTIA_HOST_DEVICE int open_keys(int request) const {
    const std::int64_t tokens = std::int64_t{q_indptr[request + 1]} - q_indptr[request];
    const int kv_len = kv_lens[request];
    return tokens > 0 && tokens < kv_len && kv_len <= max_keys ? kv_len - static_cast<int>(tokens)
                                                               : 0;
  }
};

// `team.first(begin, end, holds)` is the lowest index in that range that holds, or `end`.
template <class Team>
LATENTIA_HOST_DEVICE PrefixLink find_link(const StepTables& step, int request, Team& team) {
  constexpr int kMostRounds = 8;  // Each finds a later fork on the request's path.
  const std::int32_t* const own = step.table(request);
  const int open = step.open_keys(request);
  PrefixLink best{request, 0};
  for (int round = 0, other = -1; round < kMostRounds && best.keys < open; ++round) {
    // Only a request that has the next key too can do better.
    const int probe = step.page_size.quotient(best.keys);
    const int page = own[probe];
    other = team.first(other + 1, request, [&](int candidate) {
      return (step.table(candidate)[probe] == page) & (step.open_keys(candidate) > best.keys);
    });
    if (other == request) break;
    const std::int32_t* const others = step.table(other);
    const int most = min(open, step.open_keys(other));
    const int pages = step.page_size.quotient(most - 1) + 1;
    const int same = team.first(
        0, pages, [&](int entry) { return (own[entry] != others[entry]) | (own[entry] < 0); });
    const int keys = same == pages ? most : same * step.page_size.value();
    if (keys > best.keys) best = {other, keys};
  }
  return best;
}

}  // namespace latentia::detail::gpu
