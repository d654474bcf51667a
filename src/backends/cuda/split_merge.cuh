// Merges the partial results of a decode, spread over the whole GPU.
//
// A task is one split piece and a slab of 16 of its rows. Part i of n merges the i-th n-th of the
// slab's output from all n parts, so every task reads the same amount, however the unit was cut,
// and has all of it in flight at once. With few parts a warp merges a row. With more, a team of
// eight lanes reads a line of 128 bytes from some of the parts, and teams join their sums.
//
// Issuing instructions takes longer here than reading, so few threads do much each, and tasks must
// spread over the multiprocessors. Small blocks would pile up on the first that fall free, so a
// block fills a multiprocessor, and has a crew of 128 threads for each of four tasks.
#pragma once

#include "backends/cuda/decode_params.cuh"
#include "backends/cuda/ptx/launch.cuh"

namespace latentia::detail::gpu {

constexpr int kMergeCrewThreads = 128;
constexpr int kMergeCrews = 4;
constexpr int kMergeSlabRows = 16;

// Only sparse attention has sinks and max_logits.
template <class Element, bool kIsSparse>
class SlabMerge {
  static constexpr int kLineValues = 64;
  static constexpr int kLaneValues = 8;
  static constexpr int kTeamLanes = kLineValues / kLaneValues;
  static constexpr int kTeams = kMergeCrewThreads / kTeamLanes;
  static constexpr int kWarpTeams = kWarpThreads / kTeamLanes;
  static constexpr int kWarps = kMergeCrewThreads / kWarpThreads;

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
                  params.output.tokens * params.output.heads.value() - first_row_)),
        row_shift_(floor_log2(params.output.columns / kLineValues)) {}

  __device__ void run(Shared& shared) const {
    if (rows_ <= 0) return;
    if (parts_ == 2) return merge_rows<2, 2>();
    if (parts_ == 3) return merge_rows<3, 3>();
    if (parts_ == 4) return merge_rows<4, 4>();
    if (parts_ < kTeamLanes) return merge_rows<5, kTeamLanes - 1>();
    merge_lines(shared);
  }

 private:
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
    float highest = kLowestMaximum;
    float total = 0;
    Values values;

    __device__ void add(uint4 words, float factor) {
      total += factor;
      values.add(words, factor);
    }

    // Among each `lanes` lanes. Unrolled, ptxas would put the caller's reads between its steps.
    __device__ void share_highest(int lanes) {
#pragma unroll 1
      for (int distance = lanes / 2; distance > 0; distance /= 2)
        highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, distance));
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
    return reinterpret_cast<const uint4*>(params_.output.partial_out) +
           std::size_t{static_cast<unsigned>(partial)} * static_cast<unsigned>(row_chunks());
  }

  // A warp reads all parts of its one or two rows at once.
  template <int kFewestParts, int kMostParts>
  __device__ void merge_rows() const {
    constexpr int kWarpRows = ceil_div(ceil_div(kMergeSlabRows, kFewestParts), kWarps);
    const int parts = kFewestParts == kMostParts ? kMostParts : parts_;
    const int first = (part_ * kWarps + warp()) * kWarpRows;
    if (first >= rows_) return;
    // The two are alike in a short row.
    const int chunks[] = {thread_lane(), row_chunks() - kWarpThreads + thread_lane()};
    uint4 words[kWarpRows][2][kMostParts] = {};
    float lses[kWarpRows][kMostParts];
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const int partial = partial_row_ + min(first + row, rows_ - 1) * parts;
#pragma unroll
      for (int part = 0; part < kMostParts; ++part) {
        lses[row][part] = -kInfinity;
        if (part >= kFewestParts && part >= parts) continue;
        lses[row][part] = params_.output.partial_lse[partial + part];
        for (int i = 0; i < 2; ++i)
          words[row][i][part] = partial_values(partial)[part * row_chunks() + chunks[i]];
      }
    }
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const int own = min(first + row, rows_ - 1);
      float highest = kLowestMaximum;
      float total = 0;
      for (const float lse : lses[row]) highest = fmaxf(highest, lse);
      for (float& factor : lses[row]) total += factor = weight(factor, highest);
      const float scale = normaliser(own, highest, total);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Values values;
        for (int part = 0; part < kMostParts; ++part)
          values.add(words[row][i][part], lses[row][part] * scale);
        out_row(own)[chunks[i]] = values.rounded(1);
      }
      write_lse(own, highest, total);
    }
  }

  // The sum of a line's parts over the warp's teams that share it. A team takes every `sharers`-th
  // part from `first` on. It has `kRounds` in flight for each lane, which holds their LSEs.
  template <int kRounds>
  __device__ Sum add_parts(const uint4* values, const float* lses, int first, int sharers) const {
    const int round_parts = kTeamLanes * sharers;
    const int own = first + thread_lane() % kTeamLanes * sharers;
    const unsigned stride = sharers * row_chunks();
    const uint4* const own_values = opaque(values + static_cast<unsigned>(first * row_chunks()));
    uint4 words[kRounds * kTeamLanes] = {};
#pragma unroll
    for (int i = 0; i < kRounds * kTeamLanes; ++i) {
      if (i < kTeamLanes || first + i * sharers < parts_)
        words[i] = __ldcg(own_values + i * stride);
    }
    float factors[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int part = own + round * round_parts;
      factors[round] = round == 0 || part < parts_ ? __ldcg(lses + part) : -kInfinity;
    }

    Sum sum;
    for (const float lse : factors) sum.highest = fmaxf(sum.highest, lse);
    sum.share_highest(min(round_parts, kWarpThreads));
    for (float& factor : factors) factor = weight(factor, sum.highest);
#pragma unroll
    for (int i = 0; i < kRounds * kTeamLanes; ++i) {
      sum.add(words[i], __shfl_sync(kAllLanes, factors[i / kTeamLanes], i, kTeamLanes));
    }
    return sum;
  }

  // The same for more parts than the registers hold, which all teams share.
  __device__ Sum add_parts_in_turn(const uint4* values, const float* lses, int first) const {
    Sum sum;
#pragma unroll 2
    for (int part = thread_lane(); part < parts_; part += kWarpThreads)
      sum.highest = fmaxf(sum.highest, __ldcg(lses + part));
    sum.share_highest(kWarpThreads);
#pragma unroll 4
    for (int part = first; part < parts_; part += kTeams)
      sum.add(__ldcg(values + part * row_chunks()), weight(__ldcg(lses + part), sum.highest));
    return sum;
  }

  __device__ void merge_lines(Shared& shared) const {
    const int lines = rows_ << row_shift_;
    // Exact for numbers this small, and quicker than a division of integers.
    const auto slice = static_cast<int>((lines + parts_ - 0.5F) * fast_reciprocal(parts_));
    const int begin = slice * part_;
    const int end = min(lines, begin + slice);
    if (begin >= end) return;
    // Eight to sixteen parts for each team, until all teams share one line.
    const int sharers_shift = floor_log2(min(parts_ / kTeamLanes, kTeams));
    const int sharers = 1 << sharers_shift;
    const int team = static_cast<int>(threadIdx.x / kTeamLanes);
    const int own_line = begin + (team >> sharers_shift);
    const int line = min(own_line, end - 1);
    const int row = line >> row_shift_;
    const int chunk = column_of(line) * kTeamLanes + thread_lane() % kTeamLanes;
    const int partial = partial_row_ + row * parts_;
    const uint4* const values = partial_values(partial) + chunk;
    const float* const lses = params_.output.partial_lse + partial;
    const int first = team & (sharers - 1);
    Sum sum;
    if (parts_ == kTeamLanes * sharers) {
      sum = add_parts<1>(values, lses, first, sharers);
    } else if (parts_ <= 2 * kTeamLanes * sharers) {
      sum = add_parts<2>(values, lses, first, sharers);
    } else {
      sum = add_parts_in_turn(values, lses, first);
    }
    if (sharers > 1) sum.add_lane(kTeamLanes);
    if (sharers > 2) sum.add_lane(2 * kTeamLanes);
    if (sharers > kWarpTeams)
      return join_warps(sum, line, own_line < end, sharers / kWarpTeams, shared);
    if (first != 0 || own_line >= end) return;
    out_row(row)[chunk] = sum.values.rounded(normaliser(row, sum.highest, sum.total));
    if (chunk == 0) write_lse(row, sum.highest, sum.total);
  }

  // The first of a line's warps adds up two columns in each lane.
  __device__ void join_warps(const Sum& sum, int line, bool exists, int warps,
                             Shared& shared) const {
    sync_threads(threadIdx.y, kMergeCrewThreads);  // The last task's sums have been read.
    if (thread_lane() < kTeamLanes) {
      const auto& of = sum.values.of;
      shared.sums[warp()][2 * thread_lane()] = {of[0], of[1], of[2], of[3]};
      shared.sums[warp()][2 * thread_lane() + 1] = {of[4], of[5], of[6], of[7]};
      shared.weights[warp()] = {sum.highest, sum.total};
    }
    sync_threads(threadIdx.y, kMergeCrewThreads);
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
    const int row = line >> row_shift_;
    const float scale = normaliser(row, highest, total);
    reinterpret_cast<std::uint32_t*>(out_row(row))[column_of(line) * kWarpThreads + thread_lane()] =
        pack_pair<Element>(pair.x * scale, pair.y * scale);
    if (column_of(line) == 0) write_lse(row, highest, total);
  }

  __device__ uint4* out_row(int row) const {
    return reinterpret_cast<uint4*>(params_.output.out.row(first_row_ + row, params_.output.heads));
  }

  __device__ float normaliser(int row, float highest, float total) const {
    if constexpr (!kIsSparse) return reciprocal_or_zero(total);
    return reciprocal_or_zero(total) *
           params_.output.whole_sink_factor(first_row_ + row, highest + __logf(total));
  }

  __device__ void write_lse(int row, float highest, float total) const {
    const Output& output = params_.output;
    output.write_whole_lse(first_row_ + row, highest + __logf(total));
    if (!kIsSparse || !output.has_max_logits()) return;
    const float* parts = output.partial_max_logits + partial_row_ + row * parts_;
    float largest = -kInfinity;
#pragma unroll 4
    for (int part = 0; part < parts_; ++part) largest = fmaxf(largest, parts[part]);
    *reinterpret_cast<float*>(output.max_logits.row(first_row_ + row, output.heads)) = largest;
  }

  const DecodeParams& params_;
  const int part_;
  const int parts_;
  const int first_row_;
  const int partial_row_;
  const int rows_;
  const int row_shift_;  // From rows to lines.
};

// The grid is slabs x pieces, and a block is threads x crews. Every first crew has a piece before
// any second one.
inline LaunchShape merge_shape(const WorkShape& shape, const DeviceInfo& device) {
  const int slabs = ceil_div(shape.unit_rows, kMergeSlabRows);
  return {.blocks = dim3(slabs, std::max(device.multiprocessors / slabs, 1)),
          .threads = dim3(kMergeCrewThreads, kMergeCrews),
          .start_early = can_start_early(device)};
}

__device__ inline int first_merge_task() {
  return warp_uniform(static_cast<int>(threadIdx.y * gridDim.y + blockIdx.y));
}

__device__ inline int merge_task_stride() { return static_cast<int>(blockDim.y * gridDim.y); }

}  // namespace latentia::detail::gpu
