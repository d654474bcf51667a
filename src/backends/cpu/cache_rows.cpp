#include "backends/cpu/cache_rows.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace latentia::detail::cpu {
namespace {

constexpr float kLargestE4m3 = 448;

// Nearest, ties to even, saturating. It has no branches, so that a loop over it is vectorised.
std::byte to_e4m3(float value) {
  constexpr std::uint32_t kRebias = (127 - 7) << 23;
  constexpr float kSubnormalRounder = 0x1p14F;  // Its last place is a subnormal e4m3's: 2^-9.
  constexpr auto bits = [](float number) { return std::bit_cast<std::uint32_t>(number); };
  const std::uint32_t magnitude = bits(value) & 0x7fffffffU;
  const std::uint32_t clamped = std::min(magnitude, bits(kLargestE4m3));
  const std::uint32_t subnormal =
      bits(std::bit_cast<float>(clamped) + kSubnormalRounder) - bits(kSubnormalRounder);
  const std::uint32_t normal = (clamped - kRebias + 0x7ffffU + (clamped >> 20 & 1U)) >> 20;
  const std::uint32_t code =
      (clamped < bits(0x1p-6F) ? subnormal : normal) | (bits(value) >> 24 & 0x80U);
  return static_cast<std::byte>(magnitude > 0x7f800000U ? 0x7fU : code);
}

float block_scale(const Chunk& values, int count) {
  float largest = 0;
  for (int i = 0; i < count; ++i)
    largest = std::max(largest, std::abs(values[i]));  // Passes over NaN.
  return std::min(largest, std::numeric_limits<float>::max()) / kLargestE4m3;
}

void copy(const std::byte* from, std::ptrdiff_t bytes, std::byte* to) {
  if (bytes > 0) std::memmove(to, from, bytes);
}

void convert(const Converter& source, const std::byte* from, int size, const Converter& target,
             std::byte* to) {
  Chunk values{};
  for (int first = 0; first < size; first += kChunk) {
    const int count = std::min(kChunk, size - first);
    source.load(from, first, count, values.data());
    target.store(values, to, first, count);
  }
}

}  // namespace

CacheRows::CacheRows(CacheFormat format, const float* scale, const TensorView& latent,
                     const TensorView& rope)
    : format_(format),
      scale_(scale != nullptr ? *scale : 1),
      dtype_(latent.dtype),
      latent_dim_(static_cast<int>(latent.shape[1])),
      rope_dim_(static_cast<int>(rope.shape[1])) {}

void CacheRows::store(const std::byte* latent, const std::byte* rope, std::byte* row) const {
  if (format_ == CacheFormat::native) {
    copy(latent, rope_offset_, row);
    copy(rope, rope_dim_ * element_bytes(dtype_), row + rope_offset_);
  } else if (format_ == CacheFormat::fp8) {
    quantise(latent, latent_dim_, row, nullptr);
    quantise(rope, rope_dim_, row + rope_offset_, nullptr);
  } else {
    quantise(latent, latent_dim_, row, row + latent_dim_);
    convert(model_, rope, rope_dim_, bfloat16_, row + rope_offset_);
  }
}

void CacheRows::load(const std::byte* row, std::byte* latent, std::byte* rope) const {
  if (format_ == CacheFormat::native) {
    copy(row, rope_offset_, latent);
    copy(row + rope_offset_, rope_dim_ * element_bytes(dtype_), rope);
  } else if (format_ == CacheFormat::fp8) {
    dequantise(row, nullptr, latent_dim_, latent);
    dequantise(row + rope_offset_, nullptr, rope_dim_, rope);
  } else {
    dequantise(row, row + latent_dim_, latent_dim_, latent);
    convert(bfloat16_, row + rope_offset_, rope_dim_, model_, rope);
  }
}

void CacheRows::quantise(const std::byte* values, int size, std::byte* codes,
                         std::byte* scales) const {
  Chunk block{};
  for (int first = 0; first < size; first += kValuesPerScale) {
    const int count = std::min(kValuesPerScale, size - first);
    model_.load(values, first, count, block.data());
    const float scale = scales != nullptr ? block_scale(block, count) : scale_;
    if (scales != nullptr)
      std::memcpy(scales + sizeof scale * (first / kValuesPerScale), &scale, sizeof scale);
    const float divisor = scale == 0 ? 1 : scale;
#pragma omp simd
    for (int i = 0; i < count; ++i) codes[first + i] = to_e4m3(block[i] / divisor);
  }
}

void CacheRows::dequantise(const std::byte* codes, const std::byte* scales, int size,
                           std::byte* values) const {
  Chunk block{};
  for (int first = 0; first < size; first += kValuesPerScale) {
    const int count = std::min(kValuesPerScale, size - first);
    float scale = scale_;
    if (scales != nullptr)
      std::memcpy(&scale, scales + sizeof scale * (first / kValuesPerScale), sizeof scale);
    model_.load_e4m3(codes + first, scale, count, block.data());
    model_.store(block, values, first, count);
  }
}

}  // namespace latentia::detail::cpu
