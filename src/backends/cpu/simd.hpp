// SIMD operations for every instruction set. `Isa` supplies the vector types and the conversions of
// 16-bit values.
#pragma once

#include "backends/cpu/target.hpp"

namespace latentia::detail::cpu {

template <class Isa>
struct Simd {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
  using Halves = typename Isa::Halves;

  static constexpr int kLanes = sizeof(Floats) / sizeof(float);
  // NOLINTNEXTLINE(modernize-use-using): GCC ignores a dependent size in an alias.
  typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));

  template <class Vector = Floats>
  static Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }

  template <class Vector>
  static void store(void* to, Vector vector) {
    std::memcpy(to, &vector, sizeof vector);
  }

  // Loads the last, partial vector of a row, and sets the missing lanes to zero.
  template <class Vector>
  static Vector load_some(const void* from, std::size_t bytes) {
    Vector vector{};
    std::memcpy(&vector, from, bytes);
    return vector;
  }

  static Floats splat(float value) { return value - Floats{}; }
  static Words bits(Floats vector) { return __builtin_bit_cast(Words, vector); }
  static Floats from_bits(Words vector) { return __builtin_bit_cast(Floats, vector); }

  // 2^x for x <= 0, to float32's precision. Results below 2^-100 are zero, which keeps slow
  // subnormal numbers out of the products. NaN stays NaN.
  static Floats exp2(Floats x) {
    // Adding this constant leaves round(x) + 127, the result's exponent field, in the lowest bits.
    constexpr float kRounder = 0x1.8p23F + 127;
    const Floats shifted = x + kRounder;
    const Floats fraction = x - (shifted - kRounder);
    Floats power = splat(1.5403530e-4F);  // The Taylor series: ln(2)^n / n!.
    power = power * fraction + 1.3333558e-3F;
    power = power * fraction + 9.6181291e-3F;
    power = power * fraction + 5.5504109e-2F;
    power = power * fraction + 2.4022651e-1F;
    power = power * fraction + 6.9314718e-1F;
    power = power * fraction + 1.0F;
    return x < -100.0F ? Floats{} : power * from_bits(bits(shifted) << 23);
  }

  static Floats from_bfloat16(Halves halves) { return from_bits(Isa::extend(halves) << 16); }

  static Halves to_bfloat16(Floats vector) {
    const Words word = bits(vector);
    const Words nearest_even = (word + 0x7fffU + (word >> 16 & 1U)) >> 16;
    const Words quiet_nan = word >> 16 | 0x40U;
    return __builtin_convertvector((word & 0x7fffffffU) > 0x7f800000U ? quiet_nan : nearest_even,
                                   Halves);
  }

  template <Floats (*kConvert)(Halves)>
  static void widen_halves(const std::byte* from, int count, float* to) {
    const std::ptrdiff_t whole = count - count % kLanes;
#pragma GCC unroll 4
    for (std::ptrdiff_t i = 0; i < whole; i += kLanes) {
      store(to + i, kConvert(load<Halves>(from + 2 * i)));
    }
    if (const std::size_t rest = count - whole; rest > 0) {
      const Floats last = kConvert(load_some<Halves>(from + 2 * whole, 2 * rest));
      std::memcpy(to + whole, &last, sizeof(float) * rest);
    }
  }

  static void widen(const std::byte* from, DType dtype, int count, float* to) {
    if (dtype == DType::bfloat16) {
      widen_halves<from_bfloat16>(from, count, to);
    } else if (dtype == DType::float16) {
      widen_halves<Isa::from_float16>(from, count, to);
    } else if (count > 0) {
      std::memcpy(to, from, sizeof(float) * count);
    }
  }

  // Shifting an e4m3's sign, exponent and mantissa into the fields of a float16 gives its value
  // divided by 256, because the two exponent biases differ by 8. NaN is mapped separately.
  static Floats from_e4m3(Bytes bytes) {
    const auto codes = __builtin_convertvector(bytes, Halves);
    const Halves magnitude = codes & 0x7f;
    const Halves nan = ((magnitude + 1) >> 7) * 0x7e00;
    return Isa::from_float16((codes ^ magnitude) << 8 | magnitude << 7 | nan) * 256.0F;
  }

  static void widen_e4m3(const std::byte* from, float scale, int count, float* to) {
    const std::ptrdiff_t whole = count - count % kLanes;
#pragma GCC unroll 4
    for (std::ptrdiff_t i = 0; i < whole; i += kLanes) {
      store(to + i, from_e4m3(load<Bytes>(from + i)) * scale);
    }
    if (const std::size_t rest = count - whole; rest > 0) {
      const Floats last = from_e4m3(load_some<Bytes>(from + whole, rest)) * scale;
      std::memcpy(to + whole, &last, sizeof(float) * rest);
    }
  }

  template <class Vector>
  static void store_some(std::byte* to, Vector vector, int count) {
    if (count >= kLanes) {
      store(to, vector);
    } else {
      std::memcpy(to, &vector, sizeof vector / kLanes * count);
    }
  }

  static void combine(const float* from, std::ptrdiff_t stride, const float* weights, int parts,
                      int count, DType dtype, std::byte* to) {
    // Sums start at -0, because adding to it preserves every value, even the sign of a zero. A row
    // without any weight must be +0, so it starts there.
    const bool is_empty = std::count(weights, weights + parts, 0.0F) == parts;
    for (int i = 0; i < count; i += kLanes) {
      Floats total = splat(is_empty ? 0.0F : -0.0F);
      for (int part = 0; part < parts; ++part) {
        if (weights[part] != 0) total += weights[part] * load(from + part * stride + i);
      }
      std::byte* at = to + i * element_bytes(dtype);
      if (dtype == DType::float32) {
        store_some(at, total, count - i);
      } else {
        store_some(at, dtype == DType::float16 ? Isa::to_float16(total) : to_bfloat16(total),
                   count - i);
      }
    }
  }
};

}  // namespace latentia::detail::cpu
