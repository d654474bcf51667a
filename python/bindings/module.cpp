#include <nanobind/nanobind.h>

#include <cstring>

#include "convert.hpp"
#include "latentia/error.hpp"

namespace latentia::python {

void bind_dispatch(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_indexer(nb::module_& module);
void bind_compressor(nb::module_& module);
void bind_serving(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_bench(nb::module_& module);
void bind_model(nb::module_& module);
void bind_step(nb::module_& module);
void bind_projection(nb::module_& module);

namespace {

// A message may quote a file's name, which need not be UTF-8.
void translate_error(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
    const auto text = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "backslashreplace"));
    if (text.is_valid()) PyErr_SetObject(static_cast<PyObject*>(type), text.ptr());
  }
}

}  // namespace
}  // namespace latentia::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace latentia::python;
  // Other libraries keep objects alive past the interpreter's end, and those are no leaks of ours.
  nb::set_leak_warnings(false);
  const nb::exception<latentia::Error> error(module, "Error", PyExc_ValueError);
  nb::register_exception_translator(translate_error, error.ptr());
  error.attr("__module__") = "latentia";
  error.attr("__doc__") = "Bad input. The message names the argument and what is valid.";

  module.def("set_config_class", set_config_class);
  bind_dispatch(module);
  bind_attention(module);
  bind_indexer(module);
  bind_compressor(module);
  bind_serving(module);
  bind_memory(module);
  bind_bench(module);
  bind_model(module);
  bind_step(module);
  bind_projection(module);
}
