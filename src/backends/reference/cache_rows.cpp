#include "backends/reference/cache_rows.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "backends/reference/elements.hpp"

namespace latentia::detail::reference {
namespace {

constexpr std::int64_t kBlockValues = 128;
constexpr std::uint8_t kSign = 0x80;
constexpr std::uint8_t kNan = 0x7f;
constexpr float kLargest = 448;

// What each code below kNan stands for: four exponent bits with a bias of 7, three fraction bits.
constexpr std::array<double, kNan> kMagnitudes = [] {
  std::array<double, kNan> magnitudes{};
  for (int code = 0; code < kNan; ++code) {
    magnitudes[code] = (code < 8 ? code : (8 + code % 8) << (code / 8 - 1)) / 512.0;
  }
  return magnitudes;
}();
static_assert(kMagnitudes.back() == kLargest);

double from_e4m3(std::uint8_t code) {
  if ((code & kNan) == kNan) return std::numeric_limits<double>::quiet_NaN();
  return (code & kSign) != 0 ? -kMagnitudes[code & kNan] : kMagnitudes[code];
}

// The nearest code, ties to even. What is too large saturates.
std::uint8_t to_e4m3(float value) {
  if (std::isnan(value)) return kNan;
  const double magnitude = std::min(std::abs(value), kLargest);
  auto code = std::ranges::lower_bound(kMagnitudes, magnitude) - kMagnitudes.begin();
  if (code > 0) {
    const double middle = (kMagnitudes[code - 1] + kMagnitudes[code]) / 2;
    if (magnitude < middle || (magnitude == middle && code % 2 != 0)) --code;
  }
  return static_cast<std::uint8_t>(code | (std::signbit(value) ? kSign : 0));
}

void quantise(const TensorView& values, float scale, std::uint8_t* codes) {
  for (std::int64_t index = 0; index < values.shape[0]; ++index) {
    const auto value = static_cast<float>(get(values, index));
    codes[index] = to_e4m3(scale == 0 ? value : value / scale);
  }
}

float block_scale(const TensorView& values) {
  double largest = 0;
  for (std::int64_t index = 0; index < values.shape[0]; ++index) {
    largest = std::fmax(largest, std::abs(get(values, index)));
  }
  return std::min(static_cast<float>(largest), std::numeric_limits<float>::max()) / kLargest;
}

// Offsets into an fp8_block row. They need not be aligned, so what lies there is copied.
std::int64_t scale_offset(std::int64_t latent_dim, std::int64_t block) {
  return latent_dim + block * element_bytes(DType::float32);
}

std::int64_t rope_offset(std::int64_t latent_dim, std::int64_t index) {
  const std::int64_t blocks = (latent_dim + kBlockValues - 1) / kBlockValues;
  return scale_offset(latent_dim, blocks) + index * element_bytes(DType::bfloat16);
}

TensorView as_bfloat16(std::uint16_t& bits) { return {&bits, DType::bfloat16, {}, 1, {1}, {1}}; }

}  // namespace

void CacheRows::store(const TensorView& latent, const TensorView& rope,
                      const TensorView& row) const {
  auto* bytes = static_cast<std::uint8_t*>(row.data);
  if (format == CacheFormat::native) {
    copy(latent, slice(row, 0, latent_dim));
    copy(rope, slice(row, latent_dim, rope.shape[0]));
  } else if (format == CacheFormat::fp8) {
    quantise(latent, *scale, bytes);
    quantise(rope, *scale, bytes + latent_dim);
  } else {
    for (std::int64_t first = 0; first < latent_dim; first += kBlockValues) {
      const TensorView block = slice(latent, first, std::min(kBlockValues, latent_dim - first));
      const float own_scale = block_scale(block);
      quantise(block, own_scale, bytes + first);
      std::memcpy(bytes + scale_offset(latent_dim, first / kBlockValues), &own_scale,
                  sizeof own_scale);
    }
    for (std::int64_t index = 0; index < rope.shape[0]; ++index) {
      std::uint16_t bits = 0;
      set(as_bfloat16(bits), 0, get(rope, index));
      std::memcpy(bytes + rope_offset(latent_dim, index), &bits, sizeof bits);
    }
  }
}

double CacheRows::value(const TensorView& row, std::int64_t index) const {
  if (format == CacheFormat::native) return get(row, index);
  const auto* bytes = static_cast<const std::uint8_t*>(row.data);
  if (format == CacheFormat::fp8) return from_e4m3(bytes[index]) * *scale;
  if (index < latent_dim) {
    float own_scale = 0;
    std::memcpy(&own_scale, bytes + scale_offset(latent_dim, index / kBlockValues),
                sizeof own_scale);
    return from_e4m3(bytes[index]) * own_scale;
  }
  std::uint16_t bits = 0;
  std::memcpy(&bits, bytes + rope_offset(latent_dim, index - latent_dim), sizeof bits);
  return get(as_bfloat16(bits), 0);
}

}  // namespace latentia::detail::reference
