// How a decode step is shared out over a GPU.
//
// A row is one head of one query token, numbered token * heads + head. A unit is up to
// `unit_rows` consecutive rows of one request. A piece is a unit and a run of its keys. Each of
// `partitions` workers, a block or a gang of blocks, follows its own list of pieces. Pieces of a
// unit that was cut write partial results, which a second kernel merges in a fixed order.
#pragma once

#include <cstdint>
#include <limits>

#include "backends/interface/kernel.hpp"
#include "base/host_device.hpp"

namespace latentia::detail::gpu {

struct WorkShape {
  static constexpr int kMaxPartitions = 512;

  int unit_rows;
  int partitions;
  int key_quantum;       // Pieces start at multiples of this many keys, a power of two.
  int piece_cost;        // What starting and ending a piece costs, in quanta.
  int stacked_rows = 0;  // In a unit of the kernel that runs stacked_plan.hpp's plans, if any.

  [[nodiscard]] int signature() const { return unit_rows * 2 * kMaxPartitions + partitions; }
};

struct alignas(64) Piece {
  static constexpr int kNone = -1;
  static constexpr int kNoTree = std::numeric_limits<int>::max() / 2;

  const std::int32_t* table;  // The request's row of the block table.
  int request;                // In sparse attention each token is one.
  int q_end;                  // One past the request's last token.
  int first_row;
  int rows;  // Zero only as the first piece of a partition that has no work.
  int key_begin;
  int key_end;         // May equal key_begin: the rows are then written as empty.
  int visible_offset;  // Token t sees the keys below visible_offset + t.
  int tree_begin;      // The key of the request's first new token, or kNoTree.
  int next;            // In `pieces`, or kNone. In sparse attention it is a round.
  int part;
  int parts;
  union {
    int partial_row;    // Where the unit's results go if parts > 1: by row, then by part.
    int first_stacked;  // In a stacked plan, the StackedToken of its first row.
  };
  int likely_page;  // Of the first key, or kNone. A hint: the table may change after the plan.
  union {
    int is_reread;    // Whether other pieces read its keys too, so that L2 should keep them.
    int second_list;  // In sparse attention, the key at which the token's second list starts.
  };

  LATENTIA_HOST_DEVICE void set_mask(int first_token, int end_token, int kv_len, bool causal) {
    const int tokens = end_token - first_token;
    q_end = end_token;
    visible_offset = causal ? kv_len - end_token + 1 : kv_len;
    tree_begin = tokens <= kMaxTreeTokens ? kv_len - tokens : kNoTree;
  }

  LATENTIA_HOST_DEVICE int partial_of(int row) const { return partial_row + row * parts + part; }
};

// In a stacked plan a unit's tokens may come from any requests. This is one of them.
struct alignas(16) StackedToken {
  int first_row;
  int partial_row;  // Of its first row's first part in this unit.
  int parts;        // Of each row, in all its units.
};

// What the merge needs of a piece with parts > 1.
struct alignas(16) SplitPiece {
  int first_row;
  int partial_row;
  int parts;
  std::uint16_t part;
  std::uint16_t rows;

  LATENTIA_HOST_DEVICE static SplitPiece of(const Piece& piece) {
    return {piece.first_row, piece.partial_row, piece.parts, static_cast<std::uint16_t>(piece.part),
            static_cast<std::uint16_t>(piece.rows)};
  }
};

struct alignas(16) PlanHeader {
  static constexpr int kStacked = 1 << 30;  // In the signature of a stacked plan.

  int signature;
  int split_pieces;
  int first_token;  // Tokens outside this range belong to no request.
  int end_token;
};

struct PlanView {
  PlanHeader* header;
  Piece* first_pieces;  // One for each partition.
  Piece* pieces;        // The others.
  SplitPiece* split_pieces;
  int split_capacity;
  int signature;
};

}  // namespace latentia::detail::gpu
