// Merges the partial results of a decode, spread over the whole GPU.
//
// A task is one split piece and a slab of 16 of its rows. Part i of n merges the i-th n-th of the
// slab's output from all n parts, so every task reads the same amount, however the unit was cut,
// and has all of it in flight at once. With few parts a warp merges a row. With more, a team of
// eight lanes reads a line of 128 bytes from some of the parts, and teams join their sums.
#pragma once

#include "backends/cuda/decode_plan.cuh"

namespace latentia::detail::gpu {

constexpr int kSplitMergeThreads = 256;
constexpr int kMergeBlocksPerMultiprocessor = 4;
constexpr int kMergeSlabRows = 16;

template <class Element>
class SlabMerge {
  static constexpr int kLineValues = 64;
  static constexpr int kLaneValues = 8;
  static constexpr int kTeamLanes = kLineValues / kLaneValues;
  static constexpr int kTeams = kSplitMergeThreads / kTeamLanes;
  static constexpr int kWarpTeams = kWarpThreads / kTeamLanes;
  static constexpr int kWarps = kSplitMergeThreads / kWarpThreads;

 public:
  // Where warps that share a line meet.
  struct Shared {
    float4 sums[kWarps][kLineValues / 4];
    float2 weights[kWarps];  // The highest LSE, and the total relative to it.
  };

  __device__ SlabMerge(const DecodeParams& params, const SplitPiece& piece, int slab_row)
      : params_(params),
        part_(piece.part),
        parts_(piece.parts),
        first_row_(piece.first_row + slab_row),
        partial_row_(piece.partial_row + slab_row * parts_),
        rows_(min(min(kMergeSlabRows, piece.rows - slab_row),
                  params.tokens * params.heads.value() - first_row_)),
        row_shift_(floor_log2(params.latent_dim / kLineValues)) {}

  __device__ void run(Shared& shared) const {
    if (rows_ <= 0) return;
    if (parts_ == 2) return merge_rows<2>();
    if (parts_ == 3) return merge_rows<3>();
    if (parts_ == 4) return merge_rows<4>();
    merge_lines(shared);
  }

 private:
  static constexpr int kFewestTeamParts = kTeamLanes / 2;

  struct Values {
    float of[kLaneValues] = {};

    __device__ void add(uint4 words, float factor) {
      const std::uint32_t pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int i = 0; i < kLaneValues / 2; ++i) {
        const float2 pair = unpack_pair<Element>(pairs[i]);
        of[2 * i] += factor * pair.x;
        of[2 * i + 1] += factor * pair.y;
      }
    }

    __device__ uint4 rounded(float scale) const {
      const auto pair = [&](int i) {
        return pack_pair<Element>(of[2 * i] * scale, of[2 * i + 1] * scale);
      };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
  };

  // Weights are relative to `highest`.
  struct Sum {
    float highest;
    float total = 0;
    Values values;

    __device__ void add(uint4 words, float factor) {
      total += factor;
      values.add(words, factor);
    }

    __device__ void add_lane(int distance) {
      total += __shfl_xor_sync(kAllLanes, total, distance);
      for (float& value : values.of) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  };

  __device__ static int floor_log2(int value) { return 31 - __clz(value); }

  __device__ static float weight(float lse, float highest) {
    return fast_exp2((lse - highest) * kLog2OfE);
  }

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarpThreads); }
  __device__ int column_of(int line) const { return line & ((1 << row_shift_) - 1); }
  __device__ int row_chunks() const { return kTeamLanes << row_shift_; }

  __device__ const uint4* partial_values(int partial) const {
    return reinterpret_cast<const uint4*>(params_.partial_out) +
           std::int64_t{partial} * row_chunks();
  }

  template <int kParts>
  __device__ void merge_rows() const {
    constexpr int kSlice = ceil_div(kMergeSlabRows, kParts);
    const int row = part_ * kSlice + warp();
    if (warp() >= kSlice || row >= rows_) return;
    const int partial = partial_row_ + row * kParts;
    const int chunks[] = {thread_lane(),
                          row_chunks() - kWarpThreads + thread_lane()};  // Alike in a short row.
    uint4 words[2][kParts];
    float factors[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      factors[part] = params_.partial_lse[partial + part];
      for (int i = 0; i < 2; ++i)
        words[i][part] = partial_values(partial)[part * row_chunks() + chunks[i]];
    }
    auto* out = reinterpret_cast<uint4*>(params_.out.row(first_row_ + row, params_.heads));
    float highest = kLowestMaximum;
    float total = 0;
    for (const float lse : factors) highest = fmaxf(highest, lse);
    for (float& factor : factors) total += factor = weight(factor, highest);
    const float scale = reciprocal_or_zero(total);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Values values;
      for (int part = 0; part < kParts; ++part) values.add(words[i][part], factors[part] * scale);
      out[chunks[i]] = values.rounded(1);
    }
    write_lse(row, highest, total);
  }

  // The sum of a line's parts over the warp's teams that share it. A team takes every `sharers`-th
  // of the `parts` from `first` on, and has as many in flight as it has lanes to hold their LSEs.
  __device__ Sum add_parts(const uint4* values, const float* lses, int first, int sharers,
                           int parts) const {
    const int own = first + thread_lane() % kTeamLanes * sharers;
    const int round = kTeamLanes * sharers;
    const float lse = own < parts ? __ldcg(lses + own) : -kInfinity;
    uint4 words[kTeamLanes] = {};
#pragma unroll
    for (int i = 0; i < kTeamLanes; ++i) {
      const unsigned part = first + i * sharers;
      if (part < parts) words[i] = __ldcg(values + part * row_chunks());
    }
    Sum sum{fmaxf(lse, kLowestMaximum)};
#pragma unroll 1
    for (int part = own + round; part < parts; part += round) {
      sum.highest = fmaxf(sum.highest, __ldcg(lses + part));
    }
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, sum.highest, distance);
      if (distance < round) sum.highest = fmaxf(sum.highest, other);
    }
    const float factor = weight(lse, sum.highest);
#pragma unroll
    for (int i = 0; i < kTeamLanes; ++i) {
      if (i == kFewestTeamParts && parts_ <= kFewestTeamParts * sharers) break;
      sum.add(words[i], __shfl_sync(kAllLanes, factor, i, kTeamLanes));
    }
#pragma unroll 1
    for (int part = first + round; part < parts; part += sharers) {
      sum.add(__ldcg(values + part * row_chunks()), weight(__ldcg(lses + part), sum.highest));
    }
    if (sharers > 1) sum.add_lane(kTeamLanes);
    if (sharers > 2) sum.add_lane(2 * kTeamLanes);
    return sum;
  }

  __device__ void merge_lines(Shared& shared) const {
    const int lines = rows_ << row_shift_;
    // Exact for numbers this small, and quicker than a division of integers.
    const auto slice = static_cast<int>(__fdividef(lines + parts_ - 0.5F, parts_));
    const int begin = slice * part_;
    const int end = min(lines, begin + slice);
    if (begin >= end) return;
    // Four to eight parts for each team, until all teams share one line.
    const int sharers_shift = floor_log2(min(parts_ / kFewestTeamParts, kTeams));
    const int sharers = 1 << sharers_shift;
    const int team = static_cast<int>(threadIdx.x / kTeamLanes);
    const int line = begin + (team >> sharers_shift);
    const int row = line >> row_shift_;
    const int chunk = column_of(line) * kTeamLanes + thread_lane() % kTeamLanes;
    const int partial = partial_row_ + row * parts_;
    const Sum sum =
        add_parts(opaque(partial_values(partial) + chunk), opaque(params_.partial_lse + partial),
                  team & (sharers - 1), sharers, line < end ? parts_ : 0);
    if (sharers > kWarpTeams)
      return join_warps(sum, line, line < end, sharers / kWarpTeams, shared);
    if ((team & (sharers - 1)) != 0 || line >= end) return;
    reinterpret_cast<uint4*>(params_.out.row(first_row_ + row, params_.heads))[chunk] =
        sum.values.rounded(reciprocal_or_zero(sum.total));
    if (chunk == 0) write_lse(row, sum.highest, sum.total);
  }

  // The first of a line's warps adds up two columns in each lane.
  __device__ void join_warps(const Sum& sum, int line, bool exists, int warps,
                             Shared& shared) const {
    __syncthreads();  // The last task's sums have been read.
    if (thread_lane() < kTeamLanes) {
      const auto& of = sum.values.of;
      shared.sums[warp()][2 * thread_lane()] = {of[0], of[1], of[2], of[3]};
      shared.sums[warp()][2 * thread_lane() + 1] = {of[4], of[5], of[6], of[7]};
      shared.weights[warp()] = {sum.highest, sum.total};
    }
    __syncthreads();
    if ((warp() & (warps - 1)) != 0 || !exists) return;
    float2 weights[kWarps];
    float2 values[kWarps];
    float highest = kLowestMaximum;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const int other = warp() + (i & (warps - 1));
      weights[i] = shared.weights[other];
      values[i] = reinterpret_cast<const float2*>(shared.sums[other])[thread_lane()];
      highest = fmaxf(highest, weights[i].x);
    }
    float total = 0;
    float2 pair{};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const float factor = weight(i < warps ? weights[i].x : -kInfinity, highest);
      total += factor * weights[i].y;
      pair = {pair.x + factor * values[i].x, pair.y + factor * values[i].y};
    }
    const float scale = reciprocal_or_zero(total);
    const int row = line >> row_shift_;
    reinterpret_cast<std::uint32_t*>(params_.out.row(
        first_row_ + row, params_.heads))[column_of(line) * kWarpThreads + thread_lane()] =
        pack_pair<Element>(pair.x * scale, pair.y * scale);
    if (column_of(line) == 0) write_lse(row, highest, total);
  }

  __device__ void write_lse(int row, float highest, float total) const {
    *reinterpret_cast<float*>(params_.lse.row(first_row_ + row, params_.heads)) =
        highest + __logf(total);
  }

  const DecodeParams& params_;
  const int part_;
  const int parts_;
  const int first_row_;
  const int partial_row_;
  const int rows_;
  const int row_shift_;  // From rows to lines.
};

// A warp to a row.
__device__ inline void write_empty_tokens(const DecodeParams& params, int begin, int end) {
  if (begin >= end) return;
  constexpr int kWarps = kSplitMergeThreads / kWarpThreads;
  const int lane = lane_index();
  const int chunks = params.latent_dim * DecodeParams::kElementBytes / sizeof(uint4);
  const int end_row = min(end, params.tokens) * params.heads.value();
  const int warp = (blockIdx.y * gridDim.x + blockIdx.x) * kWarps + threadIdx.x / kWarpThreads;
#pragma unroll 1
  for (int row = begin * params.heads.value() + warp; row < end_row;
       row += gridDim.x * gridDim.y * kWarps) {
#pragma unroll 1
    for (int chunk = lane; chunk < chunks; chunk += kWarpThreads) {
      reinterpret_cast<uint4*>(params.out.row(row, params.heads))[chunk] = {};
    }
    if (lane == 0) *reinterpret_cast<float*>(params.lse.row(row, params.heads)) = -kInfinity;
  }
}

// The grid is slabs x pieces, so that the blocks with work are the first to start.
template <class Element>
__global__ void __launch_bounds__(kSplitMergeThreads, kMergeBlocksPerMultiprocessor)
    merge_splits(const __grid_constant__ DecodeParams params) {
  __shared__ typename SlabMerge<Element>::Shared shared;
  int index = blockIdx.y;
  let_next_kernel_start();
  fetch_parameters(params);
  wait_for_previous_kernel();
  // The grid is no larger than the list's capacity, so the two reads need not take turns.
  SplitPiece piece = params.plan.split_pieces[index];
  // The block's later pieces, into L1.
  if (const int later = index + (threadIdx.x + 1) * gridDim.y;
      threadIdx.x < 8 && later < params.plan.split_capacity) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(params.plan.split_pieces + later));
  }
  PlanHeader header = *params.plan.header;
  if (header.signature != params.plan.signature) {
    if (threadIdx.x == 0) report(params.fault, FaultKind::stale_plan, 0, 0);
    header = {};
  }
  while (index < header.split_pieces) {
    SlabMerge<Element>(params, piece, blockIdx.x * kMergeSlabRows).run(shared);
    index += gridDim.y;
    if (index < header.split_pieces) piece = params.plan.split_pieces[index];
  }
  write_empty_tokens(params, 0, header.first_token);
  write_empty_tokens(params, header.end_token, params.tokens);
}

}  // namespace latentia::detail::gpu
