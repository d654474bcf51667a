// The arithmetic of the CPU back end, as one table of functions for each instruction set.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "formats/layout.hpp"

namespace latentia::detail::cpu {

constexpr int kMaxLanes = 16;
constexpr int kMaxBlockKeys = 128;
constexpr int kMaxTileRows = 128;

constexpr int ceil_div(int value, int step) { return value / step + (value % step != 0 ? 1 : 0); }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

// Pads a row to an odd number of cache lines, so that the elements of a column fall into different
// sets of the CPU's cache.
constexpr std::ptrdiff_t padded_stride(int cells) {
  return std::ptrdiff_t{ceil_div(cells, kMaxLanes) | 1} * kMaxLanes;
}

// Queries and keys come in two parts: the latent (or per-head) part, then the rotary part.
struct HeadShape {
  DType dtype = DType::float32;
  int content_dim = 0;
  int rope_dim = 0;
  int value_dim = 0;
  bool value_is_content = false;  // The absorbed form.
  float scale = 0;                // The softmax scale times log2(e).
  CacheLayout key_layout;
  bool in_pairs = false;  // Whether a cell holds two values.

  [[nodiscard]] constexpr int key_dim() const { return content_dim + rope_dim; }
  [[nodiscard]] constexpr std::ptrdiff_t key_stride() const { return padded_stride(key_dim()); }
  [[nodiscard]] constexpr std::ptrdiff_t value_stride() const { return padded_stride(value_dim); }
};

// Where one query or key lies in the caller's tensors.
struct Row {
  const std::byte* content;
  const std::byte* rope;
  const std::byte* value;   // Keys only.
  const std::byte* scales;  // Cached keys only.
};

struct KeyBlock {
  int first = 0;    // The position of rows[0] in its request.
  int end = 0;      // The position of the next block.
  int count = 0;    // Less than end - first where a list of slots has gaps.
  float scale = 1;  // For Scaling::per_cache.
  std::array<Row, kMaxBlockKeys> rows;
};

// The running softmax of some query rows. Each array has room for a multiple of kMaxLanes rows.
struct Partial {
  float* maximum;  // Of the unscaled scores.
  float* sum;
  float* out;  // [row][value_stride], not yet divided by the sum.
};

// One thread's query rows and its working memory. A cell is 32 bits: a float or two bfloat16s.
struct Tile {
  HeadShape shape;
  int rows = 0;
  // How many keys each row sees. The counts never fall, except to zero after the last row.
  std::array<std::int32_t, kMaxTileRows> visible{};
  // Bit j is set if a tree hides key first_tree_key + j from the row.
  std::array<std::uint64_t, kMaxTileRows> hidden{};
  std::optional<int> first_tree_key;
  Partial partial{};
  float* queries = nullptr;  // [vector of rows][cell][lane]
  float* keys = nullptr;     // [key][cell]
  float* values = nullptr;   // [key or pair of keys][value]
  float* scores = nullptr;   // [key][row]
  float* weights = nullptr;  // [row][pair of keys], for products that need this order

  [[nodiscard]] constexpr std::ptrdiff_t score_stride() const { return padded_stride(rows); }
};

// One token's query and a block of keys of an indexer. Heads are padded with zeros to kMaxLanes.
struct IndexTile {
  int real_heads = 0;
  int heads = 0;  // With the padding.
  int dim = 0;
  float* queries = nullptr;   // [value][head]
  float* weights = nullptr;   // [head]
  float* keys = nullptr;      // [key][key_stride]
  float* products = nullptr;  // [key][head]

  [[nodiscard]] constexpr std::ptrdiff_t key_stride() const { return padded_stride(dim); }
};

struct InstructionSet {
  int block_keys;
  void (*load_queries)(Tile& tile, const Row* queries);
  // Adds `block` to the tile's partial result, and starts fetching `next` from memory.
  void (*attend)(Tile& tile, const KeyBlock& block, const KeyBlock& next);
  void (*widen)(const std::byte* from, DType dtype, int count, float* to);
  void (*widen_e4m3)(const std::byte* from, float scale, int count, float* to);
  // to[i] = the sum of weights[part] * from[part * stride + i], rounded to `dtype`. Parts of zero
  // weight are not read. The others are read in whole vectors.
  void (*combine)(const float* from, std::ptrdiff_t stride, const float* weights, int parts,
                  int count, DType dtype, std::byte* to);
  // The indexer's scores of the tile's first `count` keys. Null in the sets that multiply bfloat16.
  void (*score_keys)(const IndexTile& tile, int count, float* scores);
};

extern const InstructionSet kGeneric;
#ifdef __x86_64__
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
// These two attend bfloat16 only.
extern const InstructionSet kAvx512Bf16;
extern const InstructionSet kAmx;
#endif

}  // namespace latentia::detail::cpu
