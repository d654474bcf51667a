#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "latentia/config.hpp"

namespace latentia {

enum class LayerKind : std::uint8_t { other, mla, mla_with_indexer };

/// A sigmoid gate that multiplies attention's output before the output projection.
enum class OutputGate : std::uint8_t {
  none,
  head,     ///< One value for each head, projected from the layer's input.
  channel,  ///< One value for each channel, likewise.
  query,    ///< For each channel, projected with the query from its latent, normalised and not.
};

/// What a model's `config.json` says about its attention: the sizes, and the parts of its layers.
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

  /// Why these fields do not describe a whole layer of this model (soft-capped logits, say), or
  /// empty if they do. The sizes of attention and of the cache are right either way.
  std::string layer_refusal;

  /// For each of `total_layers`, the layer whose latent cache it reads. Empty if none is shared.
  std::vector<int> cache_sources;
  /// Layers that cache no rotary key. Their heads' keys have `nope_dim + rope_dim` channels.
  std::vector<int> layers_without_rope;

  bool latent_norms = true;  ///< Whether the query's and the keys' latents are RMS-normalised.
  /// The biases are on the query's last projection and on the latent's, as in converted models.
  bool query_bias = false;
  double query_scale = 1;   ///< Multiplies the query.
  double latent_scale = 1;  ///< Multiplies the normalised latent.
  /// At position p the query is multiplied by 1 + beta ln(1 + floor(p / period)).
  double query_scaling_beta = 0;
  int query_scaling_period = 1;
  /// Each head's query, and the indexer's, is multiplied by a learned a ln(p + 1) + b.
  bool learned_query_scaling = false;
  OutputGate output_gate = OutputGate::none;
  std::string gate_projection;  ///< The name of the gate's module.
  bool sinks = false;           ///< Each head has a learned logit that takes weight from the keys.
  int weight_block_rows = 128;  ///< FP8 weights have a scale for each block of this size.
  int weight_block_columns = 128;

  /// LongRoPE's frequencies for requests past `original_context`. Empty if they do not change.
  std::vector<float> long_inverse_frequencies;
  bool learned_rotary = false;  ///< Weights outside the layers scale the frequencies.

  int indexer_heads = 0;  ///< Every tensor-parallel rank has all of them.
  int indexer_pool = 1;   ///< Tokens that one key stands for. `indexer_top_k` counts tokens.
  double indexer_norm_epsilon = 1e-6;
  RotaryStyle indexer_rotary_style = RotaryStyle::none;
  bool indexer_rotates_last = false;  ///< Its last `rope_dim` channels are rotated, not its first.

  /// In DeepSeek-V4 a token attends to this many tokens, itself included, and to compressed rows.
  /// It is 0 in other models.
  int window = 0;
  /// For each layer and draft layer, the tokens that a compressed row stands for, or 0 for none.
  std::vector<int> compress_ratios;
  std::vector<float> window_inverse_frequencies;  ///< For the layers without compressed rows.
  int output_groups = 0;  ///< Each group of adjacent heads is projected to `output_rank` values.
  int output_rank = 0;

  /// The tokens, itself included, whose window rows or compressor states a token may read.
  [[nodiscard]] int window_reach() const;
  /// The most window pages that a request needs for a step that brings it `new_tokens`.
  [[nodiscard]] std::int64_t window_pages(int page_size, std::int64_t new_tokens) const;
  /// Throws Error unless this model has a window, and `given` fits its rows and its ratios.
  void require_windowed(const Config& given) const;

  /// Whether `layer` reads an earlier layer's latent cache, and so has none.
  [[nodiscard]] bool shares_cache(int layer) const;
  /// The latent cache of all MLA layers; with a window, their compressed rows. Every
  /// tensor-parallel rank holds all of it.
  [[nodiscard]] std::int64_t cache_bytes_per_token(CacheFormat format = CacheFormat::native) const;
  /// One rank's attention, with the default limits and this model's context.
  [[nodiscard]] Config config(int tensor_parallel = 1) const;
  /// As `config`, for one layer. It differs for `layers_without_rope` alone.
  [[nodiscard]] Config layer_config(int layer, int tensor_parallel = 1) const;
};

}  // namespace latentia
