// From a Hugging Face config to a Model. Where publishers and engines differ, transformers decides.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>

#include "base/json_fields.hpp"
#include "latentia/model.hpp"

namespace latentia {
namespace {

using detail::Fields;

constexpr int kLargestContext = std::numeric_limits<int>::max();

nlohmann::json parse(std::string_view text) {
  try {
    auto document = nlohmann::json::parse(text, nullptr, true, /*ignore_comments=*/true);
    if (!document.is_object()) throw Error("the config must be a JSON object");
    return document;
  } catch (const nlohmann::json::exception& error) {
    throw Error("the config is not valid JSON: " + detail::json_problem(error));
  }
}

// Multimodal checkpoints keep the language model in a section of its own.
Fields language_section(const Fields& top) {
  for (const char* key : {"text_config", "language_config", "llm_config"}) {
    if (const auto section = top.object(key)) return *section;
  }
  return top;
}

void require_mla(const Fields& fields, const std::string& model_type) {
  if (model_type == "deepseek_v4") {
    throw Error(
        "DeepSeek-V4 is not supported: its attention uses windows, sinks and compressed keys");
  }
  if (model_type.starts_with("dots3_note")) {
    throw Error(model_type + " is not supported: most of its layers use windows, at other sizes");
  }
  if (!fields.has("kv_lora_rank")) {
    throw Error("the config has no kv_lora_rank, so " +
                (model_type.empty() ? "this model" : model_type) + " does not use MLA");
  }
}

std::vector<std::string> per_layer_texts(const Fields& fields, const std::string& key, int layers) {
  auto texts = fields.texts(key);
  if (std::ssize(texts) < layers) {
    fields.refuse(key, "a list with an entry for each of " + std::to_string(layers) + " layers");
  }
  texts.resize(layers);
  return texts;
}

std::vector<LayerKind> mla_layers(const Fields& fields, int total) {
  std::vector<LayerKind> kinds(total, LayerKind::other);
  const auto linear = fields.object("linear_attn_config");
  if (fields.has("layer_types")) {
    const auto types = per_layer_texts(fields, "layer_types", total);
    for (int layer = 0; layer < total; ++layer) {
      const std::string& type = types[layer];
      if (type == "full_attention" || type == "attention" || type == "deepseek_sparse_attention" ||
          type == "indexed_attention") {
        kinds[layer] = LayerKind::mla;
      } else if (type != "linear_attention" && type != "mamba" && type != "conv") {
        throw Error("layer_types holds \"" + type + "\", whose cache cannot be sized");
      }
    }
  } else if (linear && linear->has("full_attn_layers")) {
    for (const double number : linear->numbers("full_attn_layers")) {
      if (number < 1) linear->refuse("full_attn_layers", "layer numbers counted from 1");
      // A checkpoint cut down to its first layers keeps the whole list.
      if (number <= total) kinds[static_cast<int>(number) - 1] = LayerKind::mla;
    }
  } else {
    const int period = fields.has("layer_group_size") ? fields.integer("layer_group_size", 1) : 1;
    for (int layer = period - 1; layer < total; layer += period) kinds[layer] = LayerKind::mla;
  }
  return kinds;
}

void require_own_caches(const Fields& fields) {
  if (!fields.has("kv_source_layers")) return;
  int layer = 0;
  for (const double source : fields.numbers("kv_source_layers")) {
    if (source != layer++)
      throw Error("layers that share a cache (kv_source_layers) are not supported");
  }
}

// Some sparse models let a layer reuse the choice of the one before it, and cache no keys for it.
std::vector<bool> layers_with_own_indexer(const Fields& fields, int total) {
  std::vector<bool> own(total);
  const char* const list = fields.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  if (fields.has(list) && fields.at(list).is_array()) {
    const auto types = per_layer_texts(fields, list, total);
    for (int layer = 0; layer < total; ++layer) own[layer] = types[layer] != "shared";
    return own;
  }
  const std::string pattern = fields.text_or("index_topk_pattern", "");
  const int period = std::max(fields.integer_or("index_topk_freq", 0), 1);
  const int offset =
      fields.has("index_skip_topk_offset") ? fields.integer("index_skip_topk_offset", 0) : 2;
  for (int layer = 0; layer < total; ++layer) {
    own[layer] = layer < std::ssize(pattern) ? pattern[layer] != 'S'
                                             : std::max(layer - offset + 1, 0) % period == 0;
  }
  return own;
}

void read_layers(const Fields& fields, const std::string& model_type, Model& model) {
  // Each of LongCat's layers holds two attention blocks.
  model.total_layers = model_type == "longcat_flash" && fields.has("num_layers")
                           ? 2 * fields.integer("num_layers", 1)
                           : fields.integer("num_hidden_layers", 1);
  model.draft_layers = fields.integer_or("num_nextn_predict_layers", 0);
  require_own_caches(fields);
  model.layer_kinds = mla_layers(fields, model.total_layers);
  model.layers = static_cast<int>(std::ranges::count(model.layer_kinds, LayerKind::mla));
  if (model.layers == 0) throw Error("none of the config's layers is an MLA layer");

  model.indexer_dim = fields.integer_or("index_head_dim", 0);
  if (model.indexer_dim == 0) return;
  model.indexer_top_k = fields.integer_or("index_topk", 0, kLargestContext);
  const auto own = layers_with_own_indexer(fields, model.total_layers);
  for (int layer = 0; layer < model.total_layers; ++layer) {
    if (model.layer_kinds[layer] == LayerKind::mla && own[layer]) {
      model.layer_kinds[layer] = LayerKind::mla_with_indexer;
      ++model.indexer_layers;
    }
  }
}

double yarn_magnitude(double factor, double weight) {
  return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
}

// YaRN keeps the pairs that turn often within the original context, slows those that turn less
// than once by the whole factor, and blends between them. Returns what divides each frequency.
std::vector<double> yarn_divisors(const Fields& rope, const Model& model) {
  const auto pair_that_turns = [&](const char* key, double fallback) {
    const double given = rope.number_or(key, 0);
    const double turns = given > 0 ? given : fallback;
    return model.rope_dim * std::log(model.original_context / (turns * 2 * std::numbers::pi)) /
           (2 * std::log(model.rope_theta));
  };
  double low = pair_that_turns("beta_fast", 32);
  double high = pair_that_turns("beta_slow", 1);
  if (rope.flag_or("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, model.rope_dim - 1.0);
  const double width = high == low ? 0.001 : high - low;

  std::vector<double> divisors(model.rope_dim / 2);
  for (int pair = 0; pair < std::ssize(divisors); ++pair) {
    const double slowed = std::clamp((pair - low) / width, 0.0, 1.0);
    divisors[pair] = 1 / (slowed / model.rope_factor + 1 - slowed);
  }
  return divisors;
}

double yarn_rotary_scale(const Fields& rope, double factor) {
  const double weight = rope.number_or("mscale", 0);
  const double all_weight = rope.number_or("mscale_all_dim", 0);
  return weight > 0 && all_weight > 0
             ? yarn_magnitude(factor, weight) / yarn_magnitude(factor, all_weight)
             : yarn_magnitude(factor, 1);
}

std::vector<double> longrope_divisors(const Fields& rope, Model& model) {
  auto divisors = rope.numbers("short_factor");
  if (std::ssize(divisors) != model.rope_dim / 2 ||
      std::ranges::any_of(divisors, [](double divisor) { return divisor <= 0; })) {
    rope.refuse("short_factor", std::to_string(model.rope_dim / 2) + " positive numbers");
  }
  if (model.max_context > model.original_context && rope.numbers("long_factor") != divisors) {
    model.layer_refusal = "its LongRoPE frequencies change with the request's length";
  }
  return divisors;
}

// Sets the scales, and returns what divides each pair's frequency.
std::vector<double> read_rope_scaling(const Fields& fields, const Fields& rope, Model& model) {
  model.original_context = fields.integer_or(
      "original_max_position_embeddings",
      rope.integer_or("original_max_position_embeddings", model.max_context, kLargestContext),
      kLargestContext);
  model.rope_factor =
      rope.number_or("factor", static_cast<double>(model.max_context) / model.original_context);
  if (model.rope_factor <= 0) rope.refuse("factor", "positive");
  const double magnitude = yarn_magnitude(model.rope_factor, rope.number_or("mscale_all_dim", 0));
  model.softmax_scale *= magnitude * magnitude;

  if (model.rope_type == "yarn") {
    model.rotary_scale =
        rope.number_or("attention_factor", yarn_rotary_scale(rope, model.rope_factor));
    return yarn_divisors(rope, model);
  }
  if (model.rope_type == "longrope") {
    const double stretch = std::log(std::max(model.rope_factor, 1.0));
    model.rotary_scale = rope.number_or(
        "attention_factor", std::sqrt(1 + stretch / std::log(std::max(model.original_context, 2))));
    return longrope_divisors(rope, model);
  }
  if (model.rope_type != "linear") {
    model.layer_refusal = "its rope type is \"" + model.rope_type +
                          "\"; default, linear, yarn and longrope are supported";
  }
  std::vector<double> divisors(model.rope_dim / 2, model.rope_factor);
  return divisors;
}

void read_rotary(const Fields& fields, const std::string& model_type, Model& model) {
  auto rope = fields.object("rope_scaling");
  if (!rope || rope->empty()) rope = fields.object("rope_parameters");

  const Fields& theta_holder = rope && rope->has("rope_theta") ? *rope : fields;
  model.rope_theta = theta_holder.number_or("rope_theta", 10000);
  if (model.rope_theta <= 1) theta_holder.refuse("rope_theta", "greater than 1");
  model.rope_type = rope ? rope->text_or("rope_type", rope->text_or("type", "default")) : "default";
  if (model.rope_type == "deepseek_yarn") model.rope_type = "yarn";  // As engines rewrite it.
  model.original_context = model.max_context;

  std::vector<double> divisors(model.rope_dim / 2, 1.0);
  if (rope && model.rope_type != "default") divisors = read_rope_scaling(fields, *rope, model);
  for (int pair = 0; pair < std::ssize(divisors); ++pair) {
    const double frequency = std::pow(model.rope_theta, -2.0 * pair / model.rope_dim);
    model.inverse_frequencies.push_back(static_cast<float>(frequency / divisors[pair]));
  }
  if (rope && rope->number_or("llama_4_scaling_beta", 0) > 0) {
    model.layer_refusal = "it scales queries by their position (llama_4_scaling_beta)";
  }

  if (model.rope_dim == 0 || fields.flag_or("mla_use_nope", model_type == "kimi_linear")) {
    model.rotary_style = RotaryStyle::none;
  } else if (fields.flag_or("rope_interleave", model_type != "minicpm3" && model_type != "hy_v4")) {
    model.rotary_style = RotaryStyle::interleaved;
  } else {
    model.rotary_style = RotaryStyle::half_split;
  }
}

void read_projections(const Fields& fields, const std::string& model_type, Model& model) {
  model.hidden_size = fields.integer_or("hidden_size", 0);
  model.q_lora_rank = fields.integer_or("q_lora_rank", 0);
  model.attention_bias = fields.flag_or("attention_bias", false);
  // The norms inside attention ignore rms_norm_eps, in all but one family.
  model.norm_epsilon =
      model_type == "glm5_next_text" ? fields.number_or("rms_norm_eps", 1e-5) : 1e-6;

  const bool gated_family =
      model_type == "hy_v4" || model_type == "axk2" || model_type == "bailing_hybrid";
  if (model.hidden_size == 0) {
    model.layer_refusal = "its config has no hidden_size";
  } else if (fields.flag_or("mla_use_output_gate", gated_family)) {
    model.layer_refusal = "its attention has an output gate";
  } else if (model_type == "longcat_flash") {
    model.layer_refusal = "it rescales the query and the latent after their norms";
  }
}

}  // namespace

Model Model::from_json(std::string_view text) {
  const nlohmann::json document = parse(text);
  const Fields top(document, "");
  const Fields fields = language_section(top);
  const std::string model_type = fields.text_or("model_type", top.text_or("model_type", ""));
  require_mla(fields, model_type);

  Model model;
  model.name = top.text_or("model_type", model_type);
  model.heads = fields.integer("num_attention_heads", 1);
  model.latent_dim = fields.integer("kv_lora_rank", 1);
  model.rope_dim = fields.integer("qk_rope_head_dim", 0);
  if (model.rope_dim % 2 != 0) fields.refuse("qk_rope_head_dim", "even");
  model.nope_dim = fields.integer("qk_nope_head_dim", 1);
  model.value_dim = model_type == "minicpm3" && !fields.has("v_head_dim")
                        ? fields.integer("hidden_size", model.heads) / model.heads
                        : fields.integer("v_head_dim", 1);
  model.softmax_scale = 1 / std::sqrt(model.nope_dim + model.rope_dim);
  model.max_context =
      fields.integer_or("max_position_embeddings", Config{}.max_context, kLargestContext);
  const auto dtype_in = [](const Fields& section, const std::string& fallback) {
    return section.text_or("dtype", section.text_or("torch_dtype", fallback));
  };
  if (dtype_in(fields, dtype_in(top, "")) == "float16") model.dtype = DType::float16;

  read_layers(fields, model_type, model);
  read_rotary(fields, model_type, model);
  read_projections(fields, model_type, model);
  return model;
}

}  // namespace latentia
