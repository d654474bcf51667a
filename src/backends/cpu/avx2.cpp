#include "backends/cpu/target.hpp"

#ifdef __x86_64__
LATENTIA_BEGIN_TARGET("avx2,fma,f16c")
#include "backends/cpu/attend.hpp"

namespace latentia::detail::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = std::int32_t __attribute__((vector_size(32)));
  using Words = std::uint32_t __attribute__((vector_size(32)));
  using Halves = std::uint16_t __attribute__((vector_size(16)));

  static constexpr int kAccumulators = 12;
  static constexpr int kTileVectors = 2;
  static constexpr int kBlockKeys = 48;

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

  static Words extend(Halves halves) {
    return __builtin_bit_cast(Words, _mm256_cvtepu16_epi32(__builtin_bit_cast(__m128i, halves)));
  }

  static Floats from_float16(Halves halves) {
    return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, halves));
  }

  static Halves to_float16(Floats vector) {
    return __builtin_bit_cast(Halves, _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const InstructionSet kAvx2 = TileKernel<Avx2>::kTable;

}  // namespace latentia::detail::cpu
LATENTIA_END_TARGET
#endif
