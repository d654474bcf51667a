#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/message.hpp"
#include "convert.hpp"
#include "tools/scheduler.hpp"

namespace latentia::python {
namespace {

using namespace detail;
using Integers = std::vector<std::int32_t>;

std::span<std::int32_t> host_integers(nb::handle tensor) {
  const TensorView view = view_of(tensor, "buffer");
  if (view.dtype != DType::int32 || view.device.type != DeviceType::cpu || view.rank != 1 ||
      (view.shape[0] > 1 && view.strides[0] != 1)) {
    fail("buffer must be a dense 1-D int32 tensor on the CPU");
  }
  return {static_cast<std::int32_t*>(view.data), static_cast<std::size_t>(view.shape[0])};
}

// A latentia.Request, or anything with its three fields.
void add_request(StepWriter& writer, nb::handle request, std::optional<int> window_pool_pages) {
  const std::size_t index = writer.shape().q_lens.size();
  const auto field = [&](const char* name) {
    if (!nb::hasattr(request, name)) {
      fail("request ", index, " is a ", class_name(request), " without ", name,
           "; requests must be a list of latentia.Request");
    }
    return nb::getattr(request, name);
  };
  Integers pages;
  Integers token_ids;
  int cached = 0;
  if (!nb::try_cast(field("pages"), pages) || !nb::try_cast(field("token_ids"), token_ids) ||
      !nb::try_cast(field("cached"), cached)) {
    fail("request ", index,
         " must have sequences of 32-bit integers as pages and token_ids, and one as cached");
  }
  std::ranges::copy(token_ids,
                    writer.add(pages, cached, static_cast<int>(token_ids.size())).begin());
  if (!window_pool_pages) {
    if (nb::hasattr(request, "window_pages")) {
      fail("request ", index, " has window_pages, but the model has no window");
    }
  } else if (nb::try_cast(nb::getattr(request, "window_pages", nb::none()), pages)) {
    writer.add_window(pages, *window_pool_pages);
  } else {
    fail("request ", index, " must be a latentia.WindowRequest, with integers as window_pages");
  }
}

StepShape write_step(const StepLayout& layout, int pool_pages, nb::handle requests,
                     nb::handle buffer, nb::handle output_rows, std::optional<int> max_output_rows,
                     std::optional<int> window_pool_pages) {
  if (!nb::isinstance<nb::iterable>(requests)) {
    fail("requests is a ", class_name(requests), "; it must be a list of latentia.Request");
  }
  StepWriter writer(layout, host_integers(buffer), pool_pages);
  for (const nb::handle request : requests) add_request(writer, request, window_pool_pages);
  if (max_output_rows) {
    Integers rows = writer.last_tokens();
    if (!output_rows.is_none() && !nb::try_cast(output_rows, rows)) {
      fail("output_rows is ", repr_of(output_rows), "; it must be a sequence of 32-bit integers");
    }
    writer.choose_outputs(rows, *max_output_rows);
  } else if (!output_rows.is_none()) {
    fail("output_rows was given, but forward returns every row; pass max_output_rows to start");
  }
  return writer.finish();
}

void bind_step_buffer(nb::module_& module) {
  nb::class_<StepLayout>(module, "StepLayout")
      .def(
          "__init__",
          [](StepLayout* self, nb::handle config, int window_reach) {
            new (self) StepLayout(config_from(config), window_reach);
          },
          nb::arg(), nb::arg() = 0)
      .def_ro("window_width", &StepLayout::window_width)
      .def_ro("window_table", &StepLayout::window_table)
      .def_ro("table_width", &StepLayout::table_width)
      .def_ro("q_indptr", &StepLayout::q_indptr)
      .def_ro("kv_lens", &StepLayout::kv_lens)
      .def_ro("token_ids", &StepLayout::token_ids)
      .def_ro("positions", &StepLayout::positions)
      .def_ro("output_rows", &StepLayout::output_rows)
      .def_ro("slots", &StepLayout::slots)
      .def_ro("block_table", &StepLayout::block_table)
      .def_ro("size", &StepLayout::size)
      .def("write", write_step, nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg().none() = nb::none());
  nb::class_<StepShape>(module, "StepShape")
      .def_prop_ro("batch", [](const StepShape& shape) { return shape.q_lens.size(); })
      .def_ro("q_lens", &StepShape::q_lens)
      .def_ro("kv_lens", &StepShape::kv_lens)
      .def_ro("tokens", &StepShape::tokens)
      .def_ro("max_q_len", &StepShape::max_q_len)
      .def_ro("outputs", &StepShape::outputs)
      .def_ro("new_table", &StepShape::new_table);
}

void bind_trace(nb::module_& module) {
  nb::class_<Trace>(module, "Trace")
      .def("__init__",
           [](Trace* self, int block_size) {
             if (block_size < 1) fail("block_size is ", block_size, "; it must be at least 1");
             new (self) Trace{.block_size = block_size};
           })
      .def("add",
           [](Trace& trace, std::int64_t line, int input_length, int output_length,
              std::vector<std::uint64_t> hash_ids) {
             if (input_length < 1)
               fail("input_length is ", input_length, "; it must be at least 1");
             trace.requests.push_back({line, input_length, output_length, std::move(hash_ids)});
           })
      .def_static("built_in", built_in_trace)
      .def("line", [](const Trace& trace, int request) { return trace.requests.at(request).line; })
      .def("cached_lengths",
           [](const Trace& trace) {
             std::vector<std::int64_t> lengths;
             lengths.reserve(trace.requests.size());
             for (const auto& request : trace.requests) lengths.push_back(request.cached_length());
             return lengths;
           })
      .def("write_token_ids", [](const Trace& trace, int request, int vocabulary, nb::handle out) {
        int position = 0;
        for (std::int32_t& id : host_integers(out)) {
          id = token_id(trace.requests.at(request), trace.block_size, position++, vocabulary);
        }
      });
}

void bind_scheduler(nb::module_& module) {
  nb::class_<Probe>(module, "Probe")
      .def_ro("request", &Probe::request)
      .def_ro("position", &Probe::position)
      .def_ro("batch_row", &Probe::batch_row)
      .def_ro("token_row", &Probe::token_row);
  nb::class_<ScheduledStep>(module, "ScheduledStep")
      .def_ro("shape", &ScheduledStep::shape)
      .def_ro("probes", &ScheduledStep::probes, nb::rv_policy::copy);
  nb::class_<SkippedRequest>(module, "SkippedRequest")
      .def_ro("line", &SkippedRequest::line)
      .def_ro("reason", &SkippedRequest::reason);
  nb::class_<ServedTotals>(module, "ServedTotals")
      .def_ro("requests", &ServedTotals::requests)
      .def_ro("prompt_tokens", &ServedTotals::prompt_tokens)
      .def_ro("shared_tokens", &ServedTotals::shared_tokens)
      .def_ro("output_tokens", &ServedTotals::output_tokens)
      .def_ro("computed_tokens", &ServedTotals::computed_tokens);
  nb::class_<Scheduler>(module, "Scheduler")
      .def(
          "__init__",
          [](Scheduler* self, const Trace& trace, const StepLayout& layout, PagePool& pool,
             int vocabulary, int probes, std::uint64_t seed, int context_limit,
             PagePool* window_pool) {
            new (self) Scheduler(trace, layout, pool,
                                 {vocabulary, probes, seed, context_limit, window_pool});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg().none() = nb::none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>(),
          nb::keep_alive<1, 9>())
      .def("next",
           [](Scheduler& self, nb::handle buffer) { return self.next(host_integers(buffer)); })
      .def_prop_ro("skipped", &Scheduler::skipped, nb::rv_policy::copy)
      .def_prop_ro("totals", &Scheduler::totals, nb::rv_policy::copy);
}

}  // namespace

void bind_serving(nb::module_& module) {
  bind_step_buffer(module);
  bind_trace(module);
  bind_scheduler(module);
}

}  // namespace latentia::python
