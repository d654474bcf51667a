#include "api/arguments.hpp"
#include "api/overlap.hpp"
#include "backends/interface/current_device.hpp"
#include "base/message.hpp"
#include "dispatch/registry.hpp"
#include "latentia/attention.hpp"

namespace latentia {
namespace {

// A side that is merged in place is left out of the search for overlap.
TensorView unless_same(const TensorView& side, const TensorView& merged) {
  return side.data == merged.data && side.strides == merged.strides ? TensorView{} : side;
}

}  // namespace

void merge(const Output& a, const Output& b, const Output& merged, Stream stream,
           std::string_view backend) {
  using namespace detail;
  const DType dtype = a.out.dtype;
  if (dtype != DType::bfloat16 && dtype != DType::float16 && dtype != DType::float32) {
    fail("out_a has dtype ", name_of(dtype), "; it must be bfloat16, float16 or float32");
  }
  const Device device = a.out.device;
  const Arguments arguments(device, dtype);
  MergeArgs args;
  args.out_a = arguments.input("out_a", a.out, {"[T, heads, D]", {kAnySize, kAnySize, kAnySize}});
  const auto& sizes = args.out_a.shape;
  require_at_most("out_a", sizes[0] * sizes[1], "rows", "the limit", kMaxInt32);
  const Shape shape{"the shape of out_a", {sizes[0], sizes[1], sizes[2]}};
  args.lse_a = arguments.lse("lse_a", a.lse, args.out_a);
  args.out_b = arguments.input("out_b", b.out, shape);
  args.lse_b = arguments.lse("lse_b", b.lse, args.out_b);
  const Output result = arguments.result(merged, shape);
  args.out = result.out;
  args.lse = result.lse;
  require_apart({{"out", args.out}, {"lse", args.lse}},
                {{"out_a", unless_same(args.out_a, args.out)},
                 {"lse_a", unless_same(args.lse_a, args.lse)},
                 {"out_b", unless_same(args.out_b, args.out)},
                 {"lse_b", unless_same(args.lse_b, args.lse)}});

  const DeviceOps& ops = builtin_registry().ops_for(device.type, backend);
  const CurrentDevice current(ops, device);
  ops.merge(args, stream);
}

}  // namespace latentia
