#include "latentia/window.hpp"

#include <limits>

#include "base/message.hpp"

namespace latentia {
namespace {

void release_before(PagePool& pool, std::vector<std::int32_t>& pages, std::int64_t end) {
  // Pages are released in order, so those still held are the last.
  std::int64_t first = end;
  while (first > 0 && pages[first - 1] != Window::kReleased) --first;
  const std::span old = std::span(pages).subspan(first, end - first);
  pool.release(old);
  std::ranges::fill(old, Window::kReleased);
}

void require_window(const Window& window) {
  detail::require_range("reach", window.reach, 1, std::numeric_limits<int>::max());
  detail::require_range("page_size", window.page_size, 1, std::numeric_limits<int>::max());
}

}  // namespace

void Window::slide(PagePool& pool, std::vector<std::int32_t>& pages, int cached,
                   int new_tokens) const {
  require_window(*this);
  detail::require_range("cached", cached, 0, std::ssize(pages) * page_size);
  detail::require_range("new_tokens", new_tokens, 0, std::numeric_limits<int>::max() - cached);
  const std::int64_t first = first_page(cached);
  if (first < std::ssize(pages) && pages[first] == kReleased) {
    detail::fail("cached is ", cached, ", but the window has moved past its page ", first);
  }
  release_before(pool, pages, first);
  const std::int64_t missing = end_page(cached + new_tokens) - std::ssize(pages);
  if (missing <= 0) return;
  const std::vector<std::int32_t> added = pool.allocate(static_cast<int>(missing)).pages;
  pages.insert(pages.end(), added.begin(), added.end());
}

std::vector<std::int32_t> Window::resume(PagePool& pool,
                                         std::span<const PagePool::Key> keys) const {
  require_window(*this);
  for (std::int64_t end = std::ssize(keys); end > 0; --end) {
    const std::int64_t first = first_page(end * page_size);
    const std::span needed = keys.subspan(first, end - first);
    if (pool.published_run(needed) < std::ssize(needed)) continue;
    std::vector<std::int32_t> pages(first, kReleased);
    const auto shared = pool.allocate(static_cast<int>(needed.size()), needed).pages;
    pages.insert(pages.end(), shared.begin(), shared.end());
    return pages;
  }
  return {};
}

void Window::release(PagePool& pool, std::vector<std::int32_t>& pages) {
  release_before(pool, pages, std::ssize(pages));
  pages.clear();
}

}  // namespace latentia
