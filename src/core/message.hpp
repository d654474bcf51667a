// Error messages, built only once something is wrong.
#pragma once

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

// Adds an item to a list separated by commas.
inline void append_item(std::string& list, std::string_view item) {
  if (!list.empty()) list += ", ";
  list += item;
}

}  // namespace latentia::detail
