// The one rule for which rows an indptr gives each request, whatever it holds. It runs on the host
// and on the device, and docs/attention.md states it for users.
//
// A request claims the rows below its end, unless its range is invalid or its end overshoots. It
// owns the rows of its range that no earlier request has claimed, so no row has two owners. A
// request is good if it owns its whole range.
#pragma once

#include <algorithm>
#include <cstdint>

namespace latentia::detail {

struct RequestRows {
  int begin = 0;  // indptr[request]
  int end = 0;    // indptr[request + 1]
  // The later entries show that `end` is too large. Were it believed, one wrong entry would take
  // the rows of all the requests that follow.
  bool overshoots = false;

  // `indptr` has `requests` + 1 entries. The loads are unconditional, so that a GPU issues them
  // together.
  static constexpr RequestRows read(const std::int32_t* indptr, int request, int requests) {
    const int begin = indptr[request];
    const int end = indptr[request + 1];
    // The request after the next is the first that does not depend on `end`.
    const int later_begin = indptr[std::min(request + 2, requests)];
    const int later_end = indptr[std::min(request + 3, requests)];
    const int last_end = indptr[requests];
    const bool holds_later = request + 2 < requests && begin <= later_begin &&
                             later_begin <= later_end && later_end < end;
    // An indptr that is only padded with zeros has no later request to protect.
    return {begin, end, holds_later && begin < last_end};
  }

  [[nodiscard]] constexpr int size() const { return end - begin; }

  // A kernel reports a fault if this is false. Every overshoot is followed by such a range.
  [[nodiscard]] constexpr bool lies_within(std::int64_t rows) const {
    return 0 <= begin && begin <= end && end <= rows;
  }

  // Later requests own no row below this one.
  [[nodiscard]] constexpr int claim(std::int64_t rows) const {
    return lies_within(rows) && !overshoots ? end : 0;
  }

  // `claimed` is the largest claim of the earlier requests, which a warp finds by a running
  // maximum. The result's end is the next request's `claimed`. The rows from `claimed` to the
  // result's beginning have no owner.
  [[nodiscard]] constexpr RequestRows owned(std::int64_t rows, int claimed) const {
    const int owned_end = std::max(claim(rows), claimed);
    return {std::min(std::max(begin, claimed), owned_end), owned_end};
  }

  [[nodiscard]] constexpr bool is_good(std::int64_t rows, int claimed) const {
    return lies_within(rows) && !overshoots && begin >= claimed;
  }
};

}  // namespace latentia::detail
