// The indexer's top-k. A block takes one token at a time, and writes its picks in order of
// position.
//
// The best k keys all lie in the k runs with the best maxima: a key of any other run loses to one
// key of each of those. So a long row is chosen from in levels, first among its runs and then among
// the keys of the chosen runs, and most of its ranks are never read. A very long row starts one
// level higher, with runs of runs. The ranks of each level fit in the block's registers.
#pragma once

#include "backends/hopper/indexer/key_ring.cuh"
#include "backends/hopper/indexer/top_ranks.cuh"
#include "backends/interface/indexer_kernel.hpp"

namespace latentia::detail::hopper::indexer {

struct SelectParams {
  Round round;
  PagedKeys keys;
  Strided<int> picked;
  FaultWord* fault;
  int top_k;
  int spare_runs;  // A level may choose so many more than top_k, which often saves it a step.
  bool slots;
};

// A block must hold the keys of top_k runs, or else a whole row. With kLeastFullThreads it also
// holds the highest level of any row.
constexpr int kMostSelectorThreads = kMaxGpuTopK * kRunKeys / kThreadRanks;
constexpr int kLeastFullThreads = kMaxGpuIndexerContext / (kThreadRanks * kRunKeys * kRunKeys);

class Selector {
 public:
  // Two lists of chosen positions follow it, and then the ranks of the runs of runs.
  using Shared = TopRanks::Shared;

  static constexpr std::size_t shared_bytes(int most_chosen, int most_keys) {
    const int highest_level = ceil_div(most_keys, kStripKeys) * kStripRuns / kRunKeys;
    return sizeof(Shared) + (2 * list_size(most_chosen) + highest_level) * sizeof(int);
  }

  __device__ Selector(const SelectParams& params, Shared& shared)
      : params_(params), lists_(reinterpret_cast<int*>(&shared + 1)), top_(shared) {}

  __device__ void select(int token, const Row& row) const {
    const int top_k = params_.top_k;
    const int keys = warp_uniform(keys_of(token, row));
    wait_for_previous_kernel();
    int count = keys;
    if (keys > top_k) {
      count = list_best(row, keys) ? top_k : 0;
    } else if (any_in_block(meets_bad_metadata(row))) {
      count = 0;
    }
    write(token, row, count, keys > top_k);
  }

  // A prompt's ranks do not stay in L2, so the next token's first level is sent for early.
  __device__ void prefetch(int token, const Row& row) const {
    const int keys = keys_of(token, row);
    const Level level = first_level(keys);
    const int first = static_cast<int>(threadIdx.x) * kThreadRanks;
    if (keys > params_.top_k && level.height < 2 && first < level.count) {
      prefetch_line(ranks_of(row, level.height) + first);
    }
  }

 private:
  static constexpr int kRunShift = 3;
  static constexpr int kRunQuads = kRunKeys / kQuadRanks;
  static_assert(kRunKeys == 1 << kRunShift);
  static constexpr int kWarpRanks = kWarpThreads * kThreadRanks;
  static constexpr int kQuadStride = kWarpThreads * kQuadRanks;  // Between a thread's quads.

  static constexpr std::uint32_t kAboveTies = 2 * kMaxGpuIndexerContext;

  struct Level {
    int height;      // 0 for keys, 1 for runs, and 2 for runs of runs.
    int count;       // Of the ranks to choose from.
    bool is_listed;  // Whether those lie in the runs that the level above chose, or are all.
  };

  static constexpr int list_size(int most_chosen) {
    constexpr unsigned kWarpRuns = kWarpRanks / kRunKeys;
    return (most_chosen + kWarpRuns - 1) / kWarpRuns * kWarpRuns;
  }

  // The second vote tells the compiler that the warp stays together.
  __device__ static bool any_in_block(bool holds) {
    return __any_sync(kAllLanes, __syncthreads_or(holds));
  }

  __device__ int* list_of(int height) const {
    return lists_ + (height & 1) * list_size(params_.top_k + params_.spare_runs);
  }

  __device__ std::uint32_t* ranks_of(const Row& row, int height) const {
    const Round& round = params_.round;
    if (height == 0) return round.ranks + row.first_strip * kStripKeys;
    if (height == 1) return round.run_ranks + row.first_strip * kStripRuns;
    return reinterpret_cast<std::uint32_t*>(lists_ +
                                            2 * list_size(params_.top_k + params_.spare_runs));
  }

  __device__ int keys_of(int token, const Row& row) const {
    return visible_index_keys(row.length, max(row.q_end - 1 - token, 0), params_.round.ratio);
  }

  __device__ static Level first_level(int keys) {
    const int capacity = static_cast<int>(blockDim.x) * kThreadRanks;
    const int height = (keys > capacity ? 1 : 0) + (keys > capacity * kRunKeys ? 1 : 0);
    return {height, ((keys - 1) >> kRunShift * height) + 1, false};
  }

  // False if the request is bad.
  __device__ bool list_best(const Row& row, int keys) const {
    const int top_k = params_.top_k;
    Level level = first_level(keys);
    if (level.height == 2) note_runs_of_runs(row, level.count);
    RankRange range{};
#pragma unroll 1
    while (true) {
      HeldRanks held = load(row, level);
      if (!level.is_listed) {
        const std::uint32_t sample = TopRanks::sample(ranks_of(row, level.height), level.count);
        const bool is_bad = meets_bad_metadata(row);
        top_.sort_samples(sample);
        if (any_in_block(is_bad)) return false;
        range = top_.guess(top_k, level.count);
      }
      const Threshold chosen = choose(held, level, range, (keys - 1) >> kRunShift * level.height);
      if (level.height == 0) return true;
      range = top_.guess_from(chosen.rank);
      level = {level.height - 1, (top_k + chosen.excess) * kRunKeys, true};
    }
  }

  // It goes on to the end of a strip, where the scorer has left the lowest rank.
  __device__ void note_runs_of_runs(const Row& row, int count) const {
    const auto* quads = reinterpret_cast<const uint4*>(ranks_of(row, 1));
    const int end = ceil_div(count, kQuadRanks) * kQuadRanks;
#pragma unroll 4
    for (int base = 0; base < end; base += blockDim.x) {
      const int run = min(base + static_cast<int>(threadIdx.x), end - 1);
      const uint4 first = quads[run * kRunQuads];
      const uint4 second = quads[run * kRunQuads + 1];
      ranks_of(row, 2)[run] = max(max(max(first.x, first.y), max(first.z, first.w)),
                                  max(max(second.x, second.y), max(second.z, second.w)));
    }
    __syncthreads();
  }

  __device__ bool holds(const Level& level, int quad) const {
    const int left = level.count - top_.warp() * kWarpRanks - lane_index() * kQuadRanks;
    return quad * kQuadStride < left;
  }

  // Where in the level's ranks one of this thread's quads starts.
  __device__ unsigned start_of(const Level& level, int quad) const {
    const unsigned lane = lane_index();
    unsigned run = (top_.warp() * kWarpRanks + quad * kQuadStride) / kRunKeys + lane / kRunQuads;
    if (level.is_listed) run = list_of(level.height + 1)[run];
    return run * kRunKeys + lane % kRunQuads * kQuadRanks;
  }

  // Spare registers get the lowest rank.
  __device__ HeldRanks load(const Row& row, const Level& level) const {
    const std::uint32_t* ranks = ranks_of(row, level.height);
    HeldRanks held;
    held.is_active = top_.warp() * kWarpRanks < level.count;
    if (!held.is_active) return held;
#pragma unroll
    for (int quad = 0; quad < kThreadQuads; ++quad) {
      const auto* source = reinterpret_cast<const uint4*>(ranks + start_of(level, quad));
      const uint4 four = holds(level, quad) ? *source : uint4{};
      memcpy(held.ranks + quad * kQuadRanks, &four, sizeof(four));
    }
    return held;
  }

  // Ranks those that equal `tie` by their positions, between all the higher and all the lower.
  __device__ void break_ties(HeldRanks& held, const Level& level, std::uint32_t tie) const {
#pragma unroll
    for (int quad = 0; quad < kThreadQuads; ++quad) {
      const unsigned start = start_of(level, quad);
      const unsigned first = holds(level, quad) ? kAboveTies - 1 - start : kQuadRanks;
#pragma unroll
      for (int i = 0; i < kQuadRanks; ++i) {
        std::uint32_t& rank = held.ranks[quad * kQuadRanks + i];
        rank = rank > tie ? kAboveTies : rank == tie ? first - i : 0;
      }
    }
  }

  // Lists in order the positions of the ranks from `least` on. A byte counts those of each quad, so
  // two sums over the lanes serve all eight. Plain C++ takes twice the instructions of the PTX.
  __device__ void list(const HeldRanks& held, const Level& level, std::uint32_t least) const {
    constexpr int kWords = kThreadQuads / 4;
    unsigned before[kWords] = {};
    unsigned totals[kWords] = {};
    unsigned all = 0;
    if (held.is_active) {
#pragma unroll
      for (int i = 0; i < kThreadRanks; ++i) {
        const int quad = i / kQuadRanks;
        asm("{ .reg .pred p; setp.ge.u32 p, %1, %2; @p add.u32 %0, %0, %3; }"
            : "+r"(before[quad / 4])
            : "r"(held.ranks[i]), "r"(least), "r"(1 << quad % 4 * 8));
      }
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const unsigned through = TopRanks::sum_through(before[word]);
        before[word] = through - before[word];
        totals[word] = __shfl_sync(kAllLanes, through, kWarpThreads - 1);
        all = __dp4a(totals[word], 0x01010101U, all);
      }
    }
    std::uint32_t first =
        shared_address(list_of(level.height) + top_.sum_of_earlier_warps(all, 0, blockDim.x));
    if (held.is_active) {
#pragma unroll
      for (int quad = 0; quad < kThreadQuads; ++quad) {
        const unsigned start = start_of(level, quad);
        const unsigned in_bytes = sizeof(int) << quad % 4 * 8;
        std::uint32_t next = __dp4a(before[quad / 4], in_bytes, first);
        first = __dp4a(totals[quad / 4], in_bytes, first);
#pragma unroll
        for (int i = 0; i < kQuadRanks; ++i) {
          asm volatile(
              "{ .reg .pred p; setp.ge.u32 p, %1, %2; @p st.shared.u32 [%0], %3;\n"
              "@p add.u32 %0, %0, 4; }"
              : "+r"(next)
              : "r"(held.ranks[quad * kQuadRanks + i]), "r"(least), "r"(start + i)
              : "memory");
        }
      }
    }
    __syncthreads();
  }

  // Lists the best top_k and any excess, and returns a rank that none of them is below. Too many
  // ties at the threshold are ranked anew by their positions, up to `last`, and chosen from again.
  __device__ Threshold choose(HeldRanks& held, const Level& level, RankRange range,
                              int last) const {
    int spare = level.height == 0 ? 0 : params_.spare_runs;
    std::uint32_t floor = 0;
#pragma unroll 1
    for (bool ranks_ties = false;; ranks_ties = true) {
      const Threshold threshold = top_.find(held, params_.top_k, spare, range);
      if (!ranks_ties) floor = threshold.rank;
      if (threshold.excess <= (threshold.rank > 0 ? spare : 0)) {
        list(held, level, threshold.rank);
        return {floor, threshold.excess};
      }
      if (held.is_active) break_ties(held, level, floor);
      range = {kAboveTies - 1 - last, kAboveTies - 1};
      if (floor == 0) spare = 0;  // The spare registers are among these ties.
    }
  }

  // Each thread looks at some of the request's pages, and reports what it finds.
  __device__ bool meets_bad_metadata(const Row& row) const {
    const PagedKeys& keys = params_.keys;
    if (row.q_end > params_.round.tokens) {
      if (threadIdx.x == 0) report(params_.fault, FaultKind::q_indptr, row.request, row.q_end);
      return true;
    }
    const int last_key = row.length / params_.round.ratio - 1;
    const int entries = warp_uniform(last_key < 0 ? 0 : keys.page_size.quotient(last_key) + 1);
    if (top_.warp() * kWarpThreads >= entries) return false;
    const int* table = keys.block_table.at(row.request);
    unsigned largest = 0;
#pragma unroll 1
    for (int base = 0; base < entries; base += 4 * blockDim.x) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int entry = min(base + i * blockDim.x + threadIdx.x, entries - 1U);
        largest = max(largest, static_cast<unsigned>(__ldg(table + entry)));
      }
    }
    if (keys.has(static_cast<int>(largest))) return false;
    report(params_.fault, FaultKind::page, row.request, static_cast<int>(largest));
    return true;
  }

  // The first `count` picks are the listed keys or the first ones, and the others are -1.
  __device__ void write(int token, const Row& row, int count, bool is_listed) const {
    const PagedKeys& keys = params_.keys;
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int base = 0; base < params_.top_k; base += kAtOnce * blockDim.x) {
      const auto place = [&](int i) -> int { return base + i * blockDim.x + threadIdx.x; };
      int picks[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        picks[i] = place(i) >= count ? -1 : is_listed ? list_of(0)[place(i)] : place(i);
      }
      if (params_.slots) {
        const int* table = keys.block_table.at(row.request);
#pragma unroll
        for (int& pick : picks) {
          const int page = pick < 0 ? 0 : __ldg(table + keys.page_size.quotient(pick));
          if (pick >= 0) pick = page * keys.page_size.value() + keys.offset_of(pick);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        store_global_if(place(i) < params_.top_k, params_.picked.at(token) + place(i),
                        static_cast<std::uint32_t>(picks[i]));
      }
    }
  }

  const SelectParams& params_;
  int* const lists_;
  const TopRanks top_;
};

__global__ void __launch_bounds__(kMostSelectorThreads)
    select_keys(const __grid_constant__ SelectParams params) {
  extern __shared__ __align__(sizeof(uint4)) std::byte selector_memory[];
  const Round& round = params.round;
  fetch_parameters(params);
  let_next_kernel_start();
  // The scorer lets this kernel start only once the plan is complete, so only the ranks and the
  // output must wait.
  int token =
      warp_uniform(round.index == 0 ? 0 : round.plan.round_tokens[round.index]) + blockIdx.x;
  Row row = round.plan.rows[min(token, round.tokens - 1)];
  const int end = min(warp_uniform(round.plan.round_tokens[round.index + 1]), round.tokens);
  const Selector selector(params, *reinterpret_cast<Selector::Shared*>(selector_memory));
#pragma unroll 1
  while (token < end) {
    selector.select(token, {warp_uniform(row.request), warp_uniform(row.q_end),
                            warp_uniform(row.length), warp_uniform(row.first_strip)});
    token += gridDim.x;
    if (token >= end) break;
    row = round.plan.rows[token];
    if (const int later = token + gridDim.x; later < end) {
      selector.prefetch(later, round.plan.rows[later]);
    }
    __syncwarp();
  }
  wait_for_previous_kernel();  // The next kernel waits for this one alone.
}

}  // namespace latentia::detail::hopper::indexer
