// The interface of each attention operation. Arguments arrive validated: shapes, dtypes, devices,
// strides and limits are right, though any size may be zero. What the tensors hold is not checked.
#pragma once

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
};

constexpr int kMaxTreeTokens = 64;

struct DecodeArgs {
  TensorView q_latent;  // [T, H, latent]
  TensorView q_rope;    // [T, H, rope]
  Cache cache;
  TensorView out;  // [T, H, latent]
  TensorView lse;  // [T, H] float32
};

class DecodeKernel : public Kernel {
 public:
  virtual void plan(const Batch& batch, Stream stream) = 0;
  // `batch` is the one that was last planned.
  virtual void decode(const Batch& batch, const DecodeArgs& args, Stream stream) = 0;
};

// Each token attends to the slots in its row of `indices`. Negative ones are skipped, and so are
// those outside the cache, which are faults.
struct SparseArgs {
  DecodeArgs decode;
  TensorView indices;  // [T, top_k] int32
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
