#pragma once

#include "convert.hpp"
#include "latentia/model.hpp"

namespace latentia::python {

// What attention and sizing need of a latentia.Model.
Model model_from(nb::handle model);

}  // namespace latentia::python
