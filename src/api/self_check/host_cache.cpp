#include "api/self_check/host_cache.hpp"

#include "backends/reference/cache_rows.hpp"
#include "backends/reference/elements.hpp"

namespace latentia::detail::checking {
namespace {

constexpr float kCacheScale = 0.03F;

}  // namespace

HostCache::HostCache(Arena& host, DType dtype, const CacheLayout& layout, int pages, int page_size)
    : dtype_(dtype),
      layout_(layout),
      tensor_(host.poisoned(layout.tensor_dtype(), {pages, page_size, layout.tensor_width()})),
      scale_(host.list<float>(DType::float32, {kCacheScale})) {}

void HostCache::randomise(Arena& host, std::span<const std::int32_t> slots) const {
  const TensorView latents = host.normal(dtype_, {std::ssize(slots), layout_.latent.values});
  const TensorView ropes = host.normal(dtype_, {std::ssize(slots), layout_.rope.values});
  const Cache cache = view();
  for (std::int64_t key = 0; key < std::ssize(slots); ++key) {
    const TensorView latent = reference::at(latents, key);
    if (layout_.blocks > 0) reference::set(latent, key % layout_.blocks * layout_.block_values, 8);
    reference::store_token(cache, cache.at_slot(slots[key]), latent, reference::at(ropes, key));
  }
}

Cache HostCache::upload(Arena& arena) const {
  return with_tensor(arena.copy_of(tensor_), arena.copy_of(scale_));
}

void HostCache::download(const Arena& arena, const Cache& copy) const {
  TensorView own = tensor_;
  own.data = copy.data;
  arena.download(tensor_, own);
}

Cache HostCache::with_tensor(const TensorView& tensor, const TensorView& scale) const {
  const bool has_scale = layout_.scaling == Scaling::per_cache;
  return {tensor, layout_, has_scale ? static_cast<const float*>(scale.data) : nullptr};
}

Paging::Paging(Arena& host, std::span<const std::int32_t> keys, int page_size) {
  for (const int count : keys) pages += (count + page_size - 1) / page_size;
  block_table = host.poisoned(DType::int32, {std::ssize(keys), pages});
  int page = pages;
  for (std::int64_t request = 0; request < std::ssize(keys); ++request) {
    auto* entry = static_cast<std::int32_t*>(reference::at(block_table, request).data);
    for (int key = 0; key < keys[request]; ++key) {
      if (key % page_size == 0) *entry++ = --page;
      slots.push_back(page * page_size + key % page_size);
    }
  }
}

}  // namespace latentia::detail::checking
