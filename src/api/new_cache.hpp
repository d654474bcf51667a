#pragma once

#include <utility>

#include "api/arguments.hpp"
#include "backends/interface/current_device.hpp"

namespace latentia::detail {

inline Tensor zeroed_cache(const DeviceOps& ops, Device device, const CacheLayout& layout,
                           std::int64_t pages, int page_size) {
  require_pages(pages, page_size);
  const CurrentDevice current(ops, device);
  const auto bytes = static_cast<std::size_t>(pages * page_size * layout.token_bytes());
  std::shared_ptr<void> memory = allocate(ops, bytes);
  ops.zero(memory.get(), bytes);
  const TensorView view = dense_view(memory.get(), layout.tensor_dtype(), device,
                                     {pages, page_size, layout.tensor_width()});
  return {view, std::move(memory)};
}

}  // namespace latentia::detail
