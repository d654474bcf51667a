// The matrix product that computes both Q K^T and P V, tiled for registers and the L1 cache.
#pragma once

#include "backends/cpu/simd.hpp"

namespace latentia::detail::cpu {

// C[row][vector] is the sum of A[row][step] * B[step][vector] over `depth` steps. With
// `accumulate`, it is added to C's old value. Each cell of A is broadcast to all lanes and
// multiplied by a vector of B, so no horizontal reduction is needed. Strides are in 32-bit cells.
struct Product {
  const float* a;
  std::ptrdiff_t a_row, a_step;
  const float* b;
  std::ptrdiff_t b_vector, b_step;
  float* c;
  std::ptrdiff_t c_row;
  int rows, vectors, depth;
  bool accumulate;
};

// Prefetches the next block's keys a few at a time, so that the loads overlap with the products.
template <class Isa>
class Prefetcher {
 public:
  Prefetcher(const HeadShape& shape, const KeyBlock& block) : shape_(shape), block_(block) {}

  void spread_over(int steps) { keys_per_step_ = ceil_div(block_.count, std::max(steps, 1)); }

  void step() {
    for (const int end = std::min(next_ + keys_per_step_, block_.count); next_ < end; ++next_) {
      const Row& key = block_.rows[next_];
      fetch(key.content, content_bytes_);
      fetch(key.rope, rope_bytes_);
      if (!shape_.value_is_content)
        fetch(key.value, shape_.value_dim * element_bytes(shape_.dtype));
    }
  }

 private:
  static void fetch(const std::byte* row, std::int64_t bytes) {
    for (std::int64_t offset = 0; offset < bytes; offset += 64) {
      __builtin_prefetch(row + offset, 0, 2);
    }
  }

  const HeadShape& shape_;
  const KeyBlock& block_;
  std::int64_t content_bytes_ = shape_.key_layout.rope.offset;
  std::int64_t rope_bytes_ = shape_.key_layout.rope.bytes();
  int next_ = 0;
  int keys_per_step_ = 0;
};

template <class Isa>
class RegisterMultiplier {
 public:
  static constexpr int kDepthStep = 1;

  static void multiply(const Product& product, float* /*spare*/, Prefetcher<Isa>& prefetcher) {
    const int steps = ceil_div(product.depth, ceil_div(product.depth, kMaxSteps));
    for (int step = 0; step < product.depth; step += steps) {
      Product slice = product;
      slice.a += step * product.a_step;
      slice.b += step * product.b_step;
      slice.depth = std::min(steps, product.depth - step);
      slice.accumulate = product.accumulate || step > 0;
      strips<Isa::kTileVectors>(slice, 0, prefetcher);
    }
  }

  // Roughly how many times `multiply` calls the prefetcher's step().
  static int tiles(const Product& product) {
    const int vectors = std::min(product.vectors, Isa::kTileVectors);
    return ceil_div(product.depth, kMaxSteps) * ceil_div(product.vectors, vectors) *
           ceil_div(product.rows, tile_rows(vectors));
  }

 private:
  using Vectors = Simd<Isa>;
  using Floats = typename Isa::Floats;

  static constexpr int kMaxSteps = 192;  // At this depth, a strip of B stays in the L1 cache.

  // More than 8 rows would run out of address registers.
  static constexpr int tile_rows(int vectors) { return std::min(Isa::kAccumulators / vectors, 8); }

  template <int kVectors>
  static void strips(const Product& product, int vector, Prefetcher<Isa>& prefetcher) {
    for (; vector + kVectors <= product.vectors; vector += kVectors) {
      strip<tile_rows(kVectors), kVectors>(product, 0, vector, prefetcher);
    }
    if constexpr (kVectors > 1) strips<kVectors / 2>(product, vector, prefetcher);
  }

  template <int kRows, int kVectors>
  static void strip(const Product& product, int row, int vector, Prefetcher<Isa>& prefetcher) {
    for (; row + kRows <= product.rows; row += kRows) {
      prefetcher.step();
      tile<kRows, kVectors>(product, row, vector);
    }
    if constexpr (kRows > 1) {
      strip<(kRows > 4 ? 4 : kRows / 2), kVectors>(product, row, vector, prefetcher);
    }
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void tile(const Product& product, int first_row, int first_vector) {
    const Product p = product;  // Stores to C cannot alias a copy, so it can stay in registers.
    const float* a = p.a + first_row * p.a_row;
    const float* b = p.b + first_vector * p.b_vector;
    float* c = p.c + first_row * p.c_row + first_vector * Vectors::kLanes;

    Floats sums[kRows * kVectors];  // NOLINT(modernize-avoid-c-arrays): these are registers
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      const float* from = c + i / kVectors * p.c_row + i % kVectors * Vectors::kLanes;
      sums[i] = p.accumulate ? Vectors::load(from) : Floats{};
    }
#pragma GCC unroll 2
    for (int step = 0; step < p.depth; ++step, a += p.a_step, b += p.b_step) {
#pragma GCC unroll 32
      for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i] = Isa::multiply_add(Vectors::splat(a[i / kVectors * p.a_row]),
                                    Vectors::load(b + i % kVectors * p.b_vector), sums[i]);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vectors::store(c + i / kVectors * p.c_row + i % kVectors * Vectors::kLanes, sums[i]);
    }
  }
};

}  // namespace latentia::detail::cpu
