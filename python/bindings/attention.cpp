#include "convert.hpp"

namespace latentia::python {

void bind_attention(nb::module_& module) {
  module.def("validate", [](nb::handle config) { validate(config_from(config)); });
  module.def("cache_row_bytes",
             [](nb::handle config) { return cache_row_bytes(config_from(config)); });
}

}  // namespace latentia::python
