// The host's side of a decode call that GPU back ends share: scratch, plan and merge.
#pragma once

#include <cstddef>

#include "backends/cuda/decode_params.cuh"
#include "backends/interface/kernel.hpp"

namespace latentia::detail::gpu {

// A decode is params(), the caller's attention kernel over `partitions` workers, then finish().
class DecodePlanner {
 public:
  static std::size_t scratch_bytes(const Config& config, const WorkShape& shape);

  DecodePlanner(const KernelContext& context, const WorkShape& shape);

  void plan(const Batch& batch, Stream stream) const;
  [[nodiscard]] ParamsWith<PagedWork> params(const Batch& batch, const DecodeArgs& args) const;
  // Merges the units that were cut, and writes the rows that belong to no request.
  void finish(const ParamsWith<PagedWork>& params, Stream stream) const;

 private:
  KernelContext context_;
  WorkShape shape_;
  int l2_keys_ = 0;  // Zero unless the kernel is quicker on keys that are in L2.
};

}  // namespace latentia::detail::gpu
