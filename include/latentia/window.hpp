// Which pages of a sliding window a request needs, and giving up the others.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "latentia/page_pool.hpp"

namespace latentia {

struct Window {
  /// In a request's list of window pages, one that it has given up.
  static constexpr std::int32_t kReleased = -1;

  int reach = 0;  ///< Model::window_reach(), or 0 for a model without a window.
  int page_size = 1;

  /// The first page that a request with `cached` tokens still reads.
  [[nodiscard]] constexpr std::int64_t first_page(std::int64_t cached) const {
    return std::max<std::int64_t>(cached - reach + 1, 0) / page_size;
  }
  /// The pages that `tokens` tokens fill or begin.
  [[nodiscard]] constexpr std::int64_t end_page(std::int64_t tokens) const {
    return (tokens + page_size - 1) / page_size;
  }
  /// The most pages that a request needs for a step that brings it `new_tokens`, at least one.
  [[nodiscard]] constexpr std::int64_t most_pages(std::int64_t new_tokens) const {
    // The first token that it reads may be the last of its page.
    return reach == 0 ? 0 : 1 + end_page(reach + new_tokens - 2);
  }

  /// `pages` has an entry for each `page_size` tokens of a request. This releases those that it no
  /// longer reads, and appends pages for `new_tokens` more. After PoolFull it can be called again.
  void slide(PagePool& pool, std::vector<std::int32_t>& pages, int cached, int new_tokens) const;

  /// Starts a request from the longest prefix whose window is still published in `pool`. `keys`
  /// name the pages that the other caches could share. The result has an entry for each page of
  /// that prefix, and is empty if there is none.
  [[nodiscard]] std::vector<std::int32_t> resume(PagePool& pool,
                                                 std::span<const PagePool::Key> keys) const;

  /// Releases all of a request's pages, and empties the list.
  static void release(PagePool& pool, std::vector<std::int32_t>& pages);
};

}  // namespace latentia
