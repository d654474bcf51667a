#include "backends/reference/cache_rows.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "backends/reference/elements.hpp"

namespace latentia::detail::reference {
namespace {

constexpr std::uint8_t kSign = 0x80;
constexpr std::uint8_t kNan = 0x7f;

// What each code below kNan stands for: four exponent bits with a bias of 7, three fraction bits.
constexpr std::array<double, kNan> kMagnitudes = [] {
  std::array<double, kNan> magnitudes{};
  for (int code = 0; code < kNan; ++code) {
    magnitudes[code] = (code < 8 ? code : (8 + code % 8) << (code / 8 - 1)) / 512.0;
  }
  return magnitudes;
}();
static_assert(kMagnitudes.back() == kLargestE4m3);

// The nearest code, ties to even. What is too large saturates.
std::uint8_t to_e4m3(float value) {
  if (std::isnan(value)) return kNan;
  const double magnitude = std::min(std::abs(value), kLargestE4m3);
  auto code = std::ranges::lower_bound(kMagnitudes, magnitude) - kMagnitudes.begin();
  if (code > 0) {
    const double middle = (kMagnitudes[code - 1] + kMagnitudes[code]) / 2;
    if (magnitude < middle || (magnitude == middle && code % 2 != 0)) --code;
  }
  return static_cast<std::uint8_t>(code | (std::signbit(value) ? kSign : 0));
}

float largest_magnitude(const TensorView& values) {
  double largest = 0;
  for (std::int64_t index = 0; index < values.shape[0]; ++index) {
    largest = std::fmax(largest, std::abs(get(values, index)));
  }
  return static_cast<float>(largest);
}

float scale_of(const Cache& cache, StoredToken token, std::int64_t index) {
  return cache.layout.scale_of(static_cast<int>(index), token.scales, cache.whole_scale());
}

// One aligned value of a floating-point type.
TensorView as_value(std::uint32_t& bits, DType type) { return {&bits, type, {}, 1, {1}, {1}}; }

std::byte* address_of(const Segment& segment, StoredToken token, std::int64_t index) {
  return token.row + segment.offset + index * element_bytes(segment.type);
}

void store_segment(const Cache& cache, const Segment& segment, StoredToken token,
                   const TensorView& values) {
  if (segment.type == values.dtype) {
    if (segment.values > 0)
      std::memmove(address_of(segment, token, 0), values.data, segment.bytes());
    return;
  }
  for (std::int64_t index = 0; index < segment.values; ++index) {
    const auto value = static_cast<float>(get(values, index));
    if (segment.is_e4m3()) {
      const float scale = scale_of(cache, token, index);
      *address_of(segment, token, index) = std::byte{to_e4m3(scale == 0 ? value : value / scale)};
    } else {
      std::uint32_t bits = 0;
      set(as_value(bits, segment.type), 0, value);
      std::memcpy(address_of(segment, token, index), &bits, element_bytes(segment.type));
    }
  }
}

}  // namespace

double from_e4m3(std::uint8_t code) {
  if ((code & kNan) == kNan) return std::numeric_limits<double>::quiet_NaN();
  return (code & kSign) != 0 ? -kMagnitudes[code & kNan] : kMagnitudes[code];
}

void store_token(const Cache& cache, StoredToken token, const TensorView& latent,
                 const TensorView& rope) {
  const CacheLayout& layout = cache.layout;
  for (int block = 0; block < layout.blocks; ++block) {
    const int first = block * layout.block_values;
    const int count = std::min(layout.block_values, layout.latent.values - first);
    layout.store_scale(block, largest_magnitude(slice(latent, first, count)), token.scales);
  }
  store_segment(cache, layout.latent, token, latent);
  store_segment(cache, layout.rope, token, rope);
}

double stored_value(const Cache& cache, StoredToken token, std::int64_t index) {
  const bool is_latent = index < cache.layout.latent.values;
  const Segment& segment = is_latent ? cache.layout.latent : cache.layout.rope;
  if (!is_latent) index -= cache.layout.latent.values;
  const std::byte* stored = address_of(segment, token, index);
  if (segment.is_e4m3())
    return from_e4m3(std::to_integer<std::uint8_t>(*stored)) * scale_of(cache, token, index);
  std::uint32_t bits = 0;
  std::memcpy(&bits, stored, element_bytes(segment.type));
  return get(as_value(bits, segment.type), 0);
}

bool keys_exist(const Cache& cache, const TensorView& pages, std::int64_t request,
                std::int64_t length, int max_context, FaultWord* fault, int ratio) {
  const std::int64_t keys = length / ratio;
  if (length < 0 || length > max_context || keys > pages.shape[0] * cache.page_size) {
    report(fault, FaultKind::kv_len, request, length);
    return false;
  }
  for (std::int64_t entry = 0; entry * cache.page_size < keys; ++entry) {
    const std::int64_t page = get_integer(pages, entry);
    if (page < 0 || page >= cache.pages) {
      report(fault, FaultKind::page, request, page);
      return false;
    }
  }
  return true;
}

}  // namespace latentia::detail::reference
