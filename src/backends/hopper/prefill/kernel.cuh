// Prefill (MLA's expanded form) on Hopper. docs/prefill-kernel.md explains the design.
//
// Tiles   A block takes 128 queries of one head at a time, and walks their keys backwards from the
//         diagonal in steps of 128 keys (64 for 256-wide values). Queries and softmax weights stay
//         in registers. Two blocks may form a cluster, which takes 256 queries and loads each step
//         once for both by TMA multicast.
// Warps   Warp 0 schedules and loads queries, 1 loads keys, 2 loads values, and 3 clears padding
//         rows. Warps 4-7 and 8-11 are the math (consumer) warpgroups, with 64 queries each.
// Rings   Work (4 slots), queries (1), keys (2) and values (2) pass through ring buffers, with a
//         full and an empty mbarrier for each slot. A slot of keys or values is empty once every
//         math warp of the cluster has released it.
// Turns   The math warpgroups take turns at the tensor cores (ping-pong), using named barriers 1
//         and 2. In its turn, a warpgroup issues Q K^T for one step and P V for the step before.
//         It computes its softmax during the other warpgroup's turn.
#pragma once

#include "backends/cuda/ptx/stash.cuh"
#include "backends/hopper/prefill/load.cuh"
#include "backends/hopper/prefill/output.cuh"

namespace latentia::detail::hopper::prefill {

template <class Element, class Shape>
class MathWarp {
 public:
  __device__ MathWarp(const Params& params, Shared<Shape>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ void run() {
    if (warpgroup() == 1) pass_turn();
    for (unsigned item = 0;; ++item) {
      shared_.work_ring.wait_until_full(item);
      const Work& work = shared_.work[item % kWorkSlots];
      const int steps = warp_uniform(work.steps);
      if (steps == Work::kNoMore) break;
      const int idle_steps = warp_uniform(work.idle_steps);
      for (int step = 0; step < idle_steps; ++step) skip_step();

      float sums[Shape::kValue / 2] = {};
      Softmax<Element> softmax;
      shared_.query_ring.wait_until_full(item);
      if (steps > idle_steps) {
        attend(work, idle_steps, steps, sums, softmax);
      } else {
        release_queries();
      }

      if (warp_uniform(work.foreign_rows) < (warp_ + 1) * kWarpRows &&
          (warp_uniform(work.parts) == 1 ||
           merge_parts<Shape>(params_, work, warp_, sums, softmax))) {
        write_rows<Element>(params_, work, warp_, sums, softmax, shared_.output[warp_]);
      }
      __syncwarp();
      if (thread_lane() == 0) shared_.work_ring.empty[item % kWorkSlots].arrive();
    }
    // Warpgroup 1 has passed one more turn than warpgroup 0 has taken. Taking it completes the
    // named barrier before the block exits.
    if (warpgroup() == 0) take_turn();
  }

 private:
  static constexpr int kPanelProducts = kPanelColumns / kProductDepth;
  static constexpr bool kHoldsAllQueries = Shape::kHeldProducts == Shape::kScoreProducts;
  using Queries = std::uint32_t[Shape::kHeldProducts][4];
  using Scores = float[Shape::kStepKeys / 2];
  using Weights = std::uint32_t[Shape::kStepKeys / kProductDepth][4];
  using Sums = float[Shape::kValue / 2];

  __device__ void attend(const Work& work, int first_step, int steps, Sums& sums,
                         Softmax<Element>& softmax) {
    Queries queries;
    Scores scores;
    Weights weights;
    float shrink[2];
    int first_key = warp_uniform(work.key_end) - (first_step + 1) * Shape::kStepKeys;
    const int last_first_key = first_key - (steps - first_step - 1) * Shape::kStepKeys;
    const int visible_keys = warp_uniform(work.visible_keys) + warp_ * kWarpRows;
    read_queries(queries);
    if (kHoldsAllQueries) release_queries();

    shared_.key_ring.wait_until_full(use_);
    take_turn();
    start_scores(queries, scores);
    pass_turn();
    wait_for_products();
    pin(scores);
    release(shared_.key_ring, use_);
    if (visible_keys < first_key + Shape::kStepKeys) mask_future(scores, visible_keys - first_key);
    if (first_key < 0) mask_before(scores, -first_key);
    softmax.follow(scores, params_.log2_scale, shrink);
    softmax.weigh(scores, params_.log2_scale);
    pack_weights(scores, weights);

    Stash<Shape::kValue / 2, 2, Shape::kStepKeys> stash;
    const auto each_sum = [&](auto visit) { visit_sums(sums, visit); };
    int done = 0;
    while (first_key != last_first_key) {
      first_key -= Shape::kStepKeys;
      shared_.key_ring.wait_until_full(use_ + 1);
      ++use_;
      take_turn();
      start_scores(queries, scores);
      shared_.value_ring.wait_until_full(use_ - 1);
      start_values(weights, sums, use_ - 1);
      pass_turn();

      wait_for_products<1>();
      pin(scores);
      release(shared_.key_ring, use_);
      if (Shape::kStepKeys < kTileRows && visible_keys < first_key + Shape::kStepKeys) {
        mask_future(scores, visible_keys - first_key);
      }
      if (first_key < 0) mask_before(scores, -first_key);
      const bool moved = softmax.follow(scores, params_.log2_scale, shrink);
      softmax.weigh(scores, params_.log2_scale);
      pin(scores);

      finish_values(weights, sums, use_ - 1);
      if (stash.is_due(++done) || moved) {
        stash.fold(done, false, each_sum);
        for (int row = 0; row < 2; ++row)
          shrink[row] = stash.rescale(done, row, moved ? shrink[row] : 1);
#pragma unroll
        for (int index = 0; index < Shape::kValue / 2; ++index)
          sums[index] *= shrink[row_of(index)];
      }
      pack_weights(scores, weights);
    }

    if (!kHoldsAllQueries) release_queries();
    shared_.value_ring.wait_until_full(use_);
    take_turn();
    start_values(weights, sums, use_);
    pass_turn();
    finish_values(weights, sums, use_);
    stash.fold(done + 1, true, each_sum);
    ++use_;
  }

  __device__ void read_queries(Queries& queries) const {
    const int row = warp_ * kWarpRows + thread_lane() % kWarpRows;
#pragma unroll
    for (int product = 0; product < Shape::kHeldProducts; ++product) {
      const int chunk = product % kPanelProducts * 2 + thread_lane() / kWarpRows;
      load_matrices(
          queries[product],
          shared_address(shared_.queries.bytes[product / kPanelProducts]) + swizzled(row, chunk));
    }
  }

  __device__ void start_scores(Queries& queries, Scores& scores) const {
    using Rows = SharedOperand<Summed::along_rows>;
    const Rows keys =
        Rows(shared_address(shared_.keys)).offset(use_ % kStages * sizeof(shared_.keys[0]));
    const Rows shared_queries = Rows(shared_address(&shared_.queries))
                                    .offset(warpgroup() * kWarpgroupRows * kPanelRowBytes);
    pin(queries);
    begin_products();
#pragma unroll
    for (int product = 0; product < Shape::kScoreProducts; ++product) {
      const int panel = product / kPanelProducts;
      const int step = product % kPanelProducts;
      const Rows key = keys.offset(panel * Shape::kPanelBytes).step(step);
      if (product < Shape::kHeldProducts) {
        multiply<Element>(scores, queries[product], key, product > 0);
      } else {
        const Rows query = shared_queries.offset(panel * kTileRows * kPanelRowBytes).step(step);
        multiply<Element>(scores, query, key, true);
      }
    }
    commit_products();
  }

  __device__ void start_values(Weights& weights, Sums& sums, unsigned use) const {
    const auto values =
        SharedOperand<Summed::down_columns>(shared_address(shared_.values), Shape::kPanelBytes)
            .offset(use % kStages * sizeof(shared_.values[0]));
    pin(weights);
    pin(sums);
    begin_products();
#pragma unroll
    for (int product = 0; product < Shape::kStepKeys / kProductDepth; ++product) {
      multiply<Element>(sums, weights[product], values.step(product), true);
    }
    commit_products();
  }

  __device__ void finish_values(Weights& weights, Sums& sums, unsigned use) const {
    wait_for_products();
    pin(sums);
    pin(weights);
    release(shared_.value_ring, use);
  }

  // A wgmma accumulator has the same register layout as the A operand, so no shuffle is needed.
  __device__ static void pack_weights(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int pair = 0; pair < Shape::kStepKeys / 4; ++pair) {
      weights[pair / 4][pair % 4] = pack_pair<Element>(scores[2 * pair], scores[2 * pair + 1]);
    }
  }

  // Waits for a step that only the cluster's other block needs, and releases it unused.
  __device__ void skip_step() {
    shared_.key_ring.wait_until_full(use_);
    __syncwarp();
    release(shared_.key_ring, use_);
    shared_.value_ring.wait_until_full(use_);
    __syncwarp();
    release(shared_.value_ring, use_);
    ++use_;
  }

  __device__ void release(Ring<kStages>& ring, unsigned use) const {
    if (thread_lane() < params_.cluster_blocks) {
      arrive_in_block(ring.empty[use % kStages], thread_lane());
    }
  }

  __device__ void release_queries() const {
    __syncwarp();
    if (thread_lane() == 0) shared_.query_ring.empty[0].arrive();
  }

  [[nodiscard]] __device__ int warpgroup() const { return warp_ / (kMathWarps / 2); }
  __device__ void take_turn() const { sync_threads(1 + warpgroup(), 2 * kWarpgroupThreads); }
  __device__ void pass_turn() const { arrive_threads(2 - warpgroup(), 2 * kWarpgroupThreads); }

  const Params& params_;
  Shared<Shape>& shared_;
  const int warp_;
  unsigned use_ = 0;  // How many steps have gone through the key and value rings.
};

template <class Element, class Shape>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_kernel(const __grid_constant__ Params params) {
  constexpr int kMathRegisters = 240;
  constexpr int kFeedRegisters = 504 - 2 * kMathRegisters;
  constexpr int kFeedWarps = kWarpgroupThreads / kWarpThreads;
  extern __shared__ __align__(kPanelAlignment) std::byte shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Shape>*>(shared_bytes);
  const int warp = warp_uniform(static_cast<int>(threadIdx.x / kWarpThreads));

  if (threadIdx.x == 0) {
    shared.work_ring.init(kMathWarps + 2);
    shared.query_ring.init(kMathWarps);
    shared.key_ring.init(kMathWarps * params.cluster_blocks);
    shared.value_ring.init(kMathWarps * params.cluster_blocks);
    shared.ticket_wanted.init(params.cluster_blocks);
    shared.ticket_sent.init(1);
    publish_barriers();
  } else if (threadIdx.x == kWarpThreads) {
    prefetch_map(params.q);
    prefetch_map(params.k_nope);
    prefetch_map(params.k_rope);
    prefetch_map(params.v);
  }
  __syncthreads();
  if (params.cluster_blocks > 1) sync_cluster();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp < kFeedWarps) {
    lower_register_limit<kFeedRegisters>();
    if (warp == 0) {
      run_schedule(params, shared);
    } else if (warp == 1) {
      if (elect_one()) stream_operand<Shape, Operand::keys>(params, shared);
    } else if (warp == 2) {
      if (elect_one()) stream_operand<Shape, Operand::values>(params, shared);
    } else {
      clear_padding<Shape>(params);
    }
    __syncwarp();
  } else {
    raise_register_limit<kMathRegisters>();
    MathWarp<Element, Shape>(params, shared, warp - kFeedWarps).run();
  }
  // A block must not exit while the other block may still arrive at its barriers.
  if (params.cluster_blocks > 1) sync_cluster();
}

}  // namespace latentia::detail::hopper::prefill
