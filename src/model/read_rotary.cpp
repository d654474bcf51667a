// The rotary embedding, and the scales that come with stretching it.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

#include "model/readers.hpp"

namespace latentia::detail {
namespace {

double plain_frequency(const Model& model, int pair) {
  return std::pow(model.rope_theta, -2.0 * pair / model.rope_dim);
}

std::vector<float> frequencies(const Model& model, const std::vector<double>& divisors) {
  std::vector<float> values(divisors.size());
  for (int pair = 0; pair < std::ssize(divisors); ++pair) {
    values[pair] = static_cast<float>(plain_frequency(model, pair) / divisors[pair]);
  }
  return values;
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

std::vector<double> longrope_divisors(const Fields& rope, const char* key, const Model& model) {
  auto divisors = rope.numbers(key);
  if (std::ssize(divisors) != model.rope_dim / 2 ||
      std::ranges::any_of(divisors, [](double divisor) { return divisor <= 0; })) {
    rope.refuse(key, std::to_string(model.rope_dim / 2) + " positive numbers");
  }
  return divisors;
}

// Llama 3 blends as YaRN does, but by how often a pair turns and not by its number.
std::vector<double> llama3_divisors(const Fields& rope, const Model& model) {
  const double low = rope.number_or("low_freq_factor", 1);
  const double high = rope.number_or("high_freq_factor", low + 3);
  if (high <= low) rope.refuse("high_freq_factor", "greater than low_freq_factor");
  std::vector<double> divisors(model.rope_dim / 2);
  for (int pair = 0; pair < std::ssize(divisors); ++pair) {
    const double turns =
        model.original_context * plain_frequency(model, pair) / 2 / std::numbers::pi;
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    divisors[pair] = 1 / ((1 - kept) / model.rope_factor + kept);
  }
  return divisors;
}

// Sets the scales, and returns what divides each pair's frequency.
std::vector<double> read_rope_scaling(const Fields& fields, const Fields& rope, Model& model) {
  const std::string& type = model.rope_type;
  if (type != "dynamic") {  // That type starts to stretch where the context ends.
    model.original_context = fields.integer_or(
        "original_max_position_embeddings",
        rope.integer_or("original_max_position_embeddings", model.max_context, kLargestContext),
        kLargestContext);
  }
  model.rope_factor =
      rope.number_or("factor", static_cast<double>(model.max_context) / model.original_context);
  if (model.rope_factor <= 0) rope.refuse("factor", "positive");
  // Mistral's configs switch off YaRN's correction of magnitudes, and keep its frequencies.
  const bool corrects = rope.flag_or("apply_yarn_scaling", true);
  if (corrects) {
    const double magnitude = yarn_magnitude(model.rope_factor, rope.number_or("mscale_all_dim", 0));
    model.softmax_scale *= magnitude * magnitude;
  }

  if (type == "yarn") {
    const double usual = corrects ? yarn_rotary_scale(rope, model.rope_factor) : 1;
    model.rotary_scale =
        rope.number_or("attention_factor", usual * rope.number_or("attn_factor", 1));
    if (rope.number_or("extrapolation_factor", 1) != 1) {
      model.layer_refusal = "it reweights YaRN's blend (extrapolation_factor)";
    }
    return yarn_divisors(rope, model);
  }
  if (type == "longrope") {
    const double stretch = std::log(std::max(model.rope_factor, 1.0));
    model.rotary_scale = rope.number_or(
        "attention_factor", std::sqrt(1 + stretch / std::log(std::max(model.original_context, 2))));
    auto divisors = longrope_divisors(rope, "short_factor", model);
    if (rope.has("long_factor") && rope.numbers("long_factor") != divisors) {
      model.long_inverse_frequencies =
          frequencies(model, longrope_divisors(rope, "long_factor", model));
    }
    return divisors;
  }
  if (type == "llama3") return llama3_divisors(rope, model);

  std::vector<double> divisors(model.rope_dim / 2, type == "dynamic" ? 1 : model.rope_factor);
  if (type == "proportional") {
    const double share = rope.number_or("partial_rotary_factor", 1);
    const auto turning = static_cast<int>(std::min(share, 1.0) * model.rope_dim / 2);
    std::fill(divisors.begin() + turning, divisors.end(), std::numeric_limits<double>::infinity());
  } else if (type != "linear" && type != "dynamic") {
    model.layer_refusal = "its rope type is \"" + type +
                          "\"; default, linear, dynamic, yarn, longrope, llama3 and proportional "
                          "are supported";
  }
  return divisors;
}

// Configs give the rotary part as all of itself, or as its share of the whole key.
void check_rotated_share(const Fields& holder, Model& model) {
  const double share = holder.number_or("partial_rotary_factor", 1);
  if (share != 1 && std::abs(share * (model.nope_dim + model.rope_dim) - model.rope_dim) >= 1) {
    model.layer_refusal = "it rotates only some of qk_rope_head_dim (partial_rotary_factor)";
  }
}

void read_query_scaling(const Fields& fields, const std::optional<Fields>& rope, Model& model) {
  const auto section = fields.object("llama_4_scaling");
  const std::optional<Fields>& holder = section ? section : rope;
  if (!holder) return;
  model.query_scaling_beta = holder->number_or(section ? "beta" : "llama_4_scaling_beta", 0);
  if (model.query_scaling_beta == 0) return;
  model.query_scaling_period = holder->integer_or("original_max_position_embeddings",
                                                  model.original_context, kLargestContext);
}

std::optional<Fields> rope_section(const Fields& fields) {
  auto rope = fields.object("rope_scaling");
  if (!rope || rope->empty()) rope = fields.object("rope_parameters");
  // A model with several types of layer may give each type its own.
  for (const char* type : {"indexed_attention", "full_attention"}) {
    if (rope && rope->has(type)) return rope->object(type);
  }
  return rope;
}

}  // namespace

void read_rotary(const Fields& fields, const Family& family, Model& model) {
  const auto rope = rope_section(fields);
  const auto holder_of = [&](const char* key) { return rope && rope->has(key) ? *rope : fields; };
  model.rope_theta = holder_of("rope_theta").number_or("rope_theta", 10000);
  if (model.rope_theta <= 1) holder_of("rope_theta").refuse("rope_theta", "greater than 1");
  model.rope_type = rope ? rope->text_or("rope_type", rope->text_or("type", "default")) : "default";
  if (model.rope_type == "deepseek_yarn") model.rope_type = "yarn";  // As engines rewrite it.
  model.original_context = model.max_context;

  std::vector<double> divisors(model.rope_dim / 2, 1.0);
  if (model.rope_dim == 0 || fields.flag_or("mla_use_nope", false)) {
    model.rotary_style = RotaryStyle::none;
  } else {
    model.rotary_style = family.rotary_style.value_or(fields.flag_or("rope_interleave", true)
                                                          ? RotaryStyle::interleaved
                                                          : RotaryStyle::half_split);
    if (rope && model.rope_type != "default") divisors = read_rope_scaling(fields, *rope, model);
    if (model.rope_type != "proportional") {
      check_rotated_share(holder_of("partial_rotary_factor"), model);
    }
  }
  model.inverse_frequencies = frequencies(model, divisors);
  model.learned_rotary = fields.flag_or("lerope", family.learns_position_scales);
  read_query_scaling(fields, rope, model);
}

}  // namespace latentia::detail
