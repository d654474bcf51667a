// The indexer's planner: one block that turns lengths into the groups and shares of work.hpp.
#pragma once

#include <cub/block/block_scan.cuh>

#include "backends/cuda/ptx/primitives.cuh"
#include "backends/hopper/indexer/work.hpp"
#include "backends/interface/indexer_kernel.hpp"
#include "base/request_rows.hpp"

namespace latentia::detail::hopper::indexer {

using namespace gpu;  // NOLINT(google-build-using-namespace): Hopper builds on the shared layer

struct RequestRecord {
  int first_group;
  int first_token;
  int q_end;
  int length;
};

// Where a group starts on the line of scratch and on the line of costs, both in strips.
struct GroupStart {
  std::int64_t scratch;
  std::int64_t cost;
};

struct PlanParams {
  PlanView plan;
  RequestRecord* requests;
  GroupStart* starts;  // One more than there are groups.
  FaultWord* fault;
  const std::int32_t* q_indptr;
  const std::int32_t* kv_lens;
  int batch;
  int max_tokens;
  int max_length;
  int ratio;
  int top_k;
  int group_tokens;
  int round_strips;
  int max_rounds;
  int workers;
};

class Planner {
 public:
  static constexpr int kThreads = 512;
  using Scan = cub::BlockScan<std::int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  __device__ Planner(const PlanParams& params, Scan::TempStorage& storage)
      : params_(params), storage_(storage), thread_(static_cast<int>(threadIdx.x)) {}

  __device__ void run() {
    for (int token = thread_; token < params_.max_tokens; token += kThreads) {
      params_.plan.rows[token] = {};
    }
    read_requests();
    __syncthreads();
    write_groups();
    __syncthreads();
    write_rounds();
  }

 private:
  // What loading a group's queries costs, in strips.
  static constexpr int kGroupCost = 1;

  // Combines `value` over earlier threads and earlier calls; `carried` holds the latter.
  template <class Combine>
  __device__ std::int64_t scan(std::int64_t value, std::int64_t& carried, Combine combine) {
    std::int64_t before;
    std::int64_t all;
    Scan(storage_).ExclusiveScan(value, before, carried, combine, all);
    __syncthreads();
    carried = combine(carried, all);
    return before;
  }

  // How many of the first `count` indices meet a condition that holds up to some point.
  template <class Holds>
  __device__ static int leading(int count, Holds holds) {
    int low = 0;
    while (low < count) {
      const int middle = (low + count) / 2;
      if (holds(middle)) {
        low = middle + 1;
      } else {
        count = middle;
      }
    }
    return low;
  }

  __device__ void read_requests() {
    std::int64_t claimed = 0;
    std::int64_t groups = 0;
    for (int request = thread_; request - thread_ < params_.batch; request += kThreads) {
      const bool exists = request < params_.batch;
      const RequestRows rows =
          exists ? RequestRows::read(params_.q_indptr, request, params_.batch) : RequestRows{};
      const int length = exists ? params_.kv_lens[request] : 0;
      const auto before =
          scan(rows.claim(params_.max_tokens), claimed,
               [](std::int64_t first, std::int64_t second) { return max(first, second); });
      RequestRows owned = rows.owned(params_.max_tokens, static_cast<int>(before));
      if (!rows.lies_within(params_.max_tokens)) {
        report(params_.fault, FaultKind::q_indptr, request, rows.end);
      }
      if (length < 0 || length > params_.max_length) {
        report(params_.fault, FaultKind::kv_len, request, length);
        owned.begin = owned.end;
      }
      const auto first_group =
          scan(ceil_div(owned.size(), params_.group_tokens), groups, std::plus());
      if (exists) {
        params_.requests[request] = {static_cast<int>(first_group), owned.begin, owned.end, length};
      }
    }
    group_count_ = static_cast<int>(groups);
  }

  __device__ Group describe(int index) const {
    const int request =
        leading(params_.batch, [&](int i) { return params_.requests[i].first_group <= index; }) - 1;
    const RequestRecord record = params_.requests[request];
    const int first = record.first_token + (index - record.first_group) * params_.group_tokens;
    const int tokens = min(params_.group_tokens, record.q_end - first);
    const int keys =
        visible_index_keys(record.length, record.q_end - first - tokens, params_.ratio);
    return {.request = request,
            .first_token = first,
            .tokens = tokens,
            .later_tokens = record.q_end - first - 1,
            .length = record.length,
            .strips = keys > params_.top_k ? ceil_div(keys, kStripKeys) : 0,
            .is_alone = tokens == record.q_end - record.first_token};
  }

  __device__ void write_groups() {
    GroupStart end{};
    for (int index = thread_; index - thread_ < group_count_; index += kThreads) {
      Group group = index < group_count_ ? describe(index) : Group{};
      const GroupStart start{
          scan(group.tokens * group.strips, end.scratch, std::plus()),
          scan(group.strips > 0 ? group.strips + kGroupCost : 0, end.cost, std::plus())};
      if (index >= group_count_) continue;
      group.first_strip = static_cast<int>(start.scratch % params_.round_strips);
      params_.starts[index] = start;
      params_.plan.groups[index] = group;
      for (int token = 0; token < group.tokens; ++token) {
        params_.plan.rows[group.first_token + token] = {
            group.request, group.first_token + group.later_tokens + 1, group.length,
            group.first_strip + token * group.strips};
      }
    }
    if (thread_ == 0) params_.starts[group_count_] = end;
  }

  __device__ int first_group_of(int round) const {
    const std::int64_t start = std::int64_t{round} * params_.round_strips;
    if (round == 0) return 0;
    if (params_.starts[group_count_].scratch < start) return group_count_;
    return leading(group_count_, [&](int i) { return params_.starts[i].scratch < start; });
  }

  __device__ Share share_of(int round, int worker) const {
    const std::int64_t base = params_.starts[first_group_of(round)].cost;
    const std::int64_t cost = params_.starts[first_group_of(round + 1)].cost - base;
    const std::int64_t begin = base + cost * worker / params_.workers;
    const std::int64_t end = base + cost * (worker + 1) / params_.workers;
    if (begin == end) return {};
    const auto group_at = [&](std::int64_t point) {
      return leading(group_count_, [&](int i) { return params_.starts[i].cost <= point; }) - 1;
    };
    const auto strip_at = [&](int group, std::int64_t point) {
      return max(static_cast<int>(point - params_.starts[group].cost) - kGroupCost, 0);
    };
    const int first = group_at(begin);
    const int last = group_at(end - 1);
    return {params_.plan.groups[first], first, strip_at(first, begin), last, strip_at(last, end)};
  }

  __device__ void write_rounds() const {
    const std::int64_t last_start = params_.starts[max(group_count_ - 1, 0)].scratch;
    const int rounds = static_cast<int>(last_start / params_.round_strips) + 1;
    if (thread_ == 0) *params_.plan.rounds = rounds;
    for (int round = thread_; round <= params_.max_rounds; round += kThreads) {
      int token = round == 0 ? 0 : params_.max_tokens;
      if (round > 0 && round < rounds) {
        token = params_.plan.groups[first_group_of(round)].first_token;
      }
      params_.plan.round_tokens[round] = token;
    }
    for (int index = thread_; index < rounds * params_.workers; index += kThreads) {
      params_.plan.shares[index] = share_of(index / params_.workers, index % params_.workers);
    }
  }

  const PlanParams& params_;
  Scan::TempStorage& storage_;
  const int thread_;
  int group_count_ = 0;
};

}  // namespace latentia::detail::hopper::indexer
