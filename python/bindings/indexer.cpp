#include "latentia/indexer.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "calls.hpp"
#include "convert.hpp"
#include "target.hpp"

namespace latentia::python {
namespace {

using Bound = Keeping<Indexer>;

Bound build(nb::handle config, nb::handle device, std::string_view backend, nb::handle workspace) {
  return Bound({workspace, "workspace"}, indexer_config_from(config), device_from(device), backend);
}

void append(Bound& self, nb::handle keys, nb::handle k, nb::handle slots) {
  const std::array views{e4m3_view_of(keys, "keys"), view_of(k, "k"), view_of(slots, "slots")};
  run(self, [&](Stream stream) { self.append(views[0], views[1], views[2], stream); });
}

void plan(Bound& self, nb::handle q_indptr, nb::handle kv_lens, nb::handle block_table,
          nb::handle max_q_len, nb::handle ratio) {
  const IndexerPlanOptions options{integer_from(max_q_len, "max_q_len"),
                                   integer_from(ratio, "ratio")};
  self.keep_plan({{q_indptr, "q_indptr"}, {kv_lens, "kv_lens"}, {block_table, "block_table"}},
                 [=](Indexer& indexer, std::span<const KeptTensor> kept, Stream stream) {
                   indexer.plan(kept[0].view(), kept[1].view(), kept[2].view(), options, stream);
                 });
}

// Queries past the limit are about to be refused, and must not run out of memory first.
nb::object output(Bound& self, nb::handle q) {
  const IndexerConfig& config = self.config();
  const std::int64_t tokens =
      std::min<std::int64_t>(e4m3_view_of(q, "q").shape[0], config.max_tokens);
  return new_tensor(self.device(), DType::int32, nb::make_tuple(tokens, config.top_k),
                    nb::make_tuple(config.top_k, 1));
}

void select_keys(Bound& self, nb::handle q, nb::handle weights, nb::handle keys, bool slots,
                 nb::handle out) {
  const std::array views{e4m3_view_of(q, "q"), view_of(weights, "weights"),
                         e4m3_view_of(keys, "keys"), view_of(out, "out")};
  const Picks picks = slots ? Picks::slots : Picks::positions;
  self.follow_plan();
  run(self,
      [&](Stream stream) { self.select(views[0], views[1], views[2], views[3], picks, stream); });
}

nb::object explain_kernels(nb::handle config, nb::handle device, nb::handle requests,
                           nb::handle max_q_len, std::string_view backend) {
  const BatchShape shape{integer_from(requests, "requests"), integer_from(max_q_len, "max_q_len")};
  return to_python(explain(indexer_config_from(config), target_from(device), shape, backend));
}

}  // namespace

void bind_indexer(nb::module_& module) {
  module.def("set_indexer_config_class", set_indexer_config_class);
  module.def("validate_indexer", [](nb::handle config) { validate(indexer_config_from(config)); });
  module.def("indexer_row_bytes",
             [](nb::handle config) { return cache_row_bytes(indexer_config_from(config)); });
  module.def("indexer_workspace_bytes", [](nb::handle config, nb::handle device) {
    return workspace_bytes(indexer_config_from(config), target_from(device));
  });
  module.def("explain_indexer", explain_kernels);

  nb::class_<Bound> type(module, "Indexer");
  type.def(nb::new_(&build))
      .def("check", check<Indexer>)
      .def("self_check",
           [](Bound& self) { return check_rows(self, [&] { return self.self_check(); }); })
      .def("explain", &Indexer::explain)
      .def_prop_ro("kernel", &Indexer::kernel);
  define_method(type, "append", append);
  define_method(type, "plan", plan);
  define_method(type, "output", output);
  define_method(type, "select", select_keys);
}

}  // namespace latentia::python
