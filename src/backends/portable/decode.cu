// The host's side of portable decode: which sizes exist, and how work is shared out.
#include <algorithm>
#include <array>

#include "backends/cuda/decode_planner.cuh"
#include "backends/cuda/ptx/launch.cuh"
#include "backends/cuda/sparse_planner.cuh"
#include "backends/portable/decode_kernel.cuh"
#include "backends/portable/kernels.hpp"
#include "backends/portable/support.hpp"

namespace latentia::detail {
namespace gpu::portable {
namespace {

using Function = void (*)(PortableDecodeParams);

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
    if (variant.latent == absorbed_value_dim(config) &&
        variant.latent + variant.rope == config.latent_dim + config.rope_dim)
      return &variant;
  }
  return nullptr;
}

Refusal limits(const Config& config, const DeviceInfo& device) {
  if (auto reason = common_refusal(config, device)) return reason;
  if (config.rope_in_value) {
    if (config.latent_dim != kV4Layout.latent.values || config.rope_dim != kV4Layout.rope.values) {
      return message("(latent_dim, rope_dim) is (", config.latent_dim, ", ", config.rope_dim,
                     "); with rope_in_value it must be (448, 64)");
    }
    if (config.cache_format == CacheFormat::fp8_block) {
      return "cache_format is 'fp8_block'; with rope_in_value it must be 'native', 'fp8' or "
             "'fp8_v4'";
    }
  } else if (config.cache_format == CacheFormat::fp8_v4) {
    return "with 'fp8_v4' it needs rope_in_value";
  }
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

class Launcher {
 public:
  Launcher(const KernelContext& context, const WorkShape& work)
      : shape_{.blocks = static_cast<unsigned>(work.partitions),
               .threads = decode_threads(work.unit_rows),
               .shared_bytes = shared_bytes(context.config, work.unit_rows),
               .start_early = can_start_early(context.device)} {
    const Variant& variant = *find_variant(context.config);
    kernel_ = context.config.dtype == DType::bfloat16 ? variant.bfloat16 : variant.float16;
    // Both row counts launch the same function, which has one limit.
    load_kernel(kernel_, shared_bytes(context.config, kMostDecodeRows));
  }

  void run(const PortableDecodeParams& params, Stream stream) const {
    launch(kernel_, shape_, params, stream);
  }

 private:
  LaunchShape shape_;
  Function kernel_;
};

class PortableDecode final : public DecodeKernel {
 public:
  static constexpr KernelTraits kTraits{
      .operation = Operation::decode,
      .formats = {CacheFormat::native, CacheFormat::fp8, CacheFormat::fp8_block},
      .features = {Feature::batch_invariant, Feature::tree_mask, Feature::empty_lse}};
  static constexpr auto scratch_bytes = DecodePlanner::scratch_bytes;

  PortableDecode(const KernelContext& context, const WorkShape& work)
      : planner_(context, work), launcher_(context, work) {}

  void plan(const Batch& batch, Stream stream) override { planner_.plan(batch, stream); }

  void decode(const Batch& batch, const DecodeArgs& args, Stream stream) override {
    const ParamsWith<PagedWork> params = planner_.params(batch, args);
    launcher_.run({.decode = params.decode, .paged = params.work}, stream);
    planner_.finish(params, stream);
  }

 private:
  DecodePlanner planner_;
  Launcher launcher_;
};

class PortableSparse final : public SparseKernel {
 public:
  static constexpr KernelTraits kTraits{
      .operation = Operation::sparse,
      .formats = {CacheFormat::native, CacheFormat::fp8, CacheFormat::fp8_block,
                  CacheFormat::fp8_v4},
      .features = kSparseFeatures | FeatureSet{Feature::batch_invariant}};

  static std::size_t scratch_bytes(const Config& config, const WorkShape& work) {
    return SparsePlanner::scratch_bytes(config, work, config.heads);
  }

  PortableSparse(const KernelContext& context, const WorkShape& work)
      : planner_(context, work, context.config.heads), launcher_(context, work) {}

  void sparse(const SparseArgs& args, Stream stream) override {
    const auto [decode, work] = planner_.params(args);
    launcher_.run({.decode = decode, .listed = work, .is_sparse = true}, stream);
    planner_.finish(decode, work.plan, stream);
  }

 private:
  SparsePlanner planner_;
  Launcher launcher_;
};

template <class Implementation>
KernelEntry entry(std::string_view name, int rows) {
  KernelTraits traits = Implementation::kTraits;
  traits.name = name;
  traits.backend = "portable";
  traits.tile_rows = rows;
  return {.traits = traits,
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
