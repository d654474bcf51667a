// Which layers use MLA, what they share, and a sparse model's indexer.
#include <algorithm>
#include <string>

#include "model/readers.hpp"

namespace latentia::detail {
namespace {

template <class Item>
std::vector<Item> per_layer(const Fields& fields, const std::string& key, std::vector<Item> items,
                            int layers) {
  if (std::ssize(items) < layers) {
    fields.refuse(key, "a list with an entry for each of " + std::to_string(layers) + " layers");
  }
  items.resize(layers);
  return items;
}

std::vector<LayerKind> mla_layers(const Fields& fields, const Family& family, int total) {
  std::vector<LayerKind> kinds(total, LayerKind::other);
  const auto linear = fields.object("linear_attn_config");
  if (fields.has("layer_types")) {
    const auto types = per_layer(fields, "layer_types", fields.texts("layer_types"), total);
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
  } else if (family.mla_layers == LayerRule::fourth_from_4) {
    for (int layer = 4; layer < total; layer += 4) kinds[layer] = LayerKind::mla;
  } else {
    const int period = fields.has("layer_group_size") ? fields.integer("layer_group_size", 1) : 1;
    for (int layer = period - 1; layer < total; layer += period) kinds[layer] = LayerKind::mla;
  }
  return kinds;
}

void read_layers_without_rope(const Fields& fields, Model& model) {
  const int total = model.total_layers;
  if (fields.has("no_rope_layers")) {
    // Despite its name, the list holds 1 for a layer that rotates.
    const auto rotates =
        per_layer(fields, "no_rope_layers", fields.numbers("no_rope_layers"), total);
    for (int layer = 0; layer < total; ++layer) {
      if (rotates[layer] == 0) model.layers_without_rope.push_back(layer);
    }
  } else if (const int period = fields.integer_or("no_rope_layer_interval", 0); period > 0) {
    for (int layer = period - 1; layer < total; layer += period) {
      model.layers_without_rope.push_back(layer);
    }
  }
}

void read_cache_sources(const Fields& fields, Model& model) {
  const std::string key = "kv_source_layers";
  if (!fields.has(key)) return;
  const auto given = per_layer(fields, key, fields.numbers(key), model.total_layers);
  const auto rotates = [&](int layer) {
    return !std::ranges::binary_search(model.layers_without_rope, layer);
  };
  std::vector<int> sources;
  bool any_shared = false;
  for (int layer = 0; layer < model.total_layers; ++layer) {
    const int source = static_cast<int>(std::clamp<double>(given[layer], 0, layer));
    if (source != given[layer] || given[source] != source ||
        model.layer_kinds[source] != model.layer_kinds[layer] ||
        rotates(source) != rotates(layer)) {
      fields.refuse(key,
                    "for each layer, itself or an earlier layer of its kind that owns a cache");
    }
    sources.push_back(source);
    any_shared |= source != layer;
  }
  if (any_shared) model.cache_sources = std::move(sources);
}

// Some sparse models let a layer reuse the choice of the one before it, and cache no keys for it.
std::vector<bool> layers_with_own_indexer(const Fields& fields, const Family& family, int total) {
  std::vector<bool> own(total, true);
  if (family.indexer_layers == LayerRule::all) return own;
  const char* const list = fields.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  if (fields.has(list) && fields.at(list).is_array()) {
    const auto types = per_layer(fields, list, fields.texts(list), total);
    for (int layer = 0; layer < total; ++layer) {
      own[layer] = types[layer] != "shared" && types[layer] != "S";
    }
    return own;
  }
  const std::string pattern = fields.text_or("index_topk_pattern", "");
  const int usual_period = family.indexer_layers == LayerRule::fourth_from_1 ? 4 : 1;
  const int period = fields.has("index_topk_freq")
                         ? std::max(fields.integer("index_topk_freq", 0), 1)
                         : usual_period;
  const int offset =
      fields.has("index_skip_topk_offset") ? fields.integer("index_skip_topk_offset", 0) : 2;
  for (int layer = 0; layer < total; ++layer) {
    own[layer] = layer < std::ssize(pattern) ? pattern[layer] != 'S'
                                             : std::max(layer - offset + 1, 0) % period == 0;
  }
  return own;
}

void read_indexer_parts(const Fields& fields, const Family& family, Model& model) {
  model.indexer_heads = fields.integer_or("index_n_heads", fields.integer_or("index_num_heads", 0));
  model.indexer_top_k = fields.integer_or("index_topk", 0, kLargestContext);
  model.indexer_pool = fields.integer_or("index_kpool", 1);
  if (model.indexer_top_k % model.indexer_pool != 0) {
    fields.refuse("index_kpool", "a divisor of index_topk");
  }
  if (family.indexer_uses_config_epsilon) {
    model.indexer_norm_epsilon = fields.number_or("rms_norm_eps", 1e-5);
  }
  model.indexer_rotates_last = family.indexer_rotates_last;
  if (model.rotary_style != RotaryStyle::none) {
    model.indexer_rotary_style = fields.flag_or("indexer_rope_interleave", false)
                                     ? RotaryStyle::interleaved
                                     : RotaryStyle::half_split;
  }

  if (model.indexer_heads == 0 || model.indexer_top_k == 0) {
    model.layer_refusal = "its config lacks the indexer's index_n_heads or index_topk";
  } else if (model.indexer_dim < model.rope_dim && model.rotary_style != RotaryStyle::none) {
    model.layer_refusal = "its indexer's keys are narrower than the rotary part (index_head_dim)";
  } else if (!fields.flag_or("index_kpool_always_select_tail", true)) {
    model.layer_refusal = "its tokens may not see themselves (index_kpool_always_select_tail)";
  }
}

void read_indexer(const Fields& top, const Family& family, Model& model) {
  const auto section = top.object("dsa_config");
  const Fields& fields = section ? *section : top;
  model.indexer_dim = fields.integer_or("index_head_dim", 0);
  if (model.indexer_dim == 0) {
    if (fields.has("index_topk")) model.layer_refusal = "it has index_topk but no index_head_dim";
    return;
  }
  read_indexer_parts(fields, family, model);
  if (section) model.layer_refusal = "it has Kimi K3.1's indexer (dsa_config)";
  const auto own = layers_with_own_indexer(fields, family, model.total_layers);
  for (int layer = 0; layer < model.total_layers; ++layer) {
    if (model.layer_kinds[layer] != LayerKind::mla) continue;
    if (own[layer]) {
      model.layer_kinds[layer] = LayerKind::mla_with_indexer;
      ++model.indexer_layers;
    } else if (model.indexer_layers == 0) {
      model.layer_refusal = "its first MLA layer has no indexer, and no earlier picks to reuse";
    }
  }
}

}  // namespace

void read_layers(const Fields& fields, const Family& family, Model& model) {
  model.total_layers = family.two_blocks_a_layer && fields.has("num_layers")
                           ? 2 * fields.integer("num_layers", 1)
                           : fields.integer("num_hidden_layers", 1);
  const char* const drafts =
      fields.has("num_nextn_predict_layers") ? "num_nextn_predict_layers" : "num_mtp_layers";
  model.draft_layers = fields.integer_or(drafts, 0);
  model.layer_kinds = mla_layers(fields, family, model.total_layers);
  model.layers = static_cast<int>(std::ranges::count(model.layer_kinds, LayerKind::mla));
  if (model.layers == 0) throw Error("none of the config's layers is an MLA layer");
  read_layers_without_rope(fields, model);
  read_cache_sources(fields, model);
  read_indexer(fields, family, model);
}

}  // namespace latentia::detail
