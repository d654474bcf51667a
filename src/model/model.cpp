#include "latentia/model.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <utility>

#include "base/message.hpp"

namespace latentia {
namespace {

struct Preset {
  std::string_view name;
  std::string_view fields;  // What differs from kCommonFields.
};

// The parser keeps the last of two equal keys, so a preset's fields override these.
constexpr std::string_view kCommonFields = R"(
  "hidden_size": 7168, "num_hidden_layers": 61, "max_position_embeddings": 163840,
  "q_lora_rank": 1536, "kv_lora_rank": 512,
  "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
  "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                   "mscale": 1, "mscale_all_dim": 1},)";

constexpr std::array kPresets{
    Preset{"deepseek-v2-lite", R"(
      "num_attention_heads": 16, "num_hidden_layers": 27, "hidden_size": 2048, "q_lora_rank": null,
      "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                       "mscale": 0.707, "mscale_all_dim": 0.707})"},
    Preset{"deepseek-v3", R"("num_attention_heads": 128, "num_nextn_predict_layers": 1)"},
    Preset{"deepseek-v3.2", R"(
      "num_attention_heads": 128, "num_nextn_predict_layers": 1,
      "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048)"},
    Preset{"deepseek-v4-flash", R"(
      "model_type": "deepseek_v4", "num_hidden_layers": 43, "hidden_size": 4096,
      "q_lora_rank": 1024, "max_position_embeddings": 1048576,
      "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
      "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
        128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
        4])"},
    Preset{"deepseek-v4-pro", R"(
      "model_type": "deepseek_v4", "num_attention_heads": 128, "o_groups": 16, "index_topk": 1024,
      "max_position_embeddings": 1048576,
      "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
      "compress_ratios": [128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
        4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
        128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4])"},
    Preset{"kimi-k2.5", R"(
      "num_attention_heads": 64, "max_position_embeddings": 262144, "rope_theta": 50000,
      "rope_scaling": {"type": "yarn", "factor": 64, "original_max_position_embeddings": 4096,
                       "mscale": 1, "mscale_all_dim": 1})"},
    Preset{"kimi-k3", R"(
      "num_attention_heads": 96, "num_hidden_layers": 93, "max_position_embeddings": 1048576,
      "rope_scaling": null, "mla_use_nope": true, "mla_use_output_gate": true,
      "linear_attn_config": {"full_attn_layers": [4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48,
                                                  52, 56, 60, 64, 68, 72, 76, 80, 84, 88, 92, 93]})"},
    Preset{"glm-5", R"(
      "num_attention_heads": 64, "num_hidden_layers": 78, "num_nextn_predict_layers": 1,
      "hidden_size": 6144, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256,
      "max_position_embeddings": 202752, "rope_scaling": null, "rope_theta": 1000000,
      "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
      "indexer_rope_interleave": true)"},
    Preset{"glm-5.2", R"(
      "model_type": "glm_moe_dsa", "num_hidden_layers": 78, "num_nextn_predict_layers": 1,
      "hidden_size": 6144, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256,
      "max_position_embeddings": 1048576, "rope_scaling": null, "rope_theta": 8000000,
      "index_topk_freq": 4, "index_skip_topk_offset": 3)"},
    Preset{"glm-4.7-flash", R"(
      "num_attention_heads": 20, "num_hidden_layers": 47, "num_nextn_predict_layers": 1,
      "hidden_size": 2048, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
      "max_position_embeddings": 202752, "rope_scaling": null, "rope_theta": 1000000)"},
    Preset{"mistral-small-4", R"(
      "num_attention_heads": 32, "num_hidden_layers": 36, "hidden_size": 4096, "q_lora_rank": 1024,
      "kv_lora_rank": 256, "qk_nope_head_dim": 64, "max_position_embeddings": 1048576,
      "rope_scaling": {"type": "yarn", "factor": 128, "original_max_position_embeddings": 8192,
                       "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1})"},
};

// Configs run to a few hundred kilobytes. Anything larger is weights, given by mistake.
constexpr std::size_t kLargestConfigBytes = std::size_t{16} << 20;

Model from_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot read " + path.string());
  try {
    std::string text;
    std::array<char, 1 << 14> block{};
    while (file.read(block.data(), block.size()).gcount() > 0) {
      text.append(block.data(), file.gcount());
      if (text.size() > kLargestConfigBytes) throw Error("over 16 MiB, too large for a config");
    }
    return Model::from_json(text);
  } catch (const Error& error) {
    throw Error(path.string() + ": " + error.what());
  }
}

Model from_preset(const std::string& name) {
  std::string known;
  for (const Preset& preset : kPresets) {
    const auto lower = [](unsigned char letter) { return std::tolower(letter); };
    if (std::ranges::equal(name, preset.name, {}, lower)) {
      Model model =
          Model::from_json("{" + std::string(kCommonFields) + std::string(preset.fields) + "}");
      model.name = preset.name;
      return model;
    }
    known += (known.empty() ? "" : ", ") + std::string(preset.name);
  }
  throw Error("model \"" + name + "\" is not a file, a folder or a preset (" + known + ")");
}

}  // namespace

Model Model::from_config(const std::string& source) {
  const std::filesystem::path path(source);
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return from_file(path / "config.json");
  return std::filesystem::exists(path, ignored) ? from_file(path) : from_preset(source);
}

std::vector<std::string> Model::presets() {
  std::vector<std::string> names;
  names.reserve(kPresets.size());
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

bool Model::shares_cache(int layer) const {
  return layer >= 0 && layer < std::ssize(cache_sources) && cache_sources[layer] != layer;
}

std::int64_t Model::cache_bytes_per_token(CacheFormat format) const {
  const auto row_bytes = [format](Config whole) {
    whole.cache_format = format;
    return cache_row_bytes(whole);
  };
  const std::int64_t usual = row_bytes(config());
  if (window > 0) {
    require_windowed(config());
    const std::int64_t page_size = config().page_size;
    std::int64_t page_rows = 0;
    for (int layer = 0; layer < layers && layer < std::ssize(compress_ratios); ++layer) {
      const int ratio = compress_ratios[layer];
      page_rows += ratio == 0 ? 0 : page_size / ratio;
    }
    return (page_rows * usual + page_size - 1) / page_size;
  }
  std::int64_t bytes = layers * usual;
  for (int layer = 0; layer < std::ssize(layer_kinds); ++layer) {
    if (layer_kinds[layer] == LayerKind::other) continue;
    bytes -= usual - (shares_cache(layer) ? 0 : row_bytes(layer_config(layer)));
  }
  return bytes;
}

Config Model::layer_config(int layer, int tensor_parallel) const {
  detail::require_range("layer", layer, 0, std::ssize(layer_kinds) + draft_layers - 1);
  if (layer < std::ssize(layer_kinds) && layer_kinds[layer] == LayerKind::other) {
    detail::fail("layer ", layer, " is not an MLA layer; see layer_kinds");
  }
  Config result = config(tensor_parallel);
  if (std::ranges::count(layers_without_rope, layer) > 0) {
    result.nope_dim += std::exchange(result.rope_dim, 0);
  }
  return result;
}

Config Model::config(int tensor_parallel) const {
  if (tensor_parallel < 1 || heads % tensor_parallel != 0) {
    detail::fail("tensor_parallel is ", tensor_parallel, "; it must divide the model's ", heads,
                 " heads");
  }
  Config result;
  result.heads = heads / tensor_parallel;
  result.softmax_scale = softmax_scale;
  result.latent_dim = latent_dim;
  result.rope_dim = rope_dim;
  result.nope_dim = nope_dim;
  result.value_dim = value_dim;
  result.dtype = dtype;
  result.max_context = max_context;
  result.rope_in_value = window > 0;
  // A page holds whole compressed rows.
  for (const int ratio : compress_ratios) {
    result.page_size = std::lcm(result.page_size, std::max(ratio, 1));
  }
  return result;
}

}  // namespace latentia
