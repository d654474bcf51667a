// A model with a window has two sets of pages. Window pages hold the latest tokens' rows and the
// compressors' states, and a request gives them up as it moves on. The others hold compressed rows.
#include "runtime/window_sizing.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/message.hpp"
#include "formats/layout.hpp"

namespace latentia::detail {
namespace {

constexpr std::int64_t kPageAlignment = 16;

std::int64_t divide_up(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// The pools of some layers, as yet without pages. A pool's `bytes` are those of one page.
class Pools {
 public:
  Pools(const Model& model, const Config& config) : model_(&model), config_(config) {}

  void add_layer(int layer) {
    add(window, "window", config_.page_size, cache_row_bytes(config_));
    const int ratio = model_->compress_ratios.at(layer);
    if (ratio == 0) return;
    const bool is_indexed =
        layer < model_->total_layers && model_->layer_kinds[layer] == LayerKind::mla_with_indexer;
    // A token's state is its values and its gates. Groups that overlap have twice the channels.
    const std::int64_t state_bytes = (is_indexed ? 4 : 2) * element_bytes(config_.dtype);
    const int page_rows = config_.page_size / ratio;
    add(window, message("state_", ratio), config_.page_size, state_bytes * model_->value_dim);
    add(compressed, message("compressed_", ratio), page_rows, cache_row_bytes(config_));
    if (!is_indexed) return;
    add(window, "indexer_state", config_.page_size, state_bytes * model_->indexer_dim);
    const bool is_native = config_.cache_format == CacheFormat::native;
    const IndexerConfig keys{.dim = model_->indexer_dim,
                             .dtype = config_.dtype,
                             .cache_format = is_native ? CacheFormat::native : CacheFormat::fp8};
    add(compressed, "indexer", page_rows, layout_of(keys).token_bytes());
  }

  std::vector<PoolSize> window;
  std::vector<PoolSize> compressed;

 private:
  void add(std::vector<PoolSize>& pools, const std::string& name, int page_rows,
           std::int64_t row_bytes) const {
    auto pool = std::ranges::find(pools, name, &PoolSize::name);
    if (pool == pools.end()) {
      pool = pools.insert(pool, {.name = name, .row_bytes = row_bytes, .page_rows = page_rows});
    }
    ++pool->layers;
    const std::int64_t alignment = &pools == &window ? 1 : kPageAlignment;
    pool->bytes += divide_up(page_rows * row_bytes, alignment) * alignment;
  }

  const Model* model_;
  Config config_;
};

std::int64_t page_bytes(const std::vector<PoolSize>& pools) {
  return std::transform_reduce(pools.begin(), pools.end(), std::int64_t{0}, std::plus{},
                               [](const PoolSize& pool) { return pool.bytes; });
}

Pools fullest_stage(const Model& model, const Config& config, const SizingOptions& options) {
  require_range("layers", options.layers, 0, model.layers);
  const std::int64_t total = options.layers > 0 ? options.layers : model.layers;
  const int stages = options.pipeline_parallel;
  require_range("pipeline_parallel", stages, 1, total);
  const auto weight = [](const Pools& pools) {
    return std::pair(page_bytes(pools.compressed), page_bytes(pools.window));
  };
  Pools fullest(model, config);
  for (int stage = 0; stage < stages; ++stage) {
    Pools own(model, config);
    const std::int64_t end = divide_up((stage + 1) * total, stages);
    for (auto layer = divide_up(stage * total, stages); layer < end; ++layer) {
      own.add_layer(static_cast<int>(layer));
    }
    for (int draft = 0; options.draft && end == total && draft < model.draft_layers; ++draft) {
      own.add_layer(model.layers + draft);
    }
    if (weight(own) > weight(fullest)) fullest = own;
  }
  return fullest;
}

// The window's share of the bytes that are left once it can hold one step of one request.
long double window_share(const std::vector<double>& ratios) {
  const auto is_positive = [](double ratio) { return std::isnormal(ratio) && ratio > 0; };
  if (ratios.size() != 2 || !std::ranges::all_of(ratios, is_positive)) {
    fail("pool_ratios must be two positive values, for the window's pages and the compressed ones");
  }
  return ratios[0] / (static_cast<long double>(ratios[0]) + ratios[1]);
}

}  // namespace

CacheSize size_windowed_cache(const Model& model, const Config& config, std::int64_t budget_bytes,
                              const SizingOptions& options) {
  model.require_windowed(config);
  if (options.context_parallel != 1) {
    fail("context_parallel is ", options.context_parallel, "; with compressed rows it must be 1");
  }
  const Pools pools = fullest_stage(model, config, options);
  const std::int64_t window_bytes = page_bytes(pools.window);
  const std::int64_t compressed_bytes = page_bytes(pools.compressed);
  CacheSize size{.budget_bytes = budget_bytes,
                 .workspace_bytes = options.workspace_bytes,
                 .activation_bytes = options.activation_bytes,
                 .bytes_per_token = divide_up(compressed_bytes, config.page_size)};
  size.request_length = options.average_length > 0 ? options.average_length : config.max_context;
  const std::int64_t request_pages = divide_up(size.request_length, config.page_size);
  // Every running request holds its window, and one of them a whole step of its prompt besides.
  const std::int64_t pages_each = model.window_pages(config.page_size, 1);
  const std::int64_t step_tokens = std::min(config.max_tokens, config.max_context);
  const std::int64_t least_window = model.window_pages(config.page_size, step_tokens);

  const std::int64_t reserved = options.workspace_bytes + options.activation_bytes;
  const std::int64_t least_pages = options.average_length > 0 ? request_pages : 1;
  const std::int64_t least = least_window * window_bytes + least_pages * compressed_bytes;
  const std::int64_t spare = budget_bytes - reserved - least;
  if (spare < 0) {
    fail("a budget of ", budget_bytes, " bytes is too small: the minimum is ", reserved + least,
         " (", reserved, " for workspace and activations, ", least,
         " to cache a step's window and ",
         (options.average_length > 0 ? "one request" : "one page"), ")");
  }

  std::int64_t more_window = 0;
  if (!options.pool_ratios.empty()) {
    more_window =
        static_cast<std::int64_t>(window_share(options.pool_ratios) * spare) / window_bytes;
  } else {
    // Without a length to go by, the windows take at most half.
    const std::int64_t rest =
        options.average_length > 0 ? request_pages * compressed_bytes : pages_each * window_bytes;
    const std::int64_t others = spare / (pages_each * window_bytes + rest);
    more_window = std::min<std::int64_t>(others, config.max_batch - 1) * pages_each;
  }
  // Slots are 32-bit.
  const std::int64_t most_pages = std::numeric_limits<std::int32_t>::max() / config.page_size;
  size.window_pages = std::min(least_window + more_window, most_pages);
  size.unused_bytes = budget_bytes - reserved - size.window_pages * window_bytes;
  size.pages = compressed_bytes == 0 ? most_pages
                                     : std::min(size.unused_bytes / compressed_bytes, most_pages);
  size.unused_bytes -= size.pages * compressed_bytes;
  size.tokens = size.pages * config.page_size;
  size.requests =
      std::min(size.pages / request_pages, 1 + (size.window_pages - least_window) / pages_each);
  for (const auto& [own, pages] :
       {std::pair(&pools.window, size.window_pages), std::pair(&pools.compressed, size.pages)}) {
    for (PoolSize pool : *own) {
      pool.pages = pages;
      pool.bytes *= pages;
      size.pools.push_back(pool);
    }
  }
  return size;
}

}  // namespace latentia::detail
