// A block's exact choice of the highest among ranks that its threads hold in registers.
//
// A histogram over a guessed range finds the bin in which the wanted ranks end, and the few ranks
// of that bin are then compared with each other. A crowded bin gets a histogram of its own. However
// the ranks are distributed, four histograms are enough.
#pragma once

#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::hopper::indexer {

using namespace gpu;  // NOLINT(google-build-using-namespace): Hopper builds on the shared layer

constexpr int kQuadRanks = 4;
constexpr int kThreadQuads = 8;
constexpr int kThreadRanks = kThreadQuads * kQuadRanks;

// Both ends are inside.
struct RankRange {
  std::uint32_t low;
  std::uint32_t high;
};

// The wanted ranks are those from `rank` on, less `excess` of the lowest.
struct Threshold {
  std::uint32_t rank;
  int excess;
};

struct HeldRanks {
  std::uint32_t ranks[kThreadRanks];  // None is the highest 32-bit number.
  bool is_active;                     // The same in a whole warp. An idle one holds nothing.
};

class TopRanks {
 public:
  // Only these read a histogram, since each warp that does costs as many instructions.
  static constexpr int kReaders = 256;

 private:
  static constexpr int kBins = 2048;
  static constexpr std::uint32_t kOctave = 1 << 23;  // From a score's rank to that of twice it.
  static constexpr int kSamples = kWarpThreads;
  static constexpr int kMostRivals = kWarpThreads;
  static constexpr int kReaderBins = kBins / kReaders;
  static constexpr int kReaderBarrier = 1;

  // The bin in which the wanted ranks end.
  struct alignas(16) Boundary {
    int bin;
    int wanted;
    int count;
  };

 public:
  struct Shared {
    alignas(16) int bins[kBins];  // Zeros between histograms.
    Boundary boundary;
    int warp_sums[kWarpThreads];
    std::uint32_t samples[kSamples];  // Highest first.
    std::uint32_t rivals[kMostRivals];
    int rival_count;
  };

  // A barrier must follow.
  __device__ explicit TopRanks(Shared& shared)
      : shared_(shared), warp_(warp_uniform(threadIdx.x / kWarpThreads)) {
    if (threadIdx.x < kReaders) clear(threadIdx.x * kReaderBins);
  }

  __device__ static std::uint32_t sample(const std::uint32_t* ranks, int count) {
    return ranks[lane_index() * (count - 1) / (kSamples - 1)];
  }

  // A barrier must come before guess().
  __device__ void sort_samples(std::uint32_t own) const {
    const int lane = lane_index();
#pragma unroll 1
    for (int index = warp_; index < kSamples; index += blockDim.x / kWarpThreads) {
      const std::uint32_t rank = __shfl_sync(kAllLanes, own, index);
      const unsigned before = __ballot_sync(kAllLanes, own > rank || (own == rank && lane < index));
      if (lane == 0) shared_.samples[__popc(before)] = rank;
    }
  }

  // A range in which the threshold is very likely to lie. Ranks crowd around a score of zero, so it
  // stays within a factor of 16 of the likeliest score.
  __device__ RankRange guess(int wanted, int count) const {
    constexpr int kSpareSamples = 8;  // About three standard deviations.
    constexpr std::uint32_t kMostReach = 4 * kOctave;
    const int likeliest = min(warp_uniform(__fdividef(wanted * kSamples, count)), kSamples - 1);
    const int last = likeliest + kSpareSamples;
    const std::uint32_t middle = sorted_sample(likeliest);
    const std::uint32_t below = middle - (last < kSamples ? sorted_sample(last) : 0);
    const std::uint32_t above = likeliest < kSpareSamples ? below : 0;
    return {middle - min(below, kMostReach),
            middle + min(min(max(sorted_sample(0) - middle, above), kMostReach), ~middle)};
  }

  // The same, once the threshold is known to be little more than `floor`.
  __device__ RankRange guess_from(std::uint32_t floor) const {
    return {floor, max(sorted_sample(0), floor + min(kOctave / 4, ~floor))};
  }

  // If the excess is more than `spare`, all of it equals the threshold.
  __device__ Threshold find(const HeldRanks& held, int wanted, int spare, RankRange range) const {
#pragma unroll 1
    while (true) {
      // The first and the last bin take all that lies outside the range.
      const int shift = 32 - __clz((range.high - range.low) / (kBins - 2));
      const std::uint32_t origin = range.low - min(range.low, 1U << shift);
      if (held.is_active) count(held, origin, shift);
      __syncthreads();
      if (warp_ < kReaders / kWarpThreads) find_boundary(wanted);
      __syncthreads();
      const Boundary noted = shared_.boundary;
      const Boundary boundary{warp_uniform(noted.bin), warp_uniform(noted.wanted),
                              warp_uniform(noted.count)};
      const std::uint32_t start = origin + (boundary.bin << shift);
      range = {boundary.bin == 0 ? 0 : start,
               boundary.bin == kBins - 1 ? ~0U : start + min((1U << shift) - 1, ~start)};
      // The lowest rank also fills the spare registers, which hold nothing that could be chosen.
      const int excess = boundary.count - boundary.wanted;
      if (range.low == range.high || (excess <= spare && range.low > 0)) return {range.low, excess};
      if (boundary.count > kMostRivals) continue;
      if (held.is_active) list_rivals(held, range);
      __syncthreads();
      // Otherwise some thread holds a rank twice.
      if (warp_uniform(shared_.rival_count) == boundary.count) return compare_rivals(boundary);
    }
  }

  // The sum over the earlier warps among the first `threads`, of a value that each warp's last lane
  // has. A barrier must come before the next call.
  __device__ int sum_of_earlier_warps(int value, int barrier, int threads) const {
    const int lane = lane_index();
    if (lane == kWarpThreads - 1) shared_.warp_sums[warp_] = value;
    sync_threads(barrier, threads);
    return __reduce_add_sync(kAllLanes, lane < warp_ ? shared_.warp_sums[lane] : 0);
  }

  // The sum over this lane and the earlier ones.
  __device__ static unsigned sum_through(unsigned value) {
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      asm volatile(
          "{ .reg .pred p; .reg .u32 other; shfl.sync.up.b32 other|p, %0, %1, 0, -1;\n"
          "@p add.u32 %0, %0, other; }"
          : "+r"(value)
          : "r"(distance));
    }
    return value;
  }

  __device__ int warp() const { return warp_; }

 private:
  __device__ std::uint32_t sorted_sample(int index) const {
    return warp_uniform(shared_.samples[index]);
  }

  __device__ void clear(int first) const {
#pragma unroll
    for (int i = 0; i < kReaderBins; ++i) shared_.bins[first + i] = 0;
  }

  __device__ void count(const HeldRanks& held, std::uint32_t origin, int shift) const {
    const std::uint32_t span = min(std::uint64_t{kBins - 1} << shift, std::uint64_t{~0U});
#pragma unroll
    for (const std::uint32_t rank : held.ranks) {
      atomicAdd(&shared_.bins[__viaddmin_u32(max(rank, origin), -origin, span) >> shift], 1);
    }
  }

  // Also clears the histogram.
  __device__ void find_boundary(int wanted) const {
    const int first = (kReaders - 1 - warp_ * kWarpThreads - lane_index()) * kReaderBins;
    int counts[kReaderBins];
    int sum = 0;
#pragma unroll
    for (int i = 0; i < kReaderBins; ++i) sum += counts[i] = shared_.bins[first + i];
    clear(first);
    const int through = sum_through(sum);
    int left = wanted - sum_of_earlier_warps(through, kReaderBarrier, kReaders) - (through - sum);
    if (left <= 0 || left > sum) return;
    Boundary boundary;
#pragma unroll
    for (int i = kReaderBins - 1; i >= 0; --i) {
      if (left > 0) boundary = {first + i, left, counts[i]};
      left -= counts[i];
    }
    shared_.boundary = boundary;
    shared_.rival_count = 0;
  }

  // Each thread lists its different ranks within the range, from the lowest up.
  __device__ void list_rivals(const HeldRanks& held, RankRange range) const {
    std::uint32_t from = range.low;
    bool has_more = true;
#pragma unroll 1
    do {
      std::uint32_t gaps[kQuadRanks] = {~0U, ~0U, ~0U, ~0U};
#pragma unroll
      for (int i = 0; i < kThreadRanks; ++i) {
        gaps[i % kQuadRanks] = __viaddmin_u32(held.ranks[i], -from, gaps[i % kQuadRanks]);
      }
      const std::uint32_t gap = min(min(gaps[0], gaps[1]), min(gaps[2], gaps[3]));
      has_more = has_more && from <= range.high && gap <= range.high - from;
      if (has_more) shared_.rivals[atomicAdd(&shared_.rival_count, 1)] = from + gap;
      from += gap + 1;
    } while (__any_sync(kAllLanes, has_more));
  }

  __device__ Threshold compare_rivals(const Boundary& boundary) const {
    const std::uint32_t own = shared_.rivals[lane_index()];
    int higher = 0;
#pragma unroll 1
    for (int other = 0; other < boundary.count; ++other) higher += shared_.rivals[other] > own;
    const bool is_taken =
        static_cast<int>(lane_index()) < boundary.count && higher < boundary.wanted;
    return {__reduce_min_sync(kAllLanes, is_taken ? own : ~0U),
            __popc(__ballot_sync(kAllLanes, is_taken)) - boundary.wanted};
  }

  Shared& shared_;
  const int warp_;
};

}  // namespace latentia::detail::hopper::indexer
