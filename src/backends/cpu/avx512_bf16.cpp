#include "backends/cpu/target.hpp"

#ifdef __x86_64__
LATENTIA_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512bf16")
#include "backends/cpu/attend.hpp"
#include "backends/cpu/avx512.hpp"

namespace latentia::detail::cpu {
namespace {

struct Avx512Bf16 : Vectors512<Avx512Bf16> {
  static constexpr int kBlockKeys = 96;

  static Floats multiply_add(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, b), __builtin_bit_cast(__m512bh, a));
  }
};

}  // namespace

constinit const InstructionSet kAvx512Bf16 = TileKernel<Avx512Bf16, PairCells<Avx512Bf16>>::kTable;

}  // namespace latentia::detail::cpu
LATENTIA_END_TARGET
#endif
