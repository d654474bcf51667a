#include "backends/hopper/decode/code/families.cuh"

namespace latentia::detail::hopper {

template KernelCode<PagedDecodeParams> fp8_code(const Config&, int);

}  // namespace latentia::detail::hopper
