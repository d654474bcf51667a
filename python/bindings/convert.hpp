// Between Python's objects and the library's types. Failures are Errors that name the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <vector>

#include "base/message.hpp"
#include "latentia/config.hpp"
#include "latentia/dispatch.hpp"
#include "latentia/tensor.hpp"

namespace latentia::python {

namespace nb = nanobind;

// Borrows a torch.Tensor's memory. It neither synchronises nor minds requires_grad.
TensorView view_of(nb::handle tensor, const char* name);
// The same for an argument that may be float8_e4m3fn, which the library sees as bytes.
TensorView e4m3_view_of(nb::handle tensor, const char* name);
// The torch.UntypedStorage under a tensor, and the address at which its bytes now lie.
nb::object storage_of(nb::handle tensor);
std::uintptr_t start_of(nb::handle storage);
// An unfilled torch.Tensor of values or of int32, from PyTorch's allocator.
nb::object new_tensor(Device device, DType dtype, const nb::tuple& shape,
                      const nb::tuple& dense_strides);
// PyTorch's current stream.
Stream current_stream(Device device);
// Gives OpenMP PyTorch's thread count, which a thread that has not yet run a torch operation lacks.
void adopt_thread_count();

// The package hands over latentia.Config as it is imported, so the extension never imports it.
void set_config_class(nb::type_object type);
void set_indexer_config_class(nb::type_object type);

// For messages. Any object has these, even one whose text is long or is not valid Unicode.
std::string text_of(nb::handle value);
std::string repr_of(nb::handle value);
std::string class_name(nb::handle value);

template <class Value>
Value field_as(nb::handle record, const char* name) {
  // Read first, since an exception inside try_cast would end the process.
  const nb::object field = nb::getattr(record, name);
  Value value{};
  if (!nb::try_cast(field, value)) {
    detail::fail(name, " is ", repr_of(field), "; its type or size is wrong for this field");
  }
  return value;
}

int integer_from(nb::handle value, const char* name);
Config config_from(nb::handle config);  // A latentia.Config.
IndexerConfig indexer_config_from(nb::handle config);
Device device_from(nb::handle device);  // A torch.device, from latentia._ops.device.resolve_device.
DType dtype_from(nb::handle dtype);     // A torch.dtype.
CacheFormat cache_format_from(nb::handle name);
RotaryStyle rotary_style_from(nb::handle name);

nb::object to_python(const Config& config);
nb::object to_python(const IndexerConfig& config);
nb::object to_python(const std::vector<KernelReport>& reports);  // As a list of tuples.
nb::object to_python(DType dtype);

}  // namespace latentia::python
