// Packs the caller's queries, keys and values into the 32-bit cells that the matrix products work
// on. A cell holds either one float32 or two bfloat16s. The products read only packed cells.
#pragma once

#include "backends/cpu/index_scores.hpp"
#include "backends/cpu/simd.hpp"

namespace latentia::detail::cpu {

// A cell is one float32. This packing serves every dtype and cache format.
template <class Isa>
struct FloatCells {
  using Vectors = Simd<Isa>;
  using Floats = typename Isa::Floats;

  static constexpr int kValuesPerCell = 1;
  static constexpr auto kScoreKeys = score_keys<Isa>;

  static void pack_row(const HeadShape& shape, const Row& row, float* cells) {
    Vectors::widen(row.content, shape.dtype, shape.content_dim, cells);
    Vectors::widen(row.rope, shape.dtype, shape.rope_dim, cells + shape.content_dim);
  }

  static void pack_key(const HeadShape& shape, const Row& row, float scale, float* cells) {
    const CacheLayout& layout = shape.key_layout;
    const auto widen = [&](const Segment& segment, const std::byte* stored, float* to) {
      if (!segment.is_e4m3()) return Vectors::widen(stored, segment.type, segment.values, to);
      const int run = layout.blocks == 0 ? segment.values : layout.block_values;
      for (int first = 0; first < segment.values; first += run) {
        Vectors::widen_e4m3(stored + first, layout.scale_of(first, row.scales, scale),
                            std::min(run, segment.values - first), to + first);
      }
    };
    widen(layout.latent, row.content, cells);
    widen(layout.rope, row.rope, cells + shape.content_dim);
  }

  // Returns the packed values, and sets `stride` to the distance between their rows. In the
  // absorbed form, the packed keys serve as the values if those fill whole vectors.
  static const float* pack_values(const Tile& tile, const KeyBlock& block, std::ptrdiff_t& stride) {
    const HeadShape& shape = tile.shape;
    if (shape.value_is_content && shape.value_dim % Vectors::kLanes == 0) {
      stride = shape.key_stride();
      return tile.keys;
    }
    stride = shape.value_stride();
    for (int key = 0; key < block.count; ++key) {
      float* cells = tile.values + key * stride;
      Vectors::store(cells + round_up(shape.value_dim, Vectors::kLanes) - Vectors::kLanes,
                     Floats{});
      if (shape.value_is_content) {
        std::copy_n(tile.keys + key * shape.key_stride(), shape.value_dim, cells);
      } else {
        Vectors::widen(block.rows[key].value, shape.dtype, shape.value_dim, cells);
      }
    }
    return tile.values;
  }

  static void store_weights(float* scores, std::ptrdiff_t stride, Floats even, Floats odd) {
    Vectors::store(scores, even);
    Vectors::store(scores + stride, odd);
  }
};

// A cell is two bfloat16s that are neighbours along the axis that the product sums over. In Q K^T
// they are two columns of one query or key. In P V they belong to two consecutive keys.
template <class Isa>
struct PairCells {
  using Vectors = Simd<Isa>;
  using Floats = typename Isa::Floats;
  using Halves = typename Isa::Halves;
  using Words = typename Isa::Words;

  static constexpr int kValuesPerCell = 2;
  static constexpr std::nullptr_t kScoreKeys = nullptr;

  static void pack_row(const HeadShape& shape, const Row& row, float* cells) {
    Vectors::store(cells + round_up(shape.key_dim(), 2 * Vectors::kLanes) / 2 - Vectors::kLanes,
                   Floats{});
    auto* bytes = reinterpret_cast<std::byte*>(cells);
    const std::ptrdiff_t content_bytes = std::ptrdiff_t{2} * shape.content_dim;
    copy(row.content, content_bytes, bytes);
    copy(row.rope, std::ptrdiff_t{2} * shape.rope_dim, bytes + content_bytes);
  }

  static void pack_key(const HeadShape& shape, const Row& row, float /*scale*/, float* cells) {
    pack_row(shape, row, cells);
  }

  static const float* pack_values(const Tile& tile, const KeyBlock& block, std::ptrdiff_t& stride) {
    stride = tile.shape.value_stride();
    const std::ptrdiff_t count = tile.shape.value_dim;
    for (int key = 0; key < block.count; key += 2) {
      const std::byte* even = block.rows[key].value;
      const std::byte* odd = key + 1 < block.count ? block.rows[key + 1].value : nullptr;
      float* cells = tile.values + key / 2 * stride;
      for (std::ptrdiff_t i = 0; i < count; i += Vectors::kLanes) {
        const Words high = odd != nullptr ? load_words(odd + 2 * i, count - i) << 16 : Words{};
        Vectors::store(cells + i, load_words(even + 2 * i, count - i) | high);
      }
    }
    return tile.values;
  }

  // Rounds two keys' weights to bfloat16, and stores the pair over the even key's scores.
  static void store_weights(float* scores, std::ptrdiff_t /*stride*/, Floats even, Floats odd) {
    constexpr std::uint32_t kHalfUnit = 0x8000;
    Vectors::store(scores, (Vectors::bits(even) + kHalfUnit) >> 16 |
                               ((Vectors::bits(odd) + kHalfUnit) & 0xffff0000U));
  }

 private:
  static Words load_words(const std::byte* from, std::ptrdiff_t available) {
    return Isa::extend(available >= Vectors::kLanes
                           ? Vectors::template load<Halves>(from)
                           : Vectors::template load_some<Halves>(from, 2 * available));
  }

  static void copy(const std::byte* from, std::ptrdiff_t bytes, std::byte* to) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
};

}  // namespace latentia::detail::cpu
