// How fast kernels are, kept apart from what they can run: measurements, and a rule for the rest.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "latentia/dispatch.hpp"

namespace latentia::detail {

// The times of the kernels on one shape.
struct Measurement {
  Operation operation = Operation::decode;
  int key_dim = 0;    // latent_dim + rope_dim for decode; nope_dim + rope_dim for prefill.
  int value_dim = 0;  // latent_dim for decode.
  // Decode only.
  CacheFormat cache_format = CacheFormat::native;
  int page_size = 0;
  int rows = 0;  // heads * max_q_len
  int requests = 0;
  bool fp8_products = false;
  // Each kernel's times over the same series of lengths, which the host does not know in a step.
  std::map<std::string, std::vector<double>, std::less<>> microseconds;

  // The largest ratio of `kernel`'s time to `other`'s at any length, if both were measured.
  [[nodiscard]] std::optional<double> slowdown(std::string_view kernel,
                                               std::string_view other) const;
};

// The measurements at this config's head sizes, cache format, page size and fp8_products. With
// batch_invariant there are none, so that no table changes the bits.
std::vector<Measurement> measurements_for(const std::vector<Measurement>& all, Operation operation,
                                          const Config& config);

// The measurement with the fewest rows that hold `rows`, and then the nearest number of requests.
// Null if there is none.
const Measurement* nearest(const std::vector<Measurement>& measurements, std::int64_t rows,
                           int requests);

// Past this many rows the rule's choice no longer changes.
constexpr int kMostRowsToFit = 512;

// Ranks one back end's kernels by their tile size, and lower is better. The smallest tile that
// holds all the rows wins. If none does, the choice is among tiles of 128 rows or more: the one
// that pads least or, past kMostRowsToFit, the smallest. Without such a tile, the largest wins.
// Kernels that have no tile size all rank the same.
using TileRank = std::array<int, 3>;
TileRank tile_rank(int tile_rows, std::int64_t rows);

}  // namespace latentia::detail
