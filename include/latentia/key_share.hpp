#pragma once

namespace latentia {

/// The keys that one rank caches under context parallelism: key i of a request lives on rank
/// i / interleave % ranks. By default one rank holds them all.
struct KeyShare {
  int rank = 0;
  int ranks = 1;
  int interleave = 1;

  [[nodiscard]] constexpr bool holds(int key) const { return key / interleave % ranks == rank; }

  /// How many of a request's first `keys` this rank holds.
  [[nodiscard]] constexpr int keys_held(int keys) const {
    const int runs = keys / interleave;
    const int whole_runs = runs / ranks + (runs % ranks > rank ? 1 : 0);
    return whole_runs * interleave + (holds(keys) ? keys % interleave : 0);
  }
};

}  // namespace latentia
