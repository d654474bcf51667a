#include "backends/hopper/decode/code/families.cuh"

namespace latentia::detail::hopper {

template KernelCode<PagedDecodeParams> swapped_code(const Config&, int);
template KernelCode<PagedDecodeParams> wide_code(const Config&);

}  // namespace latentia::detail::hopper
