// The host's side of a decode or sparse call that GPU back ends share: scratch, plan and merge.
#pragma once

#include <cstddef>

#include "backends/cuda/decode_params.cuh"
#include "backends/interface/kernel.hpp"

namespace latentia::detail::gpu {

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
