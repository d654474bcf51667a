// Merges the partial results of a decode, spread over the whole GPU.
//
// A task is one split piece and a slab of 16 of its rows. Part i of n merges the i-th n-th of the
// slab's output from all n parts, so every task reads the same amount, however the unit was cut.
// A thread reads one 32-byte sector of up to five parts at once; with more parts, lanes share it.
#pragma once

#include "backends/cuda/decode_plan.cuh"

namespace latentia::detail::gpu {

constexpr int kMergeThreads = 192;
constexpr int kMergeBlocksPerMultiprocessor = 4;
constexpr int kMergeSlabRows = 16;
constexpr int kSectorValues = 16;
constexpr int kPartsInFlight = 5;

struct Sector {
  uint4 halves[2];
};

// One sector of the output, summed by the kLanes lanes that lie 32 / kLanes apart.
template <class Element, int kLanes>
class SectorMerge {
 public:
  static constexpr int kStride = kWarpThreads / kLanes;

  // `sectors` and `lses` point at part 0. A lane with no sector to merge passes no parts.
  __device__ SectorMerge(const Sector* sectors, const float* lses, int parts, int row_sectors) {
    const int first = static_cast<int>(lane_index()) / kStride;
    Sector values[kPartsInFlight] = {};
    float part_lses[kPartsInFlight];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int part = first + i * kLanes;
      part_lses[i] = part < parts ? lses[part] : -kInfinity;
      if (part < parts) values[i] = sectors[part * row_sectors];
    }
    for (const float lse : part_lses) highest_ = fmaxf(highest_, lse);
    for_later_parts(first, parts, [&](int part) { highest_ = fmaxf(highest_, lses[part]); });
    for (int step = kStride; step < kWarpThreads; step *= 2) {
      highest_ = fmaxf(highest_, __shfl_xor_sync(kAllLanes, highest_, step));
    }
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) add(values[i], part_lses[i]);
    for_later_parts(first, parts, [&](int part) { add(sectors[part * row_sectors], lses[part]); });
    join_lanes();
  }

  __device__ void store(Sector* destination) const {
    struct alignas(kKept < 8 ? 2 * kKept : 16) {
      std::uint32_t pairs[kKept / 2];
    } kept;
    const float scale = reciprocal_or_zero(total_);
    for (int i = 0; i < kKept / 2; ++i) {
      kept.pairs[i] = pack_pair<Element>(sums_[2 * i] * scale, sums_[2 * i + 1] * scale);
    }
    constexpr unsigned kSharers = kWarpThreads / (kSectorValues / kKept);
    const unsigned lane = lane_index();
    if (lane % kSharers < kStride)
      reinterpret_cast<decltype(kept)*>(destination)[lane / kSharers] = kept;
  }

  __device__ float lse() const { return highest_ + __logf(total_); }

 private:
  static constexpr int kKept = kSectorValues / kLanes < 2 ? 2 : kSectorValues / kLanes;

  template <class Action>
  __device__ static void for_later_parts(int first, int parts, Action action) {
    if constexpr (kLanes == kWarpThreads) {
#pragma unroll 1
      for (int part = first + kPartsInFlight * kLanes; part < parts; part += kLanes) action(part);
    }
  }

  __device__ void add(const Sector& sector, float lse) {
    const float weight = fast_exp2((lse - highest_) * kLog2OfE);
    total_ += weight;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 words = sector.halves[half];
      const std::uint32_t pairs[] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 values = unpack_pair<Element>(pairs[i]);
        sums_[8 * half + 2 * i] += weight * values.x;
        sums_[8 * half + 2 * i + 1] += weight * values.y;
      }
    }
  }

  // At each step a lane hands half of its sums to its partner, until a pair is left.
  template <int kStep = kWarpThreads / 2, int kCount = kSectorValues>
  __device__ void join_lanes() {
    if constexpr (kStep >= kStride) {
      constexpr int kNext = kCount > 2 ? kCount / 2 : 2;
      const bool keeps_upper = (lane_index() & kStep) != 0;
      total_ += __shfl_xor_sync(kAllLanes, total_, kStep);
#pragma unroll
      for (int i = 0; i < kNext; ++i) {
        const float lower = sums_[i];
        const float upper = sums_[kCount - kNext + i];
        sums_[i] = (keeps_upper ? upper : lower) +
                   __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, kStep);
      }
      join_lanes<kStep / 2, kNext>();
    }
  }

  float highest_ = kLowestMaximum;
  float total_ = 0;
  float sums_[kSectorValues] = {};
};

template <class Element, int kLanes = 1>
__device__ void merge_slab(const DecodeParams& params, const Piece& piece, int slab_row) {
  if constexpr (kLanes < kWarpThreads) {
    if (piece.parts > kLanes * kPartsInFlight) {
      return merge_slab<Element, 2 * kLanes>(params, piece, slab_row);
    }
  }
  using Merge = SectorMerge<Element, kLanes>;
  const int row_sectors = params.latent_dim / kSectorValues;
  const int row_shift = __ffs(row_sectors) - 1;
  const int sectors = min(kMergeSlabRows, params.live_rows(piece) - slab_row) * row_sectors;
  if (sectors <= 0) return;
  const int slice = static_cast<int>(ceil_div<unsigned>(sectors, piece.parts));
  const int end = min(sectors, slice * (piece.part + 1));
#pragma unroll 1
  for (int base = slice * piece.part + threadIdx.x / kWarpThreads * Merge::kStride; base < end;
       base += kMergeThreads / kLanes) {
    const int sector = base + lane_index() % Merge::kStride;
    const int row = slab_row + (sector >> row_shift);
    const int column = sector & (row_sectors - 1);
    const std::int64_t partial = piece.partial_row + row * piece.parts;
    const Merge merge(
        reinterpret_cast<const Sector*>(params.partial_out) + (partial << row_shift) + column,
        params.partial_lse + partial, sector < end ? piece.parts : 0, row_sectors);
    if (sector >= end) continue;
    const int out_row = piece.first_row + row;
    merge.store(reinterpret_cast<Sector*>(params.out.row(out_row, params.heads)) + column);
    if (column == 0 && lane_index() < Merge::kStride) {
      *reinterpret_cast<float*>(params.lse.row(out_row, params.heads)) = merge.lse();
    }
  }
}

// A warp to a row.
__device__ inline void write_empty_tokens(const DecodeParams& params, int begin, int end) {
  if (begin >= end) return;
  constexpr int kWarps = kMergeThreads / kWarpThreads;
  const int lane = lane_index();
  const int end_row = min(end, params.tokens) * params.heads.value();
  const int warp = (blockIdx.y * gridDim.x + blockIdx.x) * kWarps + threadIdx.x / kWarpThreads;
#pragma unroll 1
  for (int row = begin * params.heads.value() + warp; row < end_row;
       row += gridDim.x * gridDim.y * kWarps) {
    if (lane < params.latent_dim / kSectorValues) {
      reinterpret_cast<Sector*>(params.out.row(row, params.heads))[lane] = {};
    }
    if (lane == 0) *reinterpret_cast<float*>(params.lse.row(row, params.heads)) = -kInfinity;
  }
}

template <class Element>
__global__ void __launch_bounds__(kMergeThreads, kMergeBlocksPerMultiprocessor)
    merge_splits(const __grid_constant__ DecodeParams params) {
  int index = blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  // The grid is no larger than the list's capacity, so the two reads need not take turns.
  Piece piece = params.plan.split_pieces[index];
  PlanHeader header = *params.plan.header;
  if (header.signature != params.plan.signature) {
    if (threadIdx.x == 0) report(params.fault, FaultKind::stale_plan, 0, 0);
    header = {};
  }
  while (index < header.split_pieces) {
    merge_slab<Element>(params, piece, blockIdx.y * kMergeSlabRows);
    index += gridDim.x;
    if (index < header.split_pieces) piece = params.plan.split_pieces[index];
  }
  write_empty_tokens(params, 0, header.first_token);
  write_empty_tokens(params, header.end_token, params.tokens);
}

}  // namespace latentia::detail::gpu
