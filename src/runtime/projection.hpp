// A layer's matrix products, for a few tokens on a GPU.
#pragma once

#include "backends/portable/projection.hpp"

namespace latentia::detail {

// Loads the kernels, so that their first call does not. It does nothing for the CPU.
void load_projections(Device device);

// False, with nothing done, unless a kernel suits these shapes, dtypes and strides. The caller then
// multiplies some other way. Tensors may all leave out the axis of heads. The outputs must have
// memory of their own.
[[nodiscard]] bool project(ProjectionArgs args, Stream stream);

}  // namespace latentia::detail
