// The host's side of shared prefixes: a second planner and a second kernel beside the plain ones.
//
// The second planner replaces the plain plan where stacking is quicker. Both kernels are launched,
// so that a CUDA graph serves any sharing, and the one that the plan is not for exits at once.
#pragma once

#include "backends/cuda/plan/stacked_plan.hpp"
#include "backends/hopper/decode/tiles.cuh"

namespace latentia::detail::hopper {

class Stacking {
 public:
  // Needs can_stack().
  Stacking(const KernelContext& context, const WorkShape& shape);

  // After the plain planner.
  void plan(const Batch& batch, Stream stream) const;
  // Between the plain kernel, whose parameters these are, and the merge.
  void attend(const PagedDecodeParams& plain, Stream stream) const;

 private:
  KernelContext context_;
  WorkShape shape_;
  TileCosts costs_;
  TileKernel<StackedDecodeParams> kernel_;
};

}  // namespace latentia::detail::hopper
