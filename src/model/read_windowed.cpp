// DeepSeek-V4's config: layers that attend to a window of tokens and to compressed rows. Its
// publisher lists a ratio for each layer, and transformers lists a type.
#include <algorithm>
#include <cmath>
#include <string>

#include "model/readers.hpp"

namespace latentia::detail {
namespace {

using nlohmann::json;

constexpr const char* kWindowOnly = "sliding_attention";
constexpr const char* kIndexed = "compressed_sparse_attention";
constexpr const char* kDense = "heavily_compressed_attention";
constexpr int kIndexedRatio = 4;
constexpr int kDenseRatio = 128;
constexpr int kLargestRatio = 4096;  // A page is a multiple of both ratios.

// Those of transformers' config class, which are DeepSeek-V4-Flash's.
constexpr const char* kDefaults = R"({
  "num_attention_heads": 64, "num_hidden_layers": 43, "hidden_size": 4096, "head_dim": 512,
  "max_position_embeddings": 1048576, "q_lora_rank": 1024, "sliding_window": 128,
  "o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128,
  "index_topk": 512, "num_nextn_predict_layers": 1, "rope_theta": 10000,
  "compress_rope_theta": 160000})";

std::string rope_key(const Fields& fields) {
  const auto older = fields.object("rope_scaling");
  return older && !older->empty() ? "rope_scaling" : "rope_parameters";
}

// transformers keeps a set of rotary parameters for each kind of layer.
std::optional<Fields> own_rope(const Fields& fields, const char* kind) {
  const auto rope = fields.object(rope_key(fields));
  return rope && rope->has("main") && rope->has("compress") ? rope->object(kind) : std::nullopt;
}

int read_rope_dim(const Fields& fields, int head_dim) {
  const auto rope = own_rope(fields, "main");
  const char* const share = "partial_rotary_factor";
  const Fields& holder = rope && rope->has(share) ? *rope : fields;
  const bool is_size = !holder.has(share) && fields.has("qk_rope_head_dim");
  const double size = is_size ? fields.integer("qk_rope_head_dim", 0)
                              : std::floor(head_dim * holder.number_or(share, 0.125));
  if (size < 2 || size >= head_dim || std::fmod(size, 2) != 0) {
    throw Error("qk_rope_head_dim or partial_rotary_factor must give an even part of head_dim, " +
                std::to_string(head_dim) + ", that is neither none nor all of it");
  }
  return static_cast<int>(size);
}

void read_sizes(const Fields& fields, Model& model) {
  model.max_context = fields.integer("max_position_embeddings", 1, kLargestContext);
  model.heads = fields.integer("num_attention_heads", 1);
  model.hidden_size = fields.integer("hidden_size", 1);
  model.q_lora_rank = fields.integer("q_lora_rank", 1);
  model.value_dim = fields.integer("head_dim", 1);
  model.rope_dim = read_rope_dim(fields, model.value_dim);
  model.nope_dim = model.latent_dim = model.value_dim - model.rope_dim;
  model.softmax_scale = 1 / std::sqrt(model.value_dim);
  model.norm_epsilon = model.indexer_norm_epsilon = fields.number_or("rms_norm_eps", 1e-6);
  model.sinks = true;
  model.window = fields.integer("sliding_window", 1);
  model.output_groups = fields.integer("o_groups", 1);
  if (model.heads % model.output_groups != 0) {
    fields.refuse("o_groups", "a divisor of num_attention_heads");
  }
  model.output_rank = fields.integer("o_lora_rank", 1);
  model.layers = model.total_layers = fields.integer("num_hidden_layers", 1);
  model.draft_layers = fields.integer("num_nextn_predict_layers", 0);
  model.layer_kinds.assign(model.layers, LayerKind::mla);
  if (fields.integer_or("num_key_value_heads", 1) != 1) fields.refuse("num_key_value_heads", "1");
  if (fields.flag_or("attention_bias", false)) {
    model.layer_refusal = "its projections have biases (attention_bias)";
  }
}

// The model with the rotary embedding that `parameters` describe.
Model with_rotary(const json& parameters, Model model) {
  const json section{{"rope_parameters", parameters}};
  const double softmax_scale = model.softmax_scale;
  read_rotary(Fields(section, ""), Family{.rotary_style = RotaryStyle::interleaved}, model);
  model.softmax_scale = softmax_scale;
  if (model.rope_type == "dynamic" || !model.long_inverse_frequencies.empty()) {
    model.layer_refusal = "its rotary frequencies change with the length (" + model.rope_type + ")";
  } else if (model.query_scaling_beta != 0) {
    model.layer_refusal = "it scales queries by their position (llama_4_scaling_beta)";
  }
  return model;
}

void read_both_rotaries(const Fields& fields, Model& model) {
  const std::string key = rope_key(fields);
  json main{{"rope_theta", fields.at("rope_theta")}};
  json compress = fields.object(key) ? fields.at(key) : json::object();
  if (own_rope(fields, "main") && own_rope(fields, "compress")) {
    main = fields.at(key).at("main");
    compress = fields.at(key).at("compress");
  } else {
    // The published scaling is for the layers that compress, and changes no magnitude.
    compress["rope_theta"] = fields.at("compress_rope_theta");
    compress.emplace("attention_factor", 1);
  }
  const Model plain = with_rotary(main, model);
  model = with_rotary(compress, model);
  model.window_inverse_frequencies = plain.inverse_frequencies;
  if (!plain.layer_refusal.empty()) model.layer_refusal = plain.layer_refusal;
  if (plain.rotary_scale != 1) {
    model.layer_refusal = "it scales the rotation of its window layers (rope_parameters.main)";
  }
}

std::vector<std::string> read_layer_types(const Fields& fields, int layers) {
  std::vector<std::string> types;
  const char* const key = fields.has("layer_types") ? "layer_types" : "compress_ratios";
  if (fields.has("layer_types")) {
    types = fields.texts(key);
  } else if (fields.has(key)) {
    for (const double ratio : fields.numbers(key)) {
      if (ratio != 0 && ratio != kIndexedRatio && ratio != kDenseRatio) {
        fields.refuse(key, "a list of 0, 4 and 128");
      }
      types.emplace_back(ratio == kIndexedRatio ? kIndexed : kDense);
      if (ratio == 0) types.back() = kWindowOnly;
    }
  } else {
    for (int layer = 0; layer < layers; ++layer) {
      types.emplace_back(layer > 1 && layer % 2 == 1 ? kIndexed : kDense);
    }
  }
  if (std::ssize(types) < layers) {
    fields.refuse(key, "a list with an entry for each of " + std::to_string(layers) + " layers");
  }
  return types;
}

int read_ratio(const Fields& fields, const char* older_key, const char* type, int usual) {
  const auto rates = fields.object("compress_rates");
  if (rates) usual = rates->integer_or(type, usual, kLargestRatio);
  return fields.integer_or(older_key, usual, kLargestRatio);
}

void read_compressors(const Fields& fields, Model& model) {
  const int indexed_ratio = read_ratio(fields, "compress_rate_csa", kIndexed, kIndexedRatio);
  const int dense_ratio = read_ratio(fields, "compress_rate_hca", kDense, kDenseRatio);
  std::vector<std::string> types = read_layer_types(fields, model.layers);
  // transformers drops the draft layers' entries. As published, they have only a window.
  types.resize(model.layers + model.draft_layers, kWindowOnly);
  for (int layer = 0; layer < std::ssize(types); ++layer) {
    const std::string& type = types[layer];
    if (type == kIndexed && layer < model.layers) {
      model.compress_ratios.push_back(indexed_ratio);
      model.layer_kinds[layer] = LayerKind::mla_with_indexer;
      ++model.indexer_layers;
    } else if (type == kDense || type == kWindowOnly) {
      model.compress_ratios.push_back(type == kDense ? dense_ratio : 0);
    } else {
      throw Error("layer " + std::to_string(layer) + " has the type " + shown(type) +
                  "; it must be " + kWindowOnly + ", " + kDense +
                  " or, unless it is a draft layer, " + kIndexed);
    }
  }
  if (model.indexer_layers == 0) return;
  model.indexer_heads = fields.integer("index_n_heads", 1);
  model.indexer_dim = fields.integer("index_head_dim", model.rope_dim);
  model.indexer_pool = indexed_ratio;
  model.indexer_top_k =
      fields.integer("index_topk", 1, kLargestContext / indexed_ratio) * indexed_ratio;
  model.indexer_rotary_style = RotaryStyle::interleaved;
  model.indexer_rotates_last = true;
}

}  // namespace

bool is_windowed(std::string_view model_type) { return model_type.starts_with("deepseek_v4"); }

void read_windowed(std::string_view model_type, json& section, const Fields& fields, Model& model) {
  const json defaults = json::parse(kDefaults);
  for (const auto& [key, value] : defaults.items()) {
    if (!fields.has(key)) section[key] = value;
  }
  read_sizes(fields, model);
  read_both_rotaries(fields, model);
  if (model_type == "deepseek_v4") {
    read_compressors(fields, model);
  } else {
    model.layer_refusal =
        "DeepSeek-V4.1 and later compress and share rows in other ways than V4, and there is no "
        "reference to test that against. Attention.sparse reads their 584-byte rows";
  }
}

}  // namespace latentia::detail
