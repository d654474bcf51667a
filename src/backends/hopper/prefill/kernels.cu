// The host's side of the Hopper prefill kernel: what it can run, its scratch, and its launch.
#include <algorithm>
#include <limits>

#include "backends/hopper/prefill/kernel.cuh"
#include "backends/hopper/prefill/kernels.hpp"

namespace latentia::detail {
namespace hopper::prefill {
namespace {

struct Instance {
  int nope_dim, rope_dim, value_dim;
  int box_keys;
  std::size_t shared_bytes, part_bytes;
  void (*bfloat16)(Params);
  void (*float16)(Params);
};

template <class Shape>
constexpr Instance kInstance{Shape::kNope,
                             Shape::kRope,
                             Shape::kValue,
                             Shape::kBoxKeys,
                             sizeof(Shared<Shape>),
                             Shape::kPartBytes,
                             prefill_kernel<__nv_bfloat16, Shape>,
                             prefill_kernel<__half, Shape>};

const Instance kInstances[] = {kInstance<Shape<128, 64, 128>>, kInstance<Shape<192, 64, 256>>,
                               kInstance<Shape<64, 64, 128>>, kInstance<Shape<64, 32, 64>>};

const Instance* find_instance(const Config& config) {
  for (const Instance& instance : kInstances) {
    if (instance.nope_dim == config.nope_dim && instance.rope_dim == config.rope_dim &&
        instance.value_dim == config.value_dim) {
      return &instance;
    }
  }
  return nullptr;
}

Refusal limits(const Config& config, const DeviceInfo& device) {
  constexpr int kHopper = 90;
  if (device.compute_capability != kHopper) return "needs a GPU of compute capability 9.0";
  if (config.dtype != DType::bfloat16 && config.dtype != DType::float16) {
    return "dtype must be bfloat16 or float16";
  }
  if (find_instance(config) != nullptr) return std::nullopt;
  const auto sizes = [](const auto& holder) {
    return "(" + std::to_string(holder.nope_dim) + ", " + std::to_string(holder.rope_dim) + ", " +
           std::to_string(holder.value_dim) + ")";
  };
  std::string reason = "(nope_dim, rope_dim, value_dim) is " + sizes(config) + "; valid:";
  for (const Instance& instance : kInstances) reason += " " + sizes(instance);
  return reason;
}

// The scratch holds the ticket counter, then the parts' counters, then the parts.
struct ScratchLayout {
  static constexpr std::size_t kAlignment = 256;
  static constexpr std::size_t kCountersAt = kAlignment;

  // Where keys are cut depends on the whole batch, so a batch-invariant kernel never cuts.
  ScratchLayout(const Config& config, const DeviceInfo& device)
      : slots(config.batch_invariant ? 0 : kMaxPartWaves * device.multiprocessors),
        parts_at(kCountersAt +
                 ceil_div(sizeof(unsigned) * slots * kMathWarps, kAlignment) * kAlignment),
        bytes(parts_at + slots * find_instance(config)->part_bytes) {}

  int slots;
  std::size_t parts_at;
  std::size_t bytes;
};

int reachable_rows(const TensorView& tensor) {
  return static_cast<int>(std::min<std::int64_t>(tensor.shape[0], std::numeric_limits<int>::max()));
}

// A pair of blocks halves the reads from L2, but one of the two idles for a step on the diagonal,
// and throughout a request's odd tile. The host knows only the mean lengths, so it goes by those.
int choose_cluster_blocks(const PrefillArgs& args) {
  constexpr std::int64_t kLongRequest = 2048;
  const std::int64_t requests = args.q_indptr.shape[0] - 1;
  const std::int64_t rows = args.q.shape[0];
  const bool tiles_pair_up = requests == 1 && ceil_div<std::int64_t>(rows, kTileRows) % 2 == 0;
  const bool long_keys = args.v.shape[0] >= requests * kLongRequest;
  return long_keys && (tiles_pair_up || rows >= requests * kLongRequest) ? 2 : 1;
}

class HopperPrefill final : public PrefillKernel {
 public:
  explicit HopperPrefill(const KernelContext& context)
      : context_(context),
        instance_(*find_instance(context.config)),
        scratch_(context.config, context.device),
        kernel_(context.config.dtype == DType::bfloat16 ? instance_.bfloat16 : instance_.float16) {
    load_kernel(kernel_, instance_.shared_bytes);
  }

  void prefill(const PrefillArgs& args, Stream stream) override {
    const int cluster_blocks = choose_cluster_blocks(args);
    const int clusters = context_.device.multiprocessors / cluster_blocks;
    const Params params{
        .q = window_map(args.q, kTileRows),
        .k_nope = window_map(args.k_nope, instance_.box_keys),
        .k_rope = window_map(args.k_rope, instance_.box_keys),
        .v = window_map(args.v, instance_.box_keys),
        .q_indptr = static_cast<const int*>(args.q_indptr.data),
        .kv_indptr = static_cast<const int*>(args.kv_indptr.data),
        .out = static_cast<std::uint16_t*>(args.out.data),
        .lse = static_cast<float*>(args.lse.data),
        .out_row_stride = args.out.strides[0],
        .out_head_stride = args.out.strides[1],
        .lse_row_stride = args.lse.strides[0],
        .lse_head_stride = args.lse.strides[1],
        .requests = reachable_rows(args.q_indptr) - 1,
        .heads = context_.config.heads,
        .q_rows = reachable_rows(args.q),
        .kv_rows = reachable_rows(args.v),
        .cluster_blocks = cluster_blocks,
        .clusters = clusters,
        .part_slots = scratch_.slots / cluster_blocks,
        .log2_scale = static_cast<float>(context_.config.softmax_scale * kLog2OfE),
        .causal = args.causal,
        .tickets_drawn = reinterpret_cast<int*>(context_.scratch),
        .parts_finished = reinterpret_cast<unsigned*>(context_.scratch + scratch_.kCountersAt),
        .parts = reinterpret_cast<float4*>(context_.scratch + scratch_.parts_at),
        .fault = context_.fault};
    launch(kernel_,
           {.blocks = dim3(clusters * cluster_blocks),
            .threads = kThreads,
            .shared_bytes = instance_.shared_bytes,
            .cluster_blocks = cluster_blocks,
            .start_early = true},
           params, stream);
  }

 private:
  // The map of a [rows, heads, columns] or [rows, columns] tensor that load.cuh describes.
  [[nodiscard]] CUtensorMap window_map(const TensorView& tensor, int window_rows) const {
    if (tensor.shape[0] == 0) {  // Nothing will be loaded, but the map is still prefetched.
      return encoder_.encode(context_.scratch, {{kPanelColumns, 1, kPanelColumns}, {1, 0, 1}});
    }
    const std::int64_t row_stride = tensor.shape[0] == 1 ? 0 : tensor.strides[0];
    const bool has_heads = tensor.rank == 3;
    return encoder_.encode(tensor.data, {{tensor.shape[tensor.rank - 1], 1, kPanelColumns},
                                         {window_rows, row_stride, window_rows},
                                         {reachable_rows(tensor), row_stride, 1},
                                         {has_heads ? tensor.shape[1] : 1, tensor.strides[1], 1}});
  }

  KernelContext context_;
  const Instance& instance_;
  ScratchLayout scratch_;
  void (*kernel_)(Params);
  TensorMapEncoder encoder_;
};

}  // namespace
}  // namespace hopper::prefill

std::vector<KernelEntry> hopper_prefill_entries() {
  return {{.traits = {.name = "hopper_prefill",
                      .backend = "hopper",
                      .operation = Operation::prefill,
                      .formats = kEveryFormat,
                      .features = {Feature::batch_invariant}},
           .limits = hopper::prefill::limits,
           .scratch_bytes =
               [](const Config& config, const DeviceInfo& device) {
                 return hopper::prefill::ScratchLayout(config, device).bytes;
               },
           .create =
               [](const KernelContext& context) {
                 return std::make_unique<hopper::prefill::HopperPrefill>(context);
               }}};
}

}  // namespace latentia::detail
