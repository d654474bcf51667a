#include "api/self_check/arena.hpp"

#include <algorithm>
#include <random>

#include "backends/interface/current_device.hpp"
#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"
#include "base/message.hpp"

namespace latentia::detail::checking {

std::span<std::byte> bytes_of(const TensorView& dense) {
  const std::int64_t size = dense.shape[0] * dense.strides[0] * element_bytes(dense.dtype);
  return {static_cast<std::byte*>(dense.data), static_cast<std::size_t>(size)};
}

TensorView leading(TensorView view, std::int64_t count) {
  view.shape[0] = count;
  return view;
}

Arena::Arena() : Arena(reference_ops(), {}) {}

void* Arena::take(std::size_t bytes) { return blocks_.emplace_back(allocate(ops_, bytes)).get(); }

std::byte* Arena::zeroed(std::size_t bytes) {
  void* memory = take(bytes);
  ops_.zero(memory, bytes);
  return static_cast<std::byte*>(memory);
}

TensorView Arena::copy_of(const TensorView& host) {
  const std::size_t bytes = bytes_of(host).size();
  TensorView view = host;
  view.device = device_;
  view.data = take(bytes);
  ops_.upload(view.data, host.data, bytes);
  return view;
}

void Arena::download(const TensorView& host, const TensorView& own) const {
  ops_.download(host.data, own.data, bytes_of(own).size());
}

FaultWord* Arena::fault() {
  if (fault_ == nullptr) fault_ = reinterpret_cast<FaultWord*>(zeroed(sizeof(FaultWord)));
  return fault_;
}

void Arena::require_no_fault() const {
  FaultWord word = 0;
  if (fault_ != nullptr) ops_.download(&word, fault_, sizeof word);
  if (word != 0) fail("it reported a fault in valid metadata");
}

TensorView Arena::poisoned(DType dtype, std::initializer_list<std::int64_t> shape) {
  TensorView view = dense_view(nullptr, dtype, device_, shape);
  view.data = take(bytes_of(view).size());
  std::ranges::fill(bytes_of(view), std::byte{0xff});
  return view;
}

TensorView Arena::normal(DType dtype, std::initializer_list<std::int64_t> shape, double deviation) {
  const TensorView tensor = poisoned(dtype, shape);
  randomise(tensor, 0, tensor.shape[0], deviation);
  return tensor;
}

void Arena::randomise(const TensorView& tensor, std::int64_t first, std::int64_t count,
                      double deviation) {
  // Drawing millions of values would take most of the check's time, so a prime number are repeated.
  constexpr std::int64_t kPeriod = 16381;
  const std::int64_t size = count * tensor.strides[0];
  if (size == 0) return;
  const TensorView values = dense_view(reference::at(tensor, first).data, tensor.dtype, {}, {size});
  std::mt19937 engine(++seed_);
  std::normal_distribution<double> draw(0, deviation);
  for (std::int64_t index = 0; index < std::min(size, kPeriod); ++index) {
    reference::set(values, index, draw(engine));
  }
  const std::span<std::byte> bytes = bytes_of(values);
  const std::size_t period = kPeriod * element_bytes(tensor.dtype);
  for (std::size_t done = period; done < bytes.size(); done += period) {
    std::copy_n(bytes.data(), std::min(period, bytes.size() - done), &bytes[done]);
  }
}

}  // namespace latentia::detail::checking
