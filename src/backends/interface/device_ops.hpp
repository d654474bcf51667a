// The operations that have one implementation for each type of device. Arguments arrive validated,
// as in kernel.hpp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/interface/kernel.hpp"
#include "backends/interface/tokens.hpp"

namespace latentia::detail {

struct AppendArgs {
  Cache cache;
  TensorView latent;  // [T, latent]
  TensorView rope;    // [T, rope]
  TensorView slots;   // [T] int32 or int64; negative ones are skipped
};

// Normalises the latent and rotates both rotary parts, all in place, and appends the results.
struct FusedAppendArgs {
  AppendArgs append;
  TensorView q_rope;               // [T, H, rope]
  TensorView positions;            // [T] int32 or int64
  TensorView norm_weight;          // [latent], in the latent's dtype
  TensorView inverse_frequencies;  // [rope / 2] float32; unread for RotaryStyle::none
  float norm_epsilon = 0;
  float rotary_scale = 1;  // Multiplies the sines and cosines.
  RotaryStyle rotary_style = RotaryStyle::none;
};

// Request b's keys from starts[b] on fill rows kv_indptr[b] to kv_indptr[b + 1]. Rows that get no
// key are zeroed.
struct GatherArgs {
  Cache cache;
  TensorView block_table;  // [B, W] int32
  TensorView starts;       // [B] int32
  TensorView kv_indptr;    // [B + 1] int32
  TensorView latent;       // [S, latent]
  TensorView rope;         // [S, rope]
};

// Request b's keys from starts[b] on are a tree's tokens. Those whose bits are set in accepted[b]
// move to the front, in order, byte for byte.
struct KeepAcceptedArgs {
  Cache cache;
  TensorView block_table;  // [B, W] int32
  TensorView starts;       // [B] int32
  TensorView accepted;     // [B] int64
};

// `out` and `lse` may be either side's own tensors.
struct MergeArgs {
  TensorView out_a, lse_a;  // [T, H, D], [T, H] float32
  TensorView out_b, lse_b;
  TensorView out, lse;
};

// Stateless. Each call but `info` and `select` expects its device to be the current one.
class DeviceOps {
 public:
  virtual ~DeviceOps() = default;

  // Throws Error, with the cause, if the device cannot be used.
  [[nodiscard]] virtual DeviceInfo info(int index) const = 0;
  // Makes a device current and returns the one that was.
  [[nodiscard]] virtual int select(int index) const = 0;
  // Loads the code of the operations below, so that their first call does not.
  virtual void load() const = 0;

  // What tells the CUDA graph capture that `stream` is in from every other of this process.
  [[nodiscard]] virtual std::uint64_t capture_id(Stream /*stream*/) const { return 0; }

  [[nodiscard]] virtual std::byte* allocate(std::size_t bytes) const = 0;
  virtual void release(std::byte* memory) const noexcept = 0;
  // These three wait for all earlier work on the device, and have finished when they return.
  virtual void zero(void* memory, std::size_t bytes) const = 0;
  virtual void upload(void* memory, const void* host, std::size_t bytes) const = 0;
  virtual void download(void* host, const void* memory, std::size_t bytes) const = 0;

  virtual void locate(const LocateArgs& args, FaultWord* fault, Stream stream) const = 0;
  virtual void append(const AppendArgs& args, FaultWord* fault, Stream stream) const = 0;
  virtual void fused_append(const FusedAppendArgs& args, FaultWord* fault, Stream stream) const = 0;
  virtual void gather(const GatherArgs& args, FaultWord* fault, Stream stream) const = 0;
  virtual void keep_accepted(const KeepAcceptedArgs& args, FaultWord* fault,
                             Stream stream) const = 0;
  virtual void merge(const MergeArgs& args, Stream stream) const = 0;
};

}  // namespace latentia::detail
