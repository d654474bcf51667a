// The instruction sets that were compiled in, and which of them this processor has.
#pragma once

#include <array>
#include <string_view>

#include "backends/cpu/instruction_set.hpp"

namespace latentia::detail::cpu {

struct Variant {
  std::string_view decode_name;
  std::string_view prefill_name;
  std::string_view features;
  bool (*is_available)();
  bool bfloat16_only;
  const InstructionSet* instructions;
};

#ifdef __x86_64__
// These also ask whether the operating system saves the registers.
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

inline bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }
#endif

// Best first.
inline constexpr std::array kVariants = {
#ifdef __x86_64__
    Variant{"cpu_decode_avx512_bf16", "cpu_prefill_avx512_bf16", "AVX-512 BF16", has_avx512_bf16,
            true, &kAvx512Bf16},
    Variant{"cpu_decode_avx512", "cpu_prefill_avx512", "AVX-512 (F, BW, DQ and VL)", has_avx512,
            false, &kAvx512},
    Variant{"cpu_decode_avx2", "cpu_prefill_avx2", "AVX2 with FMA", has_avx2, false, &kAvx2},
#endif
    Variant{"cpu_decode_generic", "cpu_prefill_generic", "", [] { return true; }, false, &kGeneric},
};

}  // namespace latentia::detail::cpu
