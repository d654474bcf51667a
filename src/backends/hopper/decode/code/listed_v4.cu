#include "backends/hopper/decode/code/families.cuh"
#include "backends/hopper/decode/swapped_v4.cuh"

namespace latentia::detail::hopper {

KernelCode<ListedParams> fp8_v4_code(int rows) {
  return with_fp8_rows<ListedParams>(rows, []<int kRows>(Constant<kRows>) {
    return code_of_products<ListedParams, V4Products<kRows>>();
  });
}

}  // namespace latentia::detail::hopper
