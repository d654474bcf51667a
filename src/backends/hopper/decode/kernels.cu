#include <algorithm>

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

class HopperDecode final : public DecodeKernel {
 public:
  HopperDecode(const KernelContext& context, int rows)
      : config_(context.config),
        shape_(work_shape(context.device, rows)),
        planner_(context, shape_),
        code_(code_for(config_, block_rows(rows))),
        gang_blocks_(rows / block_rows(rows)) {
    load_kernel(code_.function, code_.shared_bytes);
  }

  void plan(const Batch& batch, Stream stream) override { planner_.plan(batch, stream); }

  void decode(const Batch& batch, const DecodeArgs& args, Stream stream) override {
    PagedDecodeParams params{.decode = planner_.params(batch, args)};
    params.has_dense_pages = args.cache.strides[1] == args.cache.shape[2];
    params.has_boxes = describe_boxes(args.cache, params.has_dense_pages, params.cache_map);
    params.has_only_boxes = params.has_boxes && config_.page_size % kGroupRows == 0;
    attend(params, stream);
  }

  void sparse(const SparseArgs& args, Stream stream) override {
    PagedDecodeParams params{.decode = planner_.plan_sparse(args, stream)};
    attend(params, stream);
  }

 private:
  void attend(PagedDecodeParams& params, Stream stream) const {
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

  // False where no group of keys could be a box. It takes eight keys of a page, which are whole
  // panels of a 16-bit cache or one run of an FP8 cache's bytes.
  bool describe_boxes(const TensorView& cache, bool has_dense_pages, CUtensorMap& map) const {
    const std::int64_t pages = cache.shape[0];
    const std::int64_t page_size = cache.shape[1];
    const std::int64_t row = cache.shape[2];
    if (pages == 0 || page_size < kGroupRows) return false;
    if (config_.cache_format != CacheFormat::native) return has_dense_pages;
    if (row % kPanelColumns != 0) return false;
    // A missing rotary panel lies outside the tensor, and so reads as zeros.
    const int tile_panels = config_.latent_dim / kPanelColumns + 1;
    map = encoder_.encode(cache.data, {{kPanelColumns, 1, kPanelColumns},
                                       {page_size, cache.strides[1], kGroupRows},
                                       {row / kPanelColumns, kPanelColumns, tile_panels},
                                       {pages, cache.strides[0], 1}});
    return true;
  }

  Config config_;
  WorkShape shape_;
  DecodePlanner planner_;
  KernelCode code_;
  int gang_blocks_;
  TensorMapEncoder encoder_;
};

template <int kRows>
std::optional<std::string> refusal(const Config& config, const DeviceInfo& device) {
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
  if (config.batch_invariant && kRows <= kMostSwappedRows) {
    return "batch_invariant is set, and on a 16-bit cache it rounds unlike the larger tiles";
  }
  return std::nullopt;
}

template <int kRows>
DecodeEntry entry(std::string_view name) {
  return {.name = name,
          .backend = "hopper",
          .refusal = refusal<kRows>,
          .scratch_bytes =
              [](const Config& config, const DeviceInfo& device) {
                return DecodePlanner::scratch_bytes(config, work_shape(device, kRows));
              },
          .create = [](const KernelContext& context) -> std::unique_ptr<DecodeKernel> {
            return std::make_unique<HopperDecode>(context, kRows);
          },
          .sparse_scratch_bytes =
              [](const Config& config, const DeviceInfo& device) {
                return DecodePlanner::sparse_scratch_bytes(config, work_shape(device, kRows));
              }};
}

}  // namespace
}  // namespace hopper

std::vector<DecodeEntry> hopper_decode_entries() {
  using hopper::entry;
  return {entry<16>("hopper_decode_16"),   entry<32>("hopper_decode_32"),
          entry<64>("hopper_decode_64"),   entry<128>("hopper_decode_128"),
          entry<192>("hopper_decode_192"), entry<256>("hopper_decode_256")};
}

}  // namespace latentia::detail
