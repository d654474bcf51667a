// Where a token's bytes lie in a page, for one format at one model's sizes. Kernels use it too.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "base/host_device.hpp"
#include "formats/format.hpp"

namespace latentia::detail {

constexpr int kFloatFractionBits = 23;

// The scale of a block whose largest magnitude is `largest`; `least_power` is its format's. The
// scale is finite even for an infinite value, which then saturates instead of giving inf / inf.
constexpr float block_scale(float largest, float least_power) {
  constexpr float kLargestFloat = std::numeric_limits<float>::max();
  constexpr std::uint32_t kFraction = (1U << kFloatFractionBits) - 1;
  const float scale = (largest < kLargestFloat ? largest : kLargestFloat) / kLargestE4m3;
  if (least_power == 0) return scale;
  if (scale < least_power) return least_power;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(scale) + kFraction) & ~kFraction);
}

// Between a power of two and its byte in Scaling::exponent_blocks. The byte 255 is NaN.
constexpr std::uint8_t exponent_of(float power) {
  return static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(power) >> kFloatFractionBits);
}
constexpr float power_of(std::uint8_t exponent) {
  // The first fraction bit turns zero into 2^-127, and infinity into NaN.
  const std::uint32_t fraction = exponent == 0 || exponent == 255 ? 1U << 22 : 0;
  return std::bit_cast<float>(std::uint32_t{exponent} << kFloatFractionBits | fraction);
}

struct Segment {
  DType type = DType::uint8;  // uint8 stands for e4m3.
  int values = 0;
  int offset = 0;  // In bytes, from the start of the row.

  [[nodiscard]] constexpr bool is_e4m3() const { return type == DType::uint8; }
  [[nodiscard]] constexpr int bytes() const {
    return values * static_cast<int>(element_bytes(type));
  }
};

// A token's two places, in bytes from the start of its page.
struct TokenOffsets {
  std::int64_t row;
  std::int64_t scales;
};

struct CacheLayout {
  Segment latent;
  Segment rope;
  Scaling scaling = Scaling::none;
  int block_values = 0;
  int blocks = 0;
  int row_bytes = 0;          // A token's share of the first plane.
  int scale_plane_bytes = 0;  // Its share of the second, or zero if there is none.
  float least_power = 0;

  constexpr CacheLayout() = default;

  constexpr CacheLayout(const Format& format, DType dtype, int latent_dim, int rope_dim)
      : latent{stored_type(format.latent, dtype), latent_dim},
        rope{stored_type(format.rope, dtype), rope_dim},
        scaling(format.scaling),
        block_values(format.block_values),
        blocks(block_values == 0 ? 0 : (latent_dim + block_values - 1) / block_values),
        least_power(format.least_power) {
    const bool in_row = format.scale_place == ScalePlace::in_row;
    rope.offset = latent.bytes() + (in_row ? scale_bytes() : 0);
    row_bytes = rope.offset + rope.bytes();
    scale_plane_bytes = in_row ? 0 : scale_bytes();
  }

  [[nodiscard]] constexpr int token_bytes() const { return row_bytes + scale_plane_bytes; }
  [[nodiscard]] constexpr bool has_planes() const { return scale_plane_bytes != 0; }

  // A cache tensor has the model's dtype if its values do, and bytes otherwise.
  [[nodiscard]] constexpr DType tensor_dtype() const { return latent.type; }
  [[nodiscard]] constexpr int tensor_width() const {
    return token_bytes() / static_cast<int>(element_bytes(tensor_dtype()));
  }

  // `token_stride` is the cache tensor's, in bytes. A page with planes is always dense.
  [[nodiscard]] constexpr TokenOffsets offsets(std::int64_t token, std::int64_t page_size,
                                               std::int64_t token_stride) const {
    if (!has_planes()) return {token * token_stride, token * token_stride + latent.bytes()};
    return {token * row_bytes, page_size * row_bytes + token * scale_plane_bytes};
  }

  // What e4m3 value `index` of a segment is multiplied by. `scales` are the token's, and need not
  // be aligned.
  [[nodiscard]] LATENTIA_HOST_DEVICE float scale_of(int index, const std::byte* scales,
                                                    float cache_scale) const {
    float scale = 1;
    switch (scaling) {
      case Scaling::none:
        break;
      case Scaling::per_cache:
        return cache_scale;
      case Scaling::float32_blocks:
        std::memcpy(&scale, scales + index / block_values * sizeof scale, sizeof scale);
        break;
      case Scaling::exponent_blocks:
        return power_of(std::to_integer<std::uint8_t>(scales[index / block_values]));
    }
    return scale;
  }

  // Stores the scale of a block whose largest magnitude is `largest`. The last block also stores
  // the padding.
  LATENTIA_HOST_DEVICE void store_scale(int block, float largest, std::byte* scales) const {
    const float scale = block_scale(largest, least_power);
    switch (scaling) {
      case Scaling::none:
      case Scaling::per_cache:
        break;
      case Scaling::float32_blocks:
        std::memcpy(scales + block * sizeof scale, &scale, sizeof scale);
        break;
      case Scaling::exponent_blocks:
        scales[block] = std::byte{exponent_of(scale)};
        if (block + 1 == blocks) std::memset(scales + blocks, 0, scale_bytes() - blocks);
        break;
    }
  }

 private:
  static constexpr DType stored_type(Encoding encoding, DType dtype) {
    switch (encoding) {
      case Encoding::model:
        return dtype;
      case Encoding::bfloat16:
        return DType::bfloat16;
      case Encoding::e4m3:
        return DType::uint8;
    }
    return dtype;
  }

  [[nodiscard]] constexpr int scale_bytes() const {
    switch (scaling) {
      case Scaling::none:
      case Scaling::per_cache:
        return 0;
      case Scaling::float32_blocks:
        return blocks * static_cast<int>(sizeof(float));
      case Scaling::exponent_blocks:
        return (blocks + kExponentGroup - 1) / kExponentGroup * kExponentGroup;
    }
    return 0;
  }
};

constexpr CacheLayout layout_of(const Config& config) {
  Format format = format_of(config.cache_format);
  if (config.power_of_two_scales && format.least_power == 0) {
    format.least_power = kLeastFp8BlockPower;
  }
  return {format, config.dtype, config.latent_dim, config.rope_dim};
}

constexpr CacheLayout layout_of(const IndexerConfig& config) {
  return {format_of(config), config.dtype, config.dim, 0};
}

// Beside an fp8 cache, each head of an indexer's query is rounded like a key of a single block.
constexpr CacheLayout rounded_query_layout(const IndexerConfig& config) {
  Format format = kIndexerFp8Format;
  format.block_values = config.dim;
  return {format, config.dtype, config.dim, 0};
}

}  // namespace latentia::detail
