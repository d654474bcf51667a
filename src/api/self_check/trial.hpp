// One step of an attention operation, with the reference's result for it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "api/self_check/arena.hpp"
#include "latentia/attention.hpp"

namespace latentia::detail::checking {

struct Request {
  int queries;
  int keys;
  double logit_deviation = 2;  // 30 takes the largest logits to about 100.
};

struct Result : Output {
  TensorView max_logits;  // It stays NaN unless the trial asks for it.
};

class Trial {
 public:
  virtual ~Trial() = default;

  // Runs the kernel, and throws an Error that says why if its result is wrong. `error` is raised to
  // the largest relative error of a request.
  void judge(const KernelEntry& entry, const DeviceInfo& device, const DeviceOps& ops,
             double& error);

 protected:
  // `padding` rows follow the requests' queries. The output is `width` wide.
  Trial(const Config& config, std::vector<Request> requests, int padding, int width);

  // Copies the inputs to the arena's device, and runs the first `requests` requests.
  virtual void launch(Kernel& kernel, Arena& arena, const Result& output, int requests) const = 0;

  [[nodiscard]] int total(int Request::*count) const;
  TensorView indptr(int Request::*count);
  // One part, `width` wide, of queries that are `key_dim` wide in all.
  TensorView queries(int width, int key_dim);

  const std::vector<Request> requests_;
  Config config_;
  Arena host_;

 private:
  Result run(const KernelEntry& entry, const DeviceInfo& device, const DeviceOps& ops, DType dtype,
             int requests);
  void require_invariance(const Output& in_batch, const Output& alone) const;

  int tokens_;
  int width_;
  std::optional<Result> exact_;
};

// `features` are those that the call is to use. The config brings its own.
std::unique_ptr<Trial> make_trial(Operation operation, const Config& config, FeatureSet features);

// Those of a kernel's features that a call asks for, and not the config.
FeatureSet call_features(const KernelTraits& traits);

}  // namespace latentia::detail::checking
