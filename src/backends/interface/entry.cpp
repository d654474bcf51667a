#include "backends/interface/entry.hpp"

#include <array>

#include "base/message.hpp"

namespace latentia {

std::string_view name_of(Operation operation) {
  constexpr std::array kNames{"decode", "prefill",      "sparse", "indexer",       "locate",
                              "append", "fused_append", "gather", "keep_accepted", "merge"};
  return kNames.at(static_cast<std::size_t>(operation));
}

namespace detail {

std::string_view name_of(Feature feature) {
  constexpr std::array kNames{"batch_invariant", "tree_mask",   "rope_in_value", "lengths",
                              "sinks",           "extra",       "max_logits",    "empty_lse",
                              "shared_prefixes", "fp8_products"};
  return kNames.at(static_cast<std::size_t>(feature));
}

FeatureSet features_of(const Config& config, Operation /*operation*/) {
  FeatureSet features;
  if (config.batch_invariant) features.insert(Feature::batch_invariant);
  if (config.rope_in_value) features.insert(Feature::rope_in_value);
  return features;
}

Refusal unless_cpu(const DeviceInfo& device) {
  if (device.device.type == DeviceType::cpu) return std::nullopt;
  return message("device is ", name_of(device.device), "; it must be cpu");
}

Refusal undeclared(const KernelTraits& traits, CacheFormat format, FeatureSet features) {
  if (!traits.formats.contains(format)) {
    std::string valid;
    for (const CacheFormat known : traits.formats.members()) {
      append_item(valid, message("'", name_of(known), "'"));
    }
    return message("cache_format is '", name_of(format), "'; it must be ", valid);
  }
  const FeatureSet missing = features - traits.features;
  if (missing.empty()) return std::nullopt;
  return message("it does not take ", name_of(missing.members().front()));
}

}  // namespace detail
}  // namespace latentia
