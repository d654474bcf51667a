// The interface of each attention operation. Arguments arrive validated: shapes, dtypes, devices,
// strides and limits are right, though any size may be zero. What the tensors hold is not checked.
#pragma once

#include <array>
#include <limits>

#include "backends/interface/cache.hpp"
#include "backends/interface/entry.hpp"
#include "latentia/tensor.hpp"

namespace latentia::detail {

struct Batch {
  TensorView q_indptr;     // [B + 1] int32
  TensorView kv_lens;      // [B] int32
  TensorView block_table;  // [B, W] int32
  bool causal = true;
  // [T] int64, dense, or without data. It narrows the causal mask: a token sees its request's j-th
  // new token only if bit j of its word is set. Requests of over kMaxTreeTokens are plain chains.
  TensorView tree_mask;
  // A hint that table rows may start with the same pages, which stay as they are until `decode`.
  bool shared_prefixes = false;
  bool always_shares = false;  // Even where that is slower, so that a small step can check it.
};

constexpr int kMaxTreeTokens = 64;

struct DecodeArgs {
  TensorView q_latent;  // [T, H, latent]
  TensorView q_rope;    // [T, H, rope]
  Cache cache;
  TensorView out;  // [T, H, absorbed_value_dim(config)]
  TensorView lse;  // [T, H] float32
  // The LSE of a row without keys, and of one that no request owns.
  float empty_lse = -std::numeric_limits<float>::infinity();
};

// The leading values of a cached row that are also its value.
constexpr int absorbed_value_dim(const Config& config) {
  return config.latent_dim + (config.rope_in_value ? config.rope_dim : 0);
}

class DecodeKernel : public Kernel {
 public:
  virtual void plan(const Batch& batch, Stream stream) = 0;
  // `batch` is the one that was last planned.
  virtual void decode(const Batch& batch, const DecodeArgs& args, Stream stream) = 0;
};

// A token attends to the slots in its row of `indices`. Negative ones are skipped, and so are those
// outside the cache, which are faults.
struct KeyList {
  Cache cache;
  TensorView indices;  // [T, top_k] int32
  // [T] int32, dense, or without data. Only that many leading indices count, and the others may
  // hold anything. A length below 0 counts as 0, and one above top_k as top_k; neither is a fault.
  TensorView lengths;

  [[nodiscard]] constexpr int top_k() const { return static_cast<int>(indices.shape[1]); }
};

struct SparseArgs {
  DecodeArgs decode;  // Its cache is that of the first list.
  // One softmax spans both. The caches share their layout and scale, but not their page size or
  // strides. Without Feature::extra the second has a top_k of zero. The two top_k sum to 2^30 at
  // most.
  std::array<KeyList, 2> lists;
  // [H] float32, dense, or without data. A row's output is scaled by sigmoid(lse - sink), so -inf
  // changes nothing and +inf gives zeros. The LSE leaves it out.
  TensorView sinks;
  // [T, H] float32 with any strides, or without data. It receives the largest of softmax_scale *
  // query . key, and -inf for a row without keys.
  TensorView max_logits;
};

class SparseKernel : public Kernel {
 public:
  virtual void sparse(const SparseArgs& args, Stream stream) = 0;
};

struct PrefillArgs {
  TensorView q;          // [T, H, nope + rope]
  TensorView k_nope;     // [S, H, nope]
  TensorView k_rope;     // [S, rope]
  TensorView v;          // [S, H, value]
  TensorView q_indptr;   // [B + 1] int32
  TensorView kv_indptr;  // [B + 1] int32
  TensorView out;        // [T, H, value]
  TensorView lse;        // [T, H] float32
  bool causal = true;
};

class PrefillKernel : public Kernel {
 public:
  virtual void prefill(const PrefillArgs& args, Stream stream) = 0;
};

}  // namespace latentia::detail
