// The stages of reading a config. Each gets the language model's fields, its family's included.
#pragma once

#include <limits>

#include "base/json_fields.hpp"
#include "latentia/model.hpp"
#include "model/families.hpp"

namespace latentia::detail {

inline constexpr int kLargestContext = std::numeric_limits<int>::max();

void read_rotary(const Fields& fields, const Family& family, Model& model);
// It follows read_rotary, since the indexer rotates only if attention does.
void read_layers(const Fields& fields, const Family& family, Model& model);

}  // namespace latentia::detail
