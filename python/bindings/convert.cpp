#include "convert.hpp"

#include <nanobind/stl/string_view.h>

#include <string>
#include <type_traits>

#include "base/message.hpp"
#include "formats/format.hpp"

namespace latentia::python {
namespace {

using detail::fail;

// Calls `visit(name, field)` for each field that latentia.Config and Config share.
void for_each_field(Config& config, const auto& visit) {
  visit("heads", config.heads);
  visit("softmax_scale", config.softmax_scale);
  visit("latent_dim", config.latent_dim);
  visit("rope_dim", config.rope_dim);
  visit("nope_dim", config.nope_dim);
  visit("value_dim", config.value_dim);
  visit("dtype", config.dtype);
  visit("cache_format", config.cache_format);
  visit("page_size", config.page_size);
  visit("max_batch", config.max_batch);
  visit("max_tokens", config.max_tokens);
  visit("max_context", config.max_context);
  visit("batch_invariant", config.batch_invariant);
  visit("force_splits", config.force_splits);
  visit("rope_in_value", config.rope_in_value);
  visit("power_of_two_scales", config.power_of_two_scales);
  visit("fp8_products", config.fp8_products);
}

void for_each_field(IndexerConfig& config, const auto& visit) {
  visit("heads", config.heads);
  visit("top_k", config.top_k);
  visit("dim", config.dim);
  visit("dtype", config.dtype);
  visit("cache_format", config.cache_format);
  visit("page_size", config.page_size);
  visit("max_batch", config.max_batch);
  visit("max_tokens", config.max_tokens);
  visit("max_context", config.max_context);
}

template <class Value>
Value scalar_from(nb::handle field, const char* name, const char* valid) {
  Value value{};
  if (nb::isinstance<nb::bool_>(field) != std::is_same_v<Value, bool> ||
      !nb::try_cast(field, value)) {
    fail(name, " is ", repr_of(field), "; it must be ", valid);
  }
  return value;
}

// The choice whose name, after `prefix`, is how `value` prints.
template <class Enum>
Enum choice_from(nb::handle value, const char* name, std::initializer_list<Enum> choices,
                 const std::string& prefix = "") {
  const std::string text = text_of(value);
  std::string valid;
  for (const Enum choice : choices) {
    const std::string spelling = prefix + std::string(name_of(choice));
    if (spelling == text) return choice;
    detail::append_item(valid, spelling);
  }
  fail(name, " is ", repr_of(value), "; it must be one of ", valid);
}

template <class Field>
Field field_from(nb::handle value, const char* name) {
  if constexpr (std::is_same_v<Field, DType>) {
    return dtype_from(value);
  } else if constexpr (std::is_same_v<Field, CacheFormat>) {
    return cache_format_from(value);
  } else if constexpr (std::is_same_v<Field, bool>) {
    return scalar_from<bool>(value, name, "True or False");
  } else if constexpr (std::is_same_v<Field, double>) {
    return scalar_from<double>(value, name, "a number");
  } else {
    return integer_from(value, name);
  }
}

template <class Field>
nb::object field_to_python(Field value) {
  if constexpr (std::is_same_v<Field, DType>) {
    return to_python(value);
  } else if constexpr (std::is_enum_v<Field>) {
    return nb::cast(name_of(value));
  } else {
    return nb::cast(value);
  }
}

// The reference is never dropped, since the interpreter may be gone when statics are destroyed.
template <class Settings>
nb::handle& config_class() {
  static nb::handle type;
  return type;
}

template <class Settings>
Settings settings_from(nb::handle config, const char* wanted) {
  const nb::handle type = config_class<Settings>();
  if (!type.is_valid() || !nb::isinstance(config, type)) {
    fail("config is a ", class_name(config), "; it must be a latentia.", wanted);
  }
  Settings result;
  for_each_field(result, [&]<class Field>(const char* name, Field& field) {
    field = field_from<Field>(config.attr(name), name);
  });
  return result;
}

template <class Settings>
nb::object settings_to_python(Settings config) {
  nb::dict fields;
  for_each_field(config,
                 [&](const char* name, auto field) { fields[name] = field_to_python(field); });
  return config_class<Settings>()(**fields);
}

}  // namespace

void set_config_class(nb::type_object type) { config_class<Config>() = type.release(); }

void set_indexer_config_class(nb::type_object type) {
  config_class<IndexerConfig>() = type.release();
}

std::string text_of(nb::handle value) {
  const nb::str text(value);
  if (const char* utf8 = PyUnicode_AsUTF8AndSize(text.ptr(), nullptr)) return utf8;
  PyErr_Clear();
  return nb::bytes(text.attr("encode")("utf-8", "backslashreplace")).c_str();
}

std::string repr_of(nb::handle value) {
  constexpr int kLongest = 200;
  const nb::str whole = nb::repr(value);
  if (nb::len(whole) <= kLongest) return text_of(whole);
  return text_of(whole[nb::slice(kLongest)]) + "...";
}

std::string class_name(nb::handle value) { return text_of(value.type().attr("__name__")); }

int integer_from(nb::handle value, const char* name) {
  return scalar_from<int>(value, name, "a 32-bit integer");
}

Config config_from(nb::handle config) { return settings_from<Config>(config, "Config"); }

IndexerConfig indexer_config_from(nb::handle config) {
  return settings_from<IndexerConfig>(config, "IndexerConfig");
}

Device device_from(nb::handle device) {
  if (device.attr("type").equal(nb::str("cpu"))) return {};
  return {DeviceType::cuda, nb::cast<int>(device.attr("index"))};
}

DType dtype_from(nb::handle dtype) {
  if (nb::isinstance<nb::str>(dtype)) {
    fail("dtype is the string ", repr_of(dtype), "; it must be like torch.bfloat16");
  }
  return choice_from(dtype, "dtype", {DType::bfloat16, DType::float16, DType::float32}, "torch.");
}

CacheFormat cache_format_from(nb::handle name) {
  return detail::cache_format_named("cache_format", text_of(name));
}

RotaryStyle rotary_style_from(nb::handle name) {
  return choice_from(name, "rotary_style",
                     {RotaryStyle::none, RotaryStyle::interleaved, RotaryStyle::half_split});
}

nb::object to_python(const Config& config) { return settings_to_python(config); }

nb::object to_python(const IndexerConfig& config) { return settings_to_python(config); }

nb::object to_python(DType dtype) {
  return nb::module_::import_("torch").attr(nb::cast(name_of(dtype)));
}

}  // namespace latentia::python
