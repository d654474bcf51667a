#include <algorithm>
#include <limits>

#include "base/message.hpp"
#include "latentia/step.hpp"

namespace latentia {
namespace {

constexpr std::size_t kAlignment = 256;

// At DeepSeek's sizes, three expanded keys for each query fit in the memory that the absorbed form
// needs anyway. The lower bound keeps a small max_tokens from cutting a long context into very many
// chunks.
int default_chunk_tokens(const Config& config) {
  const std::int64_t wanted = std::max<std::int64_t>(3LL * config.max_tokens, 8192);
  const std::int64_t all_keys = std::int64_t{config.max_batch} * config.max_context;
  return static_cast<int>(std::clamp<std::int64_t>(std::min(wanted, all_keys), config.max_tokens,
                                                   std::numeric_limits<int>::max()));
}

}  // namespace

StepWorkspace step_workspace(const Config& config, std::optional<int> chunk_tokens) {
  validate(config);
  StepWorkspace layout;
  layout.chunk_tokens = chunk_tokens.value_or(default_chunk_tokens(config));
  if (layout.chunk_tokens < config.max_tokens) {
    detail::fail("chunk_tokens is ", layout.chunk_tokens, "; it must be at least max_tokens, ",
                 config.max_tokens);
  }

  std::size_t end = 0;
  const auto take = [&](std::int64_t elements, DType dtype) {
    const std::size_t offset = end;
    const auto bytes = static_cast<std::size_t>(elements * element_bytes(dtype));
    end += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    layout.bytes = std::max(layout.bytes, end);
    return offset;
  };
  const std::int64_t rows = std::int64_t{config.max_tokens} * config.heads;
  const std::int64_t keys = layout.chunk_tokens;

  layout.positions = take(config.max_tokens, DType::int32);
  layout.slots = take(config.max_tokens, DType::int64);
  layout.query = take(rows * (config.nope_dim + config.rope_dim), config.dtype);
  layout.output = take(rows * config.value_dim, config.dtype);
  layout.lse = take(rows, DType::float32);
  const std::size_t shared_end = end;

  layout.latent_query = take(rows * config.latent_dim, config.dtype);
  layout.latent_output = take(rows * config.latent_dim, config.dtype);

  end = shared_end;
  layout.latent = take(keys * config.latent_dim, config.dtype);
  layout.rope = take(keys * config.rope_dim, config.dtype);
  layout.keys_values =
      take(keys * config.heads * (config.nope_dim + config.value_dim), config.dtype);
  layout.chunk_output = take(rows * config.value_dim, config.dtype);
  layout.chunk_lse = take(rows, DType::float32);
  return layout;
}

}  // namespace latentia
