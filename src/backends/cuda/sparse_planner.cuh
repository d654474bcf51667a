// The host's side of a sparse call that GPU back ends share: scratch, plan and merge.
#pragma once

#include <cstddef>

#include "backends/cuda/decode_params.cuh"

namespace latentia::detail::gpu {

// A call is params(), the caller's attention kernel over `partitions` workers, then finish().
class SparsePlanner {
 public:
  // `list_rows` are the most rows that share a list of keys.
  static std::size_t scratch_bytes(const Config& config, const WorkShape& shape, int list_rows);

  SparsePlanner(const KernelContext& context, const WorkShape& shape, int list_rows);

  [[nodiscard]] ParamsWith<ListedWork> params(const SparseArgs& args) const;
  // Merges the units that were cut, if any were.
  void finish(const DecodeParams& decode, const SparsePlan& plan, Stream stream) const;

 private:
  KernelContext context_;
  WorkShape shape_;
  std::int64_t partial_rows_;
};

}  // namespace latentia::detail::gpu
