// What the classes whose methods launch kernels share.
#pragma once

#include <optional>
#include <utility>

#include "convert.hpp"
#include "kept_tensors.hpp"

namespace latentia::python {

template <class Operation>
void check(Keeping<Operation>& self) {
  self.require_workspace();
  const nb::gil_scoped_release release;
  self.check();
}

inline std::optional<TensorView> optional_view(nb::handle tensor, const char* name) {
  return tensor.is_none() ? std::nullopt : std::optional(view_of(tensor, name));
}

// Makes None reach the function, whose error then names the argument.
template <std::size_t... Indices, class Scope, class Function>
void define(Scope& scope, const char* name, Function function, std::index_sequence<Indices...>) {
  scope.def(name, function, (static_cast<void>(Indices), nb::arg().none())...);
}

template <class Self, class Result, class... Parameters>
void define_method(nb::class_<Self>& type, const char* name,
                   Result (*method)(Self&, Parameters...)) {
  define(type, name, method, std::index_sequence_for<Parameters...>());
}

// Runs a self-check without the GIL, and returns its results as tuples.
template <class Bound, class Run>
nb::list check_rows(Bound& self, Run run_checks) {
  self.require_workspace();
  std::vector<KernelCheck> checks;
  {
    const nb::gil_scoped_release release;
    checks = run_checks();
  }
  nb::list rows;
  for (const KernelCheck& check : checks) {
    rows.append(nb::make_tuple(check.name, name_of(check.operation), check.error, check.failure));
  }
  return rows;
}

}  // namespace latentia::python
