// An exact top-k of a stream of keys, in one block's shared memory.
//
// Keys that beat the threshold are appended to a buffer. When it fills, a radix selection finds its
// k-th best, which becomes the threshold, and the worse ones are dropped. No two ScoredKeys are
// equal, so ties need no care. Keys stay in the order in which they were offered.
#pragma once

#include <cub/block/block_scan.cuh>

#include "backends/cuda/ptx/primitives.cuh"
#include "backends/interface/indexer_kernel.hpp"

namespace latentia::detail::gpu::portable {

// All of a block's threads make every call together.
class BestKeys {
 public:
  static constexpr int kThreads = 256;  // Also the values of one digit.
  static constexpr ScoredKey kNone = 0;

  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    Scan::TempStorage scan;
    int histogram[kThreads];
    int digit, wanted;
  };

  static constexpr int capacity(int top_k) { return top_k + 8 * kThreads; }

  // `buffer` holds capacity(top_k) keys.
  __device__ BestKeys(Shared& shared, ScoredKey* buffer, int top_k)
      : shared_(shared), keys_(buffer), top_k_(top_k) {}

  // Each thread offers a key, or kNone.
  __device__ void offer(ScoredKey key) {
    if (count_ + kThreads > capacity(top_k_)) trim();
    append(key);
  }

  // After it, any thread may read any of the best.
  __device__ void finish() {
    trim();
    __syncthreads();
  }

  // kNone past the last.
  __device__ ScoredKey operator[](int index) const { return index < count_ ? keys_[index] : kNone; }

 private:
  static constexpr int kDigitBits = 8;

  __device__ void append(ScoredKey key) {
    const int is_kept = key >= threshold_ ? 1 : 0;
    int before, total;
    __syncthreads();
    Scan(shared_.scan).ExclusiveSum(is_kept, before, total);
    if (is_kept != 0) keys_[count_ + before] = key;
    count_ += total;
  }

  __device__ void trim() {
    if (count_ <= top_k_) return;
    threshold_ = kth_best();
    // A key only moves forward, and append() waits until all threads have read theirs.
    const int count = count_;
    count_ = 0;
    for (int first = 0; first < count; first += kThreads) {
      const int index = first + static_cast<int>(threadIdx.x);
      append(index < count ? keys_[index] : kNone);
    }
  }

  // One digit at a time, from the top. Thread 0 stands for the highest digit.
  __device__ ScoredKey kth_best() const {
    const int thread = static_cast<int>(threadIdx.x);
    ScoredKey prefix = 0;
    ScoredKey known = 0;  // The mask of the prefix.
    int wanted = top_k_;  // Among the keys with that prefix.
#pragma unroll 1
    for (int shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
      shared_.histogram[thread] = 0;
      __syncthreads();
      for (int index = thread; index < count_; index += kThreads) {
        const ScoredKey key = keys_[index];
        const int digit = static_cast<int>(key >> shift) & (kThreads - 1);
        if ((key & known) == prefix) atomicAdd(&shared_.histogram[kThreads - 1 - digit], 1);
      }
      __syncthreads();
      const int own = shared_.histogram[thread];
      int better;
      Scan(shared_.scan).ExclusiveSum(own, better);
      if (better < wanted && wanted <= better + own) {
        shared_.digit = kThreads - 1 - thread;
        shared_.wanted = wanted - better;
      }
      __syncthreads();
      prefix |= static_cast<ScoredKey>(shared_.digit) << shift;
      known |= static_cast<ScoredKey>(kThreads - 1) << shift;
      wanted = shared_.wanted;
    }
    return prefix;
  }

  Shared& shared_;
  ScoredKey* keys_;
  int top_k_;
  // The same in every thread.
  int count_ = 0;
  ScoredKey threshold_ = kNone + 1;
};

}  // namespace latentia::detail::gpu::portable
