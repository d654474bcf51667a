// What the parts of the prefill kernel share: its tile shapes, parameters and shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx/tma.cuh"
#include "backends/hopper/mma/wgmma.cuh"
#include "backends/hopper/prefill/tiling.hpp"

namespace latentia::detail::hopper::prefill {

constexpr int kWarpRows = 16;
constexpr int kWarpgroupRows = 64;
static_assert(kTileRows == 2 * kWarpgroupRows);
constexpr int kMathWarps = kTileRows / kWarpRows;
constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kStages = 2;
constexpr int kWorkSlots = 4;
// A tile's keys may be split into parts, each of which saves its result in the scratch. All the
// parts of a launch fill at most this many waves of blocks, which bounds the size of the scratch.
constexpr int kMaxPartWaves = 3;

template <int kNopeDim, int kRopeDim, int kValueDim>
struct Shape {
  static constexpr int kNope = kNopeDim;
  static constexpr int kRope = kRopeDim;
  static constexpr int kValue = kValueDim;
  static_assert(kNope % kPanelColumns == 0 && kValue % kPanelColumns == 0);
  static_assert(kRope % kProductDepth == 0 && kRope <= kPanelColumns);

  static constexpr int kKeyPanels = kNope / kPanelColumns + 1;  // The last panel is the rotary key.
  static constexpr int kValuePanels = kValue / kPanelColumns;
  static constexpr int kStepKeys = kValue > 128 ? 64 : 128;
  // A step is loaded as two TMA boxes. In a cluster of two, each block multicasts one of them.
  static constexpr int kBoxKeys = kStepKeys / 2;
  static constexpr int kPanelBytes = kStepKeys * kPanelRowBytes;

  // Q K^T takes kScoreProducts wgmmas. The first kHeldProducts of them read their queries from
  // registers, and the others read them from shared memory.
  static constexpr int kScoreProducts = (kNope + kRope) / kProductDepth;
  static constexpr int kHeldProducts = kValue > 128 ? 6 : kScoreProducts;

  // The float4s that a math thread saves for one part: its output accumulators, and then one with
  // the softmax references and totals of its two rows.
  static constexpr int kPartVectors = kValue / 8 + 1;
  static constexpr std::size_t kPartBytes = sizeof(float4) * kPartVectors * 2 * kWarpgroupThreads;
};

struct Params {
  // The tensor maps' axes are column, row within a window, the window's first row, and head.
  // load.cuh explains the windows.
  CUtensorMap q, k_nope, k_rope, v;
  const int* q_indptr;
  const int* kv_indptr;
  std::uint16_t* out;
  float* lse;
  std::int64_t out_row_stride, out_head_stride, lse_row_stride, lse_head_stride;
  int requests, heads, q_rows, kv_rows;
  int cluster_blocks;
  int clusters;
  // How many parts the scratch can hold, where a part covers every block of a cluster. With zero,
  // keys are never split.
  int part_slots;
  float log2_scale;
  bool causal;
  int* tickets_drawn;        // Zero between launches.
  unsigned* parts_finished;  // [slot, math warp]; zero between launches.
  float4* parts;             // [slot, math warp, kPartVectors, lane]
  FaultWord* fault;
};

template <int kPanels, int kRows>
struct alignas(kPanelAlignment) Panels {
  static constexpr int kBytes = kPanels * kRows * kPanelRowBytes;
  std::byte bytes[kPanels][kRows * kPanelRowBytes];
};

// The full and empty mbarriers of a ring buffer. `use` counts the buffers that have gone through
// the ring, which gives both the slot and the barrier's phase.
template <unsigned kSlots>
struct Ring {
  Barrier full[kSlots], empty[kSlots];

  __device__ void init(int readers) {
    for (unsigned slot = 0; slot < kSlots; ++slot) {
      full[slot].init(1);
      empty[slot].init(readers);
    }
  }
  __device__ void wait_until_full(unsigned use) { full[use % kSlots].wait(use / kSlots % 2); }
  __device__ void wait_until_empty(unsigned use) { empty[use % kSlots].wait(~(use / kSlots) % 2); }
};

template <class Shape>
struct Shared {
  Panels<Shape::kKeyPanels, kTileRows> queries;
  Panels<Shape::kKeyPanels, Shape::kStepKeys> keys[kStages];
  Panels<Shape::kValuePanels, Shape::kStepKeys> values[kStages];
  Panels<1, kWarpRows> output[kMathWarps];
  RequestPlan plans[kWarpThreads];
  Work work[kWorkSlots];
  int ticket;
  Ring<kWorkSlots> work_ring;
  Ring<1> query_ring;
  Ring<kStages> key_ring, value_ring;
  Barrier ticket_wanted, ticket_sent;
};

__device__ inline int cluster_rank(const Params& params) {
  return static_cast<int>(blockIdx.x) & (params.cluster_blocks - 1);
}

}  // namespace latentia::detail::hopper::prefill
