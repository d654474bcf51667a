#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "latentia/page_pool.hpp"
#include "latentia/sizing.hpp"
#include "model.hpp"

namespace latentia::python {
namespace {

using namespace nb::literals;
using Pages = std::vector<std::int32_t>;

// The low 64 bits, so that what Python's hash() returns is a key too.
PagePool::Key key_from(const nb::int_& key) { return PyLong_AsUnsignedLongLongMask(key.ptr()); }

std::pair<Pages, int> allocate(PagePool& pool, int count, const std::vector<nb::int_>& prefix) {
  std::vector<PagePool::Key> keys;
  keys.reserve(prefix.size());
  for (const nb::int_& key : prefix) keys.push_back(key_from(key));
  auto allocation = pool.allocate(count, keys);
  return {std::move(allocation.pages), allocation.shared};
}

void bind_page_pool(nb::module_& module) {
  const nb::exception<PoolFull> full(module, "PoolFull", module.attr("Error"));
  full.attr("__module__") = "latentia";
  full.attr("__doc__") = "The pool is unchanged: release some pages and ask again.";

  nb::class_<PagePool>(module, "PagePool",
                       "Hands out a cache's pages, counts their holders and shares prefixes.")
      .def(nb::init<int>(), "pages"_a)
      .def("allocate", allocate, "count"_a, "prefix"_a = nb::tuple(),
           "Returns the pages, and how many leading ones were found under the keys of `prefix`.")
      .def(
          "publish",
          [](PagePool& pool, std::int32_t page, const nb::int_& key) {
            pool.publish(page, key_from(key));
          },
          "page"_a, "key"_a, "Lets later allocations share a page whose tokens are written.")
      .def(
          "retain", [](PagePool& pool, const Pages& pages) { pool.retain(pages); }, "pages"_a)
      .def(
          "release", [](PagePool& pool, const Pages& pages) { pool.release(pages); }, "pages"_a)
      .def_prop_ro("pages", &PagePool::pages)
      .def_prop_ro("used", &PagePool::used)
      .def_prop_ro("peak_used", &PagePool::peak_used)
      .def_prop_ro("available", &PagePool::available)
      .attr("__module__") = "latentia";
}

nb::dict fields_of(const CacheSize& size) {
  nb::list pools;
  for (const PoolSize& pool : size.pools) {
    pools.append(nb::make_tuple(pool.name, pool.layers, pool.row_bytes, pool.pages, pool.bytes));
  }
  nb::dict fields;
  fields["pools"] = pools;
  fields["budget_bytes"] = size.budget_bytes;
  fields["workspace_bytes"] = size.workspace_bytes;
  fields["activation_bytes"] = size.activation_bytes;
  fields["unused_bytes"] = size.unused_bytes;
  fields["bytes_per_token"] = size.bytes_per_token;
  fields["pages"] = size.pages;
  fields["tokens"] = size.tokens;
  fields["request_length"] = size.request_length;
  fields["requests"] = size.requests;
  return fields;
}

}  // namespace

void bind_memory(nb::module_& module) {
  bind_page_pool(module);
  module.def("size_cache", [](nb::handle model, nb::handle config, nb::handle budget,
                              std::int64_t budget_bytes, std::int64_t workspace_bytes,
                              std::int64_t activation_bytes) {
    const auto integer = [&](const char* name) {
      return budget.attr(name).is_none() ? 0 : field_as<int>(budget, name);
    };
    const SizingOptions options{
        .workspace_bytes = workspace_bytes,
        .activation_bytes = activation_bytes,
        .layers = integer("layers"),
        .draft = field_as<bool>(budget, "draft"),
        .pipeline_parallel = integer("pipeline_parallel"),
        .context_parallel = integer("context_parallel"),
        .average_length = integer("average_length"),
        .pool_ratios = field_as<std::vector<double>>(budget, "pool_ratios")};
    return fields_of(size_cache(model_from(model), config_from(config), budget_bytes, options));
  });
}

}  // namespace latentia::python
