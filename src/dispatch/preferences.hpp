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
  // Each kernel's times over the same series of lengths, which the host does not know in a step.
  std::map<std::string, std::vector<double>, std::less<>> microseconds;

  // The most that `kernel` takes over `other` at any length; nothing unless both were measured.
  [[nodiscard]] std::optional<double> slowdown(std::string_view kernel,
                                               std::string_view other) const;
};

// The measurements at this config's head sizes, cache format and page size. With batch_invariant
// there are none, so that no table changes the bits.
std::vector<Measurement> measurements_for(const std::vector<Measurement>& all, Operation operation,
                                          const Config& config);

// The measurement with the fewest rows that hold `rows`, and then the nearest number of requests.
// Null if there is none.
const Measurement* nearest(const std::vector<Measurement>& measurements, std::int64_t rows,
                           int requests);

// Past this many rows the rule's choice no longer changes.
constexpr int kMostRowsToFit = 512;

// The rule among one back end's kernels; lower is better. The smallest tile that holds the rows
// wins. If none does, the tile of 128 rows or more that pads least, and past kMostRowsToFit the
// smallest of those; else the largest there is. Kernels that are not sized by rows rank the same.
using TileRank = std::array<int, 3>;
TileRank tile_rank(int tile_rows, std::int64_t rows);

}  // namespace latentia::detail
