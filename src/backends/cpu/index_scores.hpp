// The indexer's scores of one block of keys. Heads lie in vector lanes.
#pragma once

#include "backends/cpu/multiply.hpp"

namespace latentia::detail::cpu {

// Every key's sums run in the same order, so equal keys tie wherever they lie.
template <class Isa>
void score_keys(const IndexTile& tile, int count, float* scores) {
  using Vectors = Simd<Isa>;
  using Floats = typename Isa::Floats;
  static constexpr HeadShape kNoShape{};
  static constexpr KeyBlock kNoKeys{};

  Prefetcher<Isa> idle(kNoShape, kNoKeys);
  RegisterMultiplier<Isa>::multiply({.a = tile.keys,
                                     .a_row = tile.key_stride(),
                                     .a_step = 1,
                                     .b = tile.queries,
                                     .b_vector = Vectors::kLanes,
                                     .b_step = tile.heads,
                                     .c = tile.products,
                                     .c_row = tile.heads,
                                     .rows = count,
                                     .vectors = tile.heads / Vectors::kLanes,
                                     .depth = tile.dim,
                                     .accumulate = false},
                                    nullptr, idle);
  for (std::ptrdiff_t key = 0; key < count; ++key) {
    // A padded head times an infinite key would be NaN.
    std::fill_n(tile.products + key * tile.heads + tile.real_heads, tile.heads - tile.real_heads,
                0.0F);
    Floats sums{};
    for (int head = 0; head < tile.heads; head += Vectors::kLanes) {
      const Floats products = Vectors::load(tile.products + key * tile.heads + head);
      sums += Vectors::load(tile.weights + head) * (products < 0 ? Floats{} : products);
    }
    float score = 0;
    for (int lane = 0; lane < Vectors::kLanes; ++lane) score += sums[lane];
    scores[key] = score;
  }
}

}  // namespace latentia::detail::cpu
