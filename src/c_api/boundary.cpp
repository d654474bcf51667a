#include "c_api/boundary.hpp"

#include <array>
#include <cstdio>
#include <new>

#include "formats/format.hpp"

namespace latentia::c_api {
namespace {

// In the order of the C enumerators.
constexpr std::array kDTypes{DType::bfloat16, DType::float16, DType::float32,
                             DType::int32,    DType::int64,   DType::uint8};
static_assert(LATENTIA_MAX_RANK == TensorView::kMaxRank);

// Its size is fixed, so that recording an error cannot fail.
thread_local std::array<char, 4096> last_error;

latentia_status record(latentia_status status, const char* text) {
  std::snprintf(last_error.data(), last_error.size(), "%s", text);
  return status;
}

}  // namespace

latentia_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(LATENTIA_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return record(LATENTIA_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return record(LATENTIA_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(LATENTIA_INTERNAL_ERROR, "an unknown exception was thrown");
  }
}

DType dtype_from(std::string_view name, std::int32_t dtype) {
  if (dtype < 0 || dtype >= std::ssize(kDTypes)) {
    detail::fail(name, " has dtype ", dtype,
                 "; it must be from LATENTIA_BFLOAT16 to LATENTIA_UINT8");
  }
  return kDTypes[dtype];
}

Device device_from(latentia_device device) {
  if (device.type != LATENTIA_CPU && device.type != LATENTIA_CUDA) {
    detail::fail("device has type ", device.type, "; it must be LATENTIA_CPU or LATENTIA_CUDA");
  }
  return {device.type == LATENTIA_CPU ? DeviceType::cpu : DeviceType::cuda, device.index};
}

CacheFormat format_from(const char* cache_format) {
  return detail::cache_format_named("cache_format", &required("cache_format", cache_format));
}

TensorView view_from(const char* name, const latentia_tensor* tensor) {
  const latentia_tensor& given = required(name, tensor);
  if (given.rank < 0 || given.rank > LATENTIA_MAX_RANK) {
    detail::fail(name, " has rank ", given.rank, "; it must be from 0 to ", TensorView::kMaxRank);
  }
  TensorView view{given.data, dtype_from(name, given.dtype), device_from(given.device), given.rank};
  std::copy_n(given.shape, given.rank, view.shape.begin());
  std::copy_n(given.strides, given.rank, view.strides.begin());
  return view;
}

std::optional<TensorView> optional_view_from(const char* name, const latentia_tensor* tensor) {
  return tensor == nullptr ? std::nullopt : std::optional(view_from(name, tensor));
}

latentia_cache* cache_handle(const Tensor& tensor) {
  const auto dtype = static_cast<int>(std::ranges::find(kDTypes, tensor.dtype) - kDTypes.begin());
  const latentia_device device{tensor.device.type == DeviceType::cpu ? LATENTIA_CPU : LATENTIA_CUDA,
                               tensor.device.index};
  latentia_tensor view{tensor.data, dtype, device, tensor.rank};
  std::ranges::copy(tensor.shape, view.shape);
  std::ranges::copy(tensor.strides, view.strides);
  return new latentia_cache{tensor, view};
}

}  // namespace latentia::c_api

const char* latentia_last_error() { return latentia::c_api::last_error.data(); }

const char* latentia_version() { return LATENTIA_VERSION; }

latentia_tensor latentia_dense(void* data, int32_t dtype, latentia_device device, int32_t rank,
                               const int64_t* shape) {
  latentia_tensor tensor{data, dtype, device, shape == nullptr && rank > 0 ? -1 : rank};
  if (tensor.rank > LATENTIA_MAX_RANK) return tensor;
  std::int64_t stride = 1;
  for (int axis = std::max(tensor.rank, 0) - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, shape[axis], &stride)) tensor.rank = -1;
  }
  return tensor;
}

const latentia_tensor* latentia_cache_tensor(const latentia_cache* cache) {
  return cache == nullptr ? nullptr : &cache->view;
}

void latentia_cache_destroy(latentia_cache* cache) { delete cache; }
