// The self-check's tensors: made on the host, and copied to the device under test.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

#include "backends/interface/device_ops.hpp"

namespace latentia::detail::checking {

// Dense tensors on one device, which live as long as the arena.
class Arena {
 public:
  Arena();  // On the host.
  Arena(const DeviceOps& ops, Device device) : ops_(ops), device_(device) {}

  std::byte* zeroed(std::size_t bytes);
  TensorView copy_of(const TensorView& host);
  void download(const TensorView& host, const TensorView& own) const;

  template <class Value>
  [[nodiscard]] std::vector<Value> values_of(const TensorView& own) const {
    std::vector<Value> values(own.shape[0] * own.strides[0]);
    ops_.download(values.data(), own.data, values.size() * sizeof(Value));
    return values;
  }

  // A word for kernels to report to, and the check that none has.
  FaultWord* fault();
  void require_no_fault() const;

  // The rest is for an arena on the host.

  // Holds NaN in every floating-point dtype, and -1 in an integer.
  TensorView poisoned(DType dtype, std::initializer_list<std::int64_t> shape);
  TensorView normal(DType dtype, std::initializer_list<std::int64_t> shape, double deviation = 1);
  // Fills `count` rows of a tensor with normal values.
  void randomise(const TensorView& tensor, std::int64_t first, std::int64_t count,
                 double deviation);

  template <class Value>
  TensorView list(DType dtype, const std::vector<Value>& values) {
    return copy_of(dense_view(const_cast<Value*>(values.data()), dtype, {}, {std::ssize(values)}));
  }
  TensorView int32s(const std::vector<std::int32_t>& values) { return list(DType::int32, values); }

 private:
  void* take(std::size_t bytes);

  const DeviceOps& ops_;
  Device device_;
  std::vector<std::shared_ptr<void>> blocks_;
  FaultWord* fault_ = nullptr;
  unsigned seed_ = 0;
};

std::span<std::byte> bytes_of(const TensorView& dense);

// view[:count]
TensorView leading(TensorView view, std::int64_t count);

}  // namespace latentia::detail::checking
