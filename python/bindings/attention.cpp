#include "latentia/attention.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "api/arguments.hpp"
#include "calls.hpp"
#include "convert.hpp"
#include "target.hpp"

namespace latentia::python {
namespace {

using namespace nb::literals;

using Bound = Keeping<Attention>;

CacheView cache_view(nb::handle cache, nb::handle scale) {
  return {view_of(cache, "cache"), optional_view(scale, "scale")};
}

Bound build(nb::handle config, nb::handle device, const Dispatch& dispatch, nb::handle workspace) {
  return Bound({workspace, "workspace"}, config_from(config), device_from(device), dispatch);
}

void locate(Bound& self, nb::handle q_indptr, nb::handle kv_lens, nb::handle block_table,
            nb::handle tree_mask, nb::handle positions, nb::handle slots, nb::handle requests,
            nb::handle rank, nb::handle ranks, nb::handle interleave) {
  const std::array views{view_of(q_indptr, "q_indptr"), view_of(kv_lens, "kv_lens"),
                         view_of(block_table, "block_table")};
  const TokenPlaces places{view_of(positions, "positions"), view_of(slots, "slots"),
                           optional_view(requests, "requests")};
  const LocateOptions options{optional_view(tree_mask, "tree_mask"),
                              {integer_from(rank, "rank"), integer_from(ranks, "ranks"),
                               integer_from(interleave, "interleave")}};
  run(self,
      [&](Stream stream) { self.locate(views[0], views[1], views[2], places, options, stream); });
}

void append(Bound& self, nb::handle cache, nb::handle scale, nb::handle latent, nb::handle rope,
            nb::handle slots) {
  const CacheView pool = cache_view(cache, scale);
  const std::array views{view_of(latent, "latent"), view_of(rope, "rope"), view_of(slots, "slots")};
  run(self, [&](Stream stream) { self.append(pool, views[0], views[1], views[2], stream); });
}

void fused_append(Bound& self, nb::handle cache, nb::handle scale, nb::handle latent,
                  nb::handle rope, nb::handle slots, nb::handle q_rope, nb::handle positions,
                  nb::handle norm_weight, nb::handle inverse_frequencies, float norm_epsilon,
                  float rotary_scale, nb::handle rotary_style) {
  const CacheView pool = cache_view(cache, scale);
  const std::array views{view_of(latent, "latent"), view_of(rope, "rope"), view_of(slots, "slots")};
  NormAndRotary steps{.q_rope = view_of(q_rope, "q_rope"),
                      .positions = view_of(positions, "positions"),
                      .norm_weight = view_of(norm_weight, "norm_weight"),
                      .norm_epsilon = norm_epsilon,
                      .rotary_scale = rotary_scale,
                      .rotary_style = rotary_style_from(rotary_style)};
  if (steps.rotary_style != RotaryStyle::none) {
    steps.inverse_frequencies = view_of(inverse_frequencies, "inverse_frequencies");
  }
  run(self,
      [&](Stream stream) { self.fused_append(pool, views[0], views[1], views[2], steps, stream); });
}

void gather(Bound& self, nb::handle cache, nb::handle scale, nb::handle block_table,
            nb::handle starts, nb::handle kv_indptr, nb::handle latent, nb::handle rope) {
  const CacheView pool = cache_view(cache, scale);
  const std::array views{view_of(block_table, "block_table"), view_of(starts, "starts"),
                         view_of(kv_indptr, "kv_indptr"), view_of(latent, "latent"),
                         view_of(rope, "rope")};
  run(self, [&](Stream stream) {
    self.gather(pool, views[0], views[1], views[2], views[3], views[4], stream);
  });
}

void keep_accepted(Bound& self, nb::handle cache, nb::handle block_table, nb::handle starts,
                   nb::handle accepted) {
  const std::array views{view_of(cache, "cache"), view_of(block_table, "block_table"),
                         view_of(starts, "starts"), view_of(accepted, "accepted")};
  run(self,
      [&](Stream stream) { self.keep_accepted(views[0], views[1], views[2], views[3], stream); });
}

void plan(Bound& self, nb::handle q_indptr, nb::handle kv_lens, nb::handle block_table,
          nb::handle max_q_len, bool causal, nb::handle tree_mask, bool shared_prefixes) {
  const int longest = integer_from(max_q_len, "max_q_len");
  self.keep_plan({{q_indptr, "q_indptr"},
                  {kv_lens, "kv_lens"},
                  {block_table, "block_table"},
                  KeptTensor::optional(tree_mask, "tree_mask")},
                 [=](Attention& attention, std::span<const KeptTensor> kept, Stream stream) {
                   attention.plan(kept[0].view(), kept[1].view(), kept[2].view(),
                                  {longest, causal, kept[3].optional_view(), shared_prefixes},
                                  stream);
                 });
}

// Makes whichever of `out` and `lse` is None. Queries past the limit are about to be refused, and
// must not run out of memory first.
nb::tuple outputs(Bound& self, nb::handle queries, const char* name, std::int64_t width,
                  nb::object out, nb::object lse) {
  const Config& config = self.config();
  const std::int64_t tokens =
      std::min<std::int64_t>(view_of(queries, name).shape[0], config.max_tokens);
  const std::int64_t heads = config.heads;
  if (out.is_none()) {
    out = new_tensor(self.device(), config.dtype, nb::make_tuple(tokens, heads, width),
                     nb::make_tuple(heads * width, width, 1));
  }
  if (lse.is_none()) {
    lse = new_tensor(self.device(), DType::float32, nb::make_tuple(tokens, heads),
                     nb::make_tuple(heads, 1));
  }
  return nb::make_tuple(out, lse);
}

void decode(Bound& self, nb::handle q_latent, nb::handle q_rope, nb::handle cache, nb::handle scale,
            nb::handle out, nb::handle lse) {
  const std::array views{view_of(q_latent, "q_latent"), view_of(q_rope, "q_rope")};
  const CacheView pool = cache_view(cache, scale);
  const Output output{view_of(out, "out"), view_of(lse, "lse")};
  self.follow_plan();
  run(self, [&](Stream stream) { self.decode(views[0], views[1], pool, output, stream); });
}

void sparse(Bound& self, nb::handle q_latent, nb::handle q_rope, nb::handle cache, nb::handle scale,
            nb::handle indices, nb::handle out, nb::handle lse, nb::handle lengths,
            nb::handle sinks, nb::handle extra_cache, nb::handle extra_indices,
            nb::handle extra_lengths, nb::handle max_logits) {
  const std::array views{view_of(q_latent, "q_latent"), view_of(q_rope, "q_rope"),
                         view_of(indices, "indices")};
  const CacheView pool = cache_view(cache, scale);
  const Output output{view_of(out, "out"), view_of(lse, "lse")};
  SparseOptions options{.lengths = optional_view(lengths, "lengths"),
                        .sinks = optional_view(sinks, "sinks"),
                        .max_logits = optional_view(max_logits, "max_logits")};
  if (!extra_cache.is_none()) {
    options.extra = {e4m3_view_of(extra_cache, "extra's cache"),
                     view_of(extra_indices, "extra's indices"),
                     optional_view(extra_lengths, "extra's lengths")};
  }
  run(self, [&](Stream stream) {
    self.sparse(views[0], views[1], pool, views[2], output, options, stream);
  });
}

void prefill(Bound& self, nb::handle q, nb::handle k_nope, nb::handle k_rope, nb::handle v,
             nb::handle q_indptr, nb::handle kv_indptr, nb::handle out, nb::handle lse,
             bool causal) {
  const std::array views{
      view_of(q, "q"), view_of(k_nope, "k_nope"),     view_of(k_rope, "k_rope"),
      view_of(v, "v"), view_of(q_indptr, "q_indptr"), view_of(kv_indptr, "kv_indptr")};
  const Output output{view_of(out, "out"), view_of(lse, "lse")};
  run(self, [&](Stream stream) {
    self.prefill(views[0], views[1], views[2], views[3], views[4], views[5], output, causal,
                 stream);
  });
}

void merge_sides(nb::handle out_a, nb::handle lse_a, nb::handle out_b, nb::handle lse_b,
                 nb::handle out, nb::handle lse, std::string_view backend) {
  const Output a{view_of(out_a, "out_a"), view_of(lse_a, "lse_a")};
  const Output b{view_of(out_b, "out_b"), view_of(lse_b, "lse_b")};
  const Output merged{view_of(out, "out"), view_of(lse, "lse")};
  run(a.out.device, [&](Stream stream) { merge(a, b, merged, stream, backend); });
}

nb::list self_check(Bound& self, bool list_all) {
  return check_rows(self, [&] { return self.self_check(list_all); });
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("validate", [](nb::handle config) { validate(config_from(config)); });
  module.def("cache_row_bytes",
             [](nb::handle config) { return cache_row_bytes(config_from(config)); });
  module.def("workspace_bytes", [](nb::handle config, nb::handle device) {
    return workspace_bytes(config_from(config), target_from(device));
  });
  module.def("require_pages", [](nb::handle pages, int page_size) {
    detail::require_pages(integer_from(pages, "pages"), page_size);
  });
  module.def(
      "require_tensor", [](nb::handle tensor, const char* name) { view_of(tensor, name); },
      "tensor"_a.none(), "name"_a);
  define(module, "merge", merge_sides, std::make_index_sequence<7>());

  nb::class_<Bound> type(module, "Attention");
  type.def(nb::new_(&build))
      .def("check", check<Attention>)
      .def("self_check", self_check, nb::arg("list_all") = false)
      .def("explain", &Attention::explain)
      .def("use_positive_empty_lse", [](Bound& self) { detail::use_positive_empty_lse(self); })
      .def_prop_ro("decode_kernel", &Attention::decode_kernel)
      .def_prop_ro("sparse_kernel", &Attention::sparse_kernel)
      .def_prop_ro("prefill_kernel", &Attention::prefill_kernel);
  define_method(type, "locate", locate);
  define_method(type, "append", append);
  define_method(type, "fused_append", fused_append);
  define_method(type, "gather", gather);
  define_method(type, "keep_accepted", keep_accepted);
  define_method(type, "plan", plan);
  define_method(type, "outputs", outputs);
  define_method(type, "decode", decode);
  define_method(type, "sparse", sparse);
  define_method(type, "prefill", prefill);
}

}  // namespace latentia::python
