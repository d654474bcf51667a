// The indexer's scores, on the FP8 tensor cores, straight from the paged cache.
//
// Tiles:    64 keys x 128 heads, of 2, 4 or 8 tokens, in each of up to two passes. A lone token has
//           only as many columns as heads. The keys come from registers (key_ring.cuh), and the
//           queries stay in shared memory (queries.cuh).
// Warps:    two warpgroups, with the same queries and different keys. Each has two accumulators,
//           and takes the ReLU and the sum over heads of one while a product fills the other.
// Barriers: only around the loading of a group's queries.
#pragma once

#include "backends/hopper/indexer/key_ring.cuh"
#include "backends/hopper/indexer/queries.cuh"
#include "backends/interface/indexer_kernel.hpp"

namespace latentia::detail::hopper::indexer {

constexpr int kScorerThreads = kScorerWarps * kWarpThreads;

struct ScoreParams {
  Round round;
  PagedKeys keys;
  Queries queries;
};

// What a thread holds of one pass.
template <int kHeads, int kColumns>
class Pass {
  static constexpr int kLaneColumns = kColumns / 4;
  static constexpr int kQuarterHeads = kHeads / 4;

 public:
  static constexpr int kTokens = kColumns / kHeads;
  using Products = float[kColumns / 2];

  __device__ Pass(const Round& round, const Group& group, const PassQueries<kHeads>& queries,
                  int pass, int first_key)
      : round_(round), panel_(shared_address(queries.panel)) {
    const int first_head = thread_lane() % 4 * kLaneColumns;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) weights_[i] = queries.weights[first_head + i];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = pass * kTokens + first_head / kHeads + i;
      const bool writes = token < group.tokens && first_head % kHeads == 0;
      visible_[i] =
          visible_index_keys(group.length, group.later_tokens - token, round.ratio) - first_key;
      index_[i] =
          writes ? (group.first_strip + token * group.strips) * kStripKeys + first_key : kIdle;
    }
  }

  // Each quarter of a token's heads, for each of the thread's two keys.
  using Sums = float[kLaneColumns / kQuarterHeads][2];

  // Starts a product.
  __device__ void multiply(Products& products, SliceOperand& keys) const {
    pin(keys);
    pin(products);
    begin_products();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      multiply_e4m3(products, keys[step], panel_.step(step), step > 0);
    }
    commit_products();
  }

  __device__ void add_heads(Products& products, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; ++i) {
      const int column = i / 2;
      float& product = products[column / 2 * 4 + i % 2 * 2 + column % 2];
      float& sum = sums[column / kQuarterHeads][i % 2];
      asm volatile("" : "+f"(product));
      // Twice the ReLU. Unlike a maximum, a sum runs at the full rate, and keeps a NaN.
      sum = fmaf(weights_[column], product + fabsf(product), sum);
      asm volatile("" : "+f"(sum));
    }
  }

  // Keys that a token does not see get the lowest rank.
  __device__ void write_ranks(const Sums& sums, int slice, float2 scales) const {
    const int key = slice * kSliceKeys;
#pragma unroll
    for (int token = 0; token < kLaneTokens; ++token) {
      const uint2 scored{rank(score(sums, token, 0) * scales.x),
                         rank(score(sums, token, 1) * scales.y)};
      const uint2 ranks{key < visible_[token] ? scored.x : 0,
                        key + 1 < visible_[token] ? scored.y : 0};
      unsigned highest = max(ranks.x, ranks.y);
      highest = max(highest, __shfl_xor_sync(kAllLanes, highest, 4));
      highest = max(highest, __shfl_xor_sync(kAllLanes, highest, 8));
      unsigned index = index_[token];
      // Addresses that were worked out ahead would not fit in the registers.
      if (kTokens > 2) asm volatile("" : "+r"(index));
      const bool writes = index_[token] >= 0;
      store_global_if(writes, round_.ranks + index + key, ranks);
      // Four lanes store the same word.
      store_global_if(writes, round_.run_ranks + index / kRunKeys + key / kRunKeys, highest);
    }
  }

  __device__ void next_strip() {
#pragma unroll
    for (int token = 0; token < kLaneTokens; ++token) {
      visible_[token] -= kStripKeys;
      index_[token] += kStripKeys;
    }
  }

 private:
  static constexpr int kIdle = std::numeric_limits<int>::min();
  static constexpr int kLaneHeads = kHeads < kLaneColumns ? kHeads : kLaneColumns;
  static constexpr int kLaneTokens = kLaneColumns / kLaneHeads;

  // One more than rank_of(). The product is any NaN as 0x7fffffff, which thus wraps to zero.
  __device__ static std::uint32_t rank(float product) {
    const std::uint32_t bits = __float_as_uint(product);
    return __float_as_int(product) < 0 ? 1 - bits : bits + 0x80000001U;
  }

  // Each quarter of the heads is summed in order, and then the quarters in pairs, whichever lanes
  // hold them. A score thus has the same bits in a product of any width.
  __device__ static float score(const Sums& sums, int token, int key) {
    constexpr int kQuarters = kLaneHeads / kQuarterHeads;
    const auto quarter = [&](int index) {
      return sums[token * kQuarters + index % kQuarters][key];
    };
    const auto with_lane = [](float sum, int distance) {
      return sum + __shfl_xor_sync(kAllLanes, sum, distance);
    };
    if (kQuarters == 1) return with_lane(with_lane(quarter(0), 1), 2);
    if (kQuarters == 2) return with_lane(quarter(0) + quarter(1), 1);
    return (quarter(0) + quarter(1)) + (quarter(2) + quarter(3));
  }

  const Round& round_;
  const SharedOperand<Summed::along_rows> panel_;
  float weights_[kLaneColumns];
  // Both are of the thread's first key in the strip.
  int visible_[kLaneTokens];  // The keys that the token sees from there on.
  int index_[kLaneTokens];    // In the scratch; negative unless this thread writes the token.
};

template <int kHeads, bool kWholeSlices>
class Scorer {
  using Ring = KeyRing<kWholeSlices>;
  using OwnPass = Pass<kHeads, kPassColumns>;
  using LonePass = Pass<kHeads, kHeads>;

 public:
  struct Shared {
    PassQueries<kHeads> queries[kPasses];
    typename Ring::Shared rings[kScorerWarps];
  };

  __device__ static void score(const ScoreParams& params, Shared& shared, const Group& group,
                               int begin, int end) {
    const Round& round = params.round;
    const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpThreads);
    const int side = warp / kWarpgroupWarps;
    Ring ring(params.keys, shared.rings[warp], group, begin,
              min(group.length / round.ratio, end * kStripKeys), warp);
    __syncthreads();  // The last group's products have ended.
    const int skipped = side * OwnPass::kTokens;
    const int first_token = group.first_token + skipped;
    const int tokens = warp_uniform(group.tokens);
    const int live_tokens = min(tokens - skipped, round.tokens - first_token);
    if (tokens == 1) {
      if (side == 0)
        shared.queries[0].template load<kHeads>(params.queries, first_token, live_tokens);
    } else if (skipped < tokens) {
      shared.queries[side].template load<kPassColumns>(params.queries, first_token, live_tokens);
    }
    fence_async_proxy();
    __syncthreads();

    const int first_key = begin * kStripKeys + warp * kWarpKeys + thread_lane() / 4 * 2;
    if (tokens == 1) {
      LonePass only(round, group, shared.queries[0], 0, first_key);
      score_strips<false>(ring, begin, end, only, only);
    } else if (OwnPass first(round, group, shared.queries[0], 0, first_key);
               tokens <= OwnPass::kTokens) {
      score_strips<false>(ring, begin, end, first, first);
    } else {
      OwnPass second(round, group, shared.queries[1], 1, first_key);
      score_strips<true>(ring, begin, end, first, second);
    }
    Ring::drain();
  }

 private:
  // A step is one pass over one slice. The product after the last step is of zeros, and not used.
  template <bool kHasSecond, class AnyPass>
  __device__ static void score_strips(Ring& ring, int begin, int end, AnyPass& first,
                                      AnyPass& second) {
    constexpr int kSlicePasses = kHasSecond ? 2 : 1;
    typename AnyPass::Products products[2];
    SliceOperand keys;
    ring.read(0, keys);
    first.multiply(products[0], keys);
    ring.refill(0);
    wait_for_products();
#pragma unroll 1
    for (int strip = begin; strip < end; ++strip) {
      for_each_constant<kStripSlices * kSlicePasses>([&](auto step) {
        constexpr int kSlice = step / kSlicePasses;
        constexpr int kNextSlice = (kSlice + 1) % kStripSlices;
        constexpr bool kEndsSlice = (step + 1) % kSlicePasses == 0;
        const AnyPass& summed = kEndsSlice ? second : first;
        const AnyPass& multiplied = kEndsSlice ? first : second;
        const float2 scales = ring.scales(strip, kSlice);
        if (kEndsSlice) ring.read(kNextSlice, keys);
        typename AnyPass::Sums sums = {};
        multiplied.multiply(products[(step + 1) % 2], keys);
        // The addresses of odd pages leave no registers for the compiler to mix the two.
        if (!kWholeSlices) keep_order();
        summed.add_heads(products[step % 2], sums);
        if (kEndsSlice) ring.refill(kNextSlice);
        summed.write_ranks(sums, kSlice, scales);
        wait_for_products();
      });
      first.next_strip();
      if (kHasSecond) second.next_strip();
    }
  }
};

template <int kHeads, bool kWholeSlices>
__global__ void __launch_bounds__(kScorerThreads, 1)
    score_keys(const __grid_constant__ ScoreParams params) {
  using Kernel = Scorer<kHeads, kWholeSlices>;
  extern __shared__ __align__(kPanelAlignment) std::byte scorer_memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(scorer_memory);
  const PlanView& plan = params.round.plan;
  fetch_parameters(params);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Share& share = plan.shares[params.round.index * gridDim.x + blockIdx.x];
  Group group = share.first;
  int index = share.first_group;
  int begin = share.begin;
  if (warp_uniform(params.round.index >= *plan.rounds)) return;
  while (true) {
    const bool is_last = warp_uniform(index == share.last_group);
    const int end = warp_uniform(is_last ? share.end : group.strips);
    begin = warp_uniform(begin);
    if (begin < end) Kernel::score(params, shared, group, begin, end);
    if (is_last) return;
    group = plan.groups[++index];
    begin = 0;
  }
}

}  // namespace latentia::detail::hopper::indexer
