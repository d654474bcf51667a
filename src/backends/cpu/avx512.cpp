#include "backends/cpu/target.hpp"

#ifdef __x86_64__
LATENTIA_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
#include "backends/cpu/attend.hpp"
#include "backends/cpu/avx512.hpp"

namespace latentia::detail::cpu {
namespace {

struct Avx512 : Vectors512<Avx512> {
  static constexpr int kBlockKeys = 48;

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
};

}  // namespace

constinit const InstructionSet kAvx512 = TileKernel<Avx512>::kTable;

}  // namespace latentia::detail::cpu
LATENTIA_END_TARGET
#endif
