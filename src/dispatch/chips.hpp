// GPUs by name, for planning on a machine that does not have one.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "backends/interface/entry.hpp"

namespace latentia::detail {

struct Chip {
  std::string_view name;
  DeviceInfo info;
  std::int64_t memory_bytes = 0;  // What CUDA offers a process, rounded down to whole GiB.
};

const std::vector<Chip>& known_chips();
const Chip& find_chip(std::string_view name);  // Throws for an unknown name.

}  // namespace latentia::detail
