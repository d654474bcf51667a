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
  static constexpr int kBatchParts = 4;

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

  template <int kParts>
  struct Batch {
    uint4 words[kParts];
    float lses[kParts];
  };

  struct Sum {
    float highest = kLowestMaximum;
    float total = 0;
    Values values;

    __device__ void raise(float to) {
      const float factor = weight(highest, to);
      highest = to;
      total *= factor;
      for (float& value : values.of) value *= factor;
    }

    template <int kParts>
    __device__ void add(const Batch<kParts>& batch) {
      float top = highest;
      for (const float lse : batch.lses) top = fmaxf(top, lse);
      raise(top);
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const float factor = weight(batch.lses[i], highest);
        total += factor;
        values.add(batch.words[i], factor);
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
      for (float& value : values.of) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  };

  __device__ static int floor_log2(int value) { return 31 - __clz(value); }

  __device__ static float weight(float lse, float highest) {
    return fast_exp2((lse - highest) * kLog2OfE);
  }

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarpThreads); }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }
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
    const int chunks[] = {lane(), row_chunks() - kWarpThreads + lane()};  // Alike in a short row.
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

  __device__ void merge_lines(Shared& shared) const {
    const int lines = rows_ << row_shift_;
    // Exact for numbers this small, and quicker than a division of integers.
    const auto slice = static_cast<int>(__fdividef(lines + parts_ - 0.5F, parts_));
    const int begin = slice * part_;
    const int end = min(lines, begin + slice);
    if (begin >= end) return;
    // Four to seven parts for each team, until all teams share one line.
    const int sharers_shift = floor_log2(min(parts_ / kBatchParts, kTeams));
    const int sharers = 1 << sharers_shift;
    const int team = static_cast<int>(threadIdx.x / kTeamLanes);
    const int own_line = begin + (team >> sharers_shift);
    const int line = min(own_line, end - 1);
    const int row = line >> row_shift_;
    const int chunk = column_of(line) * kTeamLanes + lane() % kTeamLanes;
    const uint4* values = opaque(partial_values(partial_row_ + row * parts_) + chunk);
    const float* lses = opaque(params_.partial_lse + partial_row_ + row * parts_);
    // Past the last part a team reads it again, and gives it no weight.
    const auto read = [&]<int kParts>(Batch<kParts> batch, int base) {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const int wanted = base + (team & (sharers - 1)) + i * sharers;
        const unsigned part = min(wanted, parts_ - 1);
        batch.lses[i] = wanted < parts_ ? __ldcg(lses + part) : -kInfinity;
        batch.words[i] = __ldcg(values + part * row_chunks());
      }
      return batch;
    };
    Sum sum;
    if (parts_ == kBatchParts * sharers) {
      sum.add(read(Batch<kBatchParts>{}, 0));
    } else {
      constexpr int kMostParts = 6;
#pragma unroll 1
      for (int base = 0; base < parts_; base += kMostParts * sharers)
        sum.add(read(Batch<kMostParts>{}, base));
    }
    if (sharers > 1) sum.join_teams(sharers);
    if (sharers > kWarpTeams)
      return join_warps(sum, line, own_line < end, sharers / kWarpTeams, shared);
    if ((team & (sharers - 1)) != 0 || own_line >= end) return;
    reinterpret_cast<uint4*>(params_.out.row(first_row_ + row, params_.heads))[chunk] =
        sum.values.rounded(reciprocal_or_zero(sum.total));
    if (chunk == 0) write_lse(row, sum.highest, sum.total);
  }

  // The first of a line's warps adds up two columns in each lane.
  __device__ void join_warps(const Sum& sum, int line, bool exists, int warps,
                             Shared& shared) const {
    __syncthreads();  // The last task's sums have been read.
    if (lane() < kTeamLanes) {
      const auto& of = sum.values.of;
      shared.sums[warp()][2 * lane()] = {of[0], of[1], of[2], of[3]};
      shared.sums[warp()][2 * lane() + 1] = {of[4], of[5], of[6], of[7]};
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
      values[i] = reinterpret_cast<const float2*>(shared.sums[other])[lane()];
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
    reinterpret_cast<std::uint32_t*>(
        params_.out.row(first_row_ + row, params_.heads))[column_of(line) * kWarpThreads + lane()] =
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
