// The JSON files that `latentia tune` writes.
#pragma once

#include <string>
#include <vector>

#include "dispatch/preferences.hpp"

namespace latentia::detail {

constexpr int kTuningTableVersion = 1;

// Throws Error, naming the file, if it is unreadable, damaged, or from another version or chip.
std::vector<Measurement> read_tuning_table(const std::string& path, const std::string& chip);

// From the tables that are compiled in; empty for a chip that has none.
std::vector<Measurement> builtin_measurements(const std::string& chip);

}  // namespace latentia::detail
