// A block's threads as the team of prefix_links.hpp and stacked_plan.hpp.
#pragma once

#include <cub/block/block_scan.cuh>

#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::gpu {

template <int kThreads>
class BlockTeam {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Shared {
    typename Scan::TempStorage scan;
    int firsts[2][kThreads / kWarpThreads];  // Taken in turn, which saves a barrier.
  };

  __device__ explicit BlockTeam(Shared& shared) : shared_(shared) {}

  template <class Body>
  __device__ void each(int count, Body body) {
#pragma unroll 1
    for (int index = thread(); index < count; index += kThreads) body(index);
    __syncthreads();
  }

  template <class Holds>
  __device__ bool any(int count, Holds holds) {
    bool held = false;
#pragma unroll 1
    for (int index = thread(); index < count; index += kThreads) held |= holds(index);
    return __syncthreads_or(held) != 0;
  }

  template <class Value, class Keep>
  __device__ int scan(int count, Value value, Keep keep) {
    int total = 0;
#pragma unroll 1
    for (int index = thread(); index - thread() < count; index += kThreads) {
      int before;
      int sum;
      Scan(shared_.scan).ExclusiveSum(index < count ? value(index) : 0, before, sum);
      if (index < count) keep(index, total + before);
      total += sum;
      __syncthreads();
    }
    return total;
  }

  // A thread tries several indices at once, so that their reads are in flight together.
  template <class Holds>
  __device__ int first(int begin, int end, Holds holds) {
    constexpr int kAtOnce = 4;
    int found = end;
#pragma unroll 1
    for (; begin < end && found == end; begin += min(kAtOnce * kThreads, end - begin)) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = begin + min(i * kThreads + thread(), end - 1 - begin);
        found = min(found, holds(index) ? index : end);
      }
      int* const firsts = shared_.firsts[turn_++ % 2];
      firsts[thread() / kWarpThreads] = __reduce_min_sync(kAllLanes, found);
      __syncthreads();
      found = __reduce_min_sync(kAllLanes, firsts[thread() % (kThreads / kWarpThreads)]);
    }
    return found;
  }

  __device__ static void add(int& sum, int value) { atomicAdd(&sum, value); }
  __device__ static void lower(int& least, int value) { atomicMin(&least, value); }

  template <class Record>
  __device__ static void store(Record* destination, const Record& record) {
    store_whole(destination, record);
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  Shared& shared_;
  unsigned turn_ = 0;
};

}  // namespace latentia::detail::gpu
