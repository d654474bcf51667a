// The interface of an indexer kernel. Arguments arrive validated, as in kernel.hpp.
//
// - A key's score is the sum over the heads of weight * max(0, query . key), as a float32. The
//   maximum passes NaN on. Beside an fp8 cache, a query that is not yet e4m3 is first rounded as
//   rounded_query_layout() says.
// - A row holds the min(top_k, visible keys) keys of the highest rank_of(), and then -1. Of two
// keys
//   of one rank the earlier wins. The order within a row depends on that row alone.
// - base/request_rows.hpp says which rows a request owns. Those that none owns are all -1.
// - So are the rows of a request whose length is negative or passes max_context, or one of whose
//   length / ratio keys lies outside its row of the table or outside the cache. That is a fault.
#pragma once

#include <bit>
#include <cstdint>

#include "backends/interface/cache.hpp"
#include "backends/interface/entry.hpp"

namespace latentia::detail {

// What every GPU kernel takes.
constexpr int kMaxGpuTopK = 4096;
constexpr int kMaxGpuIndexerContext = 1 << 20;

struct IndexerBatch {
  TensorView q_indptr;     // [B + 1] int32
  TensorView kv_lens;      // [B] int32, in tokens
  TensorView block_table;  // [B, W] int32
  int max_q_len = 1;       // A hint, which may be wrong.
  int ratio = 1;           // Tokens for each key; at least 1.
};

struct SelectArgs {
  TensorView q;        // [T, H, dim] in the config's dtype, or uint8 for e4m3; rows as in `input`
  TensorView weights;  // [T, H] float32
  // On a GPU its pages are aligned as dense ones are, up to 16 bytes: fp8 pages of 1 key to 4
  // bytes.
  Cache keys;
  TensorView picked;   // [T, top_k] int32; rows are aligned to 4 bytes only
  bool slots = false;  // Whether `picked` gets slots in place of positions.
};

class IndexerKernel : public Kernel {
 public:
  virtual void plan(const IndexerBatch& batch, Stream stream) = 0;
  // `batch` is the one that was last planned.
  virtual void select(const IndexerBatch& batch, const SelectArgs& args, Stream stream) = 0;
};

// An entry's scratch never grows with max_tokens * max_context. Of a back end's entries, the rule
// chooses by tile_rows against heads * max_q_len.
using IndexerContext = ContextOf<IndexerConfig>;
using IndexerEntry = EntryOf<IndexerConfig>;

// The keys that a token sees, if `later_tokens` of its request's `length` come after it.
constexpr int visible_index_keys(int length, int later_tokens, int ratio) {
  return length > later_tokens ? (length - later_tokens) / ratio : 0;
}

// Orders scores as unsigned integers. NaN is lowest, and -0 equals +0.
constexpr std::uint32_t rank_of(float score) {
  constexpr std::uint32_t kSign = 0x80000000U;
  constexpr std::uint32_t kInfinity = 0x7f800000U;
  const auto bits = std::bit_cast<std::uint32_t>(score);
  const std::uint32_t magnitude = bits & ~kSign;
  if (magnitude > kInfinity) return 0;
  return (bits & kSign) != 0 ? kSign - magnitude : kSign + magnitude;
}

// A score and a position in one word, of which the larger wins. It is never zero.
using ScoredKey = std::uint64_t;

constexpr ScoredKey scored_key(float score, int position) {
  return ScoredKey{rank_of(score)} << 32 | ~static_cast<std::uint32_t>(position);
}
constexpr int position_of(ScoredKey key) { return ~static_cast<int>(key); }

}  // namespace latentia::detail
