#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include "latentia/tensor.hpp"

namespace latentia {

enum class CacheFormat : std::uint8_t { native, fp8, fp8_block, fp8_v4 };

/// Which values of the rotary part form a pair: (2i, 2i + 1) or (i, i + rope_dim / 2).
enum class RotaryStyle : std::uint8_t { none, interleaved, half_split };

/// One attention layer's sizes on one rank, and the limits of a step.
struct Config {
  int heads = 0;             ///< Required.
  double softmax_scale = 0;  ///< Required: a default would be silently wrong.
  int latent_dim = 512;
  int rope_dim = 64;
  int nope_dim = 128;
  int value_dim = 128;
  DType dtype = DType::bfloat16;
  CacheFormat cache_format = CacheFormat::native;
  int page_size = 64;
  int max_batch = 256;       ///< Requests in a step.
  int max_tokens = 8192;     ///< Query tokens in a step.
  int max_context = 163840;  ///< Keys in a request.
  bool batch_invariant = false;
  /// For tests: cut every request's keys into this many parts in decode. 0 lets the planner choose.
  int force_splits = 0;
  /// The whole row is the value, as in DeepSeek-V4. Only `sparse` attends with it.
  bool rope_in_value = false;
  /// CacheFormat::fp8_block is written with each scale rounded up to a power of two.
  bool power_of_two_scales = false;
  /// With CacheFormat::fp8, `decode` may round queries and weights to e4m3, for the FP8 tensor
  /// cores. Its error is then larger.
  bool fp8_products = false;

  friend bool operator==(const Config&, const Config&) = default;
};

/// One indexer's sizes, and the limits of a step.
struct IndexerConfig {
  int heads = 0;  ///< Required.
  int top_k = 0;  ///< Required: the keys that a token keeps.
  int dim = 128;
  DType dtype = DType::bfloat16;
  /// Or native. In fp8 a page holds its keys' e4m3 values, and then their float32 scales.
  CacheFormat cache_format = CacheFormat::fp8;
  int page_size = 64;        ///< Keys in a page.
  int max_batch = 256;       ///< Requests in a step.
  int max_tokens = 8192;     ///< Query tokens in a step.
  int max_context = 163840;  ///< Tokens in a request.

  friend bool operator==(const IndexerConfig&, const IndexerConfig&) = default;
};

/// The overloads for an IndexerConfig are templates, so that a braced list still means a Config.
template <class Settings>
concept IsIndexerConfig = std::same_as<Settings, IndexerConfig>;

/// Throws Error for a field that no device could accept.
void validate(const Config& config);
template <IsIndexerConfig Settings>
void validate(const Settings& config);

/// The bytes that one token takes in one layer's cache.
std::int64_t cache_row_bytes(const Config& config);
template <IsIndexerConfig Settings>
std::int64_t cache_row_bytes(const Settings& config);

std::string_view name_of(CacheFormat format);
std::string_view name_of(RotaryStyle style);

}  // namespace latentia
