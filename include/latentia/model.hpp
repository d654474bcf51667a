#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "latentia/config.hpp"

namespace latentia {

enum class LayerKind : std::uint8_t { other, mla, mla_with_indexer };

/// What a model's `config.json` says about its attention.
struct Model {
  /// Reads the text of a Hugging Face `config.json`. Throws Error, naming the field, if the model
  /// has no MLA or a value is missing or wrong.
  static Model from_json(std::string_view text);
  /// Reads a `config.json` or the folder that holds one; where no such path exists, a preset.
  static Model from_config(const std::string& source);
  /// The well-known models that `from_config` takes by name, in any case.
  static std::vector<std::string> presets();

  std::string name;                    ///< The preset's name, or `model_type`.
  int layers = 0;                      ///< MLA layers, without draft layers.
  int total_layers = 0;                ///< With a hybrid's other layers.
  int draft_layers = 0;                ///< Cached only when multi-token prediction is on.
  std::vector<LayerKind> layer_kinds;  ///< `total_layers` values.
  int heads = 0;                       ///< Over all ranks.
  int latent_dim = 0;
  int rope_dim = 0;
  int nope_dim = 0;
  int value_dim = 0;
  double softmax_scale = 0;
  int max_context = 0;
  DType dtype = DType::bfloat16;  ///< float16 if the config says so.

  int hidden_size = 0;
  int q_lora_rank = 0;      ///< 0 where queries are projected in one step.
  double norm_epsilon = 0;  ///< Of the query's and the latent's norms.
  bool attention_bias = false;

  RotaryStyle rotary_style = RotaryStyle::none;
  std::string rope_type;  ///< "default", "yarn", "longrope", ...
  double rope_theta = 0;
  double rope_factor = 1;
  int original_context = 0;  ///< The context before the rotary embedding was stretched.
  std::vector<float> inverse_frequencies;  ///< `rope_dim / 2` values.
  double rotary_scale = 1;                 ///< Multiplies the sines and cosines.

  int indexer_layers = 0;  ///< Layers that cache a sparse indexer's keys.
  int indexer_dim = 0;
  int indexer_top_k = 0;

  /// Why the fields above do not describe a whole layer of this model (an output gate, say), or
  /// empty if they do. Attention and cache sizing are right either way.
  std::string layer_refusal;

  /// The latent cache of all MLA layers. Every tensor-parallel rank holds all of it.
  [[nodiscard]] std::int64_t cache_bytes_per_token(CacheFormat format = CacheFormat::native) const;
  /// One rank's attention, with the default limits and this model's context.
  [[nodiscard]] Config config(int tensor_parallel = 1) const;
};

}  // namespace latentia
