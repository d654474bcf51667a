#include <algorithm>

#include "backends/cuda/decode_planner.cuh"
#include "backends/hopper/decode/code.cuh"
#include "backends/hopper/decode/kernels.hpp"
#include "base/message.hpp"

namespace latentia::detail {
namespace hopper {
namespace {

constexpr int kMostBlockRows = 64;
constexpr int kMostSwappedRows = 32;  // Of a 16-bit cache; more would saturate shared memory.

int block_rows(int unit_rows) { return std::min(unit_rows, kMostBlockRows); }

KernelCode code_for(const Config& config, int rows) {
  if (config.cache_format != CacheFormat::native) return fp8_code(config, rows);
  return rows <= kMostSwappedRows ? swapped_code(config, rows) : wide_code(config);
}

WorkShape work_shape(const DeviceInfo& device, int rows) {
  const int gang_blocks = rows / block_rows(rows);
  const int partitions =
      std::clamp(device.multiprocessors / gang_blocks, 1, WorkShape::kMaxPartitions);
  const int piece_cost = rows < kMostBlockRows ? 1 : 2;
  return {rows, partitions, kTileKeys, piece_cost};
}

// What decode and sparse attention have in common: a kernel for `rows` rows, and its planner.
class Launcher {
 public:
  Launcher(const KernelContext& context, int rows)
      : shape_(work_shape(context.device, rows)),
        planner_(context, shape_),
        code_(code_for(context.config, block_rows(rows))),
        gang_blocks_(rows / block_rows(rows)) {
    load_kernel(code_.function, code_.shared_bytes);
  }

  [[nodiscard]] const DecodePlanner& planner() const { return planner_; }

  void attend(PagedDecodeParams params, Stream stream) const {
    params.gang_blocks = gang_blocks_;
    params.cluster_blocks = params.has_boxes && gang_blocks_ % 2 == 0 ? 2 : 1;
    launch(code_.function,
           {.blocks = dim3(gang_blocks_, shape_.partitions),
            .threads = code_.threads,
            .shared_bytes = code_.shared_bytes,
            .cluster_blocks = params.cluster_blocks,
            .start_early = true},
           params, stream);
    planner_.finish(params.decode, stream);
  }

 private:
  WorkShape shape_;
  DecodePlanner planner_;
  KernelCode code_;
  int gang_blocks_;
};

class HopperSparse final : public SparseKernel {
 public:
  static constexpr Operation kOperation = Operation::sparse;
  static constexpr FeatureSet kFeatures{Feature::batch_invariant};
  static constexpr auto scratch_bytes = DecodePlanner::sparse_scratch_bytes;

  HopperSparse(const KernelContext& context, int rows) : launcher_(context, rows) {}

  void sparse(const SparseArgs& args, Stream stream) override {
    launcher_.attend({.decode = launcher_.planner().plan_sparse(args, stream)}, stream);
  }

 private:
  Launcher launcher_;
};

class HopperDecode final : public DecodeKernel {
 public:
  static constexpr Operation kOperation = Operation::decode;
  static constexpr FeatureSet kFeatures{Feature::batch_invariant, Feature::tree_mask};
  static constexpr auto scratch_bytes = DecodePlanner::scratch_bytes;

  HopperDecode(const KernelContext& context, int rows) : launcher_(context, rows) {}

  void plan(const Batch& batch, Stream stream) override { launcher_.planner().plan(batch, stream); }

  void decode(const Batch& batch, const DecodeArgs& args, Stream stream) override {
    PagedDecodeParams params{.decode = launcher_.planner().params(batch, args)};
    params.has_dense_pages = args.cache.has_dense_pages();
    params.has_boxes = describe_boxes(args.cache, params.cache_map);
    params.has_only_boxes = params.has_boxes && args.cache.page_size % kGroupRows == 0;
    launcher_.attend(params, stream);
  }

 private:
  // False where no group of keys could be a box. It takes eight keys of a page, which are whole
  // panels of a 16-bit cache or one run of an FP8 cache's bytes.
  bool describe_boxes(const Cache& cache, CUtensorMap& map) const {
    if (cache.pages == 0 || cache.page_size < kGroupRows) return false;
    if (cache.layout.latent.is_e4m3()) return cache.has_dense_pages();
    const int row = cache.layout.tensor_width();
    if (row % kPanelColumns != 0) return false;
    // A missing rotary panel lies outside the tensor, and so reads as zeros.
    const int tile_panels = cache.layout.latent.values / kPanelColumns + 1;
    map = encoder_.encode(cache.data,
                          {{kPanelColumns, 1, kPanelColumns},
                           {cache.page_size, cache.token_bytes / kElementBytes, kGroupRows},
                           {row / kPanelColumns, kPanelColumns, tile_panels},
                           {cache.pages, cache.page_bytes / kElementBytes, 1}});
    return true;
  }

  Launcher launcher_;
  TensorMapEncoder encoder_;
};

Refusal limits(int rows, const Config& config, const DeviceInfo& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU (compute capability 9.0)";
  if (config.dtype == DType::float32) return "dtype is float32; it takes bfloat16 or float16";
  if (config.latent_dim != 256 && config.latent_dim != 512) {
    return message("latent_dim is ", config.latent_dim, "; it takes 256 or 512");
  }
  if (config.rope_dim > kPanelColumns || config.rope_dim % 8 != 0) {
    return message("rope_dim is ", config.rope_dim, "; it takes multiples of 8 from 0 to 64");
  }
  if (config.cache_format != CacheFormat::native) {
    if (config.latent_dim == 512 && config.rope_dim == 64) return std::nullopt;
    return message("(latent_dim, rope_dim) is (", config.latent_dim, ", ", config.rope_dim,
                   "); with an FP8 cache it takes (512, 64)");
  }
  if (config.batch_invariant && rows <= kMostSwappedRows) {
    return "batch_invariant is set, and on a 16-bit cache it rounds unlike the larger tiles";
  }
  return std::nullopt;
}

template <class Implementation>
KernelEntry entry(std::string_view name, int rows) {
  return {.traits = {.name = name,
                     .backend = "hopper",
                     .operation = Implementation::kOperation,
                     .formats = {CacheFormat::native, CacheFormat::fp8, CacheFormat::fp8_block},
                     .features = Implementation::kFeatures,
                     .tile_rows = rows},
          .limits = std::bind_front(limits, rows),
          .scratch_bytes =
              [rows](const Config& config, const DeviceInfo& device) {
                return Implementation::scratch_bytes(config, work_shape(device, rows));
              },
          .create =
              [rows](const KernelContext& context) {
                return std::make_unique<Implementation>(context, rows);
              }};
}

}  // namespace
}  // namespace hopper

std::vector<KernelEntry> hopper_decode_entries() {
  constexpr std::pair<std::string_view, int> kTiles[] = {
      {"hopper_decode_16", 16},   {"hopper_decode_32", 32},   {"hopper_decode_64", 64},
      {"hopper_decode_128", 128}, {"hopper_decode_192", 192}, {"hopper_decode_256", 256}};
  std::vector<KernelEntry> entries;
  for (const auto& [name, rows] : kTiles) {
    entries.push_back(hopper::entry<hopper::HopperDecode>(name, rows));
    entries.push_back(hopper::entry<hopper::HopperSparse>(name, rows));
  }
  return entries;
}

}  // namespace latentia::detail
