#pragma once

#include <cstdint>

#include "latentia/tensor.hpp"

namespace latentia::detail {

// Reads 16-byte aligned memory on the current GPU and does nothing else: the benchmarks' yardstick.
void read_on_gpu(const void* memory, std::int64_t bytes, Stream stream);

}  // namespace latentia::detail
