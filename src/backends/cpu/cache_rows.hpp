// Converts a token's latent and rotary part between the model's dtype and a cache of any format.
#pragma once

#include <cstddef>

#include "backends/cpu/converter.hpp"
#include "backends/interface/cache.hpp"

namespace latentia::detail::cpu {

class CacheRows {
 public:
  CacheRows(const Cache& cache, DType dtype)
      : layout_(cache.layout), scale_(cache.whole_scale()), dtype_(dtype) {}

  void store(const std::byte* latent, const std::byte* rope, StoredToken token) const;
  void load(StoredToken token, std::byte* latent, std::byte* rope) const;

 private:
  void store(const Segment& segment, const std::byte* values, StoredToken token) const;
  void load(const Segment& segment, StoredToken token, std::byte* values) const;
  void store_block_scales(const std::byte* latent, StoredToken token) const;
  // How many values from `first` on fit a chunk and share a scale.
  [[nodiscard]] int run_at(const Segment& segment, int first) const;

  CacheLayout layout_;
  float scale_;
  DType dtype_;
  Converter model_{dtype_};
};

}  // namespace latentia::detail::cpu
