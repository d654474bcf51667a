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

bool is_windowed(std::string_view model_type);
// In place of the stages above, for such a type. It adds its defaults to `section`, which `fields`
// reads.
void read_windowed(std::string_view model_type, nlohmann::json& section, const Fields& fields,
                   Model& model);

}  // namespace latentia::detail
