// The tile scheduler. Blocks draw tickets from an atomic counter, and this file turns a ticket into
// work. It needs no planning kernel, because one warp of every block derives the same plan from the
// two indptrs. That warp plans a window of 32 requests at a time, with one request in each lane.
//
// A work item is one head's tile of queries, or two neighbouring tiles in a cluster of two blocks.
// Within a window, requests with more keys get the earlier tickets. Within a request, heads go in
// groups, and a group's longest items go first. An item that would delay the end of the launch is
// split along its keys into parts (split-KV).
#pragma once

#include "backends/cuda/ptx/warp_rows.cuh"
#include "backends/hopper/prefill/layout.cuh"

namespace latentia::detail::hopper::prefill {

template <class Shape>
class Schedule {
 public:
  __device__ Schedule(const Params& params, RequestPlan (&plans)[kWarpThreads])
      : params_(params), tiling_(params), plans_(plans) {
    float steps = 0;
    for (int first = 0; first < params.requests; first += kWarpThreads) {
      const Request request = read_request(first);
      const int items = tiling_.tiles(request) * params.heads;
      items_left_ += __reduce_add_sync(kAllLanes, items);
      steps += 0.5F * static_cast<float>(items) *
               static_cast<float>(tiling_.longest(request) + tiling_.shortest(request));
    }
    fair_steps_ = __fdividef(warp_sum(steps), static_cast<float>(params.clusters));
    last_wave_items_ = static_cast<int>(static_cast<unsigned>(items_left_) % params.clusters);
    rows_claimed_ = 0;
  }

  // Plans windows until one holds this ticket, and returns false if there is no such ticket.
  // Successive calls must not pass a smaller ticket.
  __device__ bool reach(int ticket) {
    while (ticket >= tickets_planned_) {
      if (items_left_ == 0 || next_request_ >= params_.requests) return false;
      plan_window();
    }
    return true;
  }

  // The number of tickets in the whole launch. It is valid once reach() has returned false.
  [[nodiscard]] __device__ int tickets() const { return tickets_planned_; }

  // The lane whose request holds the ticket writes `work`.
  __device__ void describe(int ticket, Work& work) const {
    tiling_.describe(plans_[thread_lane()], ticket, cluster_rank(params_), work);
  }

 private:
  static constexpr int kMaxParts = 32;
  static constexpr int kMinPartSteps = 3;
  // The cost of splitting, in steps. A part takes kPartSteps to start and to save its result, and
  // adds kMergeSteps to the merge.
  static constexpr float kPartSteps = 1.5F;
  static constexpr float kMergeSteps = 0.6F;

  // A request with a bad kv_indptr gets no keys.
  __device__ Request read_request(int first) {
    const int index = min(first + thread_lane(), params_.requests - 1);
    const auto queries = RequestRows::read(params_.q_indptr, index, params_.requests);
    const RequestRows keys{params_.kv_indptr[index], params_.kv_indptr[index + 1]};
    const bool bad_rows = !queries.lies_within(params_.q_rows);
    const bool bad_keys = !keys.lies_within(params_.kv_rows);
    if ((bad_rows || bad_keys) && blockIdx.x == 0) {
      report(params_.fault, bad_rows ? FaultKind::q_indptr : FaultKind::kv_indptr, index,
             bad_rows ? queries.end : keys.end);
    }

    const RequestRows owned =
        queries.owned(params_.q_rows, claimed_before(queries.claim(params_.q_rows), rows_claimed_));
    return {owned.begin, owned.size(), keys.begin, owned.size() == 0 || bad_keys ? 0 : keys.size()};
  }

  // The sum of `value` over the window's requests that run before this lane's.
  [[nodiscard]] __device__ int sum_before(int value, int length) const {
    const int count = min(kWarpThreads, params_.requests - next_request_);
    int sum = 0;
#pragma unroll 2
    for (int other = 0; other < count; ++other) {
      const int other_length = __shfl_sync(kAllLanes, length, other);
      const int other_value = __shfl_sync(kAllLanes, value, other);
      if (other_length + (other < thread_lane() ? 1 : 0) > length) sum += other_value;
    }
    return sum;
  }

  // Chooses into how many parts to split each of this lane's `items`. It tries parts that fill one
  // wave of blocks, then two and so on, and keeps the choice with the lowest estimated time.
  // `share` is the number of steps that each cluster would run if the work were spread evenly.
  [[nodiscard]] __device__ int choose_parts(int items, int length, float share) const {
    int best_parts = 1;
    float best_steps = static_cast<float>(__reduce_max_sync(kAllLanes, items > 0 ? length : 0));
#pragma unroll 1
    for (int waves = 1; waves <= kMaxPartWaves; ++waves) {
      constexpr float kRounding = 1e-3F;
      const int fitting =
          static_cast<int>(__fdividef(static_cast<float>(length * waves), share) + kRounding);
      const int parts =
          items > 0 ? max(1, min(fitting, min(kMaxParts, length / kMinPartSteps))) : 1;
      const int part_steps =
          __reduce_max_sync(kAllLanes, items > 0 ? ceil_div<unsigned>(length, parts) : 0);
      const float steps =
          static_cast<float>(waves) * (static_cast<float>(part_steps) + kPartSteps) +
          kMergeSteps * static_cast<float>(__reduce_max_sync(kAllLanes, parts));
      const int slots = __reduce_add_sync(kAllLanes, parts > 1 ? items * parts : 0);
      if (steps < best_steps && slots_used_ + slots <= params_.part_slots) {
        best_steps = steps;
        best_parts = parts;
      }
    }
    return best_parts;
  }

  __device__ void plan_window() {
    RequestPlan& plan = plans_[thread_lane()];
    const Request request = read_request(next_request_);
    plan.request = request;
    const int items = tiling_.tiles(request) * params_.heads;
    const int length = tiling_.longest(request);
    const bool may_cut =
        params_.part_slots > 0 && length >= 2 * kMinPartSteps && tiling_.is_flat(request);
    int before = sum_before(items, length);

    // Split the items that are longer than a cluster's even share of all the steps. If there are
    // none, split the items of the last wave, which would otherwise leave some blocks idle.
    int cut_items = may_cut && static_cast<float>(length) > fair_steps_ ? items : 0;
    float share = fair_steps_;
    const int window_items = __reduce_add_sync(kAllLanes, items);
    if (!__any_sync(kAllLanes, cut_items > 0) && window_items == items_left_) {
      const int late_items = max(0, min(items, before + items - (items_left_ - last_wave_items_)));
      share = __fdividef(warp_sum(static_cast<float>(late_items) * static_cast<float>(length)),
                         static_cast<float>(params_.clusters));
      cut_items = may_cut ? late_items : 0;
    }
    items_left_ -= window_items;

    const int parts =
        __any_sync(kAllLanes, cut_items > 0) ? choose_parts(cut_items, length, share) : 1;
    if (parts == 1) cut_items = 0;
    plan.items = items;
    plan.whole_items = items - cut_items;
    plan.parts = parts;
    const int request_tickets = items + cut_items * (parts - 1);
    if (__any_sync(kAllLanes, parts > 1)) {
      before = sum_before(request_tickets, length);
      plan.first_slot = slots_used_ + sum_before(cut_items * parts, length);
      slots_used_ += __reduce_add_sync(kAllLanes, cut_items * parts);
    }
    plan.first_ticket = tickets_planned_ + before;
    tickets_planned_ += __reduce_add_sync(kAllLanes, request_tickets);
    next_request_ += kWarpThreads;
  }

  const Params& params_;
  const Tiling<Shape::kStepKeys, Params> tiling_;
  RequestPlan (&plans_)[kWarpThreads];
  float fair_steps_ = 0;
  int last_wave_items_ = 0;
  int items_left_ = 0;
  int rows_claimed_ = 0;
  int next_request_ = 0;
  int tickets_planned_ = 0;
  int slots_used_ = 0;
};

}  // namespace latentia::detail::hopper::prefill
