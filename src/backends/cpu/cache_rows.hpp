// Between a token's two parts, in the model's dtype, and its row in a cache of any format.
#pragma once

#include <cstddef>

#include "backends/cpu/converter.hpp"

namespace latentia::detail::cpu {

class CacheRows {
 public:
  // `latent` and `rope` give the dtype and the sizes. `scale` is for CacheFormat::fp8 alone.
  CacheRows(CacheFormat format, const float* scale, const TensorView& latent,
            const TensorView& rope);

  void store(const std::byte* latent, const std::byte* rope, std::byte* row) const;
  void load(const std::byte* row, std::byte* latent, std::byte* rope) const;

 private:
  // With `scales`, each block of values has a scale of its own there.
  void quantise(const std::byte* values, int size, std::byte* codes, std::byte* scales) const;
  void dequantise(const std::byte* codes, const std::byte* scales, int size,
                  std::byte* values) const;

  CacheFormat format_;
  float scale_;
  DType dtype_;
  int latent_dim_;
  int rope_dim_;
  std::ptrdiff_t rope_offset_ = rope_offset(format_, dtype_, latent_dim_);
  Converter model_{dtype_};
  Converter bfloat16_{DType::bfloat16};
};

}  // namespace latentia::detail::cpu
