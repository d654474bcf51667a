#pragma once

#include "latentia/sizing.hpp"

namespace latentia::detail {

// size_cache for a model with a window. The options are within their ranges.
CacheSize size_windowed_cache(const Model& model, const Config& config, std::int64_t budget_bytes,
                              const SizingOptions& options);

}  // namespace latentia::detail
