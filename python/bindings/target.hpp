#pragma once

#include <nanobind/nanobind.h>

#include "api/planning.hpp"

namespace latentia::python {

// A torch.device or a chip's name, from latentia._ops.device.resolve_target.
detail::DeviceInfo target_from(nanobind::handle target);

}  // namespace latentia::python
