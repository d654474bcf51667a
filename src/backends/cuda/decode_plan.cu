#include <algorithm>
#include <bit>
#include <climits>
#include <string>

#include "backends/cuda/decode_plan.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/plan_kernel.cuh"
#include "backends/cuda/split_merge.cuh"

namespace latentia::detail::gpu {
namespace {

__global__ void __launch_bounds__(BlockPlanner::kThreads)
    plan_pieces(const __grid_constant__ PlanParams params) {
  __shared__ BlockPlanner::Shared shared;
  BlockPlanner(params, shared).run();
}

// Capacities, and offsets into the scratch. The header is at 0 for every shape.
struct Layout {
  std::int64_t token_budget, unit_capacity, split_capacity;
  std::size_t first_pieces, pieces, split_pieces, requests, units, partial_lse, partial_out;
  std::size_t bytes = 0;

  Layout(const Config& config, const WorkShape& shape) {
    const bool forced = config.force_splits != 0;
    // Twice over, so that one wild entry of q_indptr does not crowd out the later requests.
    token_budget = std::int64_t{config.max_tokens} * (forced ? 1 : 2);
    const std::int64_t rows = token_budget * config.heads;
    unit_capacity = rows / shape.unit_rows + config.max_batch;
    const std::int64_t piece_capacity =
        forced ? unit_capacity * config.force_splits : unit_capacity + shape.partitions;
    // A partition shares at most its first and its last unit with others.
    split_capacity = forced ? piece_capacity : 2 * shape.partitions;
    const std::int64_t partial_rows =
        forced ? rows * (config.force_splits > 1 ? config.force_splits : 0)
               : std::min(split_capacity * shape.unit_rows, rows * shape.partitions);
    if (std::max({rows, piece_capacity, partial_rows}) > INT_MAX / 2) {
      throw Error("max_tokens=" + std::to_string(config.max_tokens) +
                  " with heads=" + std::to_string(config.heads) + " and force_splits=" +
                  std::to_string(config.force_splits) + " needs more than 2^30 rows of scratch");
    }
    take(sizeof(PlanHeader));
    first_pieces = take(shape.partitions * sizeof(Piece));
    split_pieces = take(split_capacity * sizeof(Piece));
    pieces = take(piece_capacity * sizeof(Piece));
    requests = take(config.max_batch * sizeof(RequestRecord));
    units = take(unit_capacity * sizeof(UnitRecord));
    partial_lse = take(partial_rows * sizeof(float));
    partial_out = take(partial_rows * config.latent_dim * DecodeParams::kElementBytes);
  }

  std::size_t take(std::size_t size) {
    constexpr std::size_t kAlignment = 256;
    const std::size_t offset = bytes;
    bytes += ceil_div(size, kAlignment) * kAlignment;
    return offset;
  }
};

template <class Value>
Value* at(const KernelContext& context, std::size_t offset) {
  return reinterpret_cast<Value*>(context.scratch + offset);
}

PlanView plan_view(const KernelContext& context, const WorkShape& shape, const Layout& layout) {
  return {at<PlanHeader>(context, 0), at<Piece>(context, layout.first_pieces),
          at<Piece>(context, layout.pieces), at<Piece>(context, layout.split_pieces),
          shape.signature()};
}

RowTensor row_tensor(const TensorView& view) {
  const std::int64_t bytes = element_bytes(view.dtype);
  return {static_cast<std::byte*>(view.data), view.strides[0] * bytes, view.strides[1] * bytes};
}

auto merge_kernel(DType dtype) {
  return dtype == DType::bfloat16 ? merge_splits<__nv_bfloat16> : merge_splits<__half>;
}

bool can_start_early(const DeviceInfo& device) { return device.compute_capability >= 90; }

}  // namespace

std::size_t DecodePlanner::scratch_bytes(const Config& config, const WorkShape& shape) {
  return Layout(config, shape).bytes;
}

DecodePlanner::DecodePlanner(const KernelContext& context, const WorkShape& shape)
    : context_(context), shape_(shape) {
  load_kernel(plan_pieces);
  load_kernel(merge_kernel(context.config.dtype));
}

void DecodePlanner::plan(const Batch& batch, Stream stream) const {
  const Config& config = context_.config;
  const Layout layout(config, shape_);
  const std::int64_t max_keys =
      std::min<std::int64_t>(batch.block_table.shape[1] * config.page_size, config.max_context);
  // Huge limits get a coarser quantum, so that the kernel can add costs in 32 bits.
  const std::int64_t most_cost =
      layout.unit_capacity * (max_keys + shape_.piece_cost * shape_.key_quantum);
  int quantum_shift = std::countr_zero(static_cast<unsigned>(shape_.key_quantum));
  while (most_cost >> quantum_shift > INT_MAX / 4) ++quantum_shift;
  const PlanParams params{.plan = plan_view(context_, shape_, layout),
                          .requests = at<RequestRecord>(context_, layout.requests),
                          .units = at<UnitRecord>(context_, layout.units),
                          .fault = context_.fault,
                          .q_indptr = static_cast<const std::int32_t*>(batch.q_indptr.data),
                          .kv_lens = static_cast<const std::int32_t*>(batch.kv_lens.data),
                          .block_table = static_cast<const std::int32_t*>(batch.block_table.data),
                          .table_stride = batch.block_table.strides[0],
                          .heads = Divisor(config.heads),
                          .unit_rows = Divisor(shape_.unit_rows),
                          .partitions = Divisor(shape_.partitions),
                          .quantum_shift = quantum_shift,
                          .piece_cost = shape_.piece_cost * shape_.key_quantum >> quantum_shift,
                          .batch = static_cast<int>(batch.kv_lens.shape[0]),
                          .max_tokens = config.max_tokens,
                          .token_budget = static_cast<int>(layout.token_budget),
                          .max_keys = static_cast<int>(max_keys),
                          .force_splits = config.force_splits,
                          .causal = batch.causal};
  launch(plan_pieces,
         {.blocks = 1,
          .threads = BlockPlanner::kThreads,
          .start_early = can_start_early(context_.device)},
         params, stream);
}

DecodeParams DecodePlanner::params(const DecodeArgs& args) const {
  const Config& config = context_.config;
  const Layout layout(config, shape_);
  return {.plan = plan_view(context_, shape_, layout),
          .q_latent = row_tensor(args.q_latent),
          .q_rope = row_tensor(args.q_rope),
          .out = row_tensor(args.out),
          .lse = row_tensor(args.lse),
          .cache = static_cast<const std::byte*>(args.cache.data),
          .page_bytes = args.cache.strides[0] * DecodeParams::kElementBytes,
          .key_bytes = args.cache.strides[1] * DecodeParams::kElementBytes,
          .partial_out = at<std::byte>(context_, layout.partial_out),
          .partial_lse = at<float>(context_, layout.partial_lse),
          .fault = context_.fault,
          .heads = Divisor(config.heads),
          .page_size = Divisor(config.page_size),
          .pages = static_cast<int>(std::min<std::int64_t>(args.cache.shape[0], INT_MAX)),
          .tokens = static_cast<int>(args.q_latent.shape[0]),
          .latent_dim = config.latent_dim,
          .rope_dim = config.rope_dim,
          .scale_log2 = static_cast<float>(config.softmax_scale * kLog2OfE)};
}

void DecodePlanner::finish(const DecodeParams& params, Stream stream) const {
  const int slabs = ceil_div(shape_.unit_rows, kMergeSlabRows);
  const int resident_blocks = kMergeBlocksPerMultiprocessor * context_.device.multiprocessors;
  const std::int64_t pieces = std::min<std::int64_t>(Layout(context_.config, shape_).split_capacity,
                                                     ceil_div(resident_blocks, slabs));
  launch(merge_kernel(context_.config.dtype),
         {.blocks = dim3(pieces, slabs),
          .threads = kMergeThreads,
          .start_early = can_start_early(context_.device)},
         params, stream);
}

}  // namespace latentia::detail::gpu
