#include "backends/hopper/decode/code/families.cuh"

namespace latentia::detail::hopper {

template KernelCode<ListedParams> fp8_code(const Config&, int);

}  // namespace latentia::detail::hopper
