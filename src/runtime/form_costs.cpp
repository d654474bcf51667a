#include <algorithm>

#include "latentia/step.hpp"

namespace latentia {

FormCosts measured_form_costs(DeviceType device) {
  if (device == DeviceType::cuda) {
    // An H100 80GB HBM3.
    return {.absorbed_launch = 1.58e-5,
            .absorb_flop = 5.79e-15,
            .decode_flop = 1.33e-15,
            .expanded_launch = 1.82e-5,
            .gather_byte = 1.44e-12,
            .expand_flop = 1.69e-15,
            .prefill_flop = 1.21e-15,
            .prefill_tile = 128};
  }
  // One core of an AMD EPYC with AVX-512 BF16. Only the ratios matter.
  return {.absorbed_launch = 1.82e-3,
          .absorb_flop = 1.3e-11,
          .decode_flop = 6.1e-12,
          .expanded_launch = 5.71e-4,
          .gather_byte = 0,
          .expand_flop = 6.72e-12,
          .prefill_flop = 6.45e-12,
          .prefill_tile = 16};
}

double form_seconds(const Config& config, const FormCosts& costs, Form form, int q_len,
                    int kv_len) {
  const double queries = q_len;
  const double keys = kv_len;
  const double flops_per_value = 2.0 * config.heads;
  const double projection_flops =
      flops_per_value * config.latent_dim * (config.nope_dim + config.value_dim);
  const double mean_keys_seen = keys - (queries - 1) / 2;

  if (form != Form::expanded) {
    const double pair_flops = flops_per_value * (2 * config.latent_dim + config.rope_dim);
    return queries * projection_flops * costs.absorb_flop +
           queries * mean_keys_seen * pair_flops * costs.decode_flop;
  }
  const int tile = std::max(costs.prefill_tile, 1);
  const int padded_queries = (q_len + tile - 1) / tile * tile;
  const double pair_flops =
      flops_per_value * (config.nope_dim + config.rope_dim + config.value_dim);
  const auto row_bytes =
      static_cast<double>((config.latent_dim + config.rope_dim) * element_bytes(config.dtype));
  return keys * (row_bytes * costs.gather_byte + projection_flops * costs.expand_flop) +
         padded_queries * mean_keys_seen * pair_flops * costs.prefill_flop;
}

}  // namespace latentia
