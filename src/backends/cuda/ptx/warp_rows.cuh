// The rule of base/request_rows.hpp for a warp that has one request in each lane.
#pragma once

#include "backends/cuda/ptx/primitives.cuh"
#include "base/request_rows.hpp"

namespace latentia::detail::gpu {

// Returns the largest claim of the requests before this lane's. `claimed` carries it from one
// window of 32 requests to the next, and starts at zero. Spare lanes may repeat the last request,
// and then own no rows.
__device__ inline int claimed_before(int claim, int& claimed) {
  const int through_own = warp_running_max(max(claimed, claim));
  const int through_previous = __shfl_up_sync(kAllLanes, through_own, 1);
  const int before = thread_lane() == 0 ? claimed : through_previous;
  claimed = __shfl_sync(kAllLanes, through_own, kWarpThreads - 1);
  return before;
}

}  // namespace latentia::detail::gpu
