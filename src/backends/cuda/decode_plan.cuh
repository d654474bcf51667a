// How a decode step is shared out over a GPU, and what a decode kernel reads to do its share.
//
// A row is one head of one query token, numbered token * heads + head. A unit is up to
// `unit_rows` consecutive rows of one request. A piece is a unit and a run of its keys. Each of
// `partitions` workers, a block or a gang of blocks, follows its own list of pieces. Pieces of a
// unit that was cut write partial results, which a second kernel merges in a fixed order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx/primitives.cuh"
#include "backends/interface/kernel.hpp"

namespace latentia::detail::gpu {

// Divides numbers from 0 to 2^31 - 1 by a multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while ((std::int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = (((std::uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  __device__ int value() const { return value_; }
  __device__ int quotient(int number) const {
    return static_cast<int>((__umulhi(number, multiplier_) + number) >> shift_);
  }

 private:
  int value_ = 1;
  std::uint32_t multiplier_ = 1;
  int shift_ = 0;
};

struct WorkShape {
  static constexpr int kMaxPartitions = 512;

  int unit_rows;
  int partitions;
  int key_quantum;  // Pieces start at multiples of this many keys, a power of two.
  int piece_cost;   // What starting and ending a piece costs, in quanta.

  [[nodiscard]] int signature() const { return unit_rows * 2 * kMaxPartitions + partitions; }
};

struct alignas(64) Piece {
  static constexpr int kNone = -1;
  static constexpr int kNoTree = std::numeric_limits<int>::max() / 2;

  const std::int32_t* table;  // The request's row of the block table, or a token's list of slots.
  int request;                // In sparse attention each token is one.
  int q_end;                  // One past the request's last token.
  int first_row;
  int rows;  // Zero only as the first piece of a partition that has no work.
  int key_begin;
  int key_end;         // May equal key_begin: the rows are then written as empty.
  int visible_offset;  // Token t sees the keys below visible_offset + t.
  int tree_begin;      // The key of the request's first new token, or kNoTree.
  int next;            // In `pieces`, or kNone.
  int part;
  int parts;
  int partial_row;  // Where the unit's results go if parts > 1: by row, then by part.
  int likely_page;  // Of the first key, or kNone. A hint: the table may change after the plan.

  __device__ int partial_of(int row) const { return partial_row + row * parts + part; }
};

// What the merge needs of a piece with parts > 1.
struct alignas(16) SplitPiece {
  int first_row;
  int partial_row;
  int parts;
  std::uint16_t part;
  std::uint16_t rows;

  __device__ static SplitPiece of(const Piece& piece) {
    return {piece.first_row, piece.partial_row, piece.parts, static_cast<std::uint16_t>(piece.part),
            static_cast<std::uint16_t>(piece.rows)};
  }
};

struct alignas(16) PlanHeader {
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

// Bit i stands for the i-th of 64 keys in a row.
using KeySet = std::uint64_t;
constexpr KeySet kAllKeys = ~KeySet{0};

// The shifts of PTX, unlike those of C++, give zero from 64 on.
__device__ inline KeySet shifted_up(KeySet keys, int distance) {
  asm("shl.b64 %0, %0, %1;" : "+l"(keys) : "r"(max(distance, 0)));
  asm("shr.u64 %0, %0, %1;" : "+l"(keys) : "r"(max(-distance, 0)));
  return keys;
}

struct KeyPlace {
  int page;  // Negative if there is no key to read.
  int offset;
};

// A [tokens, heads, ...] tensor.
struct RowTensor {
  std::byte* data;
  std::int64_t token_bytes;
  std::int64_t head_bytes;

  __device__ std::byte* row(int index, const Divisor& heads) const {
    const int token = heads.quotient(index);
    return data + token * token_bytes + (index - token * heads.value()) * head_bytes;
  }
};

struct DecodeParams {
  static constexpr int kElementBytes = 2;

  PlanView plan;
  RowTensor q_latent, q_rope, out, lse;
  const std::byte* cache;
  std::int64_t page_bytes;
  std::int64_t key_bytes;
  const float* cache_scale;  // For CacheFormat::fp8 alone.
  const KeySet* tree_mask;
  std::byte* partial_out;  // Normalised, and in the output's type.
  float* partial_lse;
  FaultWord* fault;
  Divisor heads;
  Divisor page_size;
  Divisor entry_keys;  // The keys that one entry of a piece's table stands for.
  bool is_sparse;
  CacheFormat format;
  int pages;
  int tokens;
  int tree_tokens;  // The length of tree_mask; zero without one.
  int latent_dim;
  int rope_dim;
  float scale_log2;  // The softmax scale, for powers of two.

  // False for an idle partition, and for all if a graph replays this decode after a plan for
  // another kernel, which the merge reports.
  __device__ bool has_work(const Piece& first) const {
    const int rows = first.rows;  // Read beside the header, not after it.
    return (plan.header->signature == plan.signature) & (rows > 0);
  }

  // The rows to read and write. The planner cannot know where the queries end.
  __device__ int live_rows(const Piece& piece) const {
    return min(piece.rows, tokens * heads.value() - piece.first_row);
  }

  // Some thread must call this for each piece.
  __device__ void report_if_cut_short(const Piece& piece) const {
    if (piece.q_end > tokens) report(fault, FaultKind::q_indptr, piece.request, piece.q_end);
  }

  // `row` counts from the piece's first from here on.
  __device__ int key_limit(const Piece& piece, int row) const {
    return min(piece.key_end, piece.visible_offset + heads.quotient(piece.first_row + row));
  }

  // This row and all later ones see every key below the result.
  __device__ int open_limit(const Piece& piece, int row) const {
    return min(key_limit(piece, row), tree_tokens > 0 ? piece.tree_begin : Piece::kNoTree);
  }

  // The request's new tokens that the tree hides from the row.
  __device__ KeySet hidden_tokens(const Piece& piece, int row) const {
    const int token = heads.quotient(piece.first_row + row);
    return token < tree_tokens ? ~tree_mask[token] : 0;
  }

  // Which keys from `first_key` on the row sees, given its hidden_tokens().
  __device__ KeySet visible_keys(const Piece& piece, int row, int first_key, KeySet hidden) const {
    return ~(shifted_up(kAllKeys, max(key_limit(piece, row) - first_key, 0)) |
             shifted_up(hidden, piece.tree_begin - first_key));
  }

  __device__ std::byte* out_row(const Piece& piece, int row) const {
    if (piece.parts == 1) return out.row(piece.first_row + row, heads);
    return partial_out + std::int64_t{piece.partial_of(row)} * (latent_dim * kElementBytes);
  }

  __device__ float* lse_of(const Piece& piece, int row) const {
    if (piece.parts == 1) return reinterpret_cast<float*>(lse.row(piece.first_row + row, heads));
    return partial_lse + piece.partial_of(row);
  }

  // Finding a key takes two steps, so that the first can be taken early.
  __device__ int table_entry(const Piece& piece, int key) const {
    return key < piece.key_end ? __ldg(piece.table + entry_keys.quotient(key)) : -1;
  }

  // Reports an entry that lies outside the cache.
  __device__ KeyPlace place(const Piece& piece, int key, int entry) const {
    const int position = is_sparse ? entry : key;
    const int index = page_size.quotient(position);
    const int page = is_sparse && entry >= 0 ? index : entry;
    if (static_cast<unsigned>(page) < static_cast<unsigned>(pages)) {
      return {page, position - index * page_size.value()};
    }
    if (is_sparse ? entry >= 0 : key < piece.key_end) {
      report(fault, is_sparse ? FaultKind::slot : FaultKind::page, piece.request, entry);
    }
    return {-1, 0};
  }

  __device__ const std::byte* key_row(KeyPlace place) const {
    return cache + place.page * page_bytes + place.offset * key_bytes;
  }
};

inline bool can_start_early(const DeviceInfo& device) { return device.compute_capability >= 90; }

// A decode is params(), the caller's attention kernel over `partitions` workers, then finish().
// Sparse attention is the same, with plan_sparse() in place of params().
class DecodePlanner {
 public:
  static std::size_t scratch_bytes(const Config& config, const WorkShape& shape);
  static std::size_t sparse_scratch_bytes(const Config& config, const WorkShape& shape);

  DecodePlanner(const KernelContext& context, const WorkShape& shape);

  void plan(const Batch& batch, Stream stream) const;
  [[nodiscard]] DecodeParams params(const Batch& batch, const DecodeArgs& args) const;
  [[nodiscard]] DecodeParams plan_sparse(const SparseArgs& args, Stream stream) const;
  // Merges the units that were cut, and writes the rows that belong to no request.
  void finish(const DecodeParams& params, Stream stream) const;

 private:
  KernelContext context_;
  WorkShape shape_;
};

}  // namespace latentia::detail::gpu
