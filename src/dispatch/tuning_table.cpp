#include "dispatch/tuning_table.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/message.hpp"
#include "formats/format.hpp"

namespace latentia::detail {
namespace {

using nlohmann::json;

constexpr std::uintmax_t kMaxFileBytes = 4 << 20;

struct Table {
  std::string chip;
  std::vector<Measurement> measurements;
};

int positive_integer(const json& object, const char* key) {
  const json& value = object.at(key);
  if (!value.is_number_unsigned() || value == 0 || value > std::numeric_limits<int>::max()) {
    fail("'", key, "' must be a positive integer");
  }
  return value.get<int>();
}

Measurement measurement_from(const json& row) {
  Measurement measured{.key_dim = positive_integer(row, "key_dim"),
                       .value_dim = positive_integer(row, "value_dim")};
  const auto operation = row.at("operation").get<std::string>();
  if (operation == "decode") {
    measured.cache_format =
        cache_format_named("'cache_format'", row.value("cache_format", "native"));
    measured.page_size = positive_integer(row, "page_size");
    measured.rows = positive_integer(row, "rows");
    measured.requests = positive_integer(row, "requests");
    measured.fp8_products = row.value("fp8_products", false);
  } else if (operation == "prefill") {
    measured.operation = Operation::prefill;
  } else {
    fail("'operation' is '", operation, "'; it must be decode or prefill");
  }
  const std::size_t lengths = row.at("lengths").get_ref<const json::array_t&>().size();
  if (lengths == 0) fail("'lengths' is empty");
  const auto is_time = [](const json& time) { return time.is_number() && time > 0; };
  for (const auto& [kernel, times] : row.at("microseconds").get_ref<const json::object_t&>()) {
    if (!times.is_array() || times.size() != lengths ||
        !std::all_of(times.begin(), times.end(), is_time)) {
      fail("the times of ", kernel, " must be a positive number for each of 'lengths'");
    }
    measured.microseconds[kernel] = times.get<std::vector<double>>();
  }
  return measured;
}

Table table_from(const json& document) {
  if (const int version = positive_integer(document, "version"); version != kTuningTableVersion) {
    fail("its version is ", version, ", and this release reads version ", kTuningTableVersion);
  }
  Table table{document.at("chip").get<std::string>()};
  for (const json& row : document.at("measurements").get_ref<const json::array_t&>()) {
    table.measurements.push_back(measurement_from(row));
  }
  return table;
}

std::vector<Table> parse_builtin_tables() {
  const std::vector<std::string_view> texts{
#include "builtin_tables.inc"
  };
  std::vector<Table> tables;
  tables.reserve(texts.size());
  for (const std::string_view text : texts) tables.push_back(table_from(json::parse(text)));
  return tables;
}

}  // namespace

std::vector<Measurement> read_tuning_table(const std::string& path, const std::string& chip) {
  std::error_code status;
  const std::uintmax_t bytes = std::filesystem::file_size(path, status);
  if (status) fail("tuning table '", path, "' cannot be read: ", status.message());
  std::ifstream file(path);
  if (!file) fail("tuning table '", path, "' cannot be opened");
  const auto refusal = [&path](std::string_view cause) {
    return Error(message("tuning table '", path, "' is refused: ", cause,
                         "; `latentia tune` writes a new one"));
  };
  try {
    if (bytes > kMaxFileBytes) fail("it has ", bytes, " bytes, and the limit is ", kMaxFileBytes);
    Table table = table_from(json::parse(file));
    if (table.chip != chip) fail("it was measured on ", table.chip, ", and this chip is ", chip);
    return std::move(table.measurements);
  } catch (const json::parse_error& error) {
    // The parser's own message is not used, because it quotes the damaged bytes, which may not be
    // text.
    throw refusal(message("it is not valid JSON at byte ", error.byte));
  } catch (const std::exception& error) {
    throw refusal(error.what());
  }
}

std::vector<Measurement> builtin_measurements(const std::string& chip) {
  static const std::vector<Table> tables = parse_builtin_tables();
  std::vector<Measurement> found;
  for (const Table& table : tables) {
    if (table.chip != chip) continue;
    found.insert(found.end(), table.measurements.begin(), table.measurements.end());
  }
  return found;
}

}  // namespace latentia::detail
