// Both formats become one JSON object a request, and one function checks it.
#include "tools/trace.hpp"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string_view>

#include "base/json_fields.hpp"
#include "base/message.hpp"

namespace latentia::detail {
namespace {

using nlohmann::json;

// Far more than the ids of the longest prompt; it stops a binary file from being read whole.
constexpr std::size_t kLongestLine = std::size_t{16} << 20;
constexpr int kMostTitleLines = 32;
constexpr std::string_view kBlank = " \t";

std::string_view trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(kBlank);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kBlank) - first + 1);
}

// Lines end in LF, CRLF or CR.
bool read_line(std::streambuf& input, std::string& line) {
  constexpr int kEnd = std::char_traits<char>::eof();
  line.clear();
  int next = input.sbumpc();
  if (next == kEnd) return false;
  for (; next != kEnd && next != '\n' && next != '\r'; next = input.sbumpc()) {
    if (next == 0) throw Error("this is not UTF-8 text; save the trace as UTF-8, uncompressed");
    if (line.size() == kLongestLine) throw Error("the line is longer than 16 MiB");
    line.push_back(static_cast<char>(next));
  }
  if (next == '\r' && input.sgetc() == '\n') input.sbumpc();
  if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
  return true;
}

// Separators inside quotes or a bracketed list belong to the cell.
std::vector<std::string> split_cells(std::string_view line, char separator) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  bool listed = false;
  for (const char letter : line) {
    if (letter == '"') {
      quoted = !quoted;
      listed = false;
    } else if (letter == separator && !quoted && !listed) {
      cells.emplace_back();
    } else {
      listed = letter == '[' || (listed && letter != ']');
      cells.back().push_back(letter);
    }
  }
  for (std::string& cell : cells) cell = std::string(trimmed(cell));
  return cells;
}

// What is not a number stays text, for the message that refuses it.
json number_or_text(std::string_view text) {
  json value = json::parse(text, nullptr, /*allow_exceptions=*/false);
  return value.is_number() ? value : json(text);
}

json id_list(std::string_view text) {
  constexpr std::string_view kBetween = "[](),;| \t";
  json ids = json::array();
  for (std::size_t start = text.find_first_not_of(kBetween); start != std::string_view::npos;) {
    const std::size_t end = text.find_first_of(kBetween, start);
    ids.push_back(number_or_text(text.substr(start, end - start)));
    start = text.find_first_not_of(kBetween, end);
  }
  return ids;
}

struct CsvHeader {
  char separator = ',';
  std::vector<std::string> columns;

  static std::optional<CsvHeader> find(std::string_view line) {
    std::string plain(line);
    std::ranges::transform(plain, plain.begin(),
                           [](unsigned char letter) { return std::tolower(letter); });
    for (const char separator : {',', ';', '\t', '|'}) {
      auto columns = split_cells(plain, separator);
      for (std::string& column : columns) std::ranges::replace(column, ' ', '_');
      if (std::ranges::count(columns, "input_length") > 0) return CsvHeader{separator, columns};
    }
    return std::nullopt;
  }

  // Null for an empty row.
  [[nodiscard]] json record(std::string_view line) const {
    json fields;
    if (std::ranges::count(line, '"') % 2 != 0) throw Error("a quote is not closed on its line");
    const auto cells = split_cells(line, separator);
    for (std::size_t index = 0; index < cells.size(); ++index) {
      const std::string& cell = cells[index];
      if (cell.empty()) continue;
      if (index >= columns.size()) {
        fail("the row has more cells than the header's ", columns.size(),
             "; quote hash_ids, or write it in brackets");
      }
      const std::string& column = columns[index];
      // 6.000 is six thousand in some spreadsheets and six in others.
      if (column.ends_with("_length") && cell.size() > 4 && cell[cell.size() - 4] == '.') {
        throw Error(column + " is " + shown(json(cell)) + "; write it with digits only");
      }
      fields[column] = column == "hash_ids" ? id_list(cell) : number_or_text(cell);
    }
    return fields;
  }
};

json json_record(std::string_view line) {
  try {
    json record = json::parse(line);
    if (!record.is_object()) throw Error("each line must be one JSON object");
    return record;
  } catch (const json::exception& error) {
    const std::string problem = json_problem(error);
    const std::size_t column = problem.find("column");  // Its line number is always 1.
    throw Error("not valid JSON: " + problem.substr(column == std::string::npos ? 0 : column));
  }
}

TraceRequest to_request(const json& record, std::int64_t line, int block_size) {
  constexpr int kLongest = std::numeric_limits<int>::max();
  const Fields fields(record, "");
  TraceRequest request{.line = line,
                       .timestamp = fields.number_or("timestamp", 0),
                       .input_length = fields.integer("input_length", 1, kLongest),
                       .output_length = fields.integer("output_length", 0, kLongest)};
  if (!fields.has("hash_ids")) return request;

  const json& ids = fields.at("hash_ids");
  if (!ids.is_array()) fields.refuse("hash_ids", "a list of whole numbers");
  for (const json& id : ids) {
    if (!id.is_number_integer()) {
      throw Error("hash_ids holds " + shown(id) + "; each must be a whole number of 64 bits");
    }
    request.hash_ids.push_back(id.get<std::uint64_t>());
  }
  const int blocks = (request.input_length - 1) / block_size + 1;
  if (std::ssize(ids) > blocks) {
    fail("hash_ids has ", ids.size(), " ids, but ", request.input_length, " tokens make ", blocks,
         " blocks of ", block_size, "; is the block size right?");
  }
  return request;
}

}  // namespace

Trace read_trace(std::istream& input, int block_size, std::int64_t limit) {
  if (block_size < 1) {
    fail("block_size is ", block_size, "; it must be at least 1");
  }
  Trace trace{.block_size = block_size};
  std::optional<CsvHeader> header;
  std::int64_t first_title = 0;  // Lines above a CSV header are passed over.
  std::int64_t number = 1;
  try {
    for (std::string text; std::ssize(trace.requests) < limit && read_line(*input.rdbuf(), text);
         ++number) {
      const std::string_view line = trimmed(text);
      // Not any '#': a spreadsheet's #N/A at the start of a row is an error to report.
      if (line.empty() || line.starts_with("# ") || line.starts_with("//")) continue;
      json record;
      if (header) {
        record = header->record(text);
      } else if (first_title == 0 && (line.front() == '{' || !trace.requests.empty())) {
        record = json_record(line);
      } else {
        header = CsvHeader::find(text);
        if (first_title == 0) first_title = number;
        if (number - first_title > kMostTitleLines) break;
      }
      if (!record.is_null()) trace.requests.push_back(to_request(record, number, block_size));
    }
  } catch (const Error& error) {
    fail("line ", number, ": ", error.what());
  }
  if (!header && first_title != 0) {
    fail("line ", first_title,
         ": expected one JSON object a line, or a CSV header that names input_length");
  }
  if (trace.requests.empty()) throw Error("the trace holds no requests");
  std::ranges::stable_sort(trace.requests, {}, &TraceRequest::timestamp);
  return trace;
}

Trace read_trace(const std::string& path, int block_size, std::int64_t limit) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) throw Error(path + " is a folder, not a trace");
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw Error(path +
                (std::filesystem::exists(path, ignored) ? " cannot be read" : " does not exist"));
  }
  try {
    return read_trace(file, block_size, limit);
  } catch (const Error& error) {
    throw Error(path + ": " + error.what());
  }
}

}  // namespace latentia::detail
