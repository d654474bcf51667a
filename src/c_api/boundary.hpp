// What every function of the C API needs: its arguments as C++ values, and errors as statuses.
#pragma once

#include <algorithm>
#include <optional>

#include "base/message.hpp"
#include "latentia/attention.hpp"
#include "latentia/latentia.h"

struct latentia_cache {
  latentia::Tensor owner;
  latentia_tensor view;
};

namespace latentia::c_api {

// Keeps the current exception's message for latentia_last_error().
latentia_status status_of_exception() noexcept;

template <class Body>
latentia_status guarded(Body body) noexcept {
  try {
    body();
    return LATENTIA_OK;
  } catch (...) {
    return status_of_exception();
  }
}

template <class Value>
Value& required(const char* name, Value* pointer) {
  if (pointer == nullptr) detail::fail(name, " is NULL");
  return *pointer;
}

// Runs `make` for a new handle, which is left NULL if that fails.
template <class Handle, class Make>
latentia_status create(const char* name, Handle** handle, Make make) noexcept {
  return guarded([&] {
    required(name, handle) = nullptr;
    *handle = make();
  });
}

DType dtype_from(std::string_view name, std::int32_t dtype);
Device device_from(latentia_device device);
CacheFormat format_from(const char* cache_format);
TensorView view_from(const char* name, const latentia_tensor* tensor);
std::optional<TensorView> optional_view_from(const char* name, const latentia_tensor* tensor);

latentia_cache* cache_handle(const Tensor& tensor);

inline std::int32_t count_failures(const std::vector<KernelCheck>& checks) {
  return static_cast<std::int32_t>(
      std::ranges::count_if(checks, [](const KernelCheck& one) { return !one.failure.empty(); }));
}

}  // namespace latentia::c_api

// These name the argument in their messages.
#define LATENTIA_VIEW(tensor) ::latentia::c_api::view_from(#tensor, tensor)
#define LATENTIA_OPTIONAL_VIEW(tensor) ::latentia::c_api::optional_view_from(#tensor, tensor)
