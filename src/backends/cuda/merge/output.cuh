// Where a piece's results go: to the caller's tensors, or to scratch if its unit was cut.
#pragma once

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/ptx/row_tensor.cuh"

namespace latentia::detail::gpu {

// A `row` counts from the piece's first.
struct Output {
  RowTensor out, lse;
  std::byte* partial_out;  // Normalised, and in the output's type.
  float* partial_lse;
  Divisor heads;
  int tokens;
  int columns;

  // The rows to read and write. The planner cannot know where the queries end.
  __device__ int live_rows(const Piece& piece) const {
    return min(piece.rows, tokens * heads.value() - piece.first_row);
  }

  __device__ std::byte* out_row(const Piece& piece, int row) const {
    if (piece.parts == 1) return out.row(piece.first_row + row, heads);
    return partial_out + std::int64_t{piece.partial_of(row)} * (columns * kElementBytes);
  }

  __device__ float* lse_of(const Piece& piece, int row) const {
    if (piece.parts == 1) return reinterpret_cast<float*>(lse.row(piece.first_row + row, heads));
    return partial_lse + piece.partial_of(row);
  }
};

}  // namespace latentia::detail::gpu
