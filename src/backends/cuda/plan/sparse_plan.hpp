// The pieces of sparse attention. Every unit has the same keys to read, so a formula gives them.
//
// Units go round the partitions whole for as many full rounds as there are. The rest lie on a line,
// `span` quanta apart, of which each partition takes `share`: at most two pieces.
#pragma once

#include <algorithm>

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/ptx/arithmetic.hpp"
#include "latentia/config.hpp"

namespace latentia::detail::gpu {

struct SparsePlan {
  static constexpr int kThreads = 128;

  PlanView plan;
  const std::int32_t* indices;
  std::int64_t list_stride;
  WorkShape shape;
  int heads;
  int tokens;
  int top_k;
  int token_units;
  int whole_units;
  int other_units;
  int quanta;
  int share;
  int span;

  SparsePlan(const PlanView& view, const WorkShape& work, const Config& config,
             const TensorView& lists)
      : plan(view),
        indices(static_cast<const std::int32_t*>(lists.data)),
        list_stride(lists.strides[0]),
        shape(work),
        heads(config.heads),
        tokens(static_cast<int>(lists.shape[0])),
        top_k(static_cast<int>(lists.shape[1])),
        token_units(ceil_div(heads, shape.unit_rows)),
        other_units(tokens * token_units % shape.partitions),
        quanta(std::max(top_k - 1, 0) / shape.key_quantum + 1) {
    whole_units = tokens * token_units - other_units;
    const int parts = config.batch_invariant ? 1 : shape.partitions / std::max(other_units, 1);
    share = ceil_div(quanta, parts);
    span = ceil_div(quanta, share) * share;
    const auto even_share = static_cast<int>(
        ceil_div<std::int64_t>(std::int64_t{other_units} * quanta, shape.partitions));
    if (!config.batch_invariant && other_units > 0 && even_share + shape.piece_cost < share) {
      share = even_share;
      span = quanta;
    }
  }

  [[nodiscard]] int threads() const { return whole_units + 2 * shape.partitions; }

  // How many entries of `split_pieces` the merge must look at.
  [[nodiscard]] LATENTIA_HOST_DEVICE int split_pieces() const {
    return span % share == 0 ? shape.partitions : 2 * shape.partitions;
  }

  // A partition's two shares of the line follow its whole units. The result has no rows if there
  // is no such piece.
  LATENTIA_HOST_DEVICE Piece piece_at(int index) const {
    if (index < whole_units) return whole_unit(index);
    const int partition = (index - whole_units) % shape.partitions;
    const int unit = partition * share / span + (index - whole_units) / shape.partitions;
    const int begin = max(partition * share - unit * span, 0);
    const int end = min((partition + 1) * share - unit * span, quanta);
    if (unit >= other_units || begin >= end) return {.parts = 1};
    const int first_partition = unit * span / share;
    Piece piece = whole_unit(whole_units + unit);
    piece.key_begin = begin * shape.key_quantum;
    piece.key_end = min(end * shape.key_quantum, top_k);
    piece.part = partition - first_partition;
    piece.parts = (unit * span + quanta - 1) / share - first_partition + 1;
    piece.partial_row = (first_partition + unit) * min(shape.unit_rows, heads);
    return piece;
  }

 private:
  LATENTIA_HOST_DEVICE Piece whole_unit(int unit) const {
    const int token = unit / token_units;
    const int first_head = unit % token_units * shape.unit_rows;
    return {.table = indices + token * list_stride,
            .request = token,
            .q_end = token + 1,
            .first_row = token * heads + first_head,
            .rows = min(shape.unit_rows, heads - first_head),
            .key_end = top_k,
            .visible_offset = top_k,
            .tree_begin = Piece::kNoTree,
            .parts = 1,
            .likely_page = Piece::kNone};
  }
};

}  // namespace latentia::detail::gpu
