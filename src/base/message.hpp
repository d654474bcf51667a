// Error messages, built only once something is wrong.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>

#include "latentia/error.hpp"

namespace latentia::detail {

template <class... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(message(parts...));
}

inline void require_range(const char* name, std::int64_t value, std::int64_t least,
                          std::int64_t most) {
  if (value < least || value > most)
    fail(name, " is ", value, "; it must be from ", least, " to ", most);
}

// Adds an item to a list separated by commas.
inline void append_item(std::string& list, std::string_view item) {
  if (!list.empty()) list += ", ";
  list += item;
}

}  // namespace latentia::detail
