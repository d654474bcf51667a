#include "latentia/compressor.hpp"

#include <cmath>

#include "api/arguments.hpp"
#include "api/faults.hpp"
#include "api/overlap.hpp"
#include "backends/interface/current_device.hpp"
#include "base/message.hpp"
#include "dispatch/registry.hpp"

namespace latentia {

using namespace detail;

namespace {

constexpr int kMostHeads = 1 << 16;
constexpr int kGpuValues = 8;  // A thread moves this many at a time.

void require_values_dtype(const char* name, DType dtype, Device device) {
  const bool on_cpu = device.type == DeviceType::cpu;
  if (dtype != DType::bfloat16 && dtype != DType::float16 && !(on_cpu && dtype == DType::float32)) {
    fail(name, " has dtype ", name_of(dtype), "; it must be bfloat16, float16 or, on the CPU, ",
         "float32");
  }
}

template <class Item>
Item* data_of(const TensorView& view) {
  return static_cast<Item*>(view.data);
}

Transform checked(const RowTransform& given, const Arguments& arguments, std::int64_t width) {
  require_range("a row's width", width, 1, kWidestRow);
  const TensorView frequencies = arguments.plain("inverse_frequencies", given.inverse_frequencies,
                                                 DType::float32, {"[pairs]", {kAnySize}});
  require_at_most("inverse_frequencies", frequencies.shape[0], "values", "half of a row",
                  width / 2);
  if (!std::isfinite(given.rotary_scale)) {
    fail("rotary_scale is ", given.rotary_scale, "; it must be finite");
  }
  Transform transform{.width = static_cast<int>(width),
                      .pairs = static_cast<int>(frequencies.shape[0]),
                      .inverse_frequencies = data_of<float>(frequencies),
                      .cosine_scale = given.rotary_scale,
                      .sine_scale = given.inverse ? -given.rotary_scale : given.rotary_scale,
                      .normalises = given.norm_epsilon.has_value(),
                      .norm_epsilon = given.norm_epsilon.value_or(0)};
  if (!std::isfinite(transform.norm_epsilon) || transform.norm_epsilon < 0) {
    fail("norm_epsilon is ", transform.norm_epsilon, "; it must be finite and at least 0");
  }
  if (given.norm_weight) {
    if (!transform.normalises) fail("norm_weight was given without norm_epsilon; a norm needs it");
    transform.norm_weight = data_of<float>(
        arguments.plain("norm_weight", *given.norm_weight, DType::float32, {"[D]", {width}}));
  }
  return transform;
}

SlotLists checked(const PagedTokens& given, const TensorView& slots, const TensorView& lengths,
                  const std::optional<TensorView>& new_slots = {}) {
  const Arguments arguments(given.requests.device, DType::int32);
  const TensorView requests =
      arguments.plain("requests", given.requests, DType::int32, {"[T]", {kAnySize}});
  const std::int64_t tokens = requests.shape[0];
  const Shape each{"[T]", {tokens}};
  const TensorView positions = arguments.plain("positions", given.positions, DType::int32, each);
  const TensorView table =
      arguments.plain("table", given.table, DType::int32, {"[B, W]", {kAnySize, kAnySize}});
  const TensorView lists =
      arguments.plain_output("slots", slots, DType::int32, {"[T, N]", {tokens, kAnySize}});
  const TensorView counts = arguments.plain_output("lengths", lengths, DType::int32, each);
  std::optional<TensorView> completed;
  if (new_slots) completed = arguments.plain_output("new_slots", *new_slots, DType::int32, each);
  require_apart({{"slots", lists}, {"lengths", counts}, {"new_slots", completed}},
                {{"requests", requests}, {"positions", positions}, {"table", table}});
  require_range("page_size", given.page_size, 1, kMaxInt32);
  return {.requests = data_of<std::int32_t>(requests),
          .positions = data_of<std::int32_t>(positions),
          .tokens = static_cast<int>(tokens),
          .table = data_of<std::int32_t>(table),
          .table_stride = table.strides[0],
          .table_rows = static_cast<int>(table.shape[0]),
          .table_width = static_cast<int>(table.shape[1]),
          .page_size = given.page_size,
          .slots = data_of<std::int32_t>(lists),
          .slots_stride = lists.shape[1] == 0 ? 0 : lists.strides[0],
          .capacity = static_cast<int>(lists.shape[1]),
          .lengths = data_of<std::int32_t>(counts),
          .new_slots = completed ? data_of<std::int32_t>(*completed) : nullptr};
}

void fill(const SlotLists& lists, Device device, Stream stream) {
  const Registry& registry = builtin_registry();
  const CurrentDevice current(registry.ops_for(device.type), device);
  if (lists.tokens > 0) compressor_ops_for(device.type).list(lists, stream);
}

}  // namespace

void rotate(const TensorView& rows, const TensorView& positions, const RowTransform& transform,
            Stream stream) {
  const Device device = rows.device;
  require_values_dtype("rows", rows.dtype, device);
  const Arguments arguments(device, rows.dtype);
  RotateArgs args{
      .rows = arguments.output("rows", rows, {"[T, H, D]", {kAnySize, kAnySize, kAnySize}})};
  const auto& sizes = args.rows.shape;
  require_at_most("rows", sizes[1], "heads", "the limit", kMostHeads);
  args.positions = arguments.indices("positions", positions, sizes[0]);
  args.transform = checked(transform, arguments, sizes[2]);
  require_apart({{"rows", args.rows}}, {{"positions", args.positions},
                                        {"inverse_frequencies", transform.inverse_frequencies},
                                        {"norm_weight", transform.norm_weight}});
  const CurrentDevice current(builtin_registry().ops_for(device.type), device);
  if (sizes[0] * sizes[1] > 0) compressor_ops_for(device.type).rotate(args, stream);
}

void list_window(const PagedTokens& tokens, const TensorView& slots, const TensorView& lengths,
                 Stream stream) {
  fill(checked(tokens, slots, lengths), tokens.requests.device, stream);
}

void list_compressed(const PagedTokens& tokens, int ratio, const TensorView& new_slots,
                     const TensorView& slots, const TensorView& lengths, Stream stream) {
  SlotLists lists = checked(tokens, slots, lengths, new_slots);
  if (ratio < 1 || tokens.page_size % ratio != 0) {
    fail("ratio is ", ratio, "; it must divide page_size, ", tokens.page_size);
  }
  lists.ratio = ratio;
  fill(lists, tokens.requests.device, stream);
}

class Compressor::State {
 public:
  State(const Format& format, const CacheLayout& layout, DType dtype, Device given)
      : format(format),
        layout(layout),
        dtype(dtype),
        device(builtin_registry().info(given).device),
        ops(builtin_registry().ops_for(device.type)),
        arguments(device, dtype) {
    require_values_dtype("the config", dtype, device);
    require_range("a row's width", width(), 1, kWidestRow);
    if (device.type == DeviceType::cuda &&
        (layout.latent.values % kGpuValues != 0 || layout.rope.values % kGpuValues != 0)) {
      fail("a row has ", layout.latent.values, " + ", layout.rope.values,
           " values; on a GPU both must be multiples of ", kGpuValues);
    }
    const CurrentDevice current(ops, device);
    compressor_ops_for(device.type).load();
    fault = allocate(ops, sizeof(FaultWord));
    ops.zero(fault.get(), sizeof(FaultWord));
  }

  [[nodiscard]] int width() const { return layout.latent.values + layout.rope.values; }

  const Format format;
  const CacheLayout layout;
  const DType dtype;
  const Device device;
  const DeviceOps& ops;
  const Arguments arguments;
  std::shared_ptr<void> fault;
};

Compressor::Compressor(const Config& config, Device device) {
  validate(config);
  state_ = std::make_unique<State>(format_of(config.cache_format), layout_of(config), config.dtype,
                                   device);
}

Compressor::Compressor(const IndexerConfig& config, Device device) {
  validate(config);
  state_ = std::make_unique<State>(format_of(config), layout_of(config), config.dtype, device);
}

Compressor::Compressor(Compressor&&) noexcept = default;
Compressor& Compressor::operator=(Compressor&&) noexcept = default;
Compressor::~Compressor() = default;

Device Compressor::device() const { return state_->device; }

void Compressor::compress(const CacheView& cache, const TensorView& state,
                          const CompressInputs& inputs, Stream stream) {
  const State& own = *state_;
  const Arguments& arguments = own.arguments;
  const TensorView values =
      arguments.input("values", inputs.values, {"[T, C]", {kAnySize, kAnySize}});
  const std::int64_t tokens = values.shape[0];
  require_at_most("values", tokens, "tokens", "the limit", Fault::kMaxIndex);
  const auto channels = static_cast<int>(values.shape[1]);
  const bool overlaps = channels == 2 * own.width();
  if (!overlaps && channels != own.width()) {
    fail("values has ", channels, " channels; it must have a cached row's ", own.width(),
         ", or twice that for groups that overlap");
  }
  const TensorView gates = arguments.input("gates", inputs.gates, {"[T, C]", {tokens, channels}});
  const TensorView bias = arguments.plain("position_bias", inputs.position_bias, DType::float32,
                                          {"[ratio, C]", {kAnySize, channels}});
  const TensorView window =
      arguments.plain("window", inputs.window, DType::int32, {"[T, N]", {tokens, kAnySize}});
  const std::int64_t ratio = bias.shape[0];
  if (ratio == 0) fail("position_bias is empty; it must have a row for each token of a group");
  if (const std::int64_t members = overlaps ? 2 * ratio : ratio; window.shape[1] < members) {
    fail("window lists ", window.shape[1], " slots for a token, but a row pools ", members);
  }
  const auto per_token = [&](const char* name, const TensorView& view) {
    return data_of<std::int32_t>(arguments.plain(name, view, DType::int32, {"[T]", {tokens}}));
  };
  const TensorView kept = arguments.output(
      "state", state,
      {"[pages, page_size, 2 C]", {kAnySize, kAnySize, std::int64_t{2} * channels}});
  const Format& native = format_of(CacheFormat::native);
  const CacheLayout state_layout(native, own.dtype, channels, channels);

  CompressArgs args{
      .cache = arguments.cache("cache", cache.rows, own.format, own.layout, kAnySize, true),
      .state = arguments.cache("state", kept, native, state_layout, kAnySize, true),
      .dtype = own.dtype,
      .tokens = static_cast<int>(tokens),
      .ratio = static_cast<int>(ratio),
      .overlaps = overlaps,
      .values = data_of<std::byte>(values),
      .gates = data_of<std::byte>(gates),
      .values_bytes = values.strides[0] * element_bytes(own.dtype),
      .gates_bytes = gates.strides[0] * element_bytes(own.dtype),
      .position_bias = data_of<float>(bias),
      .bias_stride = bias.strides[0],
      .positions = per_token("positions", inputs.positions),
      .window = data_of<std::int32_t>(window),
      .window_stride = window.strides[0],
      .new_slots = per_token("new_slots", inputs.new_slots),
      .transform = checked(inputs.transform, arguments, own.width()),
      .fault = static_cast<FaultWord*>(own.fault.get())};
  // The two may overlap each other, because an engine may give both their pages from one pool.
  for (const NamedMemory& written :
       {NamedMemory("cache", cache.rows), NamedMemory("state", kept)}) {
    require_apart({written}, {{"values", values},
                              {"gates", gates},
                              {"position_bias", bias},
                              {"window", window},
                              {"positions", inputs.positions},
                              {"new_slots", inputs.new_slots}});
  }
  args.cache.scale = arguments.scale(cache.scale, own.format);
  const CurrentDevice current(own.ops, own.device);
  if (tokens > 0) compressor_ops_for(own.device.type).compress(args, stream);
}

void Compressor::check() {
  const State& own = *state_;
  throw_any_fault(own.ops, own.device, static_cast<FaultWord*>(own.fault.get()), 0);
}

}  // namespace latentia
