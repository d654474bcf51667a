// Tensors whose memory the library reads after the call that named them has returned.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "api/overlap.hpp"
#include "base/message.hpp"
#include "convert.hpp"

namespace latentia::python {

// A view of a tensor, or of None, that keeps the storage alive when the tensor is given another.
// A storage can still move its bytes, as share_memory_() and resize_() make it do.
class KeptTensor {
 public:
  KeptTensor(nb::handle tensor, const char* name)
      : name_(name),
        view_(view_of(tensor, name)),
        storage_(storage_of(tensor)),
        start_(start_of(storage_)) {}

  static KeptTensor optional(nb::handle tensor, const char* name) {
    return tensor.is_none() ? KeptTensor() : KeptTensor(tensor, name);
  }

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] std::optional<TensorView> optional_view() const {
    return storage_.is_valid() ? std::optional(view_) : std::nullopt;
  }

  [[nodiscard]] bool has_moved() const {
    return storage_.is_valid() && start_of(storage_) != start_;
  }

  void follow() {
    if (!has_moved()) return;
    const std::uintptr_t start = start_of(storage_);
    const auto bytes = nb::cast<std::uintptr_t>(storage_.attr("nbytes")());
    if (const detail::NamedMemory memory(name_, view_); memory.end != 0) {
      if (memory.end - start_ > bytes) {
        detail::fail(name_, " has lost its memory since it was planned; call plan again");
      }
      view_.data = std::bit_cast<void*>(start + (memory.begin - start_));
    }
    start_ = start;
  }

 private:
  KeptTensor() = default;

  const char* name_ = "";
  TensorView view_;
  nb::object storage_;
  std::uintptr_t start_ = 0;
};

// An operation of the library, with the memory that it holds on to. The interpreter's lock guards
// these members, so a plan is made without letting go of it.
template <class Operation>
class Keeping : public Operation {
 public:
  using Planner = std::function<void(Operation&, std::span<const KeptTensor>, Stream)>;

  template <class... Settings>
  explicit Keeping(KeptTensor workspace, const Settings&... settings)
      : Operation(settings..., workspace.view()), workspace_(std::move(workspace)) {}

  void require_workspace() const {
    if (workspace_.has_moved()) {
      detail::fail("workspace has moved since it was handed over, as by share_memory_() or",
                   " resize_(); build a new object on it");
    }
  }

  void keep_plan(std::vector<KeptTensor> tensors, Planner planner) {
    require_workspace();
    planner(*this, tensors, current_stream(this->device()));
    planner_ = std::move(planner);
    std::swap(planned_, tensors);
  }

  // Plans again if a planned tensor's bytes have moved.
  void follow_plan() {
    if (std::ranges::none_of(planned_, &KeptTensor::has_moved)) return;
    std::vector<KeptTensor> tensors = planned_;
    std::ranges::for_each(tensors, &KeptTensor::follow);
    keep_plan(std::move(tensors), planner_);
  }

 private:
  KeptTensor workspace_;
  std::vector<KeptTensor> planned_;
  Planner planner_;
};

// Calls `work(stream)`. Only CPU work lets go of the interpreter: a launch is too short to gain.
template <class Work>
void run(Device device, const Work& work) {
  if (device.type == DeviceType::cuda) return work(current_stream(device));
  adopt_thread_count();
  const nb::gil_scoped_release release;
  work(nullptr);
}

template <class Operation, class Work>
void run(const Keeping<Operation>& operation, const Work& work) {
  operation.require_workspace();
  run(operation.device(), work);
}

}  // namespace latentia::python
