#include "backends/cuda/sparse_planner.cuh"
#include "backends/cuda/split_merge.cuh"

namespace latentia::detail::gpu {

namespace {

struct SparseMergeParams {
  DecodeParams decode;
  SparsePlan plan;
  int pieces;
};

template <class Element>
__global__ void __launch_bounds__(kMergeCrews* kMergeCrewThreads, 1)
    merge_sparse_splits(const __grid_constant__ SparseMergeParams params) {
  using Merge = SlabMerge<Element, true>;
  __shared__ typename Merge::Shared shared[kMergeCrews];
  let_next_kernel_start();
  fetch_parameters(params);
  for (int index = first_merge_task(); index < params.pieces; index += merge_task_stride()) {
    const Merge merge(params.decode, params.plan.line_piece(index), blockIdx.x * kMergeSlabRows);
    wait_for_previous_kernel();
    merge.run(shared[threadIdx.y]);
  }
}

auto merge_kernel(DType dtype) {
  return dtype == DType::bfloat16 ? merge_sparse_splits<__nv_bfloat16>
                                  : merge_sparse_splits<__half>;
}

// The scratch holds the partial outputs, then their LSEs, then their largest logits.
std::size_t row_bytes(const Config& config) { return absorbed_value_dim(config) * kElementBytes; }

}  // namespace

std::size_t SparsePlanner::scratch_bytes(const Config& config, const WorkShape& shape,
                                         int list_rows) {
  return SparsePlan::most_partial_rows(shape, list_rows) * (row_bytes(config) + 2 * sizeof(float));
}

SparsePlanner::SparsePlanner(const KernelContext& context, const WorkShape& shape, int list_rows)
    : context_(context),
      shape_(shape),
      partial_rows_(SparsePlan::most_partial_rows(shape, list_rows)) {
  load_kernel(merge_kernel(context.config.dtype));
}

ParamsWith<ListedWork> SparsePlanner::params(const SparseArgs& args) const {
  const Config& config = context_.config;
  DecodeParams decode = DecodeParams::of(config, args.decode);
  Output& output = decode.output;
  output.sinks = static_cast<const float*>(args.sinks.data);
  output.max_logits = RowTensor::of(args.max_logits);
  output.partial_out = context_.scratch;
  output.partial_lse =
      reinterpret_cast<float*>(context_.scratch + partial_rows_ * row_bytes(config));
  output.partial_max_logits = output.partial_lse + partial_rows_;
  const ListedKeys keys(args, context_.fault);
  return {decode,
          {SparsePlan(shape_, config.heads, output.tokens, keys.top_k(), !config.batch_invariant),
           keys}};
}

void SparsePlanner::finish(const DecodeParams& decode, const SparsePlan& plan,
                           Stream stream) const {
  if (plan.line_pieces() == 0) return;
  launch(merge_kernel(context_.config.dtype), merge_shape(shape_, context_.device),
         SparseMergeParams{decode, plan, plan.line_pieces()}, stream);
}

}  // namespace latentia::detail::gpu
