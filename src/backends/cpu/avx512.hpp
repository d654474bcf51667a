// What the instruction sets with 512-bit vectors share. `Isa` keeps each file's copy to itself.
#pragma once

#include "backends/cpu/target.hpp"

namespace latentia::detail::cpu {

template <class Isa>
struct Vectors512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = std::int32_t __attribute__((vector_size(64)));
  using Words = std::uint32_t __attribute__((vector_size(64)));
  using Halves = std::uint16_t __attribute__((vector_size(32)));

  static constexpr int kAccumulators = 24;
  static constexpr int kTileVectors = 4;
  // The unmasked intrinsics start from an undefined vector, which GCC 12 warns of.
  static constexpr __mmask16 kAllLanes = 0xffff;

  static Words extend(Halves halves) {
    return __builtin_bit_cast(
        Words, _mm512_maskz_cvtepu16_epi32(kAllLanes, __builtin_bit_cast(__m256i, halves)));
  }

  static Floats from_float16(Halves halves) {
    return _mm512_maskz_cvtph_ps(kAllLanes, __builtin_bit_cast(__m256i, halves));
  }

  static Halves to_float16(Floats vector) {
    return __builtin_bit_cast(Halves,
                              _mm512_maskz_cvtps_ph(kAllLanes, vector, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace latentia::detail::cpu
