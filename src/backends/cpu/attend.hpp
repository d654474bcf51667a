// Attention of one tile of query rows to one block of keys, for decode and prefill alike.
//
// While scoring, each SIMD lane holds a different query row, so the softmax needs no horizontal
// reduction. While accumulating the output, each lane holds a different column of the values, so
// the output already has the caller's layout.
#pragma once

#include "backends/cpu/multiply.hpp"
#include "backends/cpu/packing.hpp"

namespace latentia::detail::cpu {

template <class Isa, class Cells = FloatCells<Isa>, class Multiplier = RegisterMultiplier<Isa>>
class TileKernel {
 public:
  static void load_queries(Tile& tile, const Row* queries) {
    const int cells = depth(tile.shape.key_dim());
    const std::ptrdiff_t panel = query_panel(tile);
    const int last_panel = (tile.rows - 1) / kLanes;
    std::memset(tile.queries + last_panel * panel, 0, sizeof(float) * panel);
    for (int row = 0; row < tile.rows; ++row) {
      Cells::pack_row(tile.shape, queries[row], tile.keys);
      float* lane = tile.queries + row / kLanes * panel + row % kLanes;
      for (std::ptrdiff_t cell = 0; cell < cells; ++cell) lane[cell * kLanes] = tile.keys[cell];
    }
  }

  static void attend(Tile& tile, const KeyBlock& block, const KeyBlock& next) {
    const HeadShape& shape = tile.shape;
    // Skip the leading vectors of rows from which the causal mask hides the whole block.
    int first_row = 0;
    while (first_row + kLanes < tile.rows && tile.visible[first_row + kLanes - 1] <= block.first) {
      first_row += kLanes;
    }

    for (int key = 0; key < block.count; ++key) {
      Cells::pack_key(shape, block.rows[key], block.scale, tile.keys + key * shape.key_stride());
    }
    std::ptrdiff_t value_stride = 0;
    const float* values = Cells::pack_values(tile, block, value_stride);

    const Product scores{.a = tile.keys,
                         .a_row = shape.key_stride(),
                         .a_step = 1,
                         .b = tile.queries + first_row / kLanes * query_panel(tile),
                         .b_vector = query_panel(tile),
                         .b_step = kLanes,
                         .c = tile.scores + first_row,
                         .c_row = tile.score_stride(),
                         .rows = block.count,
                         .vectors = ceil_div(tile.rows - first_row, kLanes),
                         .depth = depth(tile.shape.key_dim()),
                         .accumulate = false};
    const Product outputs{.a = tile.scores + first_row,
                          .a_row = 1,
                          .a_step = Cells::kValuesPerCell * tile.score_stride(),
                          .b = values,
                          .b_vector = kLanes,
                          .b_step = value_stride,
                          .c = tile.partial.out + first_row * shape.value_stride(),
                          .c_row = shape.value_stride(),
                          .rows = tile.rows - first_row,
                          .vectors = ceil_div(shape.value_dim, kLanes),
                          .depth = depth(block.count),
                          .accumulate = true};

    Prefetcher<Isa> prefetcher(shape, next);
    prefetcher.spread_over(Multiplier::tiles(scores) + Multiplier::tiles(outputs));
    Multiplier::multiply(scores, tile.weights, prefetcher);
    if (tile.first_tree_key) hide_other_branches(tile, block, first_row);
    for (int row = first_row; row < tile.rows; row += kLanes) softmax(tile, block, row);
    for (int step = ceil_div(block.count, Cells::kValuesPerCell); step < outputs.depth; ++step) {
      std::fill_n(tile.scores + step * outputs.a_step, round_up(tile.rows, kLanes), 0.0F);
      std::fill_n(tile.values + step * value_stride, outputs.vectors * kLanes, 0.0F);
    }
    Multiplier::multiply(outputs, tile.weights, prefetcher);
  }

  static constexpr InstructionSet kTable{
      Isa::kBlockKeys,       load_queries,       attend,           Simd<Isa>::widen,
      Simd<Isa>::widen_e4m3, Simd<Isa>::combine, Cells::kScoreKeys};

 private:
  using Vectors = Simd<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  static constexpr int kLanes = Vectors::kLanes;
  static constexpr float kHidden = -std::numeric_limits<float>::infinity();
  static_assert(Isa::kBlockKeys % 2 == 0 && Isa::kBlockKeys <= kMaxBlockKeys);

  // The length, in cells, of a dot product over `values` elements, rounded up to the multiplier's
  // step. The padding holds zeros in both operands.
  static int depth(int values) {
    return round_up(ceil_div(values, Cells::kValuesPerCell), Multiplier::kDepthStep);
  }

  static std::ptrdiff_t query_panel(const Tile& tile) { return tile.shape.key_stride() * kLanes; }

  static Floats larger(Floats a, Floats b) { return a > b ? a : b; }

  static void hide_other_branches(Tile& tile, const KeyBlock& block, int first_row) {
    for (int key = std::max(block.first, *tile.first_tree_key); key < block.end; ++key) {
      float* scores = tile.scores + (key - block.first) * tile.score_stride();
      for (int row = first_row; row < tile.rows; ++row) {
        if ((tile.hidden[row] >> (key - *tile.first_tree_key) & 1) != 0) scores[row] = kHidden;
      }
    }
  }

  // Turns the scores of one vector of rows into weights, in place.
  static void softmax(Tile& tile, const KeyBlock& block, int row) {
    const std::ptrdiff_t stride = tile.score_stride();
    float* const scores = tile.scores + row;
    const int count = block.count;
    const float scale = tile.shape.scale;

    const Ints visible = Vectors::template load<Ints>(&tile.visible[row]) - block.first;
    for (int key = std::max(tile.visible[row] - block.first, 0); key < count; ++key) {
      float* score = scores + key * stride;
      Vectors::store(score, visible > key ? Vectors::load(score) : Vectors::splat(kHidden));
    }
    if (count % 2 != 0) Vectors::store(scores + count * stride, Vectors::splat(kHidden));

    const Floats old_maximum = Vectors::load(tile.partial.maximum + row);
    Floats maximum = old_maximum;
    for (int key = 0; key < count; key += 2) {
      const float* score = scores + key * stride;
      maximum = larger(maximum, larger(Vectors::load(score), Vectors::load(score + stride)));
    }
    const Floats base = maximum == kHidden ? Floats{} : maximum;

    Floats sum{};
    for (int key = 0; key < count; key += 2) {
      float* score = scores + key * stride;
      const Floats even = Vectors::exp2((Vectors::load(score) - base) * scale);
      const Floats odd = Vectors::exp2((Vectors::load(score + stride) - base) * scale);
      sum += even + odd;
      Cells::store_weights(score, stride, even, odd);
    }

    const Floats decay = Vectors::exp2((old_maximum - base) * scale);
    Vectors::store(tile.partial.maximum + row, maximum);
    Vectors::store(tile.partial.sum + row, Vectors::load(tile.partial.sum + row) * decay + sum);
    for (int lane = 0; lane < std::min(kLanes, tile.rows - row); ++lane) {
      if (decay[lane] != 1) rescale(tile, row + lane, decay[lane]);
    }
  }

  static void rescale(Tile& tile, int row, float factor) {
    float* out = tile.partial.out + row * tile.shape.value_stride();
    for (int i = 0, count = tile.shape.value_dim; i < count; i += kLanes) {
      Vectors::store(out + i, Vectors::load(out + i) * factor);
    }
  }
};

}  // namespace latentia::detail::cpu
