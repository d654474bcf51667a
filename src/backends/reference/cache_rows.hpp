// A cache's rows in each format.
//
//   native     the latent, then the rotary part, in the model's dtype
//   fp8        both as e4m3, over one scale for the whole cache
//   fp8_block  the latent as e4m3, a float32 scale for each 128 of its values, then the rotary part
//              as bfloat16
#pragma once

#include <cstdint>

#include "latentia/config.hpp"

namespace latentia::detail::reference {

struct CacheRows {
  CacheFormat format;
  std::int64_t latent_dim;
  const float* scale;  // For CacheFormat::fp8 alone.

  void store(const TensorView& latent, const TensorView& rope, const TensorView& row) const;
  // The real value that `row` holds for element `index` of the latent followed by the rotary part.
  [[nodiscard]] double value(const TensorView& row, std::int64_t index) const;
};

}  // namespace latentia::detail::reference
