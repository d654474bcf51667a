#include "model/families.hpp"

#include <algorithm>
#include <array>
#include <string>

namespace latentia::detail {
namespace {

constexpr std::string_view kDeepSeekV3 = R"(
  "num_attention_heads": 128, "num_hidden_layers": 61, "hidden_size": 7168,
  "max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512,
  "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128)";

constexpr Family kUnknown{};

constexpr std::array kFamilies{
    Family{.type = "axk1", .defaults = R"(
             "num_attention_heads": 64, "max_position_embeddings": 32768)"},
    Family{.type = "axk2",
           .defaults = R"(
             "num_attention_heads": 32, "num_hidden_layers": 48, "hidden_size": 2048,
             "max_position_embeddings": 131072, "q_lora_rank": 384, "kv_lora_rank": 128,
             "qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 64,
             "index_n_heads": 16, "index_head_dim": 128, "index_topk": 2048)",
           .rotary_style = RotaryStyle::interleaved,
           .indexer_layers = LayerRule::all,
           .gate = OutputGate::query,
           .gate_projection = "q_gate_proj"},
    Family{.type = "bailing_hybrid",
           .defaults = R"(
             "num_attention_heads": 32, "num_hidden_layers": 42, "hidden_size": 2560,
             "max_position_embeddings": 262144, "q_lora_rank": null, "rope_theta": 6000000,
             "layer_group_size": 6, "num_mtp_layers": 1)",
           .rotary_style = RotaryStyle::interleaved,
           .gate = OutputGate::head},
    Family{.type = "deepseek_v2",
           .defaults = R"(
             "num_attention_heads": 32, "num_hidden_layers": 32, "hidden_size": 4096,
             "max_position_embeddings": 2048)",
           .rotary_style = RotaryStyle::interleaved},
    Family{.type = "deepseek_v3", .defaults = R"("num_mtp_layers": 1)"},
    Family{.type = "deepseek_v32",
           .defaults = R"(
             "max_position_embeddings": 163840, "index_n_heads": 64, "index_head_dim": 128,
             "index_topk": 2048)",
           .rotary_style = RotaryStyle::interleaved},
    Family{.type = "glm4_moe_lite", .defaults = R"(
             "num_attention_heads": 20, "num_hidden_layers": 47, "hidden_size": 2048,
             "max_position_embeddings": 202752, "q_lora_rank": 768, "qk_nope_head_dim": 192,
             "v_head_dim": 256)"},
    Family{.type = "glm5_next",
           .defaults = R"(
             "num_attention_heads": 64, "num_hidden_layers": 45, "hidden_size": 4096,
             "max_position_embeddings": 1048576, "qk_rope_head_dim": 0, "qk_nope_head_dim": 256,
             "v_head_dim": 256, "layer_group_size": 4, "index_kpool": 16, "index_n_heads": 32,
             "index_head_dim": 128, "index_topk": 2048)",
           .norms_use_config_epsilon = true},
    Family{.type = "glm_moe_dsa",
           .defaults = R"(
             "num_attention_heads": 64, "num_hidden_layers": 78, "hidden_size": 6144,
             "max_position_embeddings": 202752, "q_lora_rank": 2048, "qk_nope_head_dim": 192,
             "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
             "indexer_rope_interleave": true)",
           .rotary_style = RotaryStyle::interleaved},
    Family{.type = "hy_v4",
           .defaults = R"(
             "num_attention_heads": 32, "num_hidden_layers": 34, "hidden_size": 2816,
             "max_position_embeddings": 262144, "qk_nope_head_dim": 192, "v_head_dim": 256,
             "index_n_heads": 16, "index_head_dim": 128, "index_topk": 2048,
             "indexer_rope_interleave": true)",
           .rotary_style = RotaryStyle::interleaved,
           .indexer_layers = LayerRule::fourth_from_1,
           .gate = OutputGate::channel,
           .gate_projection = "gate_proj",
           .sinks = true,
           .indexer_rotates_last = true,
           .indexer_uses_config_epsilon = true},
    Family{.type = "hy_v4_vl",
           .defaults = R"(
             "num_attention_heads": 64, "num_hidden_layers": 78, "hidden_size": 6144,
             "max_position_embeddings": 262144, "q_lora_rank": 2048, "qk_nope_head_dim": 192,
             "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
             "indexer_rope_interleave": true)",
           .rotary_style = RotaryStyle::interleaved,
           .indexer_layers = LayerRule::fourth_from_1,
           .gate = OutputGate::channel,
           .gate_projection = "gate_proj",
           .norms_use_config_epsilon = true,
           .sinks = true,
           .indexer_rotates_last = true,
           .indexer_uses_config_epsilon = true},
    Family{.type = "kimi_k2", .defaults = R"("num_mtp_layers": 1)"},
    Family{.type = "kimi_k25", .defaults = R"("num_mtp_layers": 1)"},
    Family{.type = "kimi_linear",
           .defaults = R"(
             "num_attention_heads": 32, "num_hidden_layers": 27, "hidden_size": 2304,
             "max_position_embeddings": 1048576, "q_lora_rank": null, "mla_use_nope": true)",
           .mla_layers = LayerRule::fourth_from_4},
    Family{.type = "longcat_flash",
           .defaults = R"(
             "num_attention_heads": 64, "num_hidden_layers": 56, "hidden_size": 6144,
             "max_position_embeddings": 131072, "rope_theta": 10000000,
             "mla_scale_q_lora": true, "mla_scale_kv_lora": true)",
           .rotary_style = RotaryStyle::interleaved,
           .two_blocks_a_layer = true},
    Family{.type = "minicpm3",
           .defaults = R"(
             "num_attention_heads": 40, "num_hidden_layers": 62, "hidden_size": 2560,
             "max_position_embeddings": 32768, "q_lora_rank": 768, "kv_lora_rank": 256,
             "qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": null)",
           .rotary_style = RotaryStyle::half_split},
    Family{.type = "mistral4", .defaults = R"(
             "num_attention_heads": 32, "num_hidden_layers": 36, "hidden_size": 4096,
             "max_position_embeddings": 1048576, "q_lora_rank": 1024, "kv_lora_rank": 256,
             "qk_nope_head_dim": 64, "rope_parameters": {"rope_type": "yarn",
             "rope_theta": 10000, "factor": 128, "original_max_position_embeddings": 8192,
             "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1})"},
    Family{.type = "mistral_large4",
           .defaults = R"(
             "num_attention_heads": 64, "num_hidden_layers": 72, "hidden_size": 6144,
             "max_position_embeddings": 1048576, "q_lora_rank": null, "qk_nope_head_dim": 64,
             "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
             "indexer_rope_interleave": true, "no_rope_layer_interval": 4,
             "rope_parameters": {"rope_type": "yarn", "rope_theta": 10000, "factor": 2048,
             "original_max_position_embeddings": 512, "attention_factor": 1})",
           .rotary_style = RotaryStyle::interleaved,
           .norms_use_config_epsilon = true,
           .learns_position_scales = true},
    Family{.type = "sarvam_mla", .defaults = R"(
             "num_attention_heads": 64, "num_hidden_layers": 32, "hidden_size": 4096,
             "q_lora_rank": null)"},
    Family{.type = "youtu", .defaults = R"(
             "num_attention_heads": 16, "num_hidden_layers": 32, "hidden_size": 2048,
             "max_position_embeddings": 131072)"},
};

nlohmann::json members(std::string_view text) {
  return nlohmann::json::parse(std::string("{").append(text).append("}"));
}

}  // namespace

const Family& find_family(std::string_view model_type) {
  // A multimodal model's language section is named after it.
  constexpr std::string_view kSuffix = "_text";
  if (model_type.ends_with(kSuffix)) model_type.remove_suffix(kSuffix.size());
  const auto* found = std::ranges::find(kFamilies, model_type, &Family::type);
  return found == kFamilies.end() ? kUnknown : *found;
}

void add_defaults(const Family& family, nlohmann::json& section) {
  if (family.type.empty()) return;
  nlohmann::json defaults = members(kDeepSeekV3);
  defaults.update(members(family.defaults));
  // These mean their family's default when null too, where a null size means that a part is absent.
  for (const char* key : {"rope_parameters", "rope_theta"}) {
    if (section.contains(key) && section[key].is_null()) section.erase(key);
  }
  for (const auto& [key, value] : defaults.items()) section.emplace(key, value);
}

}  // namespace latentia::detail
