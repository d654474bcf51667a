#include "backends/reference/elements.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace latentia::detail::reference {
namespace {

// A float16's exponent and fraction, moved to their places in a float32, give its value over this.
constexpr float kHalfBias = 0x1p112F;
constexpr std::uint32_t kHalfInfinity = 0x7c00;
constexpr std::uint32_t kHalfNan = 0x7e00;
constexpr double kHalfMax = 65504;

float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

float from_float16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7fffU;
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t top_exponent = magnitude >= kHalfInfinity ? 0x7f800000U : 0U;
  return std::bit_cast<float>(sign | top_exponent | magnitude << 13) * kHalfBias;
}

// `value` is already rounded.
std::uint16_t to_float16(float value) {
  if (std::isnan(value)) return kHalfNan;
  const std::uint32_t magnitude =
      std::isinf(value) ? kHalfInfinity
                        : std::bit_cast<std::uint32_t>(std::abs(value) / kHalfBias) >> 13;
  return static_cast<std::uint16_t>((std::signbit(value) ? 0x8000U : 0U) | magnitude);
}

template <class Element>
Element& element(const TensorView& row, std::int64_t index) {
  return static_cast<Element*>(row.data)[index * row.strides[0]];
}

void* advanced(const TensorView& view, std::int64_t index) {
  if (view.data == nullptr) return nullptr;
  return static_cast<std::byte*>(view.data) + index * view.strides[0] * element_bytes(view.dtype);
}

}  // namespace

TensorView at(const TensorView& view, std::int64_t index) {
  TensorView inner{advanced(view, index), view.dtype, view.device, view.rank - 1};
  std::copy(view.shape.begin() + 1, view.shape.end(), inner.shape.begin());
  std::copy(view.strides.begin() + 1, view.strides.end(), inner.strides.begin());
  return inner;
}

TensorView at(const TensorView& view, std::int64_t first, std::int64_t second) {
  return at(at(view, first), second);
}

TensorView slice(const TensorView& row, std::int64_t start, std::int64_t size) {
  return {advanced(row, start), row.dtype, row.device, 1, {size}, row.strides};
}

double get(const TensorView& row, std::int64_t index) {
  if (row.dtype == DType::float32) return element<float>(row, index);
  const auto bits = element<std::uint16_t>(row, index);
  return row.dtype == DType::bfloat16 ? from_bfloat16(bits) : from_float16(bits);
}

std::int64_t get_integer(const TensorView& row, std::int64_t index) {
  return row.dtype == DType::int64 ? element<std::int64_t>(row, index)
                                   : element<std::int32_t>(row, index);
}

void set(const TensorView& row, std::int64_t index, double value) {
  const auto exact = static_cast<float>(rounded(value, row.dtype));
  if (row.dtype == DType::float32) {
    element<float>(row, index) = exact;
  } else if (row.dtype == DType::bfloat16) {
    element<std::uint16_t>(row, index) = std::bit_cast<std::uint32_t>(exact) >> 16;
  } else {
    element<std::uint16_t>(row, index) = to_float16(exact);
  }
}

void read(const TensorView& row, std::span<double> values) {
  if (row.dtype == DType::float32) {
    std::copy_n(static_cast<const float*>(row.data), values.size(), values.begin());
    return;
  }
  const std::span bits(static_cast<const std::uint16_t*>(row.data), values.size());
  if (row.dtype == DType::bfloat16) {
    std::ranges::transform(bits, values.begin(), from_bfloat16);
  } else {
    std::ranges::transform(bits, values.begin(), from_float16);
  }
}

void fill(const TensorView& row, double value) {
  for (std::int64_t index = 0; index < row.shape[0]; ++index) set(row, index, value);
}

void copy(const TensorView& from, const TensorView& to) {
  const auto bytes = static_cast<std::size_t>(from.shape[0] * element_bytes(from.dtype));
  if (bytes != 0) std::memmove(to.data, from.data, bytes);
}

double rounded(double value, DType dtype) {
  if (dtype == DType::float32) return static_cast<float>(value);
  if (value == 0 || !std::isfinite(value)) return value;
  const bool half = dtype == DType::float16;
  const int fraction_bits = half ? 10 : 7;
  const int lowest_exponent = half ? -14 : -126;
  const double step = std::ldexp(1.0, std::max(std::ilogb(value), lowest_exponent) - fraction_bits);
  const double nearest = std::nearbyint(value / step) * step;
  const double largest = half ? kHalfMax : std::numeric_limits<float>::max();
  return std::abs(nearest) > largest ? nearest * std::numeric_limits<double>::infinity() : nearest;
}

void report(FaultWord* fault, FaultKind kind, std::int64_t index, std::int64_t value) {
  using Limits = std::numeric_limits<std::int32_t>;
  const auto shown = std::clamp<std::int64_t>(value, Limits::min(), Limits::max());
  const Fault found{kind, static_cast<std::int32_t>(index), static_cast<std::int32_t>(shown)};
  *fault = std::max(*fault, found.pack());
}

RequestRows request_rows(const TensorView& indptr, std::int64_t request, std::int64_t rows,
                         FaultKind kind, FaultWord* fault) {
  const auto range =
      RequestRows::read(static_cast<const std::int32_t*>(indptr.data), static_cast<int>(request),
                        static_cast<int>(indptr.shape[0] - 1));
  if (!range.lies_within(rows)) report(fault, kind, request, range.end);
  return range;
}

}  // namespace latentia::detail::reference
