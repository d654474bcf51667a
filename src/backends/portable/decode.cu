// The host's side of portable decode: which sizes exist, and how work is shared out.
#include <algorithm>
#include <array>

#include "backends/cuda/ptx/launch.cuh"
#include "backends/portable/decode_kernel.cuh"
#include "backends/portable/kernels.hpp"
#include "backends/portable/support.hpp"

namespace latentia::detail {
namespace gpu::portable {
namespace {

using Kernel = void (*)(DecodeParams);

struct Variant {
  int latent, rope;
  Kernel bfloat16, float16;
};

template <int kLatent, int kRope>
constexpr Variant variant() {
  static_assert(decode_shared_bytes(kLatent + kRope, kMostDecodeRows) <= kSharedBytesLimit);
  return {kLatent, kRope, decode_kernel<__nv_bfloat16, kLatent, kRope>,
          decode_kernel<__half, kLatent, kRope>};
}

const Variant* find_variant(const Config& config) {
  static constexpr std::array kVariants{variant<512, 64>(), variant<256, 64>(), variant<256, 32>(),
                                        variant<512, 0>()};
  for (const Variant& variant : kVariants) {
    if (variant.latent == config.latent_dim && variant.rope == config.rope_dim) return &variant;
  }
  return nullptr;
}

std::optional<std::string> refusal(const Config& config, const DeviceInfo& device) {
  if (auto reason = common_refusal(config, device)) return reason;
  if (find_variant(config) != nullptr) return std::nullopt;
  return message("(latent_dim, rope_dim) is (", config.latent_dim, ", ", config.rope_dim,
                 "); it must be (512, 64), (256, 64), (256, 32) or (512, 0)");
}

std::size_t shared_bytes(const Config& config, int rows) {
  return decode_shared_bytes(config.latent_dim + config.rope_dim, rows);
}

WorkShape work_shape(const Config& config, const DeviceInfo& device, int rows) {
  constexpr std::size_t kReservedSharedBytes = 1024;  // CUDA's own, for each block.
  constexpr int kPieceCost = 2;
  const bool two_fit =
      rows == kFewestDecodeRows &&
      2 * shared_bytes(config, rows) + kReservedSharedBytes <= device.shared_bytes_per_block;
  return {
      .unit_rows = rows,
      .partitions = std::min((two_fit ? 2 : 1) * device.multiprocessors, WorkShape::kMaxPartitions),
      .key_quantum = kDecodeKeys,
      .piece_cost = kPieceCost};
}

template <int kRows>
class PortableDecode final : public DecodeKernel {
 public:
  static DecodeEntry entry(std::string_view name) {
    return {name,
            "portable",
            refusal,
            [](const Config& config, const DeviceInfo& device) {
              return DecodePlanner::scratch_bytes(config, work_shape(config, device, kRows));
            },
            [](const KernelContext& context) -> std::unique_ptr<DecodeKernel> {
              return std::make_unique<PortableDecode>(
                  context, work_shape(context.config, context.device, kRows));
            },
            [](const Config& config, const DeviceInfo& device) {
              return DecodePlanner::sparse_scratch_bytes(config, work_shape(config, device, kRows));
            }};
  }

  PortableDecode(const KernelContext& context, const WorkShape& work)
      : planner_(context, work),
        shape_{.blocks = static_cast<unsigned>(work.partitions),
               .threads = decode_threads(kRows),
               .shared_bytes = shared_bytes(context.config, kRows),
               .start_early = can_start_early(context.device)} {
    const Variant& variant = *find_variant(context.config);
    kernel_ = context.config.dtype == DType::bfloat16 ? variant.bfloat16 : variant.float16;
    // Both row counts launch the same function, which has one limit.
    load_kernel(kernel_, shared_bytes(context.config, kMostDecodeRows));
  }

  void plan(const Batch& batch, Stream stream) override { planner_.plan(batch, stream); }

  void decode(const Batch& batch, const DecodeArgs& args, Stream stream) override {
    run(planner_.params(batch, args), stream);
  }

  void sparse(const SparseArgs& args, Stream stream) override {
    run(planner_.plan_sparse(args, stream), stream);
  }

 private:
  void run(const DecodeParams& params, Stream stream) const {
    launch(kernel_, shape_, params, stream);
    planner_.finish(params, stream);
  }

  DecodePlanner planner_;
  LaunchShape shape_;
  Kernel kernel_;
};

}  // namespace
}  // namespace gpu::portable

std::vector<DecodeEntry> portable_decode_entries() {
  using gpu::portable::PortableDecode;
  return {PortableDecode<32>::entry("portable_decode_32"),
          PortableDecode<64>::entry("portable_decode_64")};
}

}  // namespace latentia::detail
