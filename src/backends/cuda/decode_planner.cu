#include <algorithm>

#include "backends/cuda/decode_planner.cuh"
#include "backends/cuda/device_attribute.cuh"
#include "backends/cuda/plan/plan_kernel.cuh"
#include "backends/cuda/plan/scratch.hpp"
#include "backends/cuda/ptx/launch.cuh"
#include "backends/cuda/split_merge.cuh"

namespace latentia::detail::gpu {
namespace {

__global__ void __launch_bounds__(BlockPlanner::kThreads)
    plan_pieces(const __grid_constant__ PlanParams params) {
  __shared__ BlockPlanner::Shared shared;
  BlockPlanner(params, shared).run();
}

// A warp to a row.
__device__ inline void write_empty_tokens(const DecodeParams& params, int begin, int end) {
  if (begin >= end) return;
  constexpr int kWarps = kMergeCrewThreads / kWarpThreads;
  const int lane = lane_index();
  const int chunks = params.output.columns * kElementBytes / sizeof(uint4);
  const int end_row = min(end, params.output.tokens) * params.output.heads.value();
  const int warp = ((threadIdx.y * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * kWarps +
                   threadIdx.x / kWarpThreads;
#pragma unroll 1
  for (int row = begin * params.output.heads.value() + warp; row < end_row;
       row += gridDim.x * gridDim.y * blockDim.y * kWarps) {
#pragma unroll 1
    for (int chunk = lane; chunk < chunks; chunk += kWarpThreads) {
      reinterpret_cast<uint4*>(params.output.out.row(row, params.output.heads))[chunk] = {};
    }
    if (lane == 0) params.output.write_whole_lse(row, -kInfinity);
  }
}

template <class Element>
__global__ void __launch_bounds__(kMergeCrews* kMergeCrewThreads, 1)
    merge_splits(const __grid_constant__ ParamsWith<PagedWork> all) {
  const DecodeParams& params = all.decode;
  const PlanView& plan = all.work.plan;
  __shared__ typename SlabMerge<Element, false>::Shared shared[kMergeCrews];
  int index = first_merge_task();
  const int stride = merge_task_stride();
  let_next_kernel_start();
  fetch_parameters(all);
  wait_for_previous_kernel();
  // Read beside the header, not after it.
  SplitPiece piece = plan.split_pieces[min(index, plan.split_capacity - 1)];
  // The crew's later pieces, into L1.
  if (const int later = index + (threadIdx.x + 1) * stride;
      threadIdx.x < 8 && later < plan.split_capacity) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(plan.split_pieces + later));
  }
  PlanHeader header = *plan.header;
  if ((header.signature & ~all.work.optional_signature) != plan.signature) {
    if (threadIdx.x == 0) report(all.work.keys.fault, FaultKind::stale_plan, 0, 0);
    header = {};
  }
  while (index < header.split_pieces) {
    SlabMerge<Element, false>(params, piece, blockIdx.x * kMergeSlabRows).run(shared[threadIdx.y]);
    index += stride;
    if (index < header.split_pieces) piece = plan.split_pieces[index];
  }
  write_empty_tokens(params, 0, header.first_token);
  write_empty_tokens(params, header.end_token, params.output.tokens);
}

auto merge_kernel(DType dtype) {
  return dtype == DType::bfloat16 ? merge_splits<__nv_bfloat16> : merge_splits<__half>;
}

}  // namespace

std::size_t DecodePlanner::scratch_bytes(const Config& config, const WorkShape& shape) {
  return PlanScratch(config, shape).bytes;
}

DecodePlanner::DecodePlanner(const KernelContext& context, const WorkShape& shape)
    : context_(context), shape_(shape) {
  // Memory limits the kernels that stack rows, unless they must widen an FP8 cache.
  if (shape.stacked_rows > 0 && context.config.cache_format == CacheFormat::native) {
    l2_keys_ = device_attribute(cudaDevAttrL2CacheSize) /
               static_cast<int>(cache_row_bytes(context.config));
  }
  load_kernel(plan_pieces);
  load_kernel(merge_kernel(context.config.dtype));
}

void DecodePlanner::plan(const Batch& batch, Stream stream) const {
  const Config& config = context_.config;
  const PlanScratch layout(config, shape_);
  const int max_keys = most_keys(config, batch);
  const int quantum_shift = layout.quantum_shift(shape_, max_keys);
  const PlanParams params{
      .plan = layout.view(context_.scratch, shape_),
      .requests = PlanScratch::at<RequestRecord>(context_.scratch, layout.requests),
      .units = PlanScratch::at<UnitRecord>(context_.scratch, layout.units),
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
      .max_keys = max_keys,
      .force_splits = config.force_splits,
      .l2_quanta = l2_keys_ >> quantum_shift,
      .causal = batch.causal,
      .invariant = config.batch_invariant};
  launch(plan_pieces,
         {.blocks = 1,
          .threads = BlockPlanner::kThreads,
          .start_early = can_start_early(context_.device)},
         params, stream);
}

ParamsWith<PagedWork> DecodePlanner::params(const Batch& batch, const DecodeArgs& args) const {
  const PlanScratch layout(context_.config, shape_);
  DecodeParams decode = DecodeParams::of(context_.config, args);
  decode.output.partial_out = PlanScratch::at<std::byte>(context_.scratch, layout.partial_out);
  decode.output.partial_lse = PlanScratch::at<float>(context_.scratch, layout.partial_lse);
  if (batch.tree_mask.data != nullptr) {
    decode.mask.tree_mask = static_cast<const KeySet*>(batch.tree_mask.data);
    decode.mask.tree_tokens = static_cast<int>(batch.tree_mask.shape[0]);
  }
  const PagedKeys keys{.cache = args.cache.data,
                       .page_bytes = args.cache.page_bytes,
                       .key_bytes = args.cache.token_bytes,
                       .fault = context_.fault,
                       .page_size = Divisor(args.cache.page_size),
                       .pages = args.cache.pages};
  return {decode, {layout.view(context_.scratch, shape_), keys}};
}

void DecodePlanner::finish(const ParamsWith<PagedWork>& params, Stream stream) const {
  launch(merge_kernel(context_.config.dtype), merge_shape(shape_, context_.device), params, stream);
}

}  // namespace latentia::detail::gpu
