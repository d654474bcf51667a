// 128-bit vectors with no instruction beyond the compiler's baseline: SSE2, or NEON on Arm.
#include "backends/cpu/attend.hpp"

namespace latentia::detail::cpu {
namespace {

struct Generic {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = std::int32_t __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));
  using Halves = std::uint16_t __attribute__((vector_size(8)));

  static constexpr int kAccumulators = 8;
  static constexpr int kTileVectors = 4;
  static constexpr int kBlockKeys = 48;

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
  static Words extend(Halves halves) { return __builtin_convertvector(halves, Words); }

  // The exponent's bias is 15 in float16 and 127 in float32.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
  // A float32 in [0.5, 1) has a unit of 2^-24 in its last place, as a subnormal float16 has.
  static constexpr std::uint32_t kOneHalf = 0x3f000000;

  static Floats from_float16(Halves halves) {
    const Words word = extend(halves);
    const Words magnitude = word & 0x7fffU;
    const auto subnormal =
        __builtin_bit_cast(Words, __builtin_bit_cast(Floats, magnitude | kOneHalf) - 0.5F);
    const Words normal = (magnitude << 13) + kRebias;
    const Words finite = magnitude < 0x400U ? subnormal : normal;
    const Words result = magnitude < 0x7c00U ? finite : normal + kRebias;
    return __builtin_bit_cast(Floats, result | (word & 0x8000U) << 16);
  }

  static Halves to_float16(Floats vector) {
    const auto word = __builtin_bit_cast(Words, vector);
    const Words magnitude = word & 0x7fffffffU;
    const auto value = __builtin_bit_cast(Floats, magnitude);
    const Words subnormal = __builtin_bit_cast(Words, value + 0.5F) - kOneHalf;
    const Words normal = (magnitude - kRebias + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
    const Words finite = value < 0x1p-14F ? subnormal : normal;
    const Words special = magnitude > 0x7f800000U ? Words{} + 0x7e00U : Words{} + 0x7c00U;
    const Words result = value < 0x1p16F ? finite : special;
    return __builtin_convertvector(result | (word >> 16 & 0x8000U), Halves);
  }
};

}  // namespace

constinit const InstructionSet kGeneric = TileKernel<Generic>::kTable;

}  // namespace latentia::detail::cpu
