// What a `model_type` implies and its configs do not say, as transformers 5.27 has it.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "latentia/model.hpp"

namespace latentia::detail {

// Which layers use MLA, or have an indexer of their own, where the config does not list them.
enum class LayerRule : std::uint8_t { from_config, fourth_from_4, fourth_from_1, all };

struct Family {
  std::string_view type;
  // JSON members: the defaults of transformers' config class that differ from DeepSeek-V3's.
  std::string_view defaults = {};
  // Set where transformers fixes the pairs, whatever rope_interleave says.
  std::optional<RotaryStyle> rotary_style = {};
  LayerRule mla_layers = LayerRule::from_config;
  LayerRule indexer_layers = LayerRule::from_config;
  OutputGate gate = OutputGate::none;
  std::string_view gate_projection = "g_proj";
  bool two_blocks_a_layer = false;
  bool norms_use_config_epsilon = false;
  bool sinks = false;
  bool learns_position_scales = false;  // Both the queries' and the rotary frequencies'.
  bool indexer_rotates_last = false;
  bool indexer_uses_config_epsilon = false;
};

// An unknown type has no defaults, and only the parts that its config names.
const Family& find_family(std::string_view model_type);

// Adds the fields that a config leaves to its family.
void add_defaults(const Family& family, nlohmann::json& section);

}  // namespace latentia::detail
