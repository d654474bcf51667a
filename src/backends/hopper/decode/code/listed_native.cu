#include "backends/hopper/decode/code/families.cuh"

namespace latentia::detail::hopper {

template KernelCode<ListedParams> swapped_code(const Config&, int);
template KernelCode<ListedParams> wide_code(const Config&);
template KernelCode<UnitedParams> wide_code(const Config&);

}  // namespace latentia::detail::hopper
