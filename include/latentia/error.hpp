#pragma once

#include <stdexcept>

namespace latentia {

/// Everything the library refuses. The message names the argument, its value and what is valid.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace latentia
