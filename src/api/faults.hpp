// Turns the fault word into an Error.
#pragma once

#include "backends/interface/device_ops.hpp"

namespace latentia::detail {

// Synchronises, and if `fault` holds one, clears it and throws.
void throw_any_fault(const DeviceOps& ops, Device device, FaultWord* fault, int max_context);

}  // namespace latentia::detail
