#include "convert.hpp"

#include <nanobind/stl/string_view.h>

#include <array>
#include <string>
#include <utility>

#include "base/message.hpp"

namespace latentia::python {
namespace {

using detail::fail;

constexpr std::array<std::pair<const char*, int Config::*>, 10> kIntegerFields{{
    {"heads", &Config::heads},
    {"latent_dim", &Config::latent_dim},
    {"rope_dim", &Config::rope_dim},
    {"nope_dim", &Config::nope_dim},
    {"value_dim", &Config::value_dim},
    {"page_size", &Config::page_size},
    {"max_batch", &Config::max_batch},
    {"max_tokens", &Config::max_tokens},
    {"max_context", &Config::max_context},
    {"force_splits", &Config::force_splits},
}};

template <class Value>
Value scalar_from(nb::handle field, const char* name, const char* valid) {
  Value value{};
  if (nb::isinstance<nb::bool_>(field) != std::is_same_v<Value, bool> ||
      !nb::try_cast(field, value)) {
    fail(name, " is ", nb::repr(field).c_str(), "; it must be ", valid);
  }
  return value;
}

// The choice whose name, after `prefix`, is how `value` prints.
template <class Enum>
Enum choice_from(nb::handle value, const char* name, std::initializer_list<Enum> choices,
                 const std::string& prefix = "") {
  const nb::str text(value);
  std::string valid;
  for (const Enum choice : choices) {
    const std::string spelling = prefix + std::string(name_of(choice));
    if (spelling == text.c_str()) return choice;
    detail::append_item(valid, spelling);
  }
  fail(name, " is ", nb::repr(value).c_str(), "; it must be one of ", valid);
}

nb::object config_class() { return nb::module_::import_("latentia._ops.config").attr("Config"); }

}  // namespace

int integer_from(nb::handle value, const char* name) {
  return scalar_from<int>(value, name, "a 32-bit integer");
}

Config config_from(nb::handle config) {
  if (!nb::isinstance(config, config_class())) {
    fail("config is a ", nb::inst_name(config).c_str(), "; it must be a latentia.Config");
  }
  Config result;
  for (const auto& [name, member] : kIntegerFields) {
    result.*member = integer_from(config.attr(name), name);
  }
  result.softmax_scale =
      scalar_from<double>(config.attr("softmax_scale"), "softmax_scale", "a number");
  result.batch_invariant =
      scalar_from<bool>(config.attr("batch_invariant"), "batch_invariant", "True or False");
  result.dtype = dtype_from(config.attr("dtype"));
  result.cache_format = cache_format_from(config.attr("cache_format"));
  return result;
}

Device device_from(nb::handle device) {
  if (device.attr("type").equal(nb::str("cpu"))) return {};
  return {DeviceType::cuda, nb::cast<int>(device.attr("index"))};
}

DType dtype_from(nb::handle dtype) {
  if (nb::isinstance<nb::str>(dtype)) {
    fail("dtype is the string ", nb::repr(dtype).c_str(), "; it must be like torch.bfloat16");
  }
  return choice_from(dtype, "dtype", {DType::bfloat16, DType::float16, DType::float32}, "torch.");
}

CacheFormat cache_format_from(nb::handle name) {
  return choice_from(name, "cache_format",
                     {CacheFormat::native, CacheFormat::fp8, CacheFormat::fp8_block});
}

RotaryStyle rotary_style_from(nb::handle name) {
  return choice_from(name, "rotary_style",
                     {RotaryStyle::none, RotaryStyle::interleaved, RotaryStyle::half_split});
}

nb::object to_python(const Config& config) {
  nb::dict fields;
  for (const auto& [name, member] : kIntegerFields) fields[name] = config.*member;
  fields["softmax_scale"] = config.softmax_scale;
  fields["batch_invariant"] = config.batch_invariant;
  fields["dtype"] = to_python(config.dtype);
  fields["cache_format"] = name_of(config.cache_format);
  return config_class()(**fields);
}

nb::object to_python(DType dtype) {
  return nb::module_::import_("torch").attr(nb::cast(name_of(dtype)));
}

}  // namespace latentia::python
