// One warp's stream of keys, from the paged cache through its own ring in shared memory to the
// registers of a product's left operand. No other warp takes part, so it needs no barriers.
//
// A warp has 64 consecutive keys of each strip, as four slices of 16. Rows r and r + 8 of the
// operand are a slice's keys 2r and 2r + 1, so that a thread scores two neighbours.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/ptx/divisor.hpp"
#include "backends/cuda/ptx/strided.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/hopper/indexer/work.hpp"
#include "backends/hopper/mma/wgmma.cuh"

namespace latentia::detail::hopper::indexer {

constexpr int kSliceKeys = 16;
constexpr int kWarpKeys = 2 * kWarpThreads;
constexpr int kScorerWarps = kStripKeys / kWarpKeys;
constexpr int kStripSlices = kWarpKeys / kSliceKeys;

struct PagedKeys {
  const std::byte* data;
  std::int64_t page_bytes;
  std::int64_t scale_plane;  // In bytes, from the start of a page.
  Strided<const int> block_table;
  Divisor page_size;
  int pages;

  __device__ bool has(int page) const {
    return static_cast<unsigned>(page) < static_cast<unsigned>(pages);
  }
  __device__ int offset_of(int key) const {
    return key - page_size.quotient(key) * page_size.value();
  }
};

using SliceOperand = std::uint32_t[kPanelSteps][4];

// With kWholeSlices, every slice lies in one page and is aligned to 16 bytes.
template <bool kWholeSlices>
class KeyRing {
 public:
  struct alignas(kPanelRowBytes) Shared {
    std::byte slices[kStripSlices][kSliceKeys * kDim];
    float scales[2][kWarpKeys];  // For even and odd strips.
  };

  // Starts on the strip. Keys from `key_end` on read as zeros.
  __device__ KeyRing(const PagedKeys& keys, Shared& shared, const Group& group, int strip,
                     int key_end, int warp)
      : keys_(keys),
        table_(keys.block_table.at(group.request)),
        policy_(group.is_alone ? CachePolicy::read_once() : CachePolicy::reused()),
        address_(shared_address(&shared)),
        key_end_(key_end),
        own_key_(strip * kStripKeys + warp * kWarpKeys + thread_lane()) {
    look_up(own_key_);
#pragma unroll
    for (int slice = 0; slice < kStripSlices; ++slice) refill(slice);
  }

  // Waits for a slice. They are read in order, and each is refilled before the next is read.
  __device__ void read(int slice, SliceOperand& operand) const {
    __pipeline_wait_prior(kStripSlices - 1);
    __syncwarp();
    const unsigned lane = lane_index();
    const std::uint32_t first = address_ + swizzled(lane % 16, lane / 16);
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      load_matrices(operand[step], (first ^ 2 * step * kChunkBytes) + slice * kSliceBytes);
    }
  }

  // Those of the thread's two keys, once the slice has been read.
  __device__ float2 scales(int strip, int slice) const {
    return load_shared<float2>(scales_at(strip) + (slice * kSliceKeys + thread_lane() / 4 * 2) * 4);
  }

  // Starts to copy the same slice of the next strip.
  __device__ void refill(int slice) {
    if (slice == 0) next_strip();
    const unsigned lane = lane_index();
    const auto row_at = [&](int key) {
      const int first = slice * kSliceKeys;
      return pointer_of_lane(rows_[first / kWarpThreads], first % kWarpThreads + key);
    };
    if constexpr (kWholeSlices) {
      constexpr int kRowLanes = kDim / kChunkBytes;
      constexpr int kStepKeys = kWarpThreads / kRowLanes;
      const std::byte* start = row_at(0);
      const std::byte* source = opaque(start + lane * kChunkBytes);
      const std::uint32_t first = address_ + swizzled(row_of(lane / kRowLanes), lane % kRowLanes);
#pragma unroll
      for (int key = 0; key < kSliceKeys; key += kStepKeys) {
        copy_async((first ^ row_of(key) * kChunkBytes) + row_of(key) * kDim + slice * kSliceBytes,
                   source + key * kDim, start != nullptr, policy_);
      }
    } else {
#pragma unroll 1
      for (int key = 0; key < kSliceKeys; ++key) {
        const std::byte* row = row_at(key);
        copy_async_narrow<kWordBytes>(
            ((address_ + lane * kWordBytes) ^ row_of(key) % 8 * kChunkBytes) + row_of(key) * kDim +
                slice * kSliceBytes,
            row + lane * kWordBytes, row != nullptr);
      }
    }
    __pipeline_commit();
  }

  __device__ static void drain() {
    __pipeline_wait_prior(0);
    __syncwarp();
  }

 private:
  static constexpr int kSliceBytes = kSliceKeys * kDim;
  static constexpr int kWordBytes = 4;
  static constexpr int kLaneKeys = kWarpKeys / kWarpThreads;

  __device__ static constexpr unsigned row_of(unsigned key) { return key % 2 * 8 + key / 2; }

  __device__ std::uint32_t scales_at(unsigned strip) const {
    return address_ + unsigned{offsetof(Shared, scales)} + strip % 2 * kWarpKeys * kWordBytes;
  }

  // The table is read a strip ahead, so that a copy never waits for its address.
  __device__ void look_up(int first_key) {
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int key = first_key + i * kWarpThreads;
      pages_[i] = key < key_end_ ? __ldg(table_ + unsigned(keys_.page_size.quotient(key))) : -1;
    }
  }

  __device__ void next_strip() {
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const bool valid = keys_.has(pages_[i]);
      const std::uint64_t offset = unsigned(keys_.offset_of(own_key_ + i * kWarpThreads));
      const std::byte* page = keys_.data + unsigned(pages_[i]) * keys_.page_bytes;
      rows_[i] = valid ? page + offset * kDim : nullptr;
      copy_async_narrow<kWordBytes>(scales_at(unsigned(own_key_) / kStripKeys) +
                                        (i * kWarpThreads + thread_lane()) * kWordBytes,
                                    page + keys_.scale_plane + offset * kWordBytes, valid);
    }
    own_key_ += kStripKeys;
    look_up(own_key_);
  }

  const PagedKeys& keys_;
  const int* const table_;
  const CachePolicy policy_;
  const std::uint32_t address_;
  const int key_end_;
  int own_key_;  // The first of the two whose pages this lane has looked up.
  int pages_[kLaneKeys];
  const std::byte* rows_[kLaneKeys];  // Of the strip that is being copied; null without a key.
};

}  // namespace latentia::detail::hopper::indexer
