// Which keys each row of a piece sees: those up to its causal limit that its draft tree allows.
#pragma once

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/ptx/arithmetic.hpp"
#include "backends/cuda/ptx/divisor.hpp"

namespace latentia::detail::gpu {

// Bit i stands for the i-th of 64 keys in a row.
using KeySet = std::uint64_t;
constexpr KeySet kAllKeys = ~KeySet{0};

// The shifts of PTX, unlike those of C++, give zero from 64 on.
LATENTIA_HOST_DEVICE inline KeySet shifted_up(KeySet keys, int distance) {
#ifdef __CUDA_ARCH__
  asm("shl.b64 %0, %0, %1;" : "+l"(keys) : "r"(max(distance, 0)));
  asm("shr.u64 %0, %0, %1;" : "+l"(keys) : "r"(max(-distance, 0)));
  return keys;
#else
  if (distance <= -64 || distance >= 64) return 0;
  return distance >= 0 ? keys << distance : keys >> -distance;
#endif
}

// A `row` counts from the piece's first.
struct Mask {
  const KeySet* tree_mask;
  int tree_tokens;  // The length of tree_mask; zero without one.
  Divisor heads;

  LATENTIA_HOST_DEVICE int key_limit(const Piece& piece, int row) const {
    return min(piece.key_end, piece.visible_offset + heads.quotient(piece.first_row + row));
  }

  // This row and all later ones see every key below the result.
  LATENTIA_HOST_DEVICE int open_limit(const Piece& piece, int row) const {
    return min(key_limit(piece, row), tree_tokens > 0 ? piece.tree_begin : Piece::kNoTree);
  }

  // The request's new tokens that the tree hides from the row.
  LATENTIA_HOST_DEVICE KeySet hidden_tokens(const Piece& piece, int row) const {
    const int token = heads.quotient(piece.first_row + row);
    return token < tree_tokens ? ~tree_mask[token] : 0;
  }

  // Which keys from `first_key` on the row sees, given its hidden_tokens().
  LATENTIA_HOST_DEVICE KeySet visible_keys(const Piece& piece, int row, int first_key,
                                           KeySet hidden) const {
    return ~(shifted_up(kAllKeys, max(key_limit(piece, row) - first_key, 0)) |
             shifted_up(hidden, piece.tree_begin - first_key));
  }
};

}  // namespace latentia::detail::gpu
