#include <algorithm>

#include "backends/cuda/decode_planner.cuh"
#include "backends/cuda/plan/plan_kernel.cuh"
#include "backends/cuda/plan/scratch.hpp"
#include "backends/cuda/plan/sparse_plan_kernel.cuh"
#include "backends/cuda/ptx/launch.cuh"
#include "backends/cuda/split_merge.cuh"

namespace latentia::detail::gpu {
namespace {

__global__ void __launch_bounds__(BlockPlanner::kThreads)
    plan_pieces(const __grid_constant__ PlanParams params) {
  __shared__ BlockPlanner::Shared shared;
  BlockPlanner(params, shared).run();
}

__global__ void __launch_bounds__(SparsePlan::kThreads)
    plan_sparse_pieces(const __grid_constant__ SparsePlan plan) {
  fetch_parameters(plan);
  wait_for_previous_kernel();
  let_next_kernel_start();
  write_sparse_piece(plan, static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x));
}

template <class Value>
Value* at(std::byte* scratch, std::size_t offset) {
  return reinterpret_cast<Value*>(scratch + offset);
}

PlanView plan_view(std::byte* scratch, const WorkShape& shape, const PlanScratch& layout) {
  return {at<PlanHeader>(scratch, 0),
          at<Piece>(scratch, layout.first_pieces),
          at<Piece>(scratch, layout.pieces),
          at<SplitPiece>(scratch, layout.split_pieces),
          static_cast<int>(layout.split_capacity),
          shape.signature()};
}

RowTensor row_tensor(const TensorView& view) {
  const std::int64_t bytes = element_bytes(view.dtype);
  return {static_cast<std::byte*>(view.data), view.strides[0] * bytes, view.strides[1] * bytes};
}

DecodeParams decode_params(const KernelContext& context, const WorkShape& shape,
                           const PlanScratch& layout, const DecodeArgs& args) {
  const Config& config = context.config;
  const Divisor heads(config.heads);
  const Divisor page_size(args.cache.page_size);
  return {.plan = plan_view(context.scratch, shape, layout),
          .fault = context.fault,
          .keys = {.cache = args.cache.data,
                   .page_bytes = args.cache.page_bytes,
                   .key_bytes = args.cache.token_bytes,
                   .fault = context.fault,
                   .page_size = page_size,
                   .entry_keys = page_size,
                   .pages = args.cache.pages},
          .mask = {.heads = heads},
          .products = {.q_latent = row_tensor(args.q_latent),
                       .q_rope = row_tensor(args.q_rope),
                       .cache_scale = args.cache.scale,
                       .heads = heads,
                       .format = config.cache_format,
                       .rope_dim = config.rope_dim,
                       .scale_log2 = static_cast<float>(config.softmax_scale * kLog2OfE)},
          .output = {.out = row_tensor(args.out),
                     .lse = row_tensor(args.lse),
                     .partial_out = at<std::byte>(context.scratch, layout.partial_out),
                     .partial_lse = at<float>(context.scratch, layout.partial_lse),
                     .heads = heads,
                     .tokens = static_cast<int>(args.q_latent.shape[0]),
                     .columns = config.latent_dim}};
}

auto merge_kernel(DType dtype) {
  return dtype == DType::bfloat16 ? merge_splits<__nv_bfloat16> : merge_splits<__half>;
}

}  // namespace

std::size_t DecodePlanner::scratch_bytes(const Config& config, const WorkShape& shape) {
  return PlanScratch(config, shape).bytes;
}

std::size_t DecodePlanner::sparse_scratch_bytes(const Config& config, const WorkShape& shape) {
  return PlanScratch(sparse_limits(config, shape), shape).bytes;
}

DecodePlanner::DecodePlanner(const KernelContext& context, const WorkShape& shape)
    : context_(context), shape_(shape) {
  load_kernel(plan_pieces);
  load_kernel(plan_sparse_pieces);
  load_kernel(merge_kernel(context.config.dtype));
}

void DecodePlanner::plan(const Batch& batch, Stream stream) const {
  const Config& config = context_.config;
  const PlanScratch layout(config, shape_);
  const std::int64_t max_keys =
      std::min<std::int64_t>(batch.block_table.shape[1] * config.page_size, config.max_context);
  const int quantum_shift = layout.quantum_shift(shape_, max_keys);
  const PlanParams params{.plan = plan_view(context_.scratch, shape_, layout),
                          .requests = at<RequestRecord>(context_.scratch, layout.requests),
                          .units = at<UnitRecord>(context_.scratch, layout.units),
                          .fault = context_.fault,
                          .q_indptr = static_cast<const std::int32_t*>(batch.q_indptr.data),
                          .kv_lens = static_cast<const std::int32_t*>(batch.kv_lens.data),
                          .block_table = static_cast<const std::int32_t*>(batch.block_table.data),
                          .table_stride = batch.block_table.strides[0],
                          .heads = Divisor(config.heads),
                          .page_size = Divisor(config.page_size),
                          .unit_rows = Divisor(shape_.unit_rows),
                          .partitions = Divisor(shape_.partitions),
                          .quantum_shift = quantum_shift,
                          .piece_cost = shape_.piece_cost * shape_.key_quantum >> quantum_shift,
                          .batch = static_cast<int>(batch.kv_lens.shape[0]),
                          .max_tokens = config.max_tokens,
                          .max_keys = static_cast<int>(max_keys),
                          .force_splits = config.force_splits,
                          .causal = batch.causal,
                          .invariant = config.batch_invariant};
  launch(plan_pieces,
         {.blocks = 1,
          .threads = BlockPlanner::kThreads,
          .start_early = can_start_early(context_.device)},
         params, stream);
}

DecodeParams DecodePlanner::params(const Batch& batch, const DecodeArgs& args) const {
  DecodeParams params = decode_params(context_, shape_, PlanScratch(context_.config, shape_), args);
  if (batch.tree_mask.data != nullptr) {
    params.mask.tree_mask = static_cast<const KeySet*>(batch.tree_mask.data);
    params.mask.tree_tokens = static_cast<int>(batch.tree_mask.shape[0]);
  }
  return params;
}

DecodeParams DecodePlanner::plan_sparse(const SparseArgs& args, Stream stream) const {
  const PlanScratch layout(sparse_limits(context_.config, shape_), shape_);
  DecodeParams params = decode_params(context_, shape_, layout, args.decode);
  params.keys.entry_keys = Divisor(1);
  params.keys.is_sparse = true;
  const SparsePlan plan(params.plan, shape_, context_.config, args.lists[0].indices);
  launch(plan_sparse_pieces,
         {.blocks = static_cast<unsigned>(ceil_div(plan.threads(), SparsePlan::kThreads)),
          .threads = SparsePlan::kThreads,
          .start_early = can_start_early(context_.device)},
         plan, stream);
  return params;
}

void DecodePlanner::finish(const DecodeParams& params, Stream stream) const {
  const int slabs = ceil_div(shape_.unit_rows, kMergeSlabRows);
  const int pieces = std::max(context_.device.multiprocessors / slabs, 1);
  launch(merge_kernel(context_.config.dtype),
         {.blocks = dim3(slabs, pieces),
          .threads = dim3(kMergeCrewThreads, kMergeCrews),
          .start_early = can_start_early(context_.device)},
         params, stream);
}

}  // namespace latentia::detail::gpu
