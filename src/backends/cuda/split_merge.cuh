// Merges the partial results of a decode, spread over the whole GPU.
//
// A task is one split piece and a slab of 16 of its rows. Part i of n merges the i-th n-th of the
// slab's output from all n parts, so every task reads the same amount, however the unit was cut.
#pragma once

#include "backends/cuda/decode_plan.cuh"

namespace latentia::detail::gpu {

constexpr int kMergeThreads = 256;
constexpr int kMergeBlocksPerMultiprocessor = 4;
constexpr int kMergeSlabRows = 16;
constexpr int kVectorValues = 8;

// A weighted sum of 16-byte vectors, with weights relative to the largest LSE so far.
template <class Element>
class VectorMerge {
 public:
  __device__ void raise_to(float lse) {
    const float highest = fmaxf(highest_, lse);
    const float factor = fast_exp2((highest_ - highest) * kLog2OfE);
    highest_ = highest;
    total_ *= factor;
    for (float& sum : sums_) sum *= factor;
  }

  __device__ void add(const uint4& vector, float lse) {
    const float weight = fast_exp2((lse - highest_) * kLog2OfE);
    const std::uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
    total_ += weight;
    for (int i = 0; i < kVectorValues / 2; ++i) {
      const float2 values = unpack_pair<Element>(pairs[i]);
      sums_[2 * i] += weight * values.x;
      sums_[2 * i + 1] += weight * values.y;
    }
  }

  // Joins the lanes whose numbers differ by multiples of `stride`.
  __device__ void join_lanes(int stride) {
    float highest = highest_;
#pragma unroll 1
    for (int step = stride; step < kWarpThreads; step *= 2) {
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, step));
    }
    raise_to(highest);
#pragma unroll 1
    for (int step = stride; step < kWarpThreads; step *= 2) {
      total_ += __shfl_xor_sync(kAllLanes, total_, step);
      for (float& sum : sums_) sum += __shfl_xor_sync(kAllLanes, sum, step);
    }
  }

  __device__ uint4 vector() const {
    const float scale = reciprocal_or_zero(total_);
    const auto pair = [&](int i) {
      return pack_pair<Element>(sums_[2 * i] * scale, sums_[2 * i + 1] * scale);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  __device__ float lse() const { return highest_ + __logf(total_); }

 private:
  float highest_ = kLowestMaximum;
  float total_ = 0;
  float sums_[kVectorValues] = {};
};

template <class Element>
__device__ void merge_slab(const DecodeParams& params, const Piece& piece, int slab_row, int rows) {
  constexpr int kPartsInFlight = 8;
  // Vectors go out in pairs, which fill a memory sector.
  const int row_shift = __ffs(params.latent_dim / kVectorValues) - 1;
  const int vectors = rows << row_shift;
  const int slice = 2 * ceil_div(vectors / 2, piece.parts);
  const int slice_end = min(vectors, slice * (piece.part + 1));

  // With many parts, several lanes share a vector.
  const int lane_shift = min(5, 32 - __clz((piece.parts - 1) / kPartsInFlight));
  const int lanes = 1 << lane_shift;
  const int warp_vectors = kWarpThreads >> lane_shift;
  const int part_rows = piece.rows;
  const int first_partial = piece.partial_row - piece.part * part_rows + slab_row;
  const auto* partials = reinterpret_cast<const uint4*>(params.partial_out);

  for (int base = slice * piece.part + threadIdx.x / kWarpThreads * warp_vectors; base < slice_end;
       base += kMergeThreads >> lane_shift) {
    const int lane = lane_index();
    const int lane_part = lane >> (5 - lane_shift);
    const int vector = base + (lane & (warp_vectors - 1));
    const int row = vector >> row_shift;
    const int column = vector - (row << row_shift);
    const int parts = vector < slice_end ? piece.parts : 0;
    const auto partial = [&](int part) { return first_partial + part * part_rows + row; };
    const auto values_of = [&](int part) {
      return __ldcg(partials + (std::int64_t{partial(part)} << row_shift) + column);
    };
    uint4 values[kPartsInFlight];
    float lses[kPartsInFlight];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int part = lane_part + i * lanes;
      values[i] = part < parts ? values_of(part) : uint4{};
      lses[i] = part < parts ? __ldcg(params.partial_lse + partial(part)) : -kInfinity;
    }
    float highest = -kInfinity;
    for (const float lse : lses) highest = fmaxf(highest, lse);
    VectorMerge<Element> merge;
    merge.raise_to(highest);
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) merge.add(values[i], lses[i]);
#pragma unroll 1
    for (int part = lane_part + kPartsInFlight * lanes; part < parts; part += lanes) {
      const float lse = __ldcg(params.partial_lse + partial(part));
      merge.raise_to(lse);
      merge.add(values_of(part), lse);
    }
    merge.join_lanes(warp_vectors);
    if (parts == 0 || lane_part != 0) continue;
    const int out_row = piece.first_row + slab_row + row;
    reinterpret_cast<uint4*>(params.out.row(out_row, params.heads))[column] = merge.vector();
    if (column == 0) *reinterpret_cast<float*>(params.lse.row(out_row, params.heads)) = merge.lse();
  }
}

// A warp to a row.
__device__ inline void write_empty_tokens(const DecodeParams& params, int begin, int end) {
  constexpr int kWarps = kMergeThreads / kWarpThreads;
  const int lane = threadIdx.x % kWarpThreads;
  const int end_row = min(end, params.tokens) * params.heads.value();
  const int warp = (blockIdx.y * gridDim.x + blockIdx.x) * kWarps + threadIdx.x / kWarpThreads;
#pragma unroll 1
  for (int row = begin * params.heads.value() + warp; row < end_row;
       row += gridDim.x * gridDim.y * kWarps) {
    auto* out = reinterpret_cast<uint4*>(params.out.row(row, params.heads));
#pragma unroll 1
    for (int column = lane; column < params.latent_dim / kVectorValues; column += kWarpThreads) {
      out[column] = {};
    }
    if (lane == 0) *reinterpret_cast<float*>(params.lse.row(row, params.heads)) = -kInfinity;
  }
}

template <class Element>
__global__ void __launch_bounds__(kMergeThreads, kMergeBlocksPerMultiprocessor)
    merge_splits(const __grid_constant__ DecodeParams params) {
  const int slab_row = blockIdx.y * kMergeSlabRows;
  int index = blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  // The grid is no larger than the list's capacity, so the two reads need not take turns.
  const PlanHeader header = *params.plan.header;
  const Piece* piece = params.plan.split_pieces + index;
  int rows = params.live_rows(*piece);
  if (header.signature != params.plan.signature) {
    if (blockIdx.x == 0 && threadIdx.x == 0) report(params.fault, FaultKind::stale_plan, 0, 0);
    write_empty_tokens(params, 0, params.tokens);
    return;
  }
  write_empty_tokens(params, 0, header.first_token);
  write_empty_tokens(params, header.end_token, params.tokens);
  while (index < header.split_pieces) {
    if (slab_row < rows)
      merge_slab<Element>(params, *piece, slab_row, min(kMergeSlabRows, rows - slab_row));
    index += gridDim.x;
    if (index >= header.split_pieces) break;
    piece = params.plan.split_pieces + index;
    rows = params.live_rows(*piece);
  }
}

}  // namespace latentia::detail::gpu
