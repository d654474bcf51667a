#include "backends/hopper/decode/code.cuh"
#include "backends/hopper/decode/swapped.cuh"
#include "backends/hopper/decode/swapped_native.cuh"

namespace latentia::detail::hopper {
namespace {

template <class Element, int kLatentDim, int kRows>
KernelCode code() {
  using Products = NativeProducts<Element, kLatentDim, kRows>;
  return KernelCode::of<SwappedDecode<Products>>(decode_swapped<Products>);
}

template <class Element>
KernelCode code(int latent_dim, int rows) {
  if (latent_dim == 512) return rows == 16 ? code<Element, 512, 16>() : code<Element, 512, 32>();
  return rows == 16 ? code<Element, 256, 16>() : code<Element, 256, 32>();
}

}  // namespace

KernelCode swapped_code(const Config& config, int rows) {
  return config.dtype == DType::bfloat16 ? code<__nv_bfloat16>(config.latent_dim, rows)
                                         : code<__half>(config.latent_dim, rows);
}

}  // namespace latentia::detail::hopper
