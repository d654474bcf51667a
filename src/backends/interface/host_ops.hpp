// The part of DeviceOps that the back ends on the CPU share.
#pragma once

#include <algorithm>
#include <cstring>
#include <new>
#include <thread>

#include "backends/interface/device_ops.hpp"

namespace latentia::detail {

// Byte for byte.
inline void copy_token(const Cache& cache, StoredToken from, StoredToken to) {
  std::memmove(to.row, from.row, cache.layout.row_bytes);
  std::memmove(to.scales, from.scales, cache.layout.scale_plane_bytes);
}

class HostOps : public DeviceOps {
 public:
  [[nodiscard]] DeviceInfo info(int /*index*/) const override {
    const auto processors = static_cast<int>(std::thread::hardware_concurrency());
    return {.name = "CPU", .multiprocessors = std::max(processors, 1)};
  }
  [[nodiscard]] int select(int index) const override { return index; }
  void load() const override {}

  [[nodiscard]] std::byte* allocate(std::size_t bytes) const override {
    return static_cast<std::byte*>(::operator new(bytes, kAlignment));
  }
  void release(std::byte* memory) const noexcept override { ::operator delete(memory, kAlignment); }
  void zero(void* memory, std::size_t bytes) const override { std::memset(memory, 0, bytes); }
  void upload(void* memory, const void* host, std::size_t bytes) const override {
    std::memcpy(memory, host, bytes);
  }
  void download(void* host, const void* memory, std::size_t bytes) const override {
    std::memcpy(host, memory, bytes);
  }

  void locate(const LocateArgs& args, FaultWord* fault, Stream /*stream*/) const override {
    FaultWord found = 0;
    for (int request = 0; request < args.step.requests; ++request) {
      found = std::max(found, args.range_fault(request));
    }
    const bool is_sound = found == 0;
    for (int token = 0; token < args.step.tokens; ++token) {
      found = std::max(found, args.locate(token, is_sound));
    }
    *fault = std::max(*fault, found);
  }

 private:
  static constexpr std::align_val_t kAlignment{256};
};

}  // namespace latentia::detail
