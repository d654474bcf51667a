// The one rule for which rows an indptr gives each request, whatever it holds. It runs on the host
// and on the device.
//
// A request is good if its range lies within the rows, and does not start before the end of an
// earlier range that does. Good requests therefore never share a row. A bad request owns no rows.
#pragma once

#include <cstdint>

namespace latentia::detail {

struct RequestRows {
  int begin = 0;  // indptr[request]
  int end = 0;    // indptr[request + 1]

  [[nodiscard]] constexpr bool lies_within(std::int64_t rows) const {
    return 0 <= begin && begin <= end && end <= rows;
  }

  // Later requests must start at or after this row.
  [[nodiscard]] constexpr int claim(std::int64_t rows) const { return lies_within(rows) ? end : 0; }

  // `claimed` is the largest claim of the earlier requests, which a warp finds by a running
  // maximum.
  [[nodiscard]] constexpr bool is_good(std::int64_t rows, int claimed) const {
    return lies_within(rows) && begin >= claimed;
  }
};

}  // namespace latentia::detail
