#include "api/self_check/trial.hpp"

#include <algorithm>
#include <cmath>

#include "api/self_check/compare.hpp"
#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"
#include "base/message.hpp"

namespace latentia::detail::checking {
namespace {

// Leaves a dense tensor's values with the significant bits of an e4m3.
void round_significands(const TensorView& tensor) {
  constexpr int kBits = 4;
  const std::int64_t size = tensor.shape[0] * tensor.strides[0];
  const TensorView values = dense_view(tensor.data, tensor.dtype, {}, {size});
  for (std::int64_t index = 0; index < size; ++index) {
    int exponent = 0;
    const double fraction = std::frexp(reference::get(values, index), &exponent);
    const double significand = std::round(std::ldexp(fraction, kBits));
    reference::set(values, index, std::ldexp(significand, exponent - kBits));
  }
}

}  // namespace

Trial::Trial(const Config& config, std::vector<Request> requests, int padding, int width)
    : requests_(std::move(requests)),
      config_(config),
      tokens_(total(&Request::queries) + padding),
      width_(width) {
  // The trial has limits of its own, since the caller's may be smaller than its step.
  config_.max_batch = static_cast<int>(requests_.size());
  config_.max_tokens = tokens_;
  config_.max_context = total(&Request::keys);
}

int Trial::total(int Request::*count) const {
  int sum = 0;
  for (const Request& request : requests_) sum += request.*count;
  return sum;
}

TensorView Trial::indptr(int Request::*count) {
  std::vector<std::int32_t> offsets{0};
  for (const Request& request : requests_) offsets.push_back(offsets.back() + request.*count);
  return host_.int32s(offsets);
}

TensorView Trial::queries(int width, int key_dim) {
  const TensorView q = host_.poisoned(config_.dtype, {tokens_, config_.heads, width});
  int token = 0;
  for (const Request& request : requests_) {
    host_.randomise(q, token, request.queries,
                    request.logit_deviation / config_.softmax_scale / std::sqrt(key_dim));
    token += request.queries;
  }
  // The error of rounding other queries would hide a kernel's mistakes, above all at large logits.
  if (config_.fp8_products) round_significands(leading(q, token));
  return q;
}

Result Trial::run(const KernelEntry& entry, const DeviceInfo& device, const DeviceOps& ops,
                  DType dtype, int requests) {
  const Result result{{host_.poisoned(dtype, {tokens_, config_.heads, width_}),
                       host_.poisoned(DType::float32, {tokens_, config_.heads})},
                      host_.poisoned(DType::float32, {tokens_, config_.heads})};
  Arena arena(ops, device.device);
  const auto kernel = entry.create(
      {config_, device, arena.zeroed(entry.scratch_bytes(config_, device)), arena.fault()});
  const Result output{{arena.copy_of(result.out), arena.copy_of(result.lse)},
                      arena.copy_of(result.max_logits)};
  launch(*kernel, arena, output, requests);
  arena.download(result.out, output.out);
  arena.download(result.lse, output.lse);
  arena.download(result.max_logits, output.max_logits);
  arena.require_no_fault();
  return result;
}

void Trial::judge(const KernelEntry& entry, const DeviceInfo& device, const DeviceOps& ops,
                  double& error) {
  const int requests = config_.max_batch;
  if (!exact_) {
    exact_ = run(reference_entry(entry.traits.operation), reference_ops().info(0), reference_ops(),
                 DType::float32, requests);
  }
  const Result got = run(entry, device, ops, config_.dtype, requests);
  const bool rounds = runs_fp8_products(entry.traits, config_);
  require_close_logs("an LSE", got.lse, exact_->lse, rounds ? kFp8ScoresLseBound : kExactLseBound);
  if (!std::isnan(reference::get(reference::at(exact_->max_logits, 0), 0))) {
    require_close_logs("a largest logit", got.max_logits, exact_->max_logits);
  }
  int token = 0;
  for (int request = 0; request <= requests; ++request) {
    const int end = request < requests ? token + requests_[request].queries : tokens_;
    RelativeError own;
    for (; token < end; ++token) {
      own.add(reference::at(got.out, token), reference::at(exact_->out, token));
    }
    error = std::max(error, own.value());
  }
  require_within(error, rounds ? kFp8WeightsErrorBound : entry.traits.error_bound);
  if (config_.batch_invariant) require_invariance(got, run(entry, device, ops, config_.dtype, 1));
}

void Trial::require_invariance(const Output& in_batch, const Output& alone) const {
  const auto first_request = [this](const TensorView& tensor) {
    return bytes_of(leading(tensor, requests_.front().queries));
  };
  if (!std::ranges::equal(first_request(in_batch.out), first_request(alone.out)) ||
      !std::ranges::equal(first_request(in_batch.lse), first_request(alone.lse))) {
    fail("batch_invariant is set, but a request's bits depend on its batch");
  }
}

}  // namespace latentia::detail::checking
