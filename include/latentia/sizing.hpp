#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "latentia/config.hpp"
#include "latentia/model.hpp"

namespace latentia {

struct SizingOptions {
  std::int64_t workspace_bytes = 0;   ///< The library's, at the step's token limit.
  std::int64_t activation_bytes = 0;  ///< What the rest of the largest step needs.
  int layers = 0;                     ///< Cache this many MLA layers, not the model's.
  bool draft = false;                 ///< Cache the draft layers too.
  int pipeline_parallel = 1;          ///< Layers are dealt out evenly; the fullest stage counts.
  int context_parallel = 1;           ///< A request's tokens are interleaved over this many ranks.
  int average_length = 0;             ///< Tokens in a request; 0 stands for `max_context`.
  /// Each pool's share of the bytes. If empty, all pools hold the same number of tokens.
  std::vector<double> pool_ratios;
};

struct PoolSize {
  std::string name;  ///< "latent" or "indexer". A model with a window has others.
  int layers = 0;
  std::int64_t row_bytes = 0;  ///< One token in one layer.
  std::int64_t pages = 0;
  std::int64_t bytes = 0;
  int page_rows = 0;  ///< The page size, or less if a row stands for several tokens.
};

/// One rank's memory. The workspace, the activations, the pools and the unused bytes add up to the
/// budget.
struct CacheSize {
  std::int64_t budget_bytes = 0;
  std::int64_t workspace_bytes = 0;
  std::int64_t activation_bytes = 0;
  std::vector<PoolSize> pools;
  std::int64_t unused_bytes = 0;

  std::int64_t bytes_per_token = 0;  ///< Over all pools and layers.
  std::int64_t pages = 0;            ///< Those that every pool has.
  std::int64_t tokens = 0;           ///< Over all context-parallel ranks.
  std::int64_t request_length = 0;
  std::int64_t requests = 0;  ///< Of that length at once, sharing nothing.
  /// With a window, the pages of its rows and of the compressors' states. `pages` and
  /// `bytes_per_token` are then those of the compressed rows and keys.
  std::int64_t window_pages = 0;
};

/// Divides a budget. Throws Error, with the least budget that would do, if it holds no page, or no
/// request of a given `average_length`.
CacheSize size_cache(const Model& model, const Config& config, std::int64_t budget_bytes,
                     const SizingOptions& options = {});

}  // namespace latentia
