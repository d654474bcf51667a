// The current device, and memory on it.
#pragma once

#include <cstddef>
#include <memory>

#include "backends/interface/device_ops.hpp"

namespace latentia::detail {

// Makes a device current for a call, and then gives the caller back its own.
class CurrentDevice {
 public:
  CurrentDevice(const DeviceOps& ops, Device device)
      : ops_(ops), index_(device.index), previous_(ops.select(device.index)) {}
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  const DeviceOps& ops_;
  int index_;
  int previous_;
};

// Memory on the current device.
std::shared_ptr<void> allocate(const DeviceOps& ops, std::size_t bytes);

}  // namespace latentia::detail
