#include "latentia/step.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "base/planners.hpp"
#include "convert.hpp"

namespace latentia::python {
namespace {

struct StepPlanner {
  Config config;
  StepOptions options;
};

// All of a plan's arrays end to end, so that one copy takes them to the device.
nb::tuple pack_arrays(const StepPlan& plan) {
  std::vector<std::int32_t> values;
  std::vector<std::size_t> sizes;
  const auto add = [&](const auto&... arrays) {
    (values.insert(values.end(), arrays.begin(), arrays.end()), ...);
    (sizes.push_back(arrays.size()), ...);
  };
  add(plan.whole_q_indptr, plan.whole_kv_lens, plan.absorbed_rows, plan.expanded_rows,
      plan.q_indptr, plan.kv_lens);
  add(plan.sparse_rows, plan.sparse_q_indptr, plan.sparse_kv_lens);
  for (const Chunk& chunk : plan.chunks) add(chunk.q_indptr, chunk.kv_indptr, chunk.starts);
  return nb::make_tuple(nb::bytearray(values.data(), values.size() * sizeof(std::int32_t)), sizes);
}

nb::object slice_between(int start, int stop) { return nb::slice(start, stop); }

// None unless the rows, which rise, are adjacent.
nb::object as_slice(const std::vector<std::int32_t>& rows) {
  if (rows.empty()) return slice_between(0, 0);
  const bool adjacent = rows.back() - rows.front() + 1 == std::ssize(rows);
  return adjacent ? slice_between(rows.front(), rows.back() + 1) : nb::none();
}

void bind_plan(nb::module_& module) {
  nb::class_<Chunk>(module, "Chunk")
      .def_prop_ro("requests",
                   [](const Chunk& chunk) {
                     const int count = static_cast<int>(chunk.starts.size());
                     return slice_between(chunk.first_request, chunk.first_request + count);
                   })
      .def_ro("first_query", &Chunk::first_query)
      .def_prop_ro("queries", [](const Chunk& chunk) { return chunk.q_indptr.back(); })
      .def_prop_ro("keys", [](const Chunk& chunk) { return chunk.kv_indptr.back(); });

  nb::class_<StepPlan>(module, "StepPlan")
      .def_ro("forms", &StepPlan::forms)
      .def_ro("max_q_len", &StepPlan::max_q_len)
      .def_ro("chunks", &StepPlan::chunks)
      .def_prop_ro("absorbed_slice",
                   [](const StepPlan& plan) { return as_slice(plan.absorbed_rows); })
      .def_prop_ro("expanded_slice",
                   [](const StepPlan& plan) { return as_slice(plan.expanded_rows); })
      .def_ro("sparse_max_q_len", &StepPlan::sparse_max_q_len)
      .def_prop_ro("sparse_slice", [](const StepPlan& plan) { return as_slice(plan.sparse_rows); })
      .def("pack_arrays", &pack_arrays);

  nb::class_<StepPlanner>(module, "StepPlanner")
      .def(nb::new_([](nb::handle config, const FormCosts& costs, std::optional<Form> form,
                       int chunk_tokens, std::optional<int> top_k) {
             return StepPlanner{config_from(config), {costs, form, chunk_tokens, top_k}};
           }),
           nb::arg("config"), nb::arg("costs"), nb::arg("form").none(), nb::arg("chunk_tokens"),
           nb::arg("top_k") = nb::none())
      .def("plan", [](const StepPlanner& planner, const std::vector<std::int64_t>& q_lens,
                      const std::vector<std::int64_t>& kv_lens) {
        return plan_step(planner.config, planner.options, q_lens, kv_lens);
      });
}

void bind_costs(nb::module_& module) {
  nb::enum_<Form>(module, "Form")
      .value("absorbed", Form::absorbed)
      .value("expanded", Form::expanded)
      .value("sparse", Form::sparse);
  nb::class_<FormCosts>(module, "FormCosts")
      .def(nb::init())
      .def_rw("absorbed_launch", &FormCosts::absorbed_launch)
      .def_rw("absorb_flop", &FormCosts::absorb_flop)
      .def_rw("decode_flop", &FormCosts::decode_flop)
      .def_rw("expanded_launch", &FormCosts::expanded_launch)
      .def_rw("gather_byte", &FormCosts::gather_byte)
      .def_rw("expand_flop", &FormCosts::expand_flop)
      .def_rw("prefill_flop", &FormCosts::prefill_flop)
      .def_rw("prefill_tile", &FormCosts::prefill_tile);
  module.def("measured_form_costs",
             [](nb::handle device) { return measured_form_costs(device_from(device).type); });
  module.def("form_seconds",
             [](nb::handle config, const FormCosts& costs, Form form, int q_len, int kv_len) {
               return form_seconds(config_from(config), costs, form, q_len, kv_len);
             });
}

void bind_workspace(nb::module_& module) {
  nb::class_<StepWorkspace>(module, "StepWorkspace")
      .def(nb::new_([](nb::handle config, std::optional<int> chunk_tokens) {
             return step_workspace(config_from(config), chunk_tokens);
           }),
           nb::arg("config"), nb::arg("chunk_tokens").none())
      .def_ro("chunk_tokens", &StepWorkspace::chunk_tokens)
      .def_ro("bytes", &StepWorkspace::bytes)
      .def_ro("positions", &StepWorkspace::positions)
      .def_ro("slots", &StepWorkspace::slots)
      .def_ro("query", &StepWorkspace::query)
      .def_ro("output", &StepWorkspace::output)
      .def_ro("lse", &StepWorkspace::lse)
      .def_ro("latent_query", &StepWorkspace::latent_query)
      .def_ro("latent_output", &StepWorkspace::latent_output)
      .def_ro("latent", &StepWorkspace::latent)
      .def_ro("rope", &StepWorkspace::rope)
      .def_ro("keys_values", &StepWorkspace::keys_values)
      .def_ro("chunk_output", &StepWorkspace::chunk_output)
      .def_ro("chunk_lse", &StepWorkspace::chunk_lse);
}

}  // namespace

void bind_step(nb::module_& module) {
  bind_costs(module);
  bind_workspace(module);
  bind_plan(module);
  nb::class_<detail::Planners>(module, "Planners")
      .def(nb::init())
      .def("add_this_thread", &detail::Planners::add_this_thread)
      .def("require_own_plan", &detail::Planners::require_own_plan);
}

}  // namespace latentia::python
