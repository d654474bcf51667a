#include "backends/hopper/decode/code.cuh"
#include "backends/hopper/decode/wide.cuh"

namespace latentia::detail::hopper {
namespace {

template <class Element, int kLatentDim>
KernelCode code() {
  return KernelCode::of<WideDecode<Element, kLatentDim>>(decode_wide<Element, kLatentDim>);
}

template <class Element>
KernelCode code(int latent_dim) {
  return latent_dim == 512 ? code<Element, 512>() : code<Element, 256>();
}

}  // namespace

KernelCode wide_code(const Config& config) {
  return config.dtype == DType::bfloat16 ? code<__nv_bfloat16>(config.latent_dim)
                                         : code<__half>(config.latent_dim);
}

}  // namespace latentia::detail::hopper
