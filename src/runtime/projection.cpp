#include "runtime/projection.hpp"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "backends/interface/current_device.hpp"
#include "dispatch/registry.hpp"

namespace latentia::detail {
namespace {

#ifdef LATENTIA_WITH_CUDA
constexpr bool kHasKernels = true;
#else
constexpr bool kHasKernels = false;
#endif

constexpr std::int64_t kChunkValues = 8;
constexpr std::uintptr_t kChunkBytes = 16;
constexpr std::int64_t kLongestRow = 1 << 24;
constexpr std::int64_t kMostInGrid = 65535;
// Every block reads all the tokens' rows. With more tokens and more outputs than these, cuBLAS's
// larger tiles are as fast.
constexpr std::int64_t kFewTokens = 8;
constexpr std::int64_t kFewOutputs = 8192;

void add_heads(TensorView& view, int axis) {
  if (view.rank != 2) return;
  for (auto* sizes : {&view.shape, &view.strides})
    std::shift_right(sizes->begin() + axis, sizes->end(), 1);
  view.shape[axis] = 1;
  view.rank = 3;
}

// Whether a kernel can move it in chunks of 16 bytes along its last axis.
bool fits(const TensorView& view, const TensorView& rows,
          std::initializer_list<std::int64_t> shape) {
  if (view.dtype != rows.dtype || view.device != rows.device ||
      !std::ranges::equal(std::span(view.shape).first(view.rank), shape)) {
    return false;
  }
  const int last = view.rank - 1;
  for (int axis = 0; axis < last; ++axis) {
    if (view.shape[axis] == 0 || (view.shape[axis] > 1 && view.strides[axis] % kChunkValues != 0))
      return false;
  }
  const std::int64_t width = view.shape[last];
  return view.strides[last] == 1 && width > 0 && width <= kLongestRow &&
         width % kChunkValues == 0 && std::bit_cast<std::uintptr_t>(view.data) % kChunkBytes == 0;
}

bool fits(const Projection& projection, const TensorView& rows) {
  const auto& [tokens, heads, inputs, unused] = rows.shape;
  const std::int64_t outputs = projection.weights.shape[1];
  if (!fits(projection.out, rows, {tokens, heads, outputs})) return false;
  if (!projection.is_transposed()) {
    return fits(projection.weights, rows, {heads, outputs, inputs}) &&
           (!projection.bias || fits(*projection.bias, rows, {outputs}));
  }
  TensorView stored = projection.weights;
  std::swap(stored.shape[1], stored.shape[2]);
  std::swap(stored.strides[1], stored.strides[2]);
  return !projection.bias && fits(stored, rows, {heads, inputs, outputs});
}

bool fits(const ProjectionArgs& args) {
  const TensorView& rows = args.rows;
  const auto& [tokens, heads, inputs, unused] = rows.shape;
  if (args.first.is_transposed() && (args.second || args.norm_weight)) return false;
  if (tokens > kFewTokens && heads * args.first.weights.shape[1] > kFewOutputs) return false;
  return rows.device.type == DeviceType::cuda &&
         (rows.dtype == DType::bfloat16 || rows.dtype == DType::float16) &&
         std::max(tokens, heads) <= kMostInGrid && fits(rows, rows, {tokens, heads, inputs}) &&
         (!args.norm_weight || fits(*args.norm_weight, rows, {inputs})) && fits(args.first, rows) &&
         (!args.second || (!args.second->is_transposed() && fits(*args.second, rows)));
}

}  // namespace

void load_projections(Device device) {
  if constexpr (kHasKernels) {
    if (device.type != DeviceType::cuda) return;
    const DeviceOps& ops = builtin_registry().ops_for(device.type);
    const CurrentDevice current(ops, device);
    load_projection_kernels(ops.info(device.index));
  }
}

bool project(ProjectionArgs args, Stream stream) {
  add_heads(args.rows, 1);
  for (Projection* projection : {&args.first, args.second ? &*args.second : &args.first}) {
    add_heads(projection->weights, 0);
    add_heads(projection->out, 1);
  }
  if (!fits(args)) return false;
  if constexpr (kHasKernels) {
    const Device device = args.rows.device;
    const DeviceOps& ops = builtin_registry().ops_for(device.type);
    const CurrentDevice current(ops, device);
    launch_projection(args, ops.info(device.index), stream);
  }
  return kHasKernels;
}

}  // namespace latentia::detail
