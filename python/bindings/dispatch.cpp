#include "latentia/dispatch.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "backends/interface/current_device.hpp"
#include "convert.hpp"
#include "dispatch/chips.hpp"
#include "dispatch/dispatcher.hpp"
#include "dispatch/registry.hpp"
#include "dispatch/tuning_table.hpp"
#include "target.hpp"

namespace latentia::python {
namespace {

nb::object explain_kernels(nb::handle config, nb::handle device, nb::handle requests,
                           nb::handle max_q_len, const Dispatch& dispatch) {
  const BatchShape shape{integer_from(requests, "requests"), integer_from(max_q_len, "max_q_len")};
  const auto& operations = detail::kAttentionOperations;
  return to_python(explain(config_from(config), target_from(device), shape, dispatch,
                           {operations.begin(), operations.end()}));
}

}  // namespace

nb::object to_python(const std::vector<KernelReport>& reports) {
  nb::list rows;
  for (const KernelReport& kernel : reports) {
    std::vector<std::string_view> formats;
    for (const CacheFormat format : kernel.formats) formats.push_back(name_of(format));
    rows.append(nb::make_tuple(kernel.name, kernel.backend, name_of(kernel.operation),
                               name_of(kernel.verdict), kernel.reason, kernel.slowdown,
                               nb::tuple(nb::cast(formats)), nb::tuple(nb::cast(kernel.features)),
                               kernel.tile_rows, kernel.error_bound));
  }
  return rows;
}

detail::DeviceInfo target_from(nb::handle target) {
  if (nb::isinstance<nb::str>(target)) return detail::find_chip(text_of(target)).info;
  return detail::builtin_registry().info(device_from(target));
}

void bind_dispatch(nb::module_& module) {
  nb::class_<Dispatch>(module, "Dispatch")
      .def("__init__", [](Dispatch* self, const std::string& backend, const std::string& decode,
                          const std::string& prefill, const nb::bytes& table) {
        new (self) Dispatch{backend, decode, prefill, std::string(table.c_str(), table.size())};
      });
  module.def("explain", explain_kernels);
  module.def("chip_name", [](nb::handle device) { return target_from(device).name; });
  nb::dict chip_memory;
  for (const detail::Chip& chip : detail::known_chips())
    chip_memory[nb::cast(chip.name)] = chip.memory_bytes;
  module.attr("CHIP_MEMORY") = chip_memory;
  module.def("has_gpu_kernels", [] {
    return std::ranges::count(detail::builtin_registry().ops, DeviceType::cuda,
                              &detail::OpsEntry::device) > 0;
  });
  module.def("capture_id", [](nb::handle device) {
    const Device gpu = device_from(device);
    const detail::DeviceOps& ops = detail::builtin_registry().ops_for(gpu.type);
    const detail::CurrentDevice current(ops, gpu);
    return ops.capture_id(current_stream(gpu));
  });
  module.attr("TUNING_TABLE_VERSION") = detail::kTuningTableVersion;
}

}  // namespace latentia::python
