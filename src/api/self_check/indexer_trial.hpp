// The step on which indexer kernels are tried. Its values are small integers, so every kernel must
// compute the same scores exactly, and many of them tie. The picks must then be the reference's.
#pragma once

#include <map>
#include <random>
#include <vector>

#include "api/self_check/host_cache.hpp"
#include "backends/interface/indexer_kernel.hpp"

namespace latentia::detail::checking {

class IndexerTrial {
 public:
  IndexerTrial(const IndexerConfig& config, const DeviceInfo& device, const DeviceOps& ops);

  KernelCheck judge(const IndexerEntry& entry);

 private:
  TensorView small_integers(DType dtype, std::initializer_list<std::int64_t> shape);

  // Appends the keys and selects among them. Returns each row's picks in rising order. With a
  // `ratio` above 1, the queries are e4m3 and the picks are slots.
  std::vector<std::int32_t> run(const IndexerEntry& entry, const DeviceInfo& device,
                                const DeviceOps& ops, int ratio);

  IndexerConfig config_;
  const DeviceInfo& device_;
  const DeviceOps& ops_;
  Arena host_;
  std::mt19937 engine_;
  std::vector<std::int32_t> keys_;  // Of each request.
  Paging paging_;
  TensorView k_, q_, weights_;
  std::map<int, std::vector<std::int32_t>> exact_;  // By ratio.
};

}  // namespace latentia::detail::checking
