#include "latentia/page_pool.hpp"

#include <algorithm>
#include <string>

#include "base/message.hpp"

namespace latentia {

PagePool::PagePool(int pages) : capacity_(pages) {
  if (pages < 0) detail::fail("pages is ", pages, "; it must be at least 0");
}

PagePool::Allocation PagePool::allocate(int count, std::span<const Key> prefix) {
  if (count < 0) detail::fail("count is ", count, "; it must be at least 0");

  Allocation result;
  int needed = count;  // An idle page that is shared leaves the available ones as a new one does.
  for (const Key key : prefix.first(std::min<std::size_t>(prefix.size(), count))) {
    const auto found = published_.find(key);
    if (found == published_.end()) break;
    result.pages.push_back(found->second);
    if (pages_[found->second].holders > 0) --needed;
  }
  if (needed > available()) {
    throw PoolFull("the page pool is full: " + std::to_string(needed) + " pages are needed and " +
                   std::to_string(available()) + " of " + std::to_string(capacity_) +
                   " are available");
  }

  result.shared = static_cast<int>(result.pages.size());
  result.pages.reserve(count);
  for (const std::int32_t page : result.pages) {
    if (pages_[page].holders++ == 0) {
      unlink_idle(page);
      ++used_;
    }
  }
  while (std::ssize(result.pages) < count) result.pages.push_back(take_page());
  peak_used_ = std::max(peak_used_, used_);
  return result;
}

void PagePool::publish(std::int32_t page, Key key) {
  require_held(page);
  if (pages_[page].published || !published_.try_emplace(key, page).second) return;
  pages_[page].key = key;
  pages_[page].published = true;
}

void PagePool::retain(std::span<const std::int32_t> pages) {
  for (const std::int32_t page : pages) require_held(page);
  for (const std::int32_t page : pages) ++pages_[page].holders;
}

void PagePool::release(std::span<const std::int32_t> pages) {
  // A page may be listed twice, so only decrementing the counts shows whether each is held often
  // enough.
  std::size_t dropped = 0;
  while (dropped < pages.size() && held(pages[dropped])) --pages_[pages[dropped++]].holders;
  for (const std::int32_t page : pages.first(dropped)) ++pages_[page].holders;
  if (dropped < pages.size()) {
    detail::fail("page ", pages[dropped], " is released more often than held");
  }

  for (auto page = pages.rbegin(); page != pages.rend(); ++page) {
    if (--pages_[*page].holders > 0) continue;
    --used_;
    if (pages_[*page].published) {
      make_idle(*page);
    } else {
      free_.push_back(*page);
    }
  }
}

int PagePool::published_run(std::span<const Key> prefix) const {
  const auto is_published = [this](Key key) { return published_.contains(key); };
  return static_cast<int>(std::ranges::find_if_not(prefix, is_published) - prefix.begin());
}

bool PagePool::held(std::int32_t page) const {
  return page >= 0 && page < std::ssize(pages_) && pages_[page].holders > 0;
}

void PagePool::require_held(std::int32_t page) const {
  if (!held(page)) detail::fail("page ", page, " is not allocated");
}

std::int32_t PagePool::take_page() {
  std::int32_t page = oldest_idle_;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (std::ssize(pages_) < capacity_) {
    page = static_cast<std::int32_t>(pages_.size());
    pages_.emplace_back();
  } else {
    unlink_idle(page);
    published_.erase(pages_[page].key);
  }
  pages_[page] = Page{.holders = 1};
  ++used_;
  return page;
}

void PagePool::make_idle(std::int32_t page) {
  pages_[page].older = newest_idle_;
  pages_[page].newer = kNone;
  (newest_idle_ == kNone ? oldest_idle_ : pages_[newest_idle_].newer) = page;
  newest_idle_ = page;
}

void PagePool::unlink_idle(std::int32_t page) {
  const std::int32_t older = pages_[page].older;
  const std::int32_t newer = pages_[page].newer;
  (older == kNone ? oldest_idle_ : pages_[older].newer) = newer;
  (newer == kNone ? newest_idle_ : pages_[newer].older) = older;
}

}  // namespace latentia
