// The one description of each cache format. Everything that reads or writes a cache works from it.
//
// A token has two segments, its latent and its rotary part, and may have scales for blocks of the
// latent. A page has one or two planes. The first holds a row for each token: the latent, the
// scales unless they have a plane of their own, and the rotary part.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/enum_set.hpp"
#include "latentia/config.hpp"

namespace latentia::detail {

// How a segment's values are stored.
enum class Encoding : std::uint8_t {
  model,  // In the config's dtype.
  bfloat16,
  e4m3,  // The real value is the stored one times its scale.
};

// Where the scales of e4m3 values come from.
enum class Scaling : std::uint8_t {
  none,
  per_cache,       // One float32 that the caller passes beside the cache.
  float32_blocks,  // A float32 for each block: its largest magnitude over 448.
  // A byte for each block, which stands for 2^(byte - 127). A token's are padded with zeros to a
  // multiple of kExponentGroup.
  exponent_blocks,
};

// Where a token's block scales lie.
enum class ScalePlace : std::uint8_t {
  in_row,     // Between the latent and the rotary part.
  own_plane,  // After all the rows of the page.
};

struct Format {
  std::string_view name;
  Encoding latent = Encoding::model;
  Encoding rope = Encoding::model;
  Scaling scaling = Scaling::none;
  int block_values = 0;  // The values of the latent that share a block scale.
  ScalePlace scale_place = ScalePlace::in_row;
  // Unless it is zero, a block's scale is rounded up to a power of two, and is at least this.
  float least_power = 0;
};

constexpr int kExponentGroup = 8;
// The engines take a block's largest magnitude as at least 1e-4, which gives this scale.
constexpr float kLeastPower = 0x1p-22F;
// For Config::power_of_two_scales. There vLLM takes the scale itself as at least 1e-4.
constexpr float kLeastFp8BlockPower = 0x1p-13F;

// In the order of CacheFormat.
constexpr std::array kFormats{
    Format{.name = "native"},
    Format{.name = "fp8",
           .latent = Encoding::e4m3,
           .rope = Encoding::e4m3,
           .scaling = Scaling::per_cache},
    Format{.name = "fp8_block",
           .latent = Encoding::e4m3,
           .rope = Encoding::bfloat16,
           .scaling = Scaling::float32_blocks,
           .block_values = 128},
    Format{.name = "fp8_v4",
           .latent = Encoding::e4m3,
           .rope = Encoding::bfloat16,
           .scaling = Scaling::exponent_blocks,
           .block_values = 64,
           .scale_place = ScalePlace::own_plane,
           .least_power = kLeastPower},
};

// What CacheFormat::fp8 means for an indexer, whose key is a latent without a rotary part.
constexpr Format kIndexerFp8Format{.name = "fp8",
                                   .latent = Encoding::e4m3,
                                   .scaling = Scaling::float32_blocks,
                                   .block_values = 128,
                                   .scale_place = ScalePlace::own_plane,
                                   .least_power = kLeastPower};

constexpr float kLargestE4m3 = 448;

using FormatSet = EnumSet<CacheFormat>;

// For code that works from the description alone, and so knows every format.
constexpr FormatSet kEveryFormat = FormatSet::first(kFormats.size());

constexpr const Format& format_of(CacheFormat format) {
  return kFormats.at(static_cast<std::size_t>(format));
}

constexpr FormatSet kIndexerFormats{CacheFormat::native, CacheFormat::fp8};

constexpr const Format& format_of(const IndexerConfig& config) {
  return config.cache_format == CacheFormat::fp8 ? kIndexerFp8Format
                                                 : format_of(config.cache_format);
}

// Throws an Error that lists the valid names. `field` is what the message calls the value.
CacheFormat cache_format_named(std::string_view field, std::string_view name);

}  // namespace latentia::detail
