#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/message.hpp"
#include "latentia/page_pool.hpp"
#include "latentia/sizing.hpp"
#include "latentia/window.hpp"
#include "model.hpp"

namespace latentia::python {
namespace {

using namespace nb::literals;
using Pages = std::vector<std::int32_t>;

// The low 64 bits, so that what Python's hash() returns is a key too.
PagePool::Key key_from(const nb::int_& key) { return PyLong_AsUnsignedLongLongMask(key.ptr()); }

std::vector<PagePool::Key> keys_from(const std::vector<nb::int_>& prefix) {
  std::vector<PagePool::Key> keys;
  keys.reserve(prefix.size());
  for (const nb::int_& key : prefix) keys.push_back(key_from(key));
  return keys;
}

std::pair<Pages, int> allocate(PagePool& pool, int count, const std::vector<nb::int_>& prefix) {
  auto allocation = pool.allocate(count, keys_from(prefix));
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
      .def(
          "published_run",
          [](const PagePool& pool, const std::vector<nb::int_>& prefix) {
            return pool.published_run(keys_from(prefix));
          },
          "prefix"_a, "How many leading keys are published: what `allocate` would share.")
      .def_prop_ro("pages", &PagePool::pages)
      .def_prop_ro("used", &PagePool::used)
      .def_prop_ro("peak_used", &PagePool::peak_used)
      .def_prop_ro("available", &PagePool::available)
      .attr("__module__") = "latentia";
}

// The caller's list follows the pool, even if `change` throws after it has released pages.
template <class Change>
void change_list(nb::handle list, const Change& change) {
  Pages pages;
  if (!nb::isinstance<nb::list>(list) || !nb::try_cast(list, pages)) {
    detail::fail("pages must be a list of 32-bit integers, which this call changes");
  }
  const auto store = [&] { list[nb::slice(nb::none(), nb::none(), nb::none())] = pages; };
  try {
    change(pages);
  } catch (const Error&) {
    store();
    throw;
  }
  store();
}

void slide(const Window& window, PagePool& pool, nb::handle pages, int cached, int new_tokens) {
  change_list(pages, [&](Pages& own) { window.slide(pool, own, cached, new_tokens); });
}

void release(const Window& /*window*/, PagePool& pool, nb::handle pages) {
  change_list(pages, [&](Pages& own) { Window::release(pool, own); });
}

void bind_window(nb::module_& module) {
  nb::class_<Window>(module, "Window",
                     "Keeps a request's list of window pages to those that it still reads.")
      .def(nb::init<int, int>(), "reach"_a, "page_size"_a)
      .def("slide", slide, "pool"_a, "pages"_a, "cached"_a, "new_tokens"_a,
           "Releases the pages that are no longer read, marks them -1, and appends new ones.")
      .def(
          "resume",
          [](const Window& window, PagePool& pool, const std::vector<nb::int_>& keys) {
            return window.resume(pool, keys_from(keys));
          },
          "pool"_a, "keys"_a,
          "The list of the longest prefix whose window is published. It may be empty.")
      .def("release", release, "pool"_a, "pages"_a, "Releases all the pages, and empties the list.")
      .def_ro("reach", &Window::reach)
      .def_ro("page_size", &Window::page_size)
      .attr("__module__") = "latentia";
}

nb::dict fields_of(const CacheSize& size) {
  nb::list pools;
  for (const PoolSize& pool : size.pools) {
    pools.append(nb::make_tuple(pool.name, pool.layers, pool.row_bytes, pool.pages, pool.bytes,
                                pool.page_rows));
  }
  nb::dict fields;
  fields["pools"] = pools;
  fields["window_pages"] = size.window_pages;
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
  bind_window(module);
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
