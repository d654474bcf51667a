#include "runtime/projection.hpp"

#include "calls.hpp"
#include "convert.hpp"

namespace latentia::python {
namespace {

bool project(nb::handle rows, const nb::list& weights, const nb::list& biases, const nb::list& outs,
             nb::handle norm_weight, float norm_epsilon) {
  const std::size_t count = weights.size();
  if (count < 1 || count > 2 || biases.size() != count || outs.size() != count) {
    detail::fail("weights, biases and outs must have one tensor each, or two each");
  }
  const auto projection = [&](int index) {
    return detail::Projection{view_of(weights[index], "weight"),
                              optional_view(biases[index], "bias"), view_of(outs[index], "out")};
  };
  detail::ProjectionArgs args{view_of(rows, "rows"), optional_view(norm_weight, "norm_weight"),
                              norm_epsilon, projection(0)};
  if (count == 2) args.second = projection(1);
  return detail::project(args, current_stream(args.rows.device));
}

}  // namespace

void bind_projection(nb::module_& module) {
  module.def("load_projections",
             [](nb::handle device) { detail::load_projections(device_from(device)); });
  define(module, "project", project, std::make_index_sequence<6>());
}

}  // namespace latentia::python
