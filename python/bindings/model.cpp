#include "model.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/message.hpp"

namespace latentia::python {
namespace {

constexpr std::array<std::pair<const char*, int Model::*>, 22> kIntegerFields{{
    {"layers", &Model::layers},
    {"total_layers", &Model::total_layers},
    {"draft_layers", &Model::draft_layers},
    {"heads", &Model::heads},
    {"latent_dim", &Model::latent_dim},
    {"rope_dim", &Model::rope_dim},
    {"nope_dim", &Model::nope_dim},
    {"value_dim", &Model::value_dim},
    {"max_context", &Model::max_context},
    {"hidden_size", &Model::hidden_size},
    {"original_context", &Model::original_context},
    {"indexer_layers", &Model::indexer_layers},
    {"indexer_dim", &Model::indexer_dim},
    {"indexer_top_k", &Model::indexer_top_k},
    {"indexer_heads", &Model::indexer_heads},
    {"indexer_pool", &Model::indexer_pool},
    {"query_scaling_period", &Model::query_scaling_period},
    {"window", &Model::window},
    {"output_groups", &Model::output_groups},
    {"output_rank", &Model::output_rank},
    {"weight_block_rows", &Model::weight_block_rows},
    {"weight_block_columns", &Model::weight_block_columns},
}};

constexpr std::array<std::pair<const char*, std::vector<int> Model::*>, 3> kLayerLists{{
    {"compress_ratios", &Model::compress_ratios},
    {"cache_sources", &Model::cache_sources},
    {"layers_without_rope", &Model::layers_without_rope},
}};

// In the order of OutputGate.
constexpr std::array<std::string_view, 4> kOutputGates{"none", "head", "channel", "query"};

// In the order of LayerKind.
constexpr std::array<std::string_view, 3> kLayerKinds{"other", "mla", "mla_with_indexer"};

nb::dict fields_of(const Model& model) {
  nb::dict fields;
  for (const auto& [name, member] : kIntegerFields) fields[name] = model.*member;
  nb::list kinds;
  for (const LayerKind kind : model.layer_kinds) kinds.append(kLayerKinds.at(std::size_t(kind)));
  fields["layer_kinds"] = nb::tuple(kinds);
  fields["name"] = model.name;
  fields["softmax_scale"] = model.softmax_scale;
  fields["dtype"] = to_python(model.dtype);
  fields["q_lora_rank"] = model.q_lora_rank > 0 ? nb::cast(model.q_lora_rank) : nb::none();
  fields["norm_epsilon"] = model.norm_epsilon;
  fields["attention_bias"] = model.attention_bias;
  fields["rotary_style"] = name_of(model.rotary_style);
  fields["rope_type"] = model.rope_type;
  fields["rope_theta"] = model.rope_theta;
  fields["rope_factor"] = model.rope_factor;
  fields["inverse_frequencies"] = nb::tuple(nb::cast(model.inverse_frequencies));
  fields["rotary_scale"] = model.rotary_scale;
  for (const auto& [name, member] : kLayerLists) fields[name] = nb::tuple(nb::cast(model.*member));
  fields["output_gate"] = kOutputGates.at(std::size_t(model.output_gate));
  fields["long_inverse_frequencies"] = nb::tuple(nb::cast(model.long_inverse_frequencies));
  fields["window_inverse_frequencies"] = nb::tuple(nb::cast(model.window_inverse_frequencies));
  fields["indexer_rotary_style"] = name_of(model.indexer_rotary_style);
  fields["latent_norms"] = model.latent_norms;
  fields["query_bias"] = model.query_bias;
  fields["query_scale"] = model.query_scale;
  fields["latent_scale"] = model.latent_scale;
  fields["query_scaling_beta"] = model.query_scaling_beta;
  fields["learned_query_scaling"] = model.learned_query_scaling;
  fields["gate_projection"] = model.gate_projection;
  fields["sinks"] = model.sinks;
  fields["learned_rotary"] = model.learned_rotary;
  fields["indexer_norm_epsilon"] = model.indexer_norm_epsilon;
  fields["indexer_rotates_last"] = model.indexer_rotates_last;
  fields["layer_refusal"] =
      model.layer_refusal.empty() ? nb::none() : nb::cast(model.layer_refusal);
  return fields;
}

// The package hands over latentia.Model as it is imported, so the extension never imports it.
// The reference is never dropped, since the interpreter may be gone when statics are destroyed.
nb::handle& model_class() {
  static nb::handle type;
  return type;
}

}  // namespace

Model model_from(nb::handle model) {
  if (!model_class().is_valid() || !nb::isinstance(model, model_class())) {
    detail::fail("model is a ", class_name(model), "; it must be a latentia.Model");
  }
  Model result;
  for (const auto& [name, member] : kIntegerFields) {
    result.*member = field_as<int>(model, name);
  }
  for (const auto& [name, member] : kLayerLists) {
    result.*member = field_as<std::vector<int>>(model, name);
  }
  for (const auto& kind : field_as<std::vector<std::string>>(model, "layer_kinds")) {
    const auto* found = std::ranges::find(kLayerKinds, kind);
    if (found == kLayerKinds.end()) detail::fail("layer_kinds holds ", "'", kind, "'");
    result.layer_kinds.push_back(static_cast<LayerKind>(found - kLayerKinds.begin()));
  }
  result.name = field_as<std::string>(model, "name");
  result.layer_refusal = field_as<std::optional<std::string>>(model, "layer_refusal").value_or("");
  result.softmax_scale = field_as<double>(model, "softmax_scale");
  result.dtype = dtype_from(model.attr("dtype"));
  return result;
}

void bind_model(nb::module_& module) {
  module.def("set_model_class", [](nb::type_object type) { model_class() = type.release(); });
  module.def("model_from_json",
             [](std::string_view text) { return fields_of(Model::from_json(text)); });
  module.def("model_from_config", [](const nb::bytes& source) {
    return fields_of(Model::from_config({source.c_str(), source.size()}));
  });
  module.def("model_presets", &Model::presets);
  module.def("model_config", [](nb::handle model, int tensor_parallel) {
    return to_python(model_from(model).config(tensor_parallel));
  });
  module.def("model_layer_config", [](nb::handle model, int layer, int tensor_parallel) {
    return to_python(model_from(model).layer_config(layer, tensor_parallel));
  });
  module.def("model_window_reach",
             [](nb::handle model) { return model_from(model).window_reach(); });
  module.def("model_window_pages", [](nb::handle model, nb::handle page_size, nb::handle tokens) {
    return model_from(model).window_pages(integer_from(page_size, "page_size"),
                                          integer_from(tokens, "new_tokens"));
  });
  module.def("require_windowed", [](nb::handle model, nb::handle config) {
    model_from(model).require_windowed(config_from(config));
  });
  module.def("model_cache_bytes_per_token", [](nb::handle model, nb::handle format) {
    return model_from(model).cache_bytes_per_token(cache_format_from(format));
  });
}

}  // namespace latentia::python
