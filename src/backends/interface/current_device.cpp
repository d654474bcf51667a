#include "backends/interface/current_device.hpp"

#include <algorithm>

#include "latentia/error.hpp"

namespace latentia::detail {

CurrentDevice::~CurrentDevice() {
  try {
    if (previous_ != index_) static_cast<void>(ops_.select(previous_));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the caller's next call reports it.
  }
}

std::shared_ptr<void> allocate(const DeviceOps& ops, std::size_t bytes) {
  return {ops.allocate(std::max<std::size_t>(bytes, 1)),
          [&ops](std::byte* memory) { ops.release(memory); }};
}

}  // namespace latentia::detail
