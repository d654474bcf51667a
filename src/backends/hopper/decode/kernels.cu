// The host's side of Hopper's decode.
#include <optional>

#include "backends/cuda/decode_planner.cuh"
#include "backends/cuda/plan/scratch.hpp"
#include "backends/hopper/decode/kernels.hpp"
#include "backends/hopper/decode/stacking.cuh"

namespace latentia::detail {
namespace hopper {
namespace {

// A gang is limited by its products, which stacking would not lessen.
bool stacks_rows(int rows) { return gang_blocks(rows) == 1; }

WorkShape decode_shape(const DeviceInfo& device, int rows) {
  WorkShape shape = work_shape(device, rows);
  if (stacks_rows(rows)) shape.stacked_rows = kMostBlockRows;
  return shape;
}

class HopperDecode final : public DecodeKernel {
 public:
  static std::size_t scratch_bytes(const Config& config, const DeviceInfo& device, int rows) {
    return DecodePlanner::scratch_bytes(config, decode_shape(device, rows));
  }

  HopperDecode(const KernelContext& context, int rows)
      : planner_(context, decode_shape(context.device, rows)),
        kernel_(code_for<PagedDecodeParams>(context.config, rows),
                decode_shape(context.device, rows)),
        gang_blocks_(gang_blocks(rows)),
        rounds_products_(rounds_products(context.config, rows)) {
    const WorkShape shape = decode_shape(context.device, rows);
    if (can_stack(context.config, shape)) stacking_.emplace(context, shape);
  }

  void plan(const Batch& batch, Stream stream) override {
    planner_.plan(batch, stream);
    if (may_stack(batch)) stacking_->plan(batch, stream);
  }

  void decode(const Batch& batch, const DecodeArgs& args, Stream stream) override {
    ParamsWith<PagedWork> planned = planner_.params(batch, args);
    PagedDecodeParams params{.decode = planned.decode, .work = planned.work};
    params.has_dense_pages = args.cache.has_dense_pages();
    params.has_boxes = describe_boxes(args.cache, params.cache_map);
    params.has_only_boxes = params.has_boxes && args.cache.page_size % kGroupRows == 0;
    params.gang_blocks = gang_blocks_;
    params.cluster_blocks = params.has_boxes && gang_blocks_ % 2 == 0 ? 2 : 1;
    kernel_.run(params, stream);
    if (may_stack(batch)) {
      stacking_->attend(params, stream);
      planned.work.optional_signature = PlanHeader::kStacked;
    }
    planner_.finish(planned, stream);
  }

 private:
  bool may_stack(const Batch& batch) const { return batch.shared_prefixes && stacking_; }

  // False where no group of keys could be a box. It takes eight keys of a page, which are whole
  // panels, or one run of bytes for the kernels that widen an FP8 cache.
  bool describe_boxes(const Cache& cache, CUtensorMap& map) const {
    if (cache.pages == 0 || cache.page_size < kGroupRows) return false;
    const bool is_e4m3 = cache.layout.latent.is_e4m3();
    if (is_e4m3 && !(rounds_products_ && cache.has_dense_pages())) return cache.has_dense_pages();
    const int row = cache.layout.tensor_width();
    if (row % kPanelColumns != 0) return false;
    // A missing rotary panel lies outside the tensor, and so reads as zeros.
    const int tile_panels = cache.layout.latent.values / kPanelColumns + 1;
    const int width = is_e4m3 ? kPanelColumns / kElementBytes : kPanelColumns;  // In 16 bits.
    map = encoder_.encode(cache.data,
                          {{width, 1, width},
                           {cache.page_size, cache.token_bytes / kElementBytes, kGroupRows},
                           {row / kPanelColumns, width, tile_panels},
                           {cache.pages, cache.page_bytes / kElementBytes, 1}},
                          is_e4m3 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
    return true;
  }

  DecodePlanner planner_;
  TileKernel<PagedDecodeParams> kernel_;
  std::optional<Stacking> stacking_;
  int gang_blocks_;
  bool rounds_products_;
  TensorMapEncoder encoder_;
};

}  // namespace
}  // namespace hopper

std::vector<KernelEntry> hopper_decode_entries() {
  std::vector<KernelEntry> entries = hopper::tile_entries<hopper::HopperDecode>(
      {.operation = Operation::decode,
       .formats = {CacheFormat::native, CacheFormat::fp8, CacheFormat::fp8_block},
       .features = {Feature::batch_invariant, Feature::tree_mask, Feature::empty_lse}});
  for (KernelEntry& entry : entries) {
    if (hopper::stacks_rows(entry.traits.tile_rows))
      entry.traits.features.insert(Feature::shared_prefixes);
    if (entry.traits.tile_rows >= hopper::kMostBlockRows)
      entry.traits.features.insert(Feature::fp8_products);
  }
  return entries;
}

}  // namespace latentia::detail
