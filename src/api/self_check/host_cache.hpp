// A cache on the host, in any format. It knows only the format's description.
#pragma once

#include <span>

#include "api/self_check/arena.hpp"

namespace latentia::detail::checking {

class HostCache {
 public:
  // Every byte is poisoned.
  template <class Settings>
  HostCache(Arena& host, const Settings& config, int pages)
      : HostCache(host, config.dtype, layout_of(config), pages, config.page_size) {}
  HostCache(Arena& host, DType dtype, const CacheLayout& layout, int pages, int page_size);

  // Stores random keys, whose latent blocks differ in size so that their scales do too.
  void randomise(Arena& host, std::span<const std::int32_t> slots) const;

  [[nodiscard]] const TensorView& tensor() const { return tensor_; }
  [[nodiscard]] Cache view() const { return with_tensor(tensor_, scale_); }

  // A copy on the arena's device, and the way back from it.
  [[nodiscard]] Cache upload(Arena& arena) const;
  void download(const Arena& arena, const Cache& copy) const;

 private:
  [[nodiscard]] Cache with_tensor(const TensorView& tensor, const TensorView& scale) const;

  DType dtype_;
  CacheLayout layout_;
  TensorView tensor_;
  TensorView scale_;
};

// The metadata of requests whose pages are handed out from the last one downwards.
struct Paging {
  Paging(Arena& host, std::span<const std::int32_t> keys, int page_size);

  int pages = 0;
  TensorView block_table;
  std::vector<std::int32_t> slots;  // Of every key, in order.
};

}  // namespace latentia::detail::checking
