// The pieces of sparse attention. Every unit has as many keys to read at most, so a formula gives
// them, and each block works out its own.
//
// Units go round the partitions whole for as many full rounds as there are. The rest lie on a line,
// `span` quanta apart, of which each partition takes `share`: at most two pieces.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/ptx/arithmetic.hpp"
#include "backends/cuda/ptx/divisor.hpp"

namespace latentia::detail::gpu {

class SparsePlan {
 public:
  SparsePlan() = default;

  // A unit is cut only if `may_cut`, and only if that saves more than the merge costs.
  SparsePlan(const WorkShape& shape, int heads, int tokens, int top_k, bool may_cut)
      : partitions_(shape.partitions),
        unit_rows_(shape.unit_rows),
        quantum_shift_(std::countr_zero(static_cast<unsigned>(shape.key_quantum))),
        heads_(heads),
        token_units_(ceil_div(heads, shape.unit_rows)),
        whole_rounds_(tokens * token_units_.value() / partitions_),
        other_units_(tokens * token_units_.value() % partitions_),
        quanta_(std::max(top_k - 1, 0) / shape.key_quantum + 1),
        inverse_quanta_(1 / static_cast<float>(quanta_)) {
    int share = ceil_div(quanta_, partitions_ / std::max(other_units_, 1));
    int span = ceil_div(quanta_, share) * share;
    const auto even_share =
        static_cast<int>(ceil_div<std::int64_t>(std::int64_t{other_units_} * quanta_, partitions_));
    int cost = share;
    if (even_share + shape.piece_cost < share) {
      share = even_share;
      span = quanta_;
      cost = share + shape.piece_cost;
    }
    if (!may_cut || other_units_ == 0 || cost + kMergeCost >= quanta_) share = span = quanta_;
    share_ = Divisor(share);
    span_ = Divisor(span);
  }

  // The rows of partial results that any plan of this shape can write.
  static std::int64_t most_partial_rows(const WorkShape& shape, int heads) {
    return std::int64_t{2} * shape.partitions * std::min(shape.unit_rows, heads);
  }

  // How many pieces the merge must look at; zero if no unit is cut.
  [[nodiscard]] int line_pieces() const {
    if (share_.value() == quanta_) return 0;
    return span_.value() % share_.value() == 0 ? partitions_ : 2 * partitions_;
  }

  // It has no rows unless it is part of a unit that was cut.
  [[nodiscard]] LATENTIA_HOST_DEVICE SplitPiece line_piece(int index) const {
    const int later = index >= partitions_ ? 1 : 0;
    Piece piece = piece_at(whole_rounds_ + later, index - later * partitions_);
    if (piece.parts == 1) piece.rows = 0;
    return SplitPiece::of(piece);
  }

  // A partition has a piece in each round up to some last one.
  [[nodiscard]] LATENTIA_HOST_DEVICE bool has_piece(int round, int partition) const {
    if (round < whole_rounds_) return true;
    const int start = partition * share_.value();
    const int unit = span_.quotient(start) + round - whole_rounds_;
    const int offset = start - unit * span_.value();
    return unit < other_units_ && offset < quanta_ && offset + share_.value() > 0;
  }

  // Its keys are still in quanta of the longest list, for fit(). It has no rows if there is none.
  [[nodiscard]] LATENTIA_HOST_DEVICE Piece piece_at(int round, int partition) const {
    if (!has_piece(round, partition)) return {.parts = 1};
    Piece piece{.key_end = quanta_,
                .tree_begin = Piece::kNoTree,
                .next = has_piece(round + 1, partition) ? round + 1 : Piece::kNone,
                .parts = 1};
    int unit = round * partitions_ + partition;
    if (round >= whole_rounds_) {
      const int start = partition * share_.value();
      const int place = span_.quotient(start) + round - whole_rounds_;
      const int unit_start = place * span_.value();
      const int first_partition = share_.quotient(unit_start);
      unit = whole_rounds_ * partitions_ + place;
      piece.key_begin = max(start - unit_start, 0);
      piece.key_end = min(start + share_.value() - unit_start, quanta_);
      piece.part = partition - first_partition;
      piece.parts = share_.quotient(unit_start + quanta_ - 1) - first_partition + 1;
      piece.partial_row = (first_partition + place) * min(unit_rows_, heads_);
    }
    piece.request = token_units_.quotient(unit);
    const int first_head = (unit - piece.request * token_units_.value()) * unit_rows_;
    piece.first_row = piece.request * heads_ + first_head;
    piece.rows = min(unit_rows_, heads_ - first_head);
    return piece;
  }

  // Shrinks the piece in proportion, for a token that has `keys` keys.
  LATENTIA_HOST_DEVICE void fit(Piece& piece, int keys) const {
    const int own_quanta = ((keys - 1) >> quantum_shift_) + 1;
    const float ratio = static_cast<float>(own_quanta) * inverse_quanta_;
    const auto key_at = [&](int quantum) {
      const auto own = static_cast<int>(static_cast<float>(quantum) * ratio + 0.25F);
      return quantum == quanta_ ? keys : min(own << quantum_shift_, keys);
    };
    piece.key_begin = key_at(piece.key_begin);
    piece.key_end = key_at(piece.key_end);
    piece.visible_offset = keys;
  }

 private:
  static constexpr int kMergeCost = 1;  // In quanta.

  int partitions_ = 0;
  int unit_rows_ = 0;
  int quantum_shift_ = 0;
  int heads_ = 0;
  Divisor token_units_;
  int whole_rounds_ = 0;
  int other_units_ = 0;
  int quanta_ = 0;
  float inverse_quanta_ = 0;
  Divisor share_;
  Divisor span_;
};

}  // namespace latentia::detail::gpu
