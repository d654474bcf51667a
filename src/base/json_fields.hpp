// Typed access to one JSON object of a config or a trace. A null counts as absent.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "latentia/error.hpp"

namespace latentia::detail {

// The parser's message without its code, and without the echo of input that may not be UTF-8.
inline std::string json_problem(const nlohmann::json::exception& error) {
  const std::string message = error.what();
  const std::size_t start = message.find("] ") + 2;
  return message.substr(start, message.find("; last read") - start);
}

// A value for a message: short, and ASCII whatever it holds.
inline std::string shown(const nlohmann::json& value) {
  constexpr std::size_t kLongest = 60;
  if (value.is_structured()) return std::string("an unsuitable ") + value.type_name();
  const std::string text = value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

class Fields {
 public:
  // Far above any real size, and low enough that products of three sizes fit 64 bits.
  static constexpr int kLargestSize = 1 << 16;

  Fields(const nlohmann::json& object, std::string prefix)
      : object_(&object), prefix_(std::move(prefix)) {}

  [[nodiscard]] bool has(const std::string& key) const {
    return object_->contains(key) && !object_->at(key).is_null();
  }

  [[nodiscard]] bool empty() const { return object_->empty(); }

  [[nodiscard]] std::optional<Fields> object(const std::string& key) const {
    if (!has(key)) return std::nullopt;
    if (!at(key).is_object()) refuse(key, "an object");
    return Fields(at(key), prefix_ + key + ".");
  }

  [[nodiscard]] int integer(const std::string& key, int least, int most = kLargestSize) const {
    const double value = at(key).is_number() ? at(key).get<double>() : least - 1.0;
    if (value < least || value > most || value != static_cast<int>(value)) {
      refuse(key, "a whole number from " + std::to_string(least) + " to " + std::to_string(most));
    }
    return static_cast<int>(value);
  }

  [[nodiscard]] int integer_or(const std::string& key, int fallback,
                               int most = kLargestSize) const {
    return has(key) ? integer(key, fallback > 0 ? 1 : 0, most) : fallback;
  }

  [[nodiscard]] double number_or(const std::string& key, double fallback) const {
    if (!has(key)) return fallback;
    if (!at(key).is_number() || at(key).get<double>() < 0) refuse(key, "a number, at least 0");
    return at(key).get<double>();
  }

  [[nodiscard]] bool flag_or(const std::string& key, bool fallback) const {
    if (!has(key)) return fallback;
    if (!at(key).is_boolean()) refuse(key, "true or false");
    return at(key).get<bool>();
  }

  [[nodiscard]] std::string text_or(const std::string& key, const std::string& fallback) const {
    if (!has(key)) return fallback;
    if (!at(key).is_string()) refuse(key, "a string");
    return at(key).get<std::string>();
  }

  [[nodiscard]] std::vector<double> numbers(const std::string& key) const {
    return list<double>(key, &nlohmann::json::is_number, "a list of numbers");
  }

  [[nodiscard]] std::vector<std::string> texts(const std::string& key) const {
    return list<std::string>(key, &nlohmann::json::is_string, "a list of strings");
  }

  [[nodiscard]] const nlohmann::json& at(const std::string& key) const {
    if (!has(key)) throw Error(prefix_ + key + " is missing");
    return object_->at(key);
  }

  [[noreturn]] void refuse(const std::string& key, const std::string& valid) const {
    throw Error(prefix_ + key + " is " + shown(at(key)) + "; it must be " + valid);
  }

 private:
  template <class Item, class Test>
  [[nodiscard]] std::vector<Item> list(const std::string& key, Test test, const char* valid) const {
    if (!at(key).is_array()) refuse(key, valid);
    for (const auto& item : at(key)) {
      if (!(item.*test)()) refuse(key, valid);
    }
    return at(key).get<std::vector<Item>>();
  }

  const nlohmann::json* object_;
  std::string prefix_;
};

}  // namespace latentia::detail
