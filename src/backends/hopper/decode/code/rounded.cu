#include "backends/hopper/decode/code/families.cuh"
#include "backends/hopper/decode/rounded.cuh"

namespace latentia::detail::hopper {

KernelCode<PagedDecodeParams> rounded_code(const Config& config) {
  return with_element(config, []<class Element>(Element) {
    return KernelCode<PagedDecodeParams>::of<RoundedDecode<Element>>(decode_rounded<Element>);
  });
}

}  // namespace latentia::detail::hopper
