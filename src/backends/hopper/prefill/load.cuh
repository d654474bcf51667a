// The producer warpgroup. Its first warp schedules work and loads queries, the second loads keys,
// the third loads values, and the fourth clears the output's padding rows.
//
// The rows before a request may hold NaN, so a TMA box must not read them. Every tensor map
// therefore has two row axes: the row within a window that is one box tall, and the row at which
// the window starts. A box that begins before its request gets a negative coordinate in the window.
// TMA treats those rows as out of bounds, and fills them with zeros without reading them.
#pragma once

#include "backends/cuda/ptx/cluster.cuh"
#include "backends/hopper/prefill/schedule.cuh"

namespace latentia::detail::hopper::prefill {

// `row` counts from `request_begin`, and may be negative.
__device__ inline BoxCorner window_at(int panel, int request_begin, int row, int head) {
  return {panel * kPanelColumns, min(row, 0), request_begin + max(row, 0), head};
}

template <class Shape>
__device__ void load_queries(const Params& params, Shared<Shape>& shared, const Work& work) {
  Barrier& full = shared.query_ring.full[0];
  if (work.idle_steps == work.steps) {
    full.arrive();
    return;
  }
  full.arrive_expecting(shared.queries.kBytes);
#pragma unroll
  for (int panel = 0; panel < Shape::kKeyPanels; ++panel) {
    load_box(shared_address(shared.queries.bytes[panel]), params.q,
             window_at(panel, work.first_row + work.foreign_rows, -work.foreign_rows, work.head),
             full);
  }
}

// A cluster's first ticket is its own index. Its first block draws each later ticket only when the
// last step of the current item is about to load, so that work goes to the cluster that will be
// free soonest. That block then sends the ticket to the other one.
template <class Shape>
__device__ int draw_ticket(const Params& params, Shared<Shape>& shared, unsigned item) {
  if (cluster_rank(params) != 0) {
    if (thread_lane() == 0) shared.ticket_sent.arrive_expecting(sizeof(int));
    shared.ticket_sent.wait(item % 2);
    return shared.ticket;
  }
  shared.ticket_wanted.wait(item % 2);
  int ticket = 0;
  if (thread_lane() == 0) {
    ticket = params.clusters + atomicAdd(params.tickets_drawn, 1);
    if (params.cluster_blocks > 1) send_to_block(shared.ticket, ticket, shared.ticket_sent, 1);
  }
  return warp_uniform(ticket);
}

template <class Shape>
__device__ void run_schedule(const Params& params, Shared<Shape>& shared) {
  Schedule<Shape> schedule(params, shared.plans);
  int ticket = static_cast<int>(blockIdx.x) >> (params.cluster_blocks - 1);
  for (unsigned item = 0;; ++item) {
    const bool exists = schedule.reach(ticket);
    Work& work = shared.work[item % kWorkSlots];
    shared.work_ring.wait_until_empty(item);
    if (exists) {
      schedule.describe(ticket, work);
    } else if (thread_lane() == 0) {
      work.steps = Work::kNoMore;
    }
    __syncwarp();
    if (thread_lane() == 0) shared.work_ring.full[item % kWorkSlots].arrive();
    if (!exists) break;

    shared.query_ring.wait_until_empty(item);
    if (elect_one()) load_queries(params, shared, work);
    __syncwarp();
    ticket = draw_ticket(params, shared, item);
  }
  // Each valid ticket is followed by exactly one draw, so the number of draws is known. The cluster
  // that made the last draw resets the counter for the next launch.
  if (ticket == params.clusters + schedule.tickets() - 1 && cluster_rank(params) == 0 &&
      thread_lane() == 0) {
    *params.tickets_drawn = 0;
  }
}

enum class Operand { keys, values };

// Loads the keys or the values of every step, and is run by a single thread. A step is two TMA
// boxes for each panel. A block on its own loads both. In a cluster of two, each block loads one
// and multicasts it to both blocks.
template <class Shape, Operand kOperand>
__device__ void stream_operand(const Params& params, Shared<Shape>& shared) {
  constexpr bool kKeys = kOperand == Operand::keys;
  constexpr int kPanels = kKeys ? Shape::kKeyPanels : Shape::kValuePanels;
  Ring<kStages>& ring = kKeys ? shared.key_ring : shared.value_ring;
  unsigned use = 0;
  for (unsigned item = 0;; ++item) {
    shared.work_ring.wait_until_full(item);
    const Work& work = shared.work[item % kWorkSlots];
    const int steps = work.steps;
    if (steps == Work::kNoMore) return;
    if (kKeys && steps == 0) arrive_in_block(shared.ticket_wanted, 0);

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++use) {
      if (kKeys && step == steps - 1) arrive_in_block(shared.ticket_wanted, 0);
      const int first_key = work.key_end - (step + 1) * Shape::kStepKeys;
      const int kv_begin = work.kv_begin;
      const int head = work.head;
      const std::uint32_t stage = kKeys ? shared_address(&shared.keys[use % kStages])
                                        : shared_address(&shared.values[use % kStages]);
      Barrier& full = ring.full[use % kStages];
      ring.wait_until_empty(use);
      full.arrive_expecting(kPanels * Shape::kPanelBytes);
#pragma unroll 1
      for (int box = cluster_rank(params); box < 2; box += params.cluster_blocks) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          const bool rotary = kKeys && panel == kPanels - 1;
          const CUtensorMap& map = rotary ? params.k_rope : kKeys ? params.k_nope : params.v;
          const BoxCorner corner = window_at(rotary ? 0 : panel, kv_begin,
                                             first_key + box * Shape::kBoxKeys, rotary ? 0 : head);
          const std::uint32_t destination =
              stage + panel * Shape::kPanelBytes + box * Shape::kBoxKeys * kPanelRowBytes;
          if (params.cluster_blocks == 1) {
            load_box(destination, map, corner, full);
          } else {
            multicast_box(destination, map, corner, full, 0b11);
          }
        }
      }
    }
    shared.work_ring.empty[item % kWorkSlots].arrive();
  }
}

// Writes (0, -inf) to this block's share of the rows from `begin` to `end`.
template <class Shape>
__device__ void clear_rows(const Params& params, unsigned begin, unsigned end) {
  constexpr int kRowChunks = Shape::kValue * 2 / kChunkBytes;
#pragma unroll 1
  for (unsigned index = begin + blockIdx.x; index < end; index += gridDim.x) {
    const std::int64_t row = index;
#pragma unroll 1
    for (int head = thread_lane() / kRowChunks; head < params.heads;
         head += kWarpThreads / kRowChunks) {
      const int chunk = thread_lane() % kRowChunks;
      std::uint16_t* out = params.out + row * params.out_row_stride + head * params.out_head_stride;
      reinterpret_cast<uint4*>(out)[chunk] = uint4{};
      if (chunk == 0) {
        params.lse[row * params.lse_row_stride + head * params.lse_head_stride] = -kInfinity;
      }
    }
  }
}

// Clears the rows that no request owns. With a valid q_indptr, they lie before the first request
// and after the last.
template <class Shape>
__device__ void clear_padding(const Params& params) {
  int claimed = 0;
#pragma unroll 1
  for (int first = 0; first < params.requests; first += kWarpThreads) {
    const int request = min(first + thread_lane(), params.requests - 1);
    const auto queries = RequestRows::read(params.q_indptr, request, params.requests);
    const int gap_begin = claimed_before(queries.claim(params.q_rows), claimed);
    const int gap_end = queries.owned(params.q_rows, gap_begin).begin;
#pragma unroll 1
    for (unsigned gaps = __ballot_sync(kAllLanes, gap_begin < gap_end); gaps != 0;
         gaps &= gaps - 1) {
      const int lane = __ffs(static_cast<int>(gaps)) - 1;
      clear_rows<Shape>(params, __shfl_sync(kAllLanes, gap_begin, lane),
                        __shfl_sync(kAllLanes, gap_end, lane));
    }
  }
  clear_rows<Shape>(params, claimed, params.q_rows);
}

}  // namespace latentia::detail::hopper::prefill
