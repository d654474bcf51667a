#include "base/message.hpp"
#include "convert.hpp"
#include "tools/read.hpp"

namespace latentia::python {

void bind_bench(nb::module_& module) {
  module.def("read_on_gpu", [](nb::handle tensor) {
    const TensorView view = view_of(tensor, "tensor");
    if (view.device.type != DeviceType::cuda || view.rank != 1 || view.strides[0] != 1) {
      detail::fail("tensor must be a dense vector on a GPU");
    }
    detail::read_on_gpu(view.data, view.shape[0] * element_bytes(view.dtype),
                        current_stream(view.device));
  });
}

}  // namespace latentia::python
