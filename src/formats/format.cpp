#include "formats/format.hpp"

#include <string>

#include "base/message.hpp"
#include "formats/layout.hpp"

namespace latentia {

CacheFormat detail::cache_format_named(std::string_view field, std::string_view name) {
  std::string valid;
  for (const CacheFormat format : kEveryFormat.members()) {
    if (name_of(format) == name) return format;
    append_item(valid, name_of(format));
  }
  fail(field, " is '", name, "'; it must be one of ", valid);
}

std::int64_t cache_row_bytes(const Config& config) {
  return detail::layout_of(config).token_bytes();
}

template <IsIndexerConfig Settings>
std::int64_t cache_row_bytes(const Settings& config) {
  return detail::layout_of(config).token_bytes();
}
template std::int64_t cache_row_bytes(const IndexerConfig&);

std::string_view name_of(CacheFormat format) { return detail::format_of(format).name; }

}  // namespace latentia
