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
};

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
};

constexpr float kLargestE4m3 = 448;

using FormatSet = EnumSet<CacheFormat>;

// For code that works from the description alone, and so knows every format.
constexpr FormatSet kEveryFormat = FormatSet::first(kFormats.size());

constexpr const Format& format_of(CacheFormat format) {
  return kFormats.at(static_cast<std::size_t>(format));
}

// Throws an Error that lists the valid names. `field` is what the message calls the value.
CacheFormat cache_format_named(std::string_view field, std::string_view name);

}  // namespace latentia::detail
