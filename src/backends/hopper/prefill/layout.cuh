// What the parts of the prefill kernel share: its tile shapes, parameters and shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx/tma.cuh"
#include "backends/hopper/mma/wgmma.cuh"

namespace latentia::detail::hopper::prefill {

constexpr int kWarpRows = 16;
constexpr int kWarpgroupRows = 64;
constexpr int kTileRows = 2 * kWarpgroupRows;
constexpr int kMathWarps = kTileRows / kWarpRows;
constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kStages = 2;
constexpr int kWorkSlots = 4;
// The most waves of blocks that the parts of cut tiles may fill. It sets the size of the scratch.
constexpr int kMaxPartWaves = 3;

template <int kNopeDim, int kRopeDim, int kValueDim>
struct Shape {
  static constexpr int kNope = kNopeDim;
  static constexpr int kRope = kRopeDim;
  static constexpr int kValue = kValueDim;
  static_assert(kNope % kPanelColumns == 0 && kValue % kPanelColumns == 0);
  static_assert(kRope % kProductDepth == 0 && kRope <= kPanelColumns);

  static constexpr int kKeyPanels = kNope / kPanelColumns + 1;  // The last is the rotary key's.
  static constexpr int kValuePanels = kValue / kPanelColumns;
  static constexpr int kStepKeys = kValue > 128 ? 64 : 128;
  static constexpr int kBoxKeys = kStepKeys / 2;  // What each block of a pair fetches for both.
  static constexpr int kPanelBytes = kStepKeys * kPanelRowBytes;

  // The score product's wgmmas, and how many of them find room for their queries in registers.
  static constexpr int kScoreProducts = (kNope + kRope) / kProductDepth;
  static constexpr int kHeldProducts = kValue > 128 ? 6 : kScoreProducts;

  // A math thread's share of one part's result: its sums, then its rows' maxima and totals.
  static constexpr int kPartVectors = kValue / 8 + 1;
  static constexpr std::size_t kPartBytes = sizeof(float4) * kPartVectors * 2 * kWarpgroupThreads;
};

struct Params {
  CUtensorMap q, k_nope, k_rope, v;  // Axes: column, row in a window, the window's start, head.
  const int* q_indptr;
  const int* kv_indptr;
  std::uint16_t* out;
  float* lse;
  std::int64_t out_row_stride, out_head_stride, lse_row_stride, lse_head_stride;
  int requests, heads, q_rows, kv_rows;
  int cluster_blocks;
  int clusters;
  int part_slots;  // For each block of a cluster. Zero forbids cutting.
  float log2_scale;
  bool causal;
  int* tickets_drawn;        // Zero between launches.
  unsigned* parts_finished;  // [slot, math warp]; zero between launches.
  float4* parts;             // [slot, math warp, kPartVectors, lane]
  FaultWord* fault;
};

// One tile of one head's queries, and the keys that it meets. Keys count from the request's first.
struct Work {
  static constexpr int kNoMore = -1;

  int steps;       // That the cluster loads, or kNoMore.
  int idle_steps;  // The first so many hold no key for this block.
  int head;
  int first_row;     // Of the tile, in q and out.
  int foreign_rows;  // The tile's first so many rows lie before the request.
  int kv_begin;      // The request's first row in k and v.
  int key_end;       // Of the first step. Each later step takes the keys before the last one's.
  int visible_keys;  // To the tile's first row. Each later row sees one more.
  int part, parts;   // Of a tile whose keys are cut.
  int first_slot;    // Of the tile's parts.
};

struct Request {
  int q_begin, q_len, kv_begin, kv_len;
};

// A request's items in ticket order: first the whole ones, then the cut ones, part by part.
struct RequestPlan {
  Request request;
  int items, whole_items, parts, first_ticket, first_slot;
};

template <int kPanels, int kRows>
struct alignas(kPanelAlignment) Panels {
  static constexpr int kBytes = kPanels * kRows * kPanelRowBytes;
  std::byte bytes[kPanels][kRows * kPanelRowBytes];
};

// The barriers of a ring of buffers, by the running count of their uses.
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
