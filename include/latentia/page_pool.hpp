#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "latentia/error.hpp"

namespace latentia {

/// The pool cannot give the pages that were asked for. It is unchanged: release some and ask again.
class PoolFull : public Error {
 public:
  using Error::Error;
};

/// Hands out a cache's page numbers, counts who holds each, and finds pages by their content.
/// A call that throws changes nothing. One thread at a time.
class PagePool {
 public:
  /// Names a full page's tokens together with everything before them.
  using Key = std::uint64_t;

  struct Allocation {
    std::vector<std::int32_t> pages;
    int shared = 0;  ///< This many leading pages already hold their tokens: do not write them.
  };

  explicit PagePool(int pages);

  /// Takes `count` pages, sharing those published under a leading run of `prefix`. Free pages go
  /// first, then the published pages that have been without a holder for longest.
  Allocation allocate(int count, std::span<const Key> prefix = {});
  /// Lets later allocations share a held page, now that its tokens are written. If the key or the
  /// page is published already, that stands.
  void publish(std::int32_t page, Key key);
  /// Adds a holder to each page, as when a request forks.
  void retain(std::span<const std::int32_t> pages);
  /// Drops a holder of each page. Give them in order, so that a prefix outlives its continuation.
  void release(std::span<const std::int32_t> pages);

  /// How many leading keys of `prefix` are published: what `allocate` would share.
  [[nodiscard]] int published_run(std::span<const Key> prefix) const;
  [[nodiscard]] int pages() const { return capacity_; }
  /// Pages with a holder.
  [[nodiscard]] int used() const { return used_; }
  [[nodiscard]] int peak_used() const { return peak_used_; }
  [[nodiscard]] int available() const { return capacity_ - used_; }

 private:
  static constexpr std::int32_t kNone = -1;

  struct Page {
    Key key = 0;
    int holders = 0;
    bool published = false;
    std::int32_t older = kNone;  // Links the published pages that have no holder.
    std::int32_t newer = kNone;
  };

  [[nodiscard]] bool held(std::int32_t page) const;
  void require_held(std::int32_t page) const;
  std::int32_t take_page();
  void make_idle(std::int32_t page);
  void unlink_idle(std::int32_t page);

  int capacity_;
  int used_ = 0;
  int peak_used_ = 0;
  std::vector<Page> pages_;  // Grows as pages are first used.
  std::vector<std::int32_t> free_;
  std::unordered_map<Key, std::int32_t> published_;
  std::int32_t oldest_idle_ = kNone;
  std::int32_t newest_idle_ = kNone;
};

}  // namespace latentia
