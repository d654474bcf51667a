#include "latentia/compressor.hpp"

#include <array>

#include "base/message.hpp"
#include "calls.hpp"
#include "convert.hpp"

namespace latentia::python {
namespace {

float number_from(nb::handle value, const char* name) {
  double number = 0;
  if (!nb::try_cast(value, number)) {
    detail::fail(name, " is ", repr_of(value), "; it must be a number");
  }
  return static_cast<float>(number);
}

RowTransform transform_from(nb::handle inverse_frequencies, nb::handle rotary_scale,
                            nb::handle norm_epsilon, nb::handle norm_weight) {
  RowTransform transform{.inverse_frequencies = view_of(inverse_frequencies, "inverse_frequencies"),
                         .rotary_scale = number_from(rotary_scale, "rotary_scale"),
                         .norm_weight = optional_view(norm_weight, "norm_weight")};
  if (!norm_epsilon.is_none()) transform.norm_epsilon = number_from(norm_epsilon, "norm_epsilon");
  return transform;
}

PagedTokens places_from(nb::handle requests, nb::handle positions, nb::handle table,
                        nb::handle page_size) {
  return {view_of(requests, "requests"), view_of(positions, "positions"), view_of(table, "table"),
          integer_from(page_size, "page_size")};
}

void rotate_rows(nb::handle rows, nb::handle positions, nb::handle inverse_frequencies,
                 nb::handle rotary_scale, nb::handle norm_epsilon, nb::handle norm_weight,
                 bool inverse) {
  const std::array views{view_of(rows, "rows"), view_of(positions, "positions")};
  RowTransform transform =
      transform_from(inverse_frequencies, rotary_scale, norm_epsilon, norm_weight);
  transform.inverse = inverse;
  run(views[0].device, [&](Stream stream) { rotate(views[0], views[1], transform, stream); });
}

void window(nb::handle requests, nb::handle positions, nb::handle table, nb::handle page_size,
            nb::handle slots, nb::handle lengths) {
  const PagedTokens places = places_from(requests, positions, table, page_size);
  const std::array views{view_of(slots, "slots"), view_of(lengths, "lengths")};
  run(places.requests.device,
      [&](Stream stream) { list_window(places, views[0], views[1], stream); });
}

void compressed(nb::handle requests, nb::handle positions, nb::handle table, nb::handle page_size,
                nb::handle ratio, nb::handle new_slots, nb::handle slots, nb::handle lengths) {
  const PagedTokens places = places_from(requests, positions, table, page_size);
  const int tokens_each = integer_from(ratio, "ratio");
  const std::array views{view_of(new_slots, "new_slots"), view_of(slots, "slots"),
                         view_of(lengths, "lengths")};
  run(places.requests.device, [&](Stream stream) {
    list_compressed(places, tokens_each, views[0], views[1], views[2], stream);
  });
}

void compress(Compressor& self, nb::handle cache, nb::handle scale, nb::handle state,
              nb::handle values, nb::handle gates, nb::handle position_bias, nb::handle positions,
              nb::handle window, nb::handle new_slots, nb::handle inverse_frequencies,
              nb::handle rotary_scale, nb::handle norm_epsilon, nb::handle norm_weight) {
  const CacheView rows{e4m3_view_of(cache, "cache"), optional_view(scale, "scale")};
  const TensorView kept = view_of(state, "state");
  const CompressInputs inputs{
      .values = view_of(values, "values"),
      .gates = view_of(gates, "gates"),
      .position_bias = view_of(position_bias, "position_bias"),
      .positions = view_of(positions, "positions"),
      .window = view_of(window, "window"),
      .new_slots = view_of(new_slots, "new_slots"),
      .transform = transform_from(inverse_frequencies, rotary_scale, norm_epsilon, norm_weight)};
  run(self.device(), [&](Stream stream) { self.compress(rows, kept, inputs, stream); });
}

Compressor build(nb::handle config, nb::handle device, bool is_for_indexer) {
  if (is_for_indexer) return {indexer_config_from(config), device_from(device)};
  return {config_from(config), device_from(device)};
}

template <class... Parameters>
void define_function(nb::module_& module, const char* name, void (*function)(Parameters...)) {
  define(module, name, function, std::index_sequence_for<Parameters...>());
}

}  // namespace

void bind_compressor(nb::module_& module) {
  define_function(module, "rotate", rotate_rows);
  define_function(module, "list_window", window);
  define_function(module, "list_compressed", compressed);
  nb::class_<Compressor> type(module, "Compressor");
  type.def(nb::new_(&build))
      .def("check", &Compressor::check, nb::call_guard<nb::gil_scoped_release>());
  define_method(type, "compress", compress);
}

}  // namespace latentia::python
