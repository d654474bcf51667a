#include "backends/hopper/decode/code/families.cuh"

namespace latentia::detail::hopper {

template KernelCode<StackedDecodeParams> wide_code(const Config&);
template KernelCode<StackedDecodeParams> fp8_code(const Config&, int);

}  // namespace latentia::detail::hopper
