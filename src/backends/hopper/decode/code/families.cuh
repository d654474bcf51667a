// From a config to the instance of a kernel's template.
#pragma once

#include "backends/hopper/decode/code.cuh"
#include "backends/hopper/decode/swapped.cuh"
#include "backends/hopper/decode/swapped_fp8.cuh"
#include "backends/hopper/decode/swapped_native.cuh"
#include "backends/hopper/decode/wide.cuh"
#include "base/message.hpp"

namespace latentia::detail::hopper {

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <class Params, class Products>
KernelCode<Params> code_of_products() {
  return KernelCode<Params>::template of<SwappedDecode<Products, Params>>(
      decode_swapped<Products, Params>);
}

template <class Choose>
auto with_element(const Config& config, Choose choose) {
  return config.dtype == DType::bfloat16 ? choose(__nv_bfloat16{}) : choose(__half{});
}

// Calls `choose(element, latent_dim)`. V4's sizes are compiled for sparse attention in bfloat16.
template <class Params, class Choose>
auto with_head(const Config& config, Choose choose) {
  if constexpr (Params::kIsSparse) {
    if (config.rope_in_value) return choose(__nv_bfloat16{}, Constant<kV4LatentDim>());
  }
  return with_element(config, [&](auto element) {
    if constexpr (Params::kListTokens == 1) {
      if (config.latent_dim == 256) return choose(element, Constant<256>());
    }
    return choose(element, Constant<512>());
  });
}

template <class Params, class Choose>
auto with_fp8_rows(int rows, Choose choose) {
  if constexpr (!std::is_same_v<Params, StackedDecodeParams>) {
    if (rows == 16) return choose(Constant<16>());
    if (rows == 32) return choose(Constant<32>());
  }
  return choose(Constant<64>());
}

template <class Params>
KernelCode<Params> swapped_code(const Config& config, int rows) {
  return with_head<Params>(config, [rows]<class Element, int kLatent>(Element, Constant<kLatent>) {
    return rows == 16 ? code_of_products<Params, NativeProducts<Element, kLatent, 16>>()
                      : code_of_products<Params, NativeProducts<Element, kLatent, 32>>();
  });
}

template <class Params>
KernelCode<Params> wide_code(const Config& config) {
  return with_head<Params>(config, []<class Element, int kLatent>(Element, Constant<kLatent>) {
    return KernelCode<Params>::template of<WideDecode<Element, kLatent, Params>>(
        decode_wide<Element, kLatent, Params>);
  });
}

template <class Params>
KernelCode<Params> fp8_code(const Config& config, int rows) {
  return with_element(config, [&]<class Element>(Element) {
    return with_fp8_rows<Params>(rows, [&]<int kRows>(Constant<kRows>) {
      switch (config.cache_format) {
        case CacheFormat::fp8:
          return code_of_products<Params, Fp8Products<Element, CacheFormat::fp8, kRows>>();
        case CacheFormat::fp8_block:
          return code_of_products<Params, Fp8Products<Element, CacheFormat::fp8_block, kRows>>();
        default:
          fail("Hopper's FP8 kernels do not take cache_format '", name_of(config.cache_format),
               "'");
      }
    });
  });
}

}  // namespace latentia::detail::hopper
