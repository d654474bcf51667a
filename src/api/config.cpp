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

}  // namespace

void validate(const Config& config) {
  require_range("heads", config.heads, 1, kMaxHeads);
  // Kernels hold the scale as a float.
  if (!(config.softmax_scale >= std::numeric_limits<float>::min() &&
        config.softmax_scale <= std::numeric_limits<float>::max())) {
    detail::fail("softmax_scale is ", config.softmax_scale, "; it must be positive and finite");
  }
  require_range("latent_dim", config.latent_dim, 1, kMaxWidth);
  require_range("rope_dim", config.rope_dim, 0, kMaxWidth);
  require_range("nope_dim", config.nope_dim, 1, kMaxWidth);
  require_range("value_dim", config.value_dim, 1, kMaxWidth);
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
  require_range("force_splits", config.force_splits, 0, kMaxForcedSplits);
}

std::string_view name_of(RotaryStyle style) {
  constexpr std::array kNames{"none", "interleaved", "half_split"};
  return kNames.at(static_cast<std::size_t>(style));
}

}  // namespace latentia
