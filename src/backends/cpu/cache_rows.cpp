#include "backends/cpu/cache_rows.hpp"

#include <bit>
#include <cmath>
#include <cstring>

namespace latentia::detail::cpu {
namespace {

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

void CacheRows::store(const std::byte* latent, const std::byte* rope, StoredToken token) const {
  store_block_scales(latent, token);
  store(layout_.latent, latent, token);
  store(layout_.rope, rope, token);
}

void CacheRows::load(StoredToken token, std::byte* latent, std::byte* rope) const {
  load(layout_.latent, token, latent);
  load(layout_.rope, token, rope);
}

int CacheRows::run_at(const Segment& segment, int first) const {
  const int in_block =
      layout_.blocks == 0 ? kChunk : layout_.block_values - first % layout_.block_values;
  return std::min({kChunk, in_block, segment.values - first});
}

void CacheRows::store_block_scales(const std::byte* latent, StoredToken token) const {
  Chunk values{};
  for (int block = 0, first = 0; block < layout_.blocks; ++block) {
    float largest = 0;
    while (first < std::min((block + 1) * layout_.block_values, layout_.latent.values)) {
      const int count = run_at(layout_.latent, first);
      model_.load(latent, first, count, values.data());
      // With its arguments in this order, std::max ignores NaN.
      for (int i = 0; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
      first += count;
    }
    layout_.store_scale(block, largest, token.scales);
  }
}

void CacheRows::store(const Segment& segment, const std::byte* values, StoredToken token) const {
  std::byte* const stored = token.row + segment.offset;
  if (segment.type == dtype_) return copy(values, segment.bytes(), stored);
  if (!segment.is_e4m3())
    return convert(model_, values, segment.values, Converter(segment.type), stored);
  Chunk run{};
  for (int first = 0, count = 0; first < segment.values; first += count) {
    count = run_at(segment, first);
    model_.load(values, first, count, run.data());
    const float scale = layout_.scale_of(first, token.scales, scale_);
    const float divisor = scale == 0 ? 1 : scale;
#pragma omp simd
    for (int i = 0; i < count; ++i) stored[first + i] = to_e4m3(run[i] / divisor);
  }
}

void CacheRows::load(const Segment& segment, StoredToken token, std::byte* values) const {
  const std::byte* const stored = token.row + segment.offset;
  if (segment.type == dtype_) return copy(stored, segment.bytes(), values);
  if (!segment.is_e4m3())
    return convert(Converter(segment.type), stored, segment.values, model_, values);
  Chunk run{};
  for (int first = 0, count = 0; first < segment.values; first += count) {
    count = run_at(segment, first);
    model_.load_e4m3(stored + first, layout_.scale_of(first, token.scales, scale_), count,
                     run.data());
    model_.store(run, values, first, count);
  }
}

}  // namespace latentia::detail::cpu
