#include "backends/hopper/decode/code.cuh"
#include "backends/hopper/decode/swapped.cuh"
#include "backends/hopper/decode/swapped_fp8.cuh"
#include "base/message.hpp"

namespace latentia::detail::hopper {
namespace {

template <class Element, CacheFormat kFormat, int kRows>
KernelCode code() {
  using Products = Fp8Products<Element, kFormat, kRows>;
  return KernelCode::of<SwappedDecode<Products>>(decode_swapped<Products>);
}

template <class Element, CacheFormat kFormat>
KernelCode code(int rows) {
  if (rows == 16) return code<Element, kFormat, 16>();
  return rows == 32 ? code<Element, kFormat, 32>() : code<Element, kFormat, 64>();
}

template <class Element>
KernelCode code(CacheFormat format, int rows) {
  switch (format) {
    case CacheFormat::fp8:
      return code<Element, CacheFormat::fp8>(rows);
    case CacheFormat::fp8_block:
      return code<Element, CacheFormat::fp8_block>(rows);
    default:
      fail("Hopper's FP8 kernels do not take cache_format '", name_of(format), "'");
  }
}

}  // namespace

KernelCode fp8_code(const Config& config, int rows) {
  return config.dtype == DType::bfloat16 ? code<__nv_bfloat16>(config.cache_format, rows)
                                         : code<__half>(config.cache_format, rows);
}

}  // namespace latentia::detail::hopper
