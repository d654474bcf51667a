// Where a piece's results go: to the caller's tensors, or to scratch if its unit was cut.
#pragma once

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/ptx/primitives.cuh"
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
  float empty_lse;
  // Only sparse attention has these. The first two may be null.
  const float* sinks;
  RowTensor max_logits;
  float* partial_max_logits;

  // The rows to read and write. The planner cannot know where the queries end.
  __device__ int live_rows(const Piece& piece) const {
    return min(piece.rows, tokens * heads.value() - piece.first_row);
  }

  // The row of the whole batch, which may be read only if is_live().
  __device__ static int batch_row(const Piece& piece, int row) { return piece.first_row + row; }
  __device__ bool is_live(const Piece& piece, int row) const { return row < live_rows(piece); }

  __device__ std::byte* out_row(const Piece& piece, int row) const {
    if (piece.parts == 1) return out.row(piece.first_row + row, heads);
    return partial_out + std::int64_t{piece.partial_of(row)} * (columns * kElementBytes);
  }

  __device__ void write_lse(const Piece& piece, int row, float value) const {
    if (piece.parts == 1) return write_whole_lse(piece.first_row + row, value);
    partial_lse[piece.partial_of(row)] = value;
  }

  __device__ bool has_max_logits() const { return max_logits.data != nullptr; }

  // `maximum` is in powers of two.
  __device__ void write_max_logit(const Piece& piece, int row, float maximum) const {
    float* place = piece.parts == 1
                       ? reinterpret_cast<float*>(max_logits.row(piece.first_row + row, heads))
                       : partial_max_logits + piece.partial_of(row);
    *place = maximum > kLowestMaximum ? maximum * kLogOf2 : -kInfinity;
  }

  // The share of a row's output that its sink leaves. Partial results keep all of it.
  __device__ float sink_factor(const Piece& piece, int row, float lse_value) const {
    return piece.parts == 1 ? whole_sink_factor(piece.first_row + row, lse_value) : 1;
  }

  // These two take a row of the whole batch, once all its keys are in its LSE.
  __device__ void write_whole_lse(int index, float value) const {
    *reinterpret_cast<float*>(lse.row(index, heads)) = value == -kInfinity ? empty_lse : value;
  }

  __device__ float whole_sink_factor(int index, float lse_value) const {
    if (sinks == nullptr) return 1;
    const float sink = __ldg(sinks + (index - heads.quotient(index) * heads.value()));
    // The floor keeps an empty row from meeting inf - inf.
    return fast_reciprocal(1 + fast_exp2((sink - fmaxf(lse_value, kLowestMaximum)) * kLog2OfE));
  }
};

// The same for a stacked plan, where a piece's rows need not be neighbours.
struct StackedOutput : Output {
  const StackedToken* stack;

  // Rows past the end of the queries are among these. They are read as zeros, and go nowhere.
  __device__ static int live_rows(const Piece& piece) { return piece.rows; }

  __device__ int batch_row(const Piece& piece, int row) const {
    return is_live(piece, row) ? place_of(piece, row).row : 0;
  }

  __device__ bool is_live(const Piece& piece, int row) const {
    return row < piece.rows && place_of(piece, row).row >= 0;
  }

  __device__ std::byte* out_row(const Piece& piece, int row) const {
    const Place place = place_of(piece, row);
    if (place.row < 0) return nullptr;
    if (place.partial < 0) return out.row(place.row, heads);
    return partial_out + std::int64_t{place.partial} * (columns * kElementBytes);
  }

  __device__ void write_lse(const Piece& piece, int row, float value) const {
    const Place place = place_of(piece, row);
    if (place.row < 0) return;
    if (place.partial < 0) return write_whole_lse(place.row, value);
    partial_lse[place.partial] = value;
  }

 private:
  struct Place {
    int row;
    int partial;  // Negative if the row has no other part.
  };

  __device__ Place place_of(const Piece& piece, int row) const {
    const int index = heads.quotient(row);
    const int head = row - index * heads.value();
    const StackedToken token = stack[piece.first_stacked + index];
    return {token.first_row < tokens * heads.value() ? token.first_row + head : -1,
            token.parts > 1 ? token.partial_row + head * token.parts + piece.part : -1};
  }
};

}  // namespace latentia::detail::gpu
