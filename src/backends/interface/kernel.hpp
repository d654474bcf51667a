// What a back end gives to dispatch. Arguments arrive validated: shapes, dtypes, devices, strides
// and limits are right, though any size may be zero. What the tensors hold is not checked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/fault.hpp"
#include "latentia/config.hpp"
#include "latentia/error.hpp"
#include "latentia/tensor.hpp"

namespace latentia::detail {

struct DeviceInfo {
  Device device;
  std::string name;
  int compute_capability = 0;  // 90 for Hopper, 0 for a CPU.
  int multiprocessors = 0;
  std::size_t shared_bytes_per_block = 0;
};

// Everything a kernel keeps for its lifetime.
struct KernelContext {
  Config config;
  DeviceInfo device;
  // Aligned to 256 bytes and zeroed once, when the Attention is built. Its decode kernels share
  // one region, which belongs to whichever planned last; its prefill kernel has another.
  std::byte* scratch = nullptr;
  FaultWord* fault = nullptr;  // On the device.
  // The same, for sparse attention, which must leave decode's plan alone.
  std::byte* sparse_scratch = nullptr;
};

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
  TensorView q_latent;           // [T, H, latent]
  TensorView q_rope;             // [T, H, rope]
  TensorView cache;              // [pages, page_size, row]; uint8 in the FP8 formats
  TensorView out;                // [T, H, latent]
  TensorView lse;                // [T, H] float32
  const float* scale = nullptr;  // On the device; for CacheFormat::fp8 alone.
};

// Each token attends to the slots in its row of `indices`. Negative ones are skipped, and so are
// those outside the cache, which are faults.
struct SparseArgs {
  DecodeArgs decode;
  TensorView indices;  // [T, top_k] int32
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

// Building a kernel loads its code. After that no call allocates or synchronises.
class DecodeKernel {
 public:
  virtual ~DecodeKernel() = default;
  virtual void plan(const Batch& batch, Stream stream) = 0;
  // `batch` is the one that was last planned.
  virtual void decode(const Batch& batch, const DecodeArgs& args, Stream stream) = 0;
  virtual void sparse(const SparseArgs& args, Stream stream) = 0;
};

class PrefillKernel {
 public:
  virtual ~PrefillKernel() = default;
  virtual void prefill(const PrefillArgs& args, Stream stream) = 0;
};

// A row of the registry. It says what a kernel can run, never how fast.
template <class Kernel>
struct KernelEntry {
  std::string_view name;
  std::string_view backend;
  // Why it cannot run, naming the field and the valid values; nothing if it can.
  std::optional<std::string> (*refusal)(const Config&, const DeviceInfo&);
  std::size_t (*scratch_bytes)(const Config&, const DeviceInfo&);
  std::unique_ptr<Kernel> (*create)(const KernelContext&);
  std::size_t (*sparse_scratch_bytes)(const Config&, const DeviceInfo&) = nullptr;
};

using DecodeEntry = KernelEntry<DecodeKernel>;
using PrefillEntry = KernelEntry<PrefillKernel>;

}  // namespace latentia::detail
