// From a Hugging Face config to a Model. Where publishers and engines differ, transformers decides.
#include <array>
#include <cmath>
#include <string>

#include "model/readers.hpp"

namespace latentia {
namespace {

using detail::Family;
using detail::Fields;
using detail::kLargestContext;

nlohmann::json parse(std::string_view text) {
  try {
    auto document = nlohmann::json::parse(text, nullptr, true, /*ignore_comments=*/true);
    if (!document.is_object()) throw Error("the config must be a JSON object");
    return document;
  } catch (const nlohmann::json::exception& error) {
    throw Error("the config is not valid JSON: " + detail::json_problem(error));
  }
}

// Multimodal checkpoints keep the language model in a section of its own. Empty for the others.
std::string language_key(const Fields& top) {
  for (const char* key : {"text_config", "language_config", "llm_config"}) {
    if (top.object(key)) return key;
  }
  return "";
}

void require_mla(const Fields& fields, const std::string& model_type) {
  if (model_type.starts_with("dots3_note")) {
    throw Error(model_type + " is not supported: most of its layers use windows, at other sizes");
  }
  if (model_type.starts_with("hy_v4_flash")) {
    throw Error(model_type + " is not supported: some of its layers use windows");
  }
  const std::string name = model_type.empty() ? "this model" : model_type;
  if (fields.has("hybrid_mla_kv_lora_rank")) {
    throw Error(name +
                " is not supported: its layers differ in their sizes (hybrid_mla_kv_lora_rank)");
  }
  if (!fields.flag_or("use_mla", true)) {
    throw Error("use_mla is false, so " + name + " does not use MLA");
  }
  if (!fields.has("kv_lora_rank")) {
    throw Error("the config has no kv_lora_rank, so " + name + " does not use MLA");
  }
}

void read_sizes(const Fields& fields, const Family& family, Model& model) {
  model.heads = fields.integer("num_attention_heads", 1);
  model.hidden_size = fields.integer_or("hidden_size", 0);
  model.q_lora_rank = fields.integer_or("q_lora_rank", 0);
  model.latent_dim = fields.integer("kv_lora_rank", 1);
  model.rope_dim = fields.integer("qk_rope_head_dim", 0);
  if (model.rope_dim % 2 != 0) fields.refuse("qk_rope_head_dim", "even");
  model.nope_dim = fields.integer("qk_nope_head_dim", 1);
  model.value_dim = family.type == "minicpm3" && !fields.has("v_head_dim")
                        ? fields.integer("hidden_size", model.heads) / model.heads
                        : fields.integer("v_head_dim", 1);
  // A model converted from other attention keeps the scale of its old head size.
  const double width = fields.number_or("query_pre_attn_scalar", model.nope_dim + model.rope_dim);
  if (width == 0) fields.refuse("query_pre_attn_scalar", "positive");
  model.softmax_scale = 1 / std::sqrt(width);
  if (model.hidden_size == 0) model.layer_refusal = "its config has no hidden_size";
}

// Kimi, Hunyuan and Bailing each have their own fields for the gate.
OutputGate read_gate(const Fields& fields, const Family& family) {
  const OutputGate usual = family.gate == OutputGate::none ? OutputGate::channel : family.gate;
  const char* const bailings_key = "gated_attention_proj_granularity_type";
  const char* const key = fields.has(bailings_key) ? bailings_key : "gating_type";
  const bool implied = family.gate != OutputGate::none || fields.has(bailings_key);
  if (!fields.flag_or("gated_mla", fields.flag_or("mla_use_output_gate", implied))) {
    return OutputGate::none;
  }
  if (!fields.has(key)) return usual;
  const std::string kind = fields.text_or(key, "");
  if (kind == "headwise" || kind == "head_wise") return OutputGate::head;
  if (kind == "elementwise" || kind == "element_wise") return OutputGate::channel;
  fields.refuse(key, "headwise, head_wise, elementwise or element_wise");
}

void read_parts(const Fields& fields, const Family& family, Model& model) {
  // The norms inside attention ignore rms_norm_eps in most families.
  model.norm_epsilon =
      family.norms_use_config_epsilon ? fields.number_or("rms_norm_eps", 1e-5) : 1e-6;
  model.attention_bias = fields.flag_or("attention_bias", false);
  // Only models that TransMLA converted have this field.
  model.latent_norms = fields.flag_or("qk_latent_layernorm", true);
  model.query_bias = model.attention_bias && fields.has("qk_latent_layernorm");

  const double hidden = model.hidden_size;
  if (fields.flag_or("mla_scale_q_lora", false) && model.q_lora_rank > 0) {
    model.query_scale = std::sqrt(hidden / model.q_lora_rank);
  }
  if (fields.flag_or("mla_scale_kv_lora", false)) {
    model.latent_scale = std::sqrt(hidden / model.latent_dim);
  }
  model.learned_query_scaling = fields.flag_or("ssmax_scaling", family.learns_position_scales);
  model.sinks = fields.flag_or("learnable_sink", family.sinks);
  model.output_gate = read_gate(fields, family);
  if (model.output_gate != OutputGate::none) model.gate_projection = family.gate_projection;
  if (model.output_gate == OutputGate::query && model.q_lora_rank == 0) {
    model.layer_refusal = "its gate reads the query's latent, but it has no q_lora_rank";
  }
}

// Fields that some engine or publisher reads, and that ask for attention which Layer lacks.
void refuse_missing_parts(const Fields& fields, Model& model) {
  struct Part {
    const char* key;
    const char* reason;
  };
  constexpr std::array kParts{
      Part{"attn_logit_softcapping", "it soft-caps attention's logits"},
      Part{"softcap", "it soft-caps attention's logits"},
      Part{"attention_chunk_size", "it attends within chunks"},
      Part{"param_sink_number", "it has learned keys and values as sinks"},
      Part{"clip_qkv", "it clips queries, keys and values"},
  };
  for (const auto [key, reason] : kParts) {
    if (fields.number_or(key, 0) > 0) model.layer_refusal = std::string(reason) + " (" + key + ")";
  }
  constexpr std::array kSwitchedParts{
      Part{"attn_post_proj_norm", "it normalises the output projection's result"},
      Part{"gated_attention", "it has GigaChat's gate"},
      Part{"use_mla_scaling_factor", "it has GigaChat's rescaling of the latents"},
  };
  for (const auto [key, reason] : kSwitchedParts) {
    if (fields.flag_or(key, false)) model.layer_refusal = std::string(reason) + " (" + key + ")";
  }
  if (model.window == 0 && fields.has("sliding_window") && fields.at("sliding_window") > 0 &&
      !fields.has("layer_types") && fields.flag_or("use_sliding_window", true)) {
    model.layer_refusal = "it attends within a window (sliding_window)";
  }
  if (!fields.flag_or("is_causal", true)) model.layer_refusal = "it is not causal (is_causal)";
}

void read_weight_blocks(const Fields& section, Model& model) {
  const auto quantisation = section.object("quantization_config");
  if (!quantisation || !quantisation->has("weight_block_size")) return;
  const auto block = quantisation->numbers("weight_block_size");
  const auto fits = [](double size) { return size >= 1 && size <= Fields::kLargestSize; };
  if (block.size() != 2 || !fits(block[0]) || !fits(block[1])) {
    quantisation->refuse("weight_block_size", "two positive sizes");
  }
  model.weight_block_rows = static_cast<int>(block[0]);
  model.weight_block_columns = static_cast<int>(block[1]);
}

}  // namespace

Model Model::from_json(std::string_view text) {
  nlohmann::json document = parse(text);
  const Fields top(document, "");
  const std::string key = language_key(top);
  nlohmann::json& section = key.empty() ? document : document[key];
  const Fields fields(section, key.empty() ? "" : key + ".");
  const std::string model_type = fields.text_or("model_type", top.text_or("model_type", ""));
  // Kimi Linear and Bailing spell the context their own way.
  if (!fields.has("max_position_embeddings") && fields.has("model_max_length")) {
    section["max_position_embeddings"] = fields.integer("model_max_length", 1, kLargestContext);
  }
  const Family& family = detail::find_family(model_type);
  detail::add_defaults(family, section);
  if (!detail::is_windowed(model_type)) require_mla(fields, model_type);

  Model model;
  model.name = top.text_or("model_type", model_type);
  model.max_context =
      fields.integer_or("max_position_embeddings", Config{}.max_context, kLargestContext);
  const auto dtype_in = [](const Fields& holder, const std::string& fallback) {
    return holder.text_or("dtype", holder.text_or("torch_dtype", fallback));
  };
  if (dtype_in(fields, dtype_in(top, "")) == "float16") model.dtype = DType::float16;

  if (detail::is_windowed(model_type)) {
    detail::read_windowed(model_type, section, fields, model);
  } else {
    read_sizes(fields, family, model);
    read_parts(fields, family, model);
    detail::read_rotary(fields, family, model);
    detail::read_layers(fields, family, model);
  }
  read_weight_blocks(fields.has("quantization_config") ? fields : top, model);
  refuse_missing_parts(fields, model);
  return model;
}

}  // namespace latentia
