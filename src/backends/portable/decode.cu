// The host's side of portable decode: which sizes exist, and how work is shared out.
#include <algorithm>
#include <array>

#include "backends/cuda/decode_planner.cuh"
#include "backends/cuda/ptx/launch.cuh"
#include "backends/portable/decode_kernel.cuh"
#include "backends/portable/kernels.hpp"
#include "backends/portable/support.hpp"

namespace latentia::detail {
namespace gpu::portable {
namespace {

using Function = void (*)(DecodeParams);

struct Variant {
  int latent, rope;
  Function bfloat16, float16;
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

Refusal limits(const Config& config, const DeviceInfo& device) {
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

// What decode and sparse attention have in common: a kernel for `rows` rows, and its planner.
class Launcher {
 public:
  Launcher(const KernelContext& context, const WorkShape& work)
      : planner_(context, work),
        shape_{.blocks = static_cast<unsigned>(work.partitions),
               .threads = decode_threads(work.unit_rows),
               .shared_bytes = shared_bytes(context.config, work.unit_rows),
               .start_early = can_start_early(context.device)} {
    const Variant& variant = *find_variant(context.config);
    kernel_ = context.config.dtype == DType::bfloat16 ? variant.bfloat16 : variant.float16;
    // Both row counts launch the same function, which has one limit.
    load_kernel(kernel_, shared_bytes(context.config, kMostDecodeRows));
  }

  [[nodiscard]] const DecodePlanner& planner() const { return planner_; }

  void attend(const DecodeParams& params, Stream stream) const {
    launch(kernel_, shape_, params, stream);
    planner_.finish(params, stream);
  }

 private:
  DecodePlanner planner_;
  LaunchShape shape_;
  Function kernel_;
};

class PortableDecode final : public DecodeKernel {
 public:
  static constexpr Operation kOperation = Operation::decode;
  static constexpr FeatureSet kFeatures{Feature::batch_invariant, Feature::tree_mask};
  static constexpr auto scratch_bytes = DecodePlanner::scratch_bytes;

  PortableDecode(const KernelContext& context, const WorkShape& work) : launcher_(context, work) {}

  void plan(const Batch& batch, Stream stream) override { launcher_.planner().plan(batch, stream); }

  void decode(const Batch& batch, const DecodeArgs& args, Stream stream) override {
    launcher_.attend(launcher_.planner().params(batch, args), stream);
  }

 private:
  Launcher launcher_;
};

class PortableSparse final : public SparseKernel {
 public:
  static constexpr Operation kOperation = Operation::sparse;
  static constexpr FeatureSet kFeatures{Feature::batch_invariant};
  static constexpr auto scratch_bytes = DecodePlanner::sparse_scratch_bytes;

  PortableSparse(const KernelContext& context, const WorkShape& work) : launcher_(context, work) {}

  void sparse(const SparseArgs& args, Stream stream) override {
    launcher_.attend(launcher_.planner().plan_sparse(args, stream), stream);
  }

 private:
  Launcher launcher_;
};

template <class Implementation>
KernelEntry entry(std::string_view name, int rows) {
  return {.traits = {.name = name,
                     .backend = "portable",
                     .operation = Implementation::kOperation,
                     .formats = {CacheFormat::native, CacheFormat::fp8, CacheFormat::fp8_block},
                     .features = Implementation::kFeatures,
                     .tile_rows = rows},
          .limits = limits,
          .scratch_bytes =
              [rows](const Config& config, const DeviceInfo& device) {
                return Implementation::scratch_bytes(config, work_shape(config, device, rows));
              },
          .create =
              [rows](const KernelContext& context) {
                return std::make_unique<Implementation>(
                    context, work_shape(context.config, context.device, rows));
              }};
}

}  // namespace
}  // namespace gpu::portable

std::vector<KernelEntry> portable_decode_entries() {
  using namespace gpu::portable;
  return {entry<PortableDecode>("portable_decode_32", 32),
          entry<PortableDecode>("portable_decode_64", 64),
          entry<PortableSparse>("portable_decode_32", 32),
          entry<PortableSparse>("portable_decode_64", 64)};
}

}  // namespace latentia::detail
