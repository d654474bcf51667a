// Reads torch tensors through DLPack and makes them through Python, so nothing links to libtorch.
#include <nanobind/ndarray.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "base/message.hpp"
#include "convert.hpp"

namespace latentia::python {
namespace {

using detail::fail;
using DlTensor = nb::dlpack::dltensor;

// An argument of this name may always be float8.
constexpr std::string_view kCacheName = "cache";

constexpr nb::dlpack::dtype kFloat8E4m3fn{10, 8, 1};

constexpr std::array kValueTypes{DType::bfloat16, DType::float16, DType::float32, DType::int32};

// DLPack's DLPackExchangeAPI, major version 1. nanobind does not declare it.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* previous_api;
  void* allocate;
  void* export_managed;
  void* import_managed;
  int (*borrow)(void* object, DlTensor* tensor);
};

// The references are never dropped, since the interpreter may be gone when statics are destroyed.
struct Torch {
  nb::handle tensor_class;
  nb::handle to_dlpack;
  nb::handle float8;
  nb::handle untyped_storage;
  nb::handle storage_address;
  nb::handle raw_stream;
  nb::handle thread_count;
  nb::handle current_gpu;
  nb::handle empty;
  nb::handle empty_on_current_gpu;  // What compiled graphs call. It takes half of empty's time.
  std::array<nb::handle, kValueTypes.size()> dtypes;  // In the order of kValueTypes.
  int (*borrow)(void*, DlTensor*) = nullptr;  // Older releases have only the slower to_dlpack.
};

Torch find_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  const nb::object native = module.attr("_C");
  const nb::object guards = native.attr("_dynamo").attr("guards");
  Torch found{nb::getattr(module, "Tensor").release(),
              nb::getattr(native, "_to_dlpack").release(),
              nb::getattr(module, "float8_e4m3fn").release(),
              nb::getattr(module.attr("Tensor"), "untyped_storage").release(),
              nb::getattr(module.attr("UntypedStorage"), "data_ptr").release(),
              nb::getattr(native, "_cuda_getCurrentRawStream", nb::none()).release(),
              nb::getattr(native, "get_num_threads").release(),
              nb::getattr(native, "_cuda_getDevice", nb::none()).release(),
              nb::getattr(module, "empty").release(),
              nb::getattr(guards, "_empty_strided_cuda", nb::none()).release()};
  std::ranges::transform(kValueTypes, found.dtypes.begin(),
                         [](DType dtype) { return to_python(dtype).release(); });
  const nb::object api = nb::getattr(found.tensor_class, "__dlpack_c_exchange_api__", nb::none());
  if (nb::isinstance<nb::capsule>(api)) {
    const auto* table =
        static_cast<const ExchangeApi*>(nb::borrow<nb::capsule>(api).data("dlpack_exchange_api"));
    if (table->major_version == 1) found.borrow = table->borrow;
  }
  return found;
}

const Torch& torch() {
  static const Torch found = find_torch();
  return found;
}

std::optional<DType> dtype_of(nb::dlpack::dtype dtype, bool takes_e4m3) {
  constexpr nb::dlpack::dtype kBfloat16{std::uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};
  constexpr nb::dlpack::dtype kFloat16{std::uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  if (dtype == kBfloat16) return DType::bfloat16;
  if (dtype == kFloat16) return DType::float16;
  if (dtype == nb::dtype<float>()) return DType::float32;
  if (dtype == nb::dtype<std::int32_t>()) return DType::int32;
  if (dtype == nb::dtype<std::int64_t>()) return DType::int64;
  if (dtype == nb::dtype<std::uint8_t>() || (takes_e4m3 && dtype == kFloat8E4m3fn))
    return DType::uint8;
  return std::nullopt;
}

TensorView view_of(const DlTensor& source, nb::handle tensor, const char* name, bool takes_e4m3) {
  const std::optional<DType> dtype = dtype_of(source.dtype, takes_e4m3);
  if (!dtype) {
    fail(name, " has dtype ", text_of(nb::getattr(tensor, "dtype")),
         takes_e4m3
             ? "; it must be the config's dtype, or uint8 or float8_e4m3fn in the FP8 formats"
             : "; values must be bfloat16, float16 or float32, and indices int32");
  }
  Device device;
  if (source.device.device_type == nb::device::cuda::value) {
    device = {DeviceType::cuda, source.device.device_id};
  } else if (source.device.device_type != nb::device::cpu::value &&
             source.device.device_type != nb::device::cuda_host::value) {
    fail(name, " is on ", text_of(nb::getattr(tensor, "device")), "; it must be on cpu or cuda");
  }
  if (source.ndim > TensorView::kMaxRank) {
    fail(name, " has ", source.ndim, " axes; no argument has more than 3");
  }
  TensorView view{static_cast<std::byte*>(source.data) + source.byte_offset, *dtype, device,
                  source.ndim};
  std::copy_n(source.shape, source.ndim, view.shape.begin());
  std::copy_n(source.strides, source.ndim, view.strides.begin());
  return view;
}

// PyTorch 2.8 refuses to export float8, so such a tensor goes through DLPack as bytes.
TensorView exported_view(nb::handle tensor, const char* name, bool takes_e4m3) {
  const Torch& api = torch();
  const bool is_float8 = nb::getattr(tensor, "dtype").is(api.float8);
  const nb::object exported =
      api.to_dlpack(is_float8 ? tensor.attr("view")(to_python(DType::uint8)) : nb::borrow(tensor));
  DlTensor source =
      *static_cast<const DlTensor*>(nb::borrow<nb::capsule>(exported).data("dltensor"));
  if (is_float8) source.dtype = kFloat8E4m3fn;
  return view_of(source, tensor, name, takes_e4m3);
}

TensorView borrow(nb::handle tensor, const char* name, bool takes_e4m3) {
  const Torch& api = torch();
  // NOLINTNEXTLINE(*-reinterpret-cast)
  if (PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(api.tensor_class.ptr())) ==
      0) {
    fail(name, " is a ", class_name(tensor), "; it must be a torch.Tensor");
  }
  try {
    if (api.borrow == nullptr) return exported_view(tensor, name, takes_e4m3);
    DlTensor source;
    if (api.borrow(tensor.ptr(), &source) != 0) throw nb::python_error();
    return view_of(source, tensor, name, takes_e4m3);
  } catch (const nb::python_error& error) {
    const std::string cause = text_of(error.value());
    fail(name,
         " must be a plain strided tensor on cpu or cuda: ", cause.substr(0, cause.find('\n')));
  }
}

}  // namespace

TensorView view_of(nb::handle tensor, const char* name) {
  return borrow(tensor, name, name == kCacheName);
}

TensorView e4m3_view_of(nb::handle tensor, const char* name) { return borrow(tensor, name, true); }

nb::object storage_of(nb::handle tensor) { return torch().untyped_storage(tensor); }

std::uintptr_t start_of(nb::handle storage) {
  return nb::cast<std::uintptr_t>(torch().storage_address(storage));
}

nb::object new_tensor(Device device, DType dtype, const nb::tuple& shape,
                      const nb::tuple& dense_strides) {
  using namespace nb::literals;
  const Torch& api = torch();
  const nb::handle type =
      api.dtypes.at(std::ranges::find(kValueTypes, dtype) - kValueTypes.begin());
  if (device.type == DeviceType::cpu) return api.empty(shape, "dtype"_a = type, "device"_a = "cpu");
  if (!api.empty_on_current_gpu.is_none() && nb::cast<int>(api.current_gpu()) == device.index) {
    return api.empty_on_current_gpu(shape, dense_strides, type);
  }
  return api.empty(shape, "dtype"_a = type, "device"_a = device.index);
}

Stream current_stream(Device device) {
  if (device.type == DeviceType::cpu) return nullptr;
  return PyLong_AsVoidPtr(torch().raw_stream(device.index).ptr());
}

void adopt_thread_count() { omp_set_num_threads(nb::cast<int>(torch().thread_count())); }

}  // namespace latentia::python
