#include "latentia/attention.hpp"

#include "c_api/boundary.hpp"

using namespace latentia;
using namespace latentia::c_api;

struct latentia_attention {
  Attention inner;
  std::string explanation;
};

namespace {

template <class Handle>
auto& inner(Handle* attention) {
  return required("attention", attention).inner;
}

Config config_from(const latentia_config* config) {
  const latentia_config& given = required("config", config);
  const Config result{.heads = given.heads,
                      .softmax_scale = given.softmax_scale,
                      .latent_dim = given.latent_dim,
                      .rope_dim = given.rope_dim,
                      .nope_dim = given.nope_dim,
                      .value_dim = given.value_dim,
                      .dtype = dtype_from("config", given.dtype),
                      .cache_format = format_from(given.cache_format),
                      .page_size = given.page_size,
                      .max_batch = given.max_batch,
                      .max_tokens = given.max_tokens,
                      .max_context = given.max_context,
                      .batch_invariant = given.batch_invariant,
                      .rope_in_value = given.rope_in_value,
                      .power_of_two_scales = given.power_of_two_scales,
                      .fp8_products = given.fp8_products};
  validate(result);
  return result;
}

Dispatch dispatch_from(const latentia_dispatch* given) {
  Dispatch dispatch;
  if (given == nullptr) return dispatch;
  if (given->backend != nullptr) dispatch.backend = given->backend;
  if (given->decode_backend != nullptr) dispatch.decode_backend = given->decode_backend;
  if (given->prefill_backend != nullptr) dispatch.prefill_backend = given->prefill_backend;
  if (given->tuning_table != nullptr) dispatch.tuning_table = given->tuning_table;
  return dispatch;
}

NormAndRotary steps_from(const latentia_norm_and_rotary* steps) {
  const std::int32_t style = required("steps", steps).rotary_style;
  detail::require_range("rotary_style", style, LATENTIA_ROTARY_NONE, LATENTIA_ROTARY_HALF_SPLIT);
  constexpr std::array kStyles{RotaryStyle::none, RotaryStyle::interleaved,
                               RotaryStyle::half_split};
  return {.q_rope = LATENTIA_VIEW(steps->q_rope),
          .positions = LATENTIA_VIEW(steps->positions),
          .norm_weight = LATENTIA_VIEW(steps->norm_weight),
          .inverse_frequencies = style == LATENTIA_ROTARY_NONE
                                     ? TensorView{}
                                     : LATENTIA_VIEW(steps->inverse_frequencies),
          .norm_epsilon = steps->norm_epsilon,
          .rotary_scale = steps->rotary_scale,
          .rotary_style = kStyles[style]};
}

PlanOptions plan_options_from(const latentia_plan_options* options) {
  if (options == nullptr) return {};
  return {.max_q_len = options->max_q_len,
          .causal = !options->non_causal,
          .tree_mask = LATENTIA_OPTIONAL_VIEW(options->tree_mask),
          .shared_prefixes = options->shared_prefixes};
}

SparseOptions sparse_options_from(const latentia_sparse_options* options) {
  if (options == nullptr) return {};
  SparseOptions result{.lengths = LATENTIA_OPTIONAL_VIEW(options->lengths),
                       .sinks = LATENTIA_OPTIONAL_VIEW(options->sinks),
                       .max_logits = LATENTIA_OPTIONAL_VIEW(options->max_logits)};
  if (options->extra_cache != nullptr || options->extra_indices != nullptr ||
      options->extra_lengths != nullptr) {
    result.extra = {LATENTIA_VIEW(options->extra_cache), LATENTIA_VIEW(options->extra_indices),
                    LATENTIA_OPTIONAL_VIEW(options->extra_lengths)};
  }
  return result;
}

}  // namespace

latentia_config latentia_default_config() {
  constexpr Config kDefault;
  static_assert(kDefault.dtype == DType::bfloat16 && kDefault.cache_format == CacheFormat::native);
  return {.heads = kDefault.heads,
          .softmax_scale = kDefault.softmax_scale,
          .latent_dim = kDefault.latent_dim,
          .rope_dim = kDefault.rope_dim,
          .nope_dim = kDefault.nope_dim,
          .value_dim = kDefault.value_dim,
          .dtype = LATENTIA_BFLOAT16,
          .cache_format = "native",
          .page_size = kDefault.page_size,
          .max_batch = kDefault.max_batch,
          .max_tokens = kDefault.max_tokens,
          .max_context = kDefault.max_context,
          .batch_invariant = kDefault.batch_invariant,
          .rope_in_value = kDefault.rope_in_value,
          .power_of_two_scales = kDefault.power_of_two_scales,
          .fp8_products = kDefault.fp8_products};
}

latentia_status latentia_cache_row_bytes(const latentia_config* config, int64_t* bytes) {
  return guarded([&] { required("bytes", bytes) = cache_row_bytes(config_from(config)); });
}

latentia_status latentia_workspace_bytes(const latentia_config* config, latentia_device device,
                                         size_t* bytes) {
  return guarded([&] {
    required("bytes", bytes) = workspace_bytes(config_from(config), device_from(device));
  });
}

latentia_status latentia_attention_create(const latentia_config* config, latentia_device device,
                                          const latentia_dispatch* dispatch,
                                          const latentia_tensor* workspace,
                                          latentia_attention** attention) {
  return create("attention", attention, [&] {
    return new latentia_attention{Attention(config_from(config), device_from(device),
                                            dispatch_from(dispatch),
                                            LATENTIA_OPTIONAL_VIEW(workspace))};
  });
}

void latentia_attention_destroy(latentia_attention* attention) { delete attention; }

latentia_status latentia_attention_new_cache(const latentia_attention* attention, int64_t pages,
                                             latentia_cache** cache) {
  return create("cache", cache, [&] { return cache_handle(inner(attention).new_cache(pages)); });
}

latentia_status latentia_attention_locate(
    latentia_attention* attention, const latentia_tensor* q_indptr, const latentia_tensor* kv_lens,
    const latentia_tensor* block_table, const latentia_tensor* positions,
    const latentia_tensor* slots, const latentia_locate_options* options, void* stream) {
  return guarded([&] {
    const latentia_locate_options none{};
    if (options == nullptr) options = &none;
    const KeyShare share{options->rank, options->ranks == 0 ? 1 : options->ranks,
                         options->interleave == 0 ? 1 : options->interleave};
    inner(attention).locate(
        LATENTIA_VIEW(q_indptr), LATENTIA_VIEW(kv_lens), LATENTIA_VIEW(block_table),
        {LATENTIA_VIEW(positions), LATENTIA_VIEW(slots), LATENTIA_OPTIONAL_VIEW(options->requests)},
        {LATENTIA_OPTIONAL_VIEW(options->tree_mask), share}, stream);
  });
}

latentia_status latentia_attention_append(latentia_attention* attention,
                                          const latentia_tensor* cache,
                                          const latentia_tensor* scale,
                                          const latentia_tensor* latent,
                                          const latentia_tensor* rope, const latentia_tensor* slots,
                                          void* stream) {
  return guarded([&] {
    inner(attention).append({LATENTIA_VIEW(cache), LATENTIA_OPTIONAL_VIEW(scale)},
                            LATENTIA_VIEW(latent), LATENTIA_VIEW(rope), LATENTIA_VIEW(slots),
                            stream);
  });
}

latentia_status latentia_attention_fused_append(
    latentia_attention* attention, const latentia_tensor* cache, const latentia_tensor* scale,
    const latentia_tensor* latent, const latentia_tensor* rope, const latentia_tensor* slots,
    const latentia_norm_and_rotary* steps, void* stream) {
  return guarded([&] {
    inner(attention).fused_append({LATENTIA_VIEW(cache), LATENTIA_OPTIONAL_VIEW(scale)},
                                  LATENTIA_VIEW(latent), LATENTIA_VIEW(rope), LATENTIA_VIEW(slots),
                                  steps_from(steps), stream);
  });
}

latentia_status latentia_attention_gather(
    latentia_attention* attention, const latentia_tensor* cache, const latentia_tensor* scale,
    const latentia_tensor* block_table, const latentia_tensor* starts,
    const latentia_tensor* kv_indptr, const latentia_tensor* latent, const latentia_tensor* rope,
    void* stream) {
  return guarded([&] {
    inner(attention).gather({LATENTIA_VIEW(cache), LATENTIA_OPTIONAL_VIEW(scale)},
                            LATENTIA_VIEW(block_table), LATENTIA_VIEW(starts),
                            LATENTIA_VIEW(kv_indptr), LATENTIA_VIEW(latent), LATENTIA_VIEW(rope),
                            stream);
  });
}

latentia_status latentia_attention_keep_accepted(latentia_attention* attention,
                                                 const latentia_tensor* cache,
                                                 const latentia_tensor* block_table,
                                                 const latentia_tensor* starts,
                                                 const latentia_tensor* accepted, void* stream) {
  return guarded([&] {
    inner(attention).keep_accepted(LATENTIA_VIEW(cache), LATENTIA_VIEW(block_table),
                                   LATENTIA_VIEW(starts), LATENTIA_VIEW(accepted), stream);
  });
}

latentia_status latentia_attention_plan(latentia_attention* attention,
                                        const latentia_tensor* q_indptr,
                                        const latentia_tensor* kv_lens,
                                        const latentia_tensor* block_table,
                                        const latentia_plan_options* options, void* stream) {
  return guarded([&] {
    inner(attention).plan(LATENTIA_VIEW(q_indptr), LATENTIA_VIEW(kv_lens),
                          LATENTIA_VIEW(block_table), plan_options_from(options), stream);
  });
}

latentia_status latentia_attention_decode(latentia_attention* attention,
                                          const latentia_tensor* q_latent,
                                          const latentia_tensor* q_rope,
                                          const latentia_tensor* cache,
                                          const latentia_tensor* scale, const latentia_tensor* out,
                                          const latentia_tensor* lse, void* stream) {
  return guarded([&] {
    inner(attention).decode(LATENTIA_VIEW(q_latent), LATENTIA_VIEW(q_rope),
                            {LATENTIA_VIEW(cache), LATENTIA_OPTIONAL_VIEW(scale)},
                            {LATENTIA_VIEW(out), LATENTIA_VIEW(lse)}, stream);
  });
}

latentia_status latentia_attention_sparse(
    latentia_attention* attention, const latentia_tensor* q_latent, const latentia_tensor* q_rope,
    const latentia_tensor* cache, const latentia_tensor* scale, const latentia_tensor* indices,
    const latentia_tensor* out, const latentia_tensor* lse, const latentia_sparse_options* options,
    void* stream) {
  return guarded([&] {
    inner(attention).sparse(LATENTIA_VIEW(q_latent), LATENTIA_VIEW(q_rope),
                            {LATENTIA_VIEW(cache), LATENTIA_OPTIONAL_VIEW(scale)},
                            LATENTIA_VIEW(indices), {LATENTIA_VIEW(out), LATENTIA_VIEW(lse)},
                            sparse_options_from(options), stream);
  });
}

latentia_status latentia_attention_prefill(latentia_attention* attention, const latentia_tensor* q,
                                           const latentia_tensor* k_nope,
                                           const latentia_tensor* k_rope, const latentia_tensor* v,
                                           const latentia_tensor* q_indptr,
                                           const latentia_tensor* kv_indptr,
                                           const latentia_tensor* out, const latentia_tensor* lse,
                                           bool causal, void* stream) {
  return guarded([&] {
    inner(attention).prefill(LATENTIA_VIEW(q), LATENTIA_VIEW(k_nope), LATENTIA_VIEW(k_rope),
                             LATENTIA_VIEW(v), LATENTIA_VIEW(q_indptr), LATENTIA_VIEW(kv_indptr),
                             {LATENTIA_VIEW(out), LATENTIA_VIEW(lse)}, causal, stream);
  });
}

latentia_status latentia_attention_check(latentia_attention* attention) {
  return guarded([&] { inner(attention).check(); });
}

latentia_status latentia_attention_self_check(latentia_attention* attention, int32_t* barred) {
  return guarded([&] {
    int32_t& count = required("barred", barred);
    count = count_failures(inner(attention).self_check());
  });
}

latentia_status latentia_attention_explain(latentia_attention* attention, const char** text) {
  return guarded([&] {
    latentia_attention& handle = required("attention", attention);
    handle.explanation = handle.inner.explain();
    required("text", text) = handle.explanation.c_str();
  });
}

latentia_status latentia_merge(const latentia_tensor* out_a, const latentia_tensor* lse_a,
                               const latentia_tensor* out_b, const latentia_tensor* lse_b,
                               const latentia_tensor* out, const latentia_tensor* lse,
                               void* stream) {
  return guarded([&] {
    merge({LATENTIA_VIEW(out_a), LATENTIA_VIEW(lse_a)},
          {LATENTIA_VIEW(out_b), LATENTIA_VIEW(lse_b)}, {LATENTIA_VIEW(out), LATENTIA_VIEW(lse)},
          stream);
  });
}
