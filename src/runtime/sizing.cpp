#include "latentia/sizing.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/message.hpp"
#include "runtime/window_sizing.hpp"

namespace latentia {
namespace {

using detail::fail;
using detail::require_range;

// Bytes above this would not be exact in a double. No device comes near it.
constexpr std::int64_t kLargestBytes = std::int64_t{1} << 50;
constexpr int kLargestCount = 1 << 16;

std::int64_t divide_up(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Beside a quantised cache the indexer's keys are e4m3 too, with a float32 scale for each 128.
std::int64_t indexer_row_bytes(const Model& model, const Config& config) {
  const std::int64_t key_bytes = config.cache_format == CacheFormat::native
                                     ? model.indexer_dim * element_bytes(config.dtype)
                                     : model.indexer_dim + 4 * divide_up(model.indexer_dim, 128);
  require_range("indexer_pool", model.indexer_pool, 1, kLargestCount);
  return divide_up(key_bytes, model.indexer_pool);
}

// The pools of the pipeline stage that caches the most, as yet without pages.
std::vector<PoolSize> fullest_stage(const Model& model, const Config& config,
                                    const SizingOptions& options) {
  const LayerKind usual = model.indexer_dim > 0 ? LayerKind::mla_with_indexer : LayerKind::mla;
  const auto kinds = options.layers > 0 ? std::vector(options.layers, usual) : model.layer_kinds;
  const std::int64_t total = std::ssize(kinds);
  const int stages = options.pipeline_parallel;
  require_range("pipeline_parallel", stages, 1, total);

  PoolSize latent{.name = "latent", .row_bytes = cache_row_bytes(config)};
  PoolSize indexer{.name = "indexer", .row_bytes = indexer_row_bytes(model, config)};
  for (int stage = 0; stage < stages; ++stage) {
    std::vector own(kinds.begin() + divide_up(stage * total, stages),
                    kinds.begin() + divide_up((stage + 1) * total, stages));
    if (options.draft && stage == stages - 1) own.insert(own.end(), model.draft_layers, usual);
    auto cached = std::ssize(own) - std::ranges::count(own, LayerKind::other);
    for (auto layer = divide_up(stage * total, stages);
         options.layers == 0 && layer < divide_up((stage + 1) * total, stages); ++layer) {
      cached -= model.shares_cache(static_cast<int>(layer)) ? 1 : 0;
    }
    const auto indexed = std::ranges::count(own, LayerKind::mla_with_indexer);
    if (cached * latent.row_bytes + indexed * indexer.row_bytes >
        latent.layers * latent.row_bytes + indexer.layers * indexer.row_bytes) {
      latent.layers = static_cast<int>(cached);
      indexer.layers = static_cast<int>(indexed);
    }
  }
  if (latent.layers == 0) throw Error("the model has no MLA layer");
  if (indexer.layers == 0) return {latent};
  return {latent, indexer};
}

void require_ratios(const std::vector<double>& ratios, const std::vector<PoolSize>& pools) {
  if (ratios.empty()) return;
  if (ratios.size() != pools.size()) {
    fail("pool_ratios has ", ratios.size(), " values, but the model has ",
         (pools.size() == 1 ? "one pool (latent)" : "two pools (latent, indexer)"));
  }
  for (const double ratio : ratios) {
    if (!std::isnormal(ratio) || ratio < 0) {
      fail("pool_ratios holds ", ratio, "; each must be positive");
    }
  }
}

// Gives each pool its pages out of `bytes`, and returns the fewest.
std::int64_t fill(std::vector<PoolSize>& pools, std::int64_t bytes, std::int64_t page_size,
                  const std::vector<double>& ratios) {
  std::int64_t bytes_per_token = 0;
  for (const PoolSize& pool : pools) bytes_per_token += pool.layers * pool.row_bytes;
  const long double ratio_sum = std::accumulate(ratios.begin(), ratios.end(), 0.0L);
  // Slots are 32-bit.
  const std::int64_t most_pages = std::numeric_limits<std::int32_t>::max() / page_size;

  std::int64_t fewest = most_pages;
  for (std::size_t index = 0; index < pools.size(); ++index) {
    PoolSize& pool = pools[index];
    const std::int64_t pool_bytes_per_token = pool.layers * pool.row_bytes;
    const std::int64_t tokens =
        ratios.empty()
            ? bytes / bytes_per_token
            : static_cast<std::int64_t>(ratios[index] / ratio_sum * bytes) / pool_bytes_per_token;
    pool.page_rows = static_cast<int>(page_size);
    pool.pages = std::min(tokens / page_size, most_pages);
    pool.bytes = pool.pages * page_size * pool_bytes_per_token;
    fewest = std::min(fewest, pool.pages);
  }
  return fewest;
}

// A search over `fill` itself gives the exact answer, however the pools' sizes are rounded.
std::int64_t least_bytes_for(std::int64_t pages, std::vector<PoolSize> pools,
                             std::int64_t page_size, const std::vector<double>& ratios) {
  std::int64_t too_few = 0;
  std::int64_t enough = kLargestBytes;
  if (fill(pools, enough, page_size, ratios) < pages) {
    fail("no budget gives every pool ", pages, " pages; check pool_ratios and average_length");
  }
  while (enough - too_few > 1) {
    const std::int64_t middle = std::midpoint(too_few, enough);
    (fill(pools, middle, page_size, ratios) >= pages ? enough : too_few) = middle;
  }
  return enough;
}

}  // namespace

CacheSize size_cache(const Model& model, const Config& config, std::int64_t budget_bytes,
                     const SizingOptions& options) {
  require_range("budget_bytes", budget_bytes, 0, kLargestBytes);
  require_range("workspace_bytes", options.workspace_bytes, 0, kLargestBytes);
  require_range("activation_bytes", options.activation_bytes, 0, kLargestBytes);
  require_range("page_size", config.page_size, 1, std::numeric_limits<int>::max());
  require_range("max_context", config.max_context, 1, std::numeric_limits<int>::max());
  require_range("layers", options.layers, 0, kLargestCount);
  require_range("context_parallel", options.context_parallel, 1, kLargestCount);
  require_range("average_length", options.average_length, 0, config.max_context);
  if (options.draft && model.draft_layers == 0) {
    throw Error("draft layers were asked for, but the model has none (num_nextn_predict_layers)");
  }
  if (model.window > 0) return detail::size_windowed_cache(model, config, budget_bytes, options);

  CacheSize size{.budget_bytes = budget_bytes,
                 .workspace_bytes = options.workspace_bytes,
                 .activation_bytes = options.activation_bytes,
                 .pools = fullest_stage(model, config, options)};
  require_ratios(options.pool_ratios, size.pools);
  const std::int64_t reserved = options.workspace_bytes + options.activation_bytes;
  const std::int64_t page_tokens = std::int64_t{config.page_size} * options.context_parallel;
  size.request_length = options.average_length > 0 ? options.average_length : config.max_context;
  const std::int64_t request_pages = divide_up(size.request_length, page_tokens);

  size.pages = fill(size.pools, std::max<std::int64_t>(budget_bytes - reserved, 0),
                    config.page_size, options.pool_ratios);
  const std::int64_t least_pages = options.average_length > 0 ? request_pages : 1;
  if (size.pages < least_pages) {
    const std::int64_t cache =
        least_bytes_for(least_pages, size.pools, config.page_size, options.pool_ratios);
    fail("a budget of ", budget_bytes, " bytes is too small: the minimum is ", reserved + cache,
         " (", reserved, " for workspace and activations, ", cache, " to cache ",
         (options.average_length > 0 ? "one request" : "one page"), ")");
  }

  size.unused_bytes = budget_bytes - reserved;
  for (const PoolSize& pool : size.pools) {
    size.unused_bytes -= pool.bytes;
    size.bytes_per_token += pool.layers * pool.row_bytes;
  }
  size.tokens = size.pages * page_tokens;
  size.requests = size.pages / request_pages;
  return size;
}

}  // namespace latentia
