// What follows from a model's window and compressors.
#include "latentia/window.hpp"

#include <algorithm>
#include <limits>

#include "base/message.hpp"
#include "latentia/model.hpp"

namespace latentia {

int Model::window_reach() const {
  const int pooled = indexer_layers > 0 && window > 0 ? 2 * indexer_pool : 0;
  const auto widest = std::ranges::max_element(compress_ratios);
  return std::max({window, pooled, widest == compress_ratios.end() ? 0 : *widest});
}

std::int64_t Model::window_pages(int page_size, std::int64_t new_tokens) const {
  detail::require_range("page_size", page_size, 1, std::numeric_limits<int>::max());
  detail::require_range("new_tokens", new_tokens, 1, std::numeric_limits<int>::max());
  return Window{window_reach(), page_size}.most_pages(new_tokens);
}

void Model::require_windowed(const Config& given) const {
  using detail::fail;
  if (window == 0) fail(name, " has no window; its layers take a plain Step");
  if (compress_ratios.empty()) fail("the layers of ", name, " are not known: ", layer_refusal);
  if (!given.rope_in_value || given.latent_dim != latent_dim || given.rope_dim != rope_dim) {
    fail("the config must have rope_in_value and rows of ", latent_dim, " + ", rope_dim,
         "; take it from model.config()");
  }
  for (const int ratio : compress_ratios) {
    if (ratio > 0 && given.page_size % ratio != 0) {
      fail("page_size is ", given.page_size, "; it must be a multiple of ", ratio,
           ", the tokens that one compressed row stands for");
    }
  }
}

}  // namespace latentia
