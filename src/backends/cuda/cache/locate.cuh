// Finding each token's request, position and slot.
//
// A thread takes one token. Every block first checks all of q_indptr, since only a sorted one can
// be searched by bisection.
#pragma once

#include "backends/interface/tokens.hpp"

namespace latentia::detail::gpu {

constexpr int kLocateThreads = 256;

struct LocateParams {
  LocateArgs args;
  FaultWord* fault;
};

__global__ void __launch_bounds__(kLocateThreads) locate_kernel(const LocateParams params) {
  const LocateArgs& args = params.args;
  const int thread = static_cast<int>(threadIdx.x);
  FaultWord found = 0;
  for (int request = thread; request < args.step.requests; request += kLocateThreads) {
    found = std::max(found, args.range_fault(request));
  }
  const bool is_sound = __syncthreads_or(found != 0) == 0;
  const int token = static_cast<int>(blockIdx.x) * kLocateThreads + thread;
  if (token < args.step.tokens) found = std::max(found, args.locate(token, is_sound));
  if (found != 0) atomicMax(params.fault, found);
}

}  // namespace latentia::detail::gpu
