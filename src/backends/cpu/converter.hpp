#pragma once

#include <algorithm>
#include <array>

#include "backends/cpu/processor.hpp"

namespace latentia::detail::cpu {

// Rows of any length pass through float32 this many values at a time.
constexpr int kChunk = 256;
using Chunk = std::array<float, kChunk>;

// Converts a chunk of a row between its dtype and float32.
class Converter {
 public:
  explicit Converter(DType dtype)
      : dtype_(dtype),
        instructions_(*std::ranges::find_if(variants(), &Variant::is_available)->instructions) {}

  void load(const std::byte* row, int first, int count, float* to) const {
    instructions_.widen(row + first * element_bytes(dtype_), dtype_, count, to);
  }

  void load_e4m3(const std::byte* codes, float scale, int count, float* to) const {
    instructions_.widen_e4m3(codes, scale, count, to);
  }

  // Stores the weighted sum of chunks that follow each other in `from`.
  template <std::size_t kParts>
  void store(const float* from, const std::array<float, kParts>& weights, std::byte* row, int first,
             int count) const {
    instructions_.combine(from, kChunk, weights.data(), kParts, count, dtype_,
                          row + first * element_bytes(dtype_));
  }

  void store(const Chunk& from, std::byte* row, int first, int count) const {
    store(from.data(), std::array{1.0F}, row, first, count);
  }

 private:
  DType dtype_;
  const InstructionSet& instructions_;
};

}  // namespace latentia::detail::cpu
