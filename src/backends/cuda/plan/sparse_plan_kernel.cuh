// Writes the pieces of a sparse plan to the scratch.
#pragma once

#include "backends/cuda/plan/sparse_plan.hpp"
#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::gpu {

// Thread i writes piece i.
__device__ inline void write_sparse_piece(const SparsePlan& sparse, int index) {
  const PlanView& plan = sparse.plan;
  const int partitions = sparse.shape.partitions;
  if (index >= sparse.whole_units + 2 * partitions) return;
  if (index == 0) *plan.header = {plan.signature, sparse.split_pieces(), 0, sparse.tokens};
  Piece piece = sparse.piece_at(index);
  piece.next = sparse.piece_at(index + partitions).rows > 0 ? index + partitions : Piece::kNone;
  if (index < partitions) store_whole(plan.first_pieces + index, piece);
  if (index >= partitions && piece.rows > 0) store_whole(plan.pieces + index, piece);
  if (piece.parts == 1) piece.rows = 0;
  if (index >= sparse.whole_units) {
    store_whole(plan.split_pieces + index - sparse.whole_units, SplitPiece::of(piece));
  }
}

}  // namespace latentia::detail::gpu
