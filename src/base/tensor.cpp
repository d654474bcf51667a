#include "latentia/tensor.hpp"

#include <algorithm>

#include "base/message.hpp"

namespace latentia {

TensorView dense_view(void* data, DType dtype, Device device,
                      std::initializer_list<std::int64_t> shape) {
  if (shape.size() > TensorView::kMaxRank) {
    detail::fail("shape has ", shape.size(), " axes; the most is ", TensorView::kMaxRank);
  }
  TensorView view{data, dtype, device, static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

std::string_view name_of(DType dtype) {
  constexpr std::array kNames{"bfloat16", "float16", "float32", "int32", "int64", "uint8"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::string name_of(Device device) {
  return device.type == DeviceType::cpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

}  // namespace latentia
