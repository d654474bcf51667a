#include "backends/cpu/processor.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace latentia::detail::cpu {
namespace {

constexpr Variant kBaseline{"cpu_decode_generic", "cpu_prefill_generic", "", true, false, &kGeneric,
                            "cpu_indexer_generic"};

#ifdef __x86_64__
// Linux lets a process use the tile registers only once it has asked.
bool has_amx() {
  constexpr unsigned kBfloat16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kBfloat16AndTiles) == kBfloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

std::array<Variant, kVariantCount> detect() {
  __builtin_cpu_init();
  // These also ask whether the operating system saves the registers. F16C is older than AVX2.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool bfloat16 = avx512 && __builtin_cpu_supports("avx512bf16");
  const Variant floats{
      "cpu_decode_avx512", "cpu_prefill_avx512", "AVX-512", avx512, false, &kAvx512,
      "cpu_indexer_avx512"};
  const Variant pairs{"cpu_decode_avx512_bf16",
                      "cpu_prefill_avx512_bf16",
                      "AVX-512 BF16",
                      bfloat16,
                      true,
                      &kAvx512Bf16};
  // On Intel's cores, one bfloat16 dot-product instruction takes longer than the two float32 FMAs
  // that it replaces.
  const bool pairs_first = !__builtin_cpu_is("intel");
  return {{{"cpu_decode_amx", "cpu_prefill_amx", "AMX-BF16", avx512 && has_amx(), true, &kAmx},
           pairs_first ? pairs : floats,
           pairs_first ? floats : pairs,
           {"cpu_decode_avx2", "cpu_prefill_avx2", "AVX2 with FMA", avx2, false, &kAvx2,
            "cpu_indexer_avx2"},
           kBaseline}};
}
#else
std::array<Variant, kVariantCount> detect() { return {kBaseline}; }
#endif

}  // namespace

const std::array<Variant, kVariantCount>& variants() {
  static const auto found = detect();
  return found;
}

}  // namespace latentia::detail::cpu
