#include "latentia/config.hpp"

#include <limits>

#include "base/message.hpp"
#include "formats/format.hpp"

namespace latentia {
namespace {

using detail::require_range;

// Together these keep a step's rows (tokens * heads) and a padded length within 32 bits.
constexpr int kMaxHeads = 256;
constexpr int kMaxTokens = 1 << 22;
constexpr int kMaxContext = 1 << 30;
constexpr int kMaxBatch = 1 << 20;
constexpr int kMaxPageSize = 1 << 24;
constexpr int kMaxWidth = 1 << 14;
constexpr int kMaxForcedSplits = 1 << 16;
constexpr int kMaxIndexerTopK = 1 << 20;

// The fields that both configs have.
void validate_shared_fields(const auto& config) {
  require_range("heads", config.heads, 1, kMaxHeads);
  if (config.dtype != DType::bfloat16 && config.dtype != DType::float16 &&
      config.dtype != DType::float32) {
    detail::fail("dtype is ", name_of(config.dtype), "; it must be bfloat16, float16 or float32");
  }
  require_range("cache_format", static_cast<int>(config.cache_format), 0,
                std::ssize(detail::kFormats) - 1);
  require_range("page_size", config.page_size, 1, kMaxPageSize);
  require_range("max_batch", config.max_batch, 1, kMaxBatch);
  require_range("max_tokens", config.max_tokens, 1, kMaxTokens);
  require_range("max_context", config.max_context, 1, kMaxContext);
}

}  // namespace

void validate(const Config& config) {
  validate_shared_fields(config);
  // Kernels hold the scale as a float.
  if (!(config.softmax_scale >= std::numeric_limits<float>::min() &&
        config.softmax_scale <= std::numeric_limits<float>::max())) {
    detail::fail("softmax_scale is ", config.softmax_scale, "; it must be positive and finite");
  }
  require_range("latent_dim", config.latent_dim, 1, kMaxWidth);
  require_range("rope_dim", config.rope_dim, 0, kMaxWidth);
  require_range("nope_dim", config.nope_dim, 1, kMaxWidth);
  require_range("value_dim", config.value_dim, 1, kMaxWidth);
  require_range("force_splits", config.force_splits, 0, kMaxForcedSplits);
  if (config.power_of_two_scales && detail::format_of(config.cache_format).block_values == 0) {
    detail::fail("power_of_two_scales is set, but cache_format is '", name_of(config.cache_format),
                 "', which stores no scales; it is for 'fp8_block'");
  }
  if (config.fp8_products && config.cache_format != CacheFormat::fp8) {
    detail::fail("fp8_products is set, but cache_format is '", name_of(config.cache_format),
                 "'; it is for 'fp8'");
  }
}

template <IsIndexerConfig Settings>
void validate(const Settings& config) {
  validate_shared_fields(config);
  require_range("top_k", config.top_k, 1, kMaxIndexerTopK);
  require_range("dim", config.dim, 1, kMaxWidth);
  if (!detail::kIndexerFormats.contains(config.cache_format)) {
    detail::fail("cache_format is '", name_of(config.cache_format),
                 "'; an indexer's must be 'fp8' or 'native'");
  }
}
template void validate(const IndexerConfig&);

std::string_view name_of(RotaryStyle style) {
  constexpr std::array kNames{"none", "interleaved", "half_split"};
  return kNames.at(static_cast<std::size_t>(style));
}

}  // namespace latentia
