#include "backends/cuda/device_attribute.cuh"
#include "backends/cuda/plan/block_team.cuh"
#include "backends/cuda/plan/scratch.hpp"
#include "backends/hopper/decode/stacking.cuh"

namespace latentia::detail::hopper {
namespace {

constexpr int kLinkThreads = 256;
constexpr int kStackThreads = 512;
using Planner = StackPlanner<BlockTeam<kStackThreads>>;

// A block for each request.
__global__ void __launch_bounds__(kLinkThreads)
    link_prefixes(const __grid_constant__ StackParams params) {
  __shared__ BlockTeam<kLinkThreads>::Shared shared;
  BlockTeam<kLinkThreads> team(shared);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const PrefixLink link = find_link(params.step, static_cast<int>(blockIdx.x), team);
  if (threadIdx.x == 0) params.links[blockIdx.x] = link;
}

__global__ void __launch_bounds__(kStackThreads)
    plan_stacks(const __grid_constant__ StackParams params) {
  __shared__ BlockTeam<kStackThreads>::Shared shared;
  extern __shared__ __align__(16) std::byte planner_memory[];
  BlockTeam<kStackThreads> team(shared);
  fetch_parameters(params);
  wait_for_previous_kernel();
  let_next_kernel_start();
  Planner(params, *reinterpret_cast<Planner::Memory*>(planner_memory), team).run();
}

// The products' times were measured on an H100, for rows of 576 values.
TileCosts tile_costs(const Config& config, const WorkShape& shape) {
  constexpr float kReachedShare = 0.95F;  // Of the memory's nominal rate.
  const float bytes_per_microsecond =
      kReachedShare * 2e-3F * static_cast<float>(device_attribute(cudaDevAttrMemoryClockRate)) *
      static_cast<float>(device_attribute(cudaDevAttrGlobalMemoryBusWidth) / CHAR_BIT);
  const int tile_bytes = kTileKeys * static_cast<int>(cache_row_bytes(config));
  const float width = static_cast<float>(config.latent_dim + config.rope_dim) / 576;
  const bool is_native = config.cache_format == CacheFormat::native;
  const float stacked = is_native ? 1.55F * width : 1.95F;
  const float narrow = is_native ? 1.45F * width : 1.3F;
  return {.read = static_cast<float>(tile_bytes * shape.partitions) / bytes_per_microsecond,
          .plain = shape.unit_rows < kMostBlockRows ? narrow : stacked,
          .stacked = stacked,
          .l2_tiles = device_attribute(cudaDevAttrL2CacheSize) / tile_bytes};
}

KernelCode<StackedDecodeParams> stacked_code(const Config& config) {
  return config.cache_format == CacheFormat::native
             ? wide_code<StackedDecodeParams>(config)
             : fp8_code<StackedDecodeParams>(config, kMostBlockRows);
}

}  // namespace

Stacking::Stacking(const KernelContext& context, const WorkShape& shape)
    : context_(context),
      shape_(shape),
      costs_(tile_costs(context.config, shape)),
      kernel_(stacked_code(context.config), shape) {
  load_kernel(link_prefixes);
  load_kernel(plan_stacks, sizeof(Planner::Memory));
}

void Stacking::plan(const Batch& batch, Stream stream) const {
  const Config& config = context_.config;
  const StackParams params =
      PlanScratch(config, shape_).stack_params(context_.scratch, config, shape_, batch, costs_);
  const int requests = params.step.batch;
  if (requests < 2 || requests > StackLimits::kRequests) return;
  launch(link_prefixes, {.blocks = dim3(requests), .threads = kLinkThreads, .start_early = true},
         params, stream);
  launch(plan_stacks,
         {.blocks = 1,
          .threads = kStackThreads,
          .shared_bytes = sizeof(Planner::Memory),
          .start_early = true},
         params, stream);
}

void Stacking::attend(const PagedDecodeParams& plain, Stream stream) const {
  const PlanScratch layout(context_.config, shape_);
  StackedDecodeParams params{plain};
  params.work.plan.signature |= PlanHeader::kStacked;
  static_cast<Output&>(params.output) = plain.decode.output;
  params.output.stack = PlanScratch::at<StackedToken>(context_.scratch, layout.stacked_tokens);
  kernel_.run(params, stream);
}

}  // namespace latentia::detail::hopper
