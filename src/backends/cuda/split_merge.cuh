// Merges the partial results of a decode, spread over the whole GPU.
//
// A task is one split piece and a slab of 16 of its rows. Part i of n merges the i-th n-th of the
// slab's output from all n parts, so every task reads the same amount, however the unit was cut,
// and has all of it in flight at once. Eight lanes, a team, read a line of 128 bytes. With many
// parts a task has few lines, and several teams share each.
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
        parts_(piece.parts),
        first_row_(piece.first_row + slab_row),
        partial_row_(piece.partial_row + slab_row * parts_),
        row_shift_(floor_log2(params.latent_dim / kLineValues)) {
    const int rows = min(min(kMergeSlabRows, piece.rows - slab_row),
                         params.tokens * params.heads.value() - first_row_);
    const int lines = max(rows, 0) << row_shift_;
    // Exact for numbers this small, and quicker than a division of integers.
    const auto slice = static_cast<int>(__fdividef(lines + parts_ - 0.5F, parts_));
    begin_ = slice * piece.part;
    end_ = min(lines, begin_ + slice);
  }

  __device__ void run(Shared& shared) const {
    if (begin_ >= end_) return;
    if (parts_ < 4) return merge_few_parts();
    // Four to seven parts for each team, until all teams share one line.
    const int sharers_shift = floor_log2(min(parts_ / 4, kTeams));
    const int sharers = 1 << sharers_shift;
    const int line = begin_ + (team() >> sharers_shift);
    Sum sum;
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int base = 0; base < parts_; base += kInFlight * sharers) {
      sum.add(read<kInFlight>(line, base + (team() & (sharers - 1)), sharers));
    }
    if (sharers > 1) sum.join_teams(sharers);
    if (sharers > kWarpTeams) return join_warps(sum, line, sharers / kWarpTeams, shared);
    if ((team() & (sharers - 1)) == 0) write(sum, line);
  }

 private:
  template <int kCount>
  struct Parts {
    uint4 values[kCount];
    float lses[kCount];
  };

  struct Sum {
    float highest = kLowestMaximum;
    float total = 0;
    float values[kLaneValues] = {};

    __device__ void raise(float to) {
      const float factor = weight(highest, to);
      highest = to;
      total *= factor;
      for (float& value : values) value *= factor;
    }

    template <int kCount>
    __device__ void add(const Parts<kCount>& parts) {
      float top = highest;
      for (const float lse : parts.lses) top = fmaxf(top, lse);
      raise(top);
#pragma unroll
      for (int part = 0; part < kCount; ++part) {
        const float factor = weight(parts.lses[part], highest);
        const uint4 words = parts.values[part];
        const std::uint32_t pairs[] = {words.x, words.y, words.z, words.w};
        total += factor;
#pragma unroll
        for (int i = 0; i < kLaneValues / 2; ++i) {
          const float2 pair = unpack_pair<Element>(pairs[i]);
          values[2 * i] += factor * pair.x;
          values[2 * i + 1] += factor * pair.y;
        }
      }
    }

    __device__ void join_teams(int sharers) {
      float top = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, kTeamLanes));
      if (sharers > 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2 * kTeamLanes));
      raise(top);
      add_lane(kTeamLanes);
      if (sharers > 2) add_lane(2 * kTeamLanes);
    }

    __device__ void add_lane(int distance) {
      total += __shfl_xor_sync(kAllLanes, total, distance);
      for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  };

  __device__ static int floor_log2(int value) { return 31 - __clz(value); }

  __device__ static float weight(float lse, float highest) {
    return fast_exp2((lse - highest) * kLog2OfE);
  }

  __device__ static int team() { return static_cast<int>(threadIdx.x / kTeamLanes); }
  __device__ static int team_lane() { return static_cast<int>(threadIdx.x % kTeamLanes); }
  __device__ int column_of(int line) const { return line & ((1 << row_shift_) - 1); }

  template <int kCount>
  __device__ Parts<kCount> read(int line, int first_part, int step) const {
    const int partial = partial_row_ + (line >> row_shift_) * parts_ + first_part;
    const uint4* values = reinterpret_cast<const uint4*>(params_.partial_out) +
                          ((std::int64_t{partial} << row_shift_) + column_of(line)) * kTeamLanes +
                          team_lane();
    const int left = line < end_ ? parts_ - first_part : 0;
    Parts<kCount> parts{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      parts.lses[i] = i * step < left ? params_.partial_lse[partial + i * step] : -kInfinity;
      if (i * step < left) parts.values[i] = values[(i * step << row_shift_) * kTeamLanes];
    }
    return parts;
  }

  __device__ void merge_few_parts() const {
    const int line = begin_ + team();
    const Parts<3> parts[] = {read<3>(line, 0, 1), read<3>(line + kTeams, 0, 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Sum sum;
      sum.add(parts[i]);
      write(sum, line + i * kTeams);
    }
  }

  __device__ void join_warps(const Sum& sum, int line, int warps, Shared& shared) const {
    const int warp = team() / kWarpTeams;
    const int lane = static_cast<int>(threadIdx.x % kWarpThreads);
    __syncthreads();  // The last task's sums have been read.
    if (lane < kTeamLanes) {
      shared.sums[warp][2 * lane] = {sum.values[0], sum.values[1], sum.values[2], sum.values[3]};
      shared.sums[warp][2 * lane + 1] = {sum.values[4], sum.values[5], sum.values[6],
                                         sum.values[7]};
      shared.weights[warp] = {sum.highest, sum.total};
    }
    __syncthreads();
    if ((warp & (warps - 1)) != 0 || line >= end_) return;
    float highest = kLowestMaximum;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (i < warps) highest = fmaxf(highest, shared.weights[warp + i].x);
    }
    float total = 0;
    float2 pair{};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const int other = warp + (i & (warps - 1));
      const float factor = i < warps ? weight(shared.weights[other].x, highest) : 0;
      const float2 values = reinterpret_cast<const float2*>(shared.sums[other])[lane];
      total += factor * shared.weights[other].y;
      pair = {pair.x + factor * values.x, pair.y + factor * values.y};
    }
    const float scale = reciprocal_or_zero(total);
    line_of_output<std::uint32_t>(line)[lane] = pack_pair<Element>(pair.x * scale, pair.y * scale);
    write_lse(line, highest, total);
  }

  __device__ void write(const Sum& sum, int line) const {
    if (line >= end_) return;
    const float scale = reciprocal_or_zero(sum.total);
    const auto pair = [&](int i) {
      return pack_pair<Element>(sum.values[2 * i] * scale, sum.values[2 * i + 1] * scale);
    };
    line_of_output<uint4>(line)[team_lane()] = {pair(0), pair(1), pair(2), pair(3)};
    write_lse(line, sum.highest, sum.total);
  }

  template <class Word>
  __device__ Word* line_of_output(int line) const {
    return reinterpret_cast<Word*>(
        params_.out.row(first_row_ + (line >> row_shift_), params_.heads) +
        column_of(line) * kLineValues * sizeof(Element));
  }

  __device__ void write_lse(int line, float highest, float total) const {
    if (column_of(line) != 0) return;
    *reinterpret_cast<float*>(params_.lse.row(first_row_ + (line >> row_shift_), params_.heads)) =
        highest + __logf(total);
  }

  const DecodeParams& params_;
  const int parts_;
  const int first_row_;
  const int partial_row_;
  const int row_shift_;  // From rows to lines.
  int begin_;
  int end_;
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
  PlanHeader header = *params.plan.header;
  if (header.signature != params.plan.signature) {
    if (threadIdx.x == 0) report(params.fault, FaultKind::stale_plan, 0, 0);
    header = {};
  }
  while (index < header.split_pieces) {
    const SlabMerge<Element> merge(params, piece, blockIdx.x * kMergeSlabRows);
    index += gridDim.y;
    if (index < header.split_pieces) piece = params.plan.split_pieces[index];
    merge.run(shared);
  }
  write_empty_tokens(params, 0, header.first_token);
  write_empty_tokens(params, header.end_token, params.tokens);
}

}  // namespace latentia::detail::gpu
