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

constexpr int kExchangeBytes = sizeof(TeamExchange<kDecodeKeys>);
constexpr int kStaticSharedBytes = 256;     // An upper bound.
constexpr int kReservedSharedBytes = 1024;  // CUDA's own, for each block.

struct Functions {
  Function bfloat16, float16;
};

struct Variant {
  int latent, rope;
  int stage_bytes;
  int fp8_bytes;  // For all that the loader holds of an FP8 cache.
  Functions native, fp8;
};

template <int kLatent, int kRope, bool kIsFp8>
constexpr Functions kFunctions{decode_kernel<__nv_bfloat16, kLatent, kRope, kIsFp8>,
                               decode_kernel<__half, kLatent, kRope, kIsFp8>};

template <int kLatent, int kRope>
constexpr Variant variant() {
  using Stages = KeyStages<kLatent, kRope>;
  constexpr int kStageBytes = Stages::KeyTile::kBytes;
  constexpr int kLeastBytes = sizeof(Lookups) + kFewestStages * kStageBytes;
  static_assert(sizeof(Stages) <= kLeastBytes);
  static_assert(kLeastBytes + kMostTeams * kExchangeBytes + kStaticSharedBytes <=
                kSharedBytesLimit);
  return {kLatent,
          kRope,
          kStageBytes,
          sizeof(Stages),
          kFunctions<kLatent, kRope, false>,
          kFunctions<kLatent, kRope, true>};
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

// How units of some number of rows are fitted into a device's shared memory.
struct Layout {
  DecodeSchedule schedule;
  int blocks_per_multiprocessor;

  Layout(const Config& config, const DeviceInfo& device, int rows) {
    const Variant& variant = *find_variant(config);
    const bool is_native = config.cache_format == CacheFormat::native;
    const int teams = std::min(rows, kBlockRows) / kTeamRows;
    const auto key_bytes = [&](int stages) {
      return is_native ? int{sizeof(Lookups)} + stages * variant.stage_bytes : variant.fp8_bytes;
    };
    const auto fits = [&](int blocks, int stages) {
      const std::size_t bytes =
          key_bytes(stages) + teams * kExchangeBytes + kStaticSharedBytes + kReservedSharedBytes;
      return blocks * bytes <= device.shared_bytes_per_block + kReservedSharedBytes;
    };
    // A multiprocessor's registers hold two teams.
    blocks_per_multiprocessor = teams == 1 && fits(2, kFewestStages) ? 2 : 1;
    int stages = kFewestStages;
    while (is_native && stages < kMostStages && fits(blocks_per_multiprocessor, stages + 1)) {
      ++stages;
    }
    const bool is_staggered = teams == kMostTeams && stages > kFewestStages;
    schedule = {.teams = teams,
                .stages = stages,
                .key_bytes = key_bytes(stages),
                .is_staggered = is_staggered,
                .first_loading_team = is_staggered && stages < kMostStages ? 1 : 0};
  }

  [[nodiscard]] std::size_t shared_bytes() const {
    return schedule.key_bytes + schedule.teams * kExchangeBytes;
  }
};

int gang_blocks(int rows) { return ceil_div(rows, kBlockRows); }

WorkShape work_shape(const Config& config, const DeviceInfo& device, int rows) {
  constexpr int kPieceCost = 4;
  const Layout layout(config, device, rows);
  const int blocks = layout.blocks_per_multiprocessor * device.multiprocessors;
  return {.unit_rows = rows,
          .partitions = std::clamp(blocks / gang_blocks(rows), 1, WorkShape::kMaxPartitions),
          .key_quantum = kDecodeKeys,
          .piece_cost = kPieceCost};
}

class Launcher {
 public:
  Launcher(const KernelContext& context, const WorkShape& work) {
    const Layout layout(context.config, context.device, work.unit_rows);
    schedule_ = layout.schedule;
    shape_ = {.blocks = dim3(gang_blocks(work.unit_rows), work.partitions),
              .threads = static_cast<unsigned>(schedule_.teams * kTeamThreads),
              .shared_bytes = layout.shared_bytes(),
              .start_early = can_start_early(context.device)};
    const Variant& variant = *find_variant(context.config);
    const Functions& functions =
        context.config.cache_format == CacheFormat::native ? variant.native : variant.fp8;
    kernel_ = context.config.dtype == DType::bfloat16 ? functions.bfloat16 : functions.float16;
    // Every layout launches the same function, which has one limit.
    load_kernel(kernel_, context.device.shared_bytes_per_block - kStaticSharedBytes);
  }

  void run(PortableDecodeParams params, Stream stream) const {
    params.schedule = schedule_;
    launch(kernel_, shape_, params, stream);
  }

 private:
  DecodeSchedule schedule_;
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
          entry<PortableDecode>("portable_decode_128", 128),
          entry<PortableDecode>("portable_decode_192", 192),
          entry<PortableSparse>("portable_decode_32", 32),
          entry<PortableSparse>("portable_decode_64", 64)};
}

}  // namespace latentia::detail
