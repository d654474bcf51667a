#include "api/self_check.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <set>

#include "backends/interface/current_device.hpp"
#include "backends/reference/cache_rows.hpp"
#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"
#include "base/message.hpp"
#include "latentia/attention.hpp"

namespace latentia::detail {
namespace {

using reference::at;

struct Request {
  int queries;
  int keys;
  double logit_deviation;  // 30 takes the largest logits to about 100.
};

// Each has a long request, large logits, a request without keys, one with fewer keys than queries
// and one without queries. A row of padding follows them.
using Requests = std::array<Request, 5>;
constexpr Requests kPrefillRequests{{{130, 131, 2}, {5, 390, 30}, {1, 0, 2}, {2, 1, 2}, {0, 9, 2}}};

Requests decode_requests(int heads) {
  // However few the heads, one request reaches every block of the widest tile, and the next tile.
  constexpr int kWidestTile = 256;
  const int queries = kWidestTile / heads + 1;
  return {{{1, 1100, 2}, {queries, 127 + queries, 30}, {1, 0, 2}, {2, 1, 2}, {0, 9, 2}}};
}

constexpr double kRelativeError = 0.005;
constexpr double kLseAbsoluteError = 0.002;
constexpr double kLseRelativeError = 0.0001;
constexpr float kCacheScale = 0.03F;
constexpr int kNanByte = 0xff;  // In every floating-point dtype; and -1 in an integer.

std::size_t bytes_of(const TensorView& dense) {
  return static_cast<std::size_t>(dense.shape[0] * dense.strides[0] * element_bytes(dense.dtype));
}

// Dense tensors on one device, which live as long as this.
class Arena {
 public:
  Arena(const DeviceOps& ops, Device device) : ops_(ops), device_(device) {}

  std::byte* zeroed(std::size_t bytes) {
    void* memory = blocks_.emplace_back(allocate(ops_, bytes)).get();
    ops_.zero(memory, bytes);
    return static_cast<std::byte*>(memory);
  }

  // On the host only.
  TensorView poisoned(DType dtype, std::initializer_list<std::int64_t> shape) {
    TensorView view = dense_view(nullptr, dtype, device_, shape);
    view.data = blocks_.emplace_back(allocate(ops_, bytes_of(view))).get();
    std::memset(view.data, kNanByte, bytes_of(view));
    return view;
  }

  TensorView copy_of(const TensorView& host) {
    TensorView view = host;
    view.device = device_;
    view.data = blocks_.emplace_back(allocate(ops_, bytes_of(host))).get();
    ops_.upload(view.data, host.data, bytes_of(host));
    return view;
  }

  void download(const TensorView& host, const TensorView& own) const {
    ops_.download(host.data, own.data, bytes_of(own));
  }

 private:
  const DeviceOps& ops_;
  Device device_;
  std::vector<std::shared_ptr<void>> blocks_;
};

// Drawing millions of values would take most of the check's time, so a prime number are repeated.
class Noise {
 public:
  Noise(DType dtype, double deviation, unsigned seed) : values_(kPeriod * element_bytes(dtype)) {
    const TensorView row = dense_view(values_.data(), dtype, {}, {kPeriod});
    std::mt19937 engine(seed);
    std::normal_distribution<double> normal(0, deviation);
    for (int index = 0; index < kPeriod; ++index) reference::set(row, index, normal(engine));
  }

  // Fills rows [first, first + count) of a dense tensor.
  void fill(const TensorView& tensor, std::int64_t first, std::int64_t count) {
    auto* target = static_cast<std::byte*>(at(tensor, first).data);
    auto left = static_cast<std::size_t>(count * tensor.strides[0] * element_bytes(tensor.dtype));
    while (left > 0) {
      const std::size_t run = std::min(left, values_.size() - next_);
      target = std::copy_n(&values_[next_], run, target);
      next_ = (next_ + run) % values_.size();
      left -= run;
    }
  }

 private:
  static constexpr int kPeriod = 16381;
  std::vector<std::byte> values_;
  std::size_t next_ = 0;
};

std::int32_t* integers(const TensorView& view) { return static_cast<std::int32_t*>(view.data); }

int total(const Requests& requests, int Request::*count) {
  return std::transform_reduce(requests.begin(), requests.end(), 0, std::plus(),
                               std::mem_fn(count));
}

// One step's inputs on the host, and the reference's result for them.
class Trial {
 public:
  Trial(Operation operation, const Config& config)
      : requests_(operation == Operation::decode ? decode_requests(config.heads)
                                                 : kPrefillRequests),
        tokens_(total(requests_, &Request::queries) + 1),
        config_(config),
        host_(reference_ops(), {}) {
    // The trial has limits of its own, since the caller's may be smaller than its step.
    config_.max_batch = kRequests;
    config_.max_tokens = tokens_;
    config_.max_context = total(requests_, &Request::keys);
    const int width = operation == Operation::decode ? config.latent_dim : config.value_dim;
    exact_ = {host_.poisoned(DType::float32, {tokens_, config.heads, width}),
              host_.poisoned(DType::float32, {tokens_, config.heads})};
    const DeviceInfo cpu = reference_ops().info(0);
    if (operation == Operation::decode) {
      make_decode_inputs();

    } else {
      make_prefill_inputs();
    }
    run(reference_entry(operation), cpu, host_, exact_);
  }

  void judge(const KernelEntry& entry, const Dispatcher& dispatcher, KernelCheck& check) {
    const auto& shape = exact_.out.shape;
    const Output got{host_.poisoned(config_.dtype, {shape[0], shape[1], shape[2]}),
                     host_.poisoned(DType::float32, {shape[0], shape[1]})};
    try {
      Arena arena(dispatcher.ops(), dispatcher.device().device);
      run(entry, dispatcher.device(), arena, got);
      compare(got, check);
    } catch (const Error& error) {
      check.failure = error.what();
    }
  }

 private:
  static constexpr int kRequests = std::tuple_size_v<Requests>;

  TensorView indptr(int Request::*count) {
    const TensorView offsets = host_.poisoned(DType::int32, {kRequests + 1});
    integers(offsets)[0] = 0;
    std::transform_inclusive_scan(requests_.begin(), requests_.end(), integers(offsets) + 1,
                                  std::plus(), std::mem_fn(count));
    return offsets;
  }

  // One part, `width` wide, of queries that are `key_dim` wide in all.
  TensorView queries(int width, int key_dim) {
    const TensorView q = host_.poisoned(config_.dtype, {tokens_, config_.heads, width});
    int token = 0;
    for (const Request& request : requests_) {
      const double deviation = request.logit_deviation / config_.softmax_scale / std::sqrt(key_dim);
      Noise(config_.dtype, deviation, ++seed_).fill(q, token, request.queries);
      token += request.queries;
    }
    return q;
  }

  TensorView keys(std::initializer_list<std::int64_t> shape) {
    const TensorView tensor = host_.poisoned(config_.dtype, shape);
    Noise(config_.dtype, 1, ++seed_).fill(tensor, 0, tensor.shape[0]);
    return tensor;
  }

  // Pages are handed out from the last, and their tails stay NaN.
  void make_decode_inputs() {
    const int page_size = config_.page_size;
    const int row = config_.latent_dim + config_.rope_dim;
    const auto pages_of = [page_size](const Request& request) {
      return (request.keys + page_size - 1) / page_size;
    };
    int page = std::transform_reduce(requests_.begin(), requests_.end(), 0, std::plus(), pages_of);
    decode_ = {queries(config_.latent_dim, row), queries(config_.rope_dim, row)};
    cache_ = host_.poisoned(config_.dtype, {page, page_size, row});
    batch_ = {indptr(&Request::queries), host_.poisoned(DType::int32, {kRequests}),
              host_.poisoned(DType::int32, {kRequests, page})};
    Noise noise(config_.dtype, 1, ++seed_);
    for (int request = 0; request < kRequests; ++request) {
      const int length = requests_.at(request).keys;
      integers(batch_.kv_lens)[request] = length;
      for (int key = 0; key < length; key += page_size) {
        integers(at(batch_.block_table, request))[key / page_size] = --page;
        noise.fill(at(cache_, page), 0, std::min(page_size, length - key));
      }
    }
    *static_cast<float*>(scale_.data) = kCacheScale;
    if (config_.cache_format != CacheFormat::native) quantise_cache();
  }

  void quantise_cache() {
    const TensorView native = cache_;
    cache_ =
        host_.poisoned(DType::uint8, {native.shape[0], native.shape[1], cache_row_bytes(config_)});
    const Cache stored(cache_, layout_of(config_), &kCacheScale);
    for (std::int64_t page = 0; page < native.shape[0]; ++page) {
      for (std::int64_t offset = 0; offset < native.shape[1]; ++offset) {
        const TensorView row = at(native, page, offset);
        if (std::isnan(reference::get(row, 0))) break;
        reference::store_token(stored, stored.token(page, offset),
                               reference::slice(row, 0, config_.latent_dim),
                               reference::slice(row, config_.latent_dim, config_.rope_dim));
      }
    }
  }

  void make_prefill_inputs() {
    const int key_dim = config_.nope_dim + config_.rope_dim;
    const int rows = total(requests_, &Request::keys);
    prefill_ = {queries(key_dim, key_dim),      keys({rows, config_.heads, config_.nope_dim}),
                keys({rows, config_.rope_dim}), keys({rows, config_.heads, config_.value_dim}),
                indptr(&Request::queries),      indptr(&Request::keys)};
  }

  void launch(DecodeKernel& kernel, Arena& arena, const Output& output) const {
    const Batch batch{arena.copy_of(batch_.q_indptr), arena.copy_of(batch_.kv_lens),
                      arena.copy_of(batch_.block_table)};
    DecodeArgs args{arena.copy_of(decode_.q_latent), arena.copy_of(decode_.q_rope),
                    Cache(arena.copy_of(cache_), layout_of(config_)), output.out, output.lse};
    if (args.cache.layout.scaling == Scaling::per_cache) {
      args.cache.scale = static_cast<const float*>(arena.copy_of(scale_).data);
    }
    kernel.plan(batch, nullptr);
    kernel.decode(batch, args, nullptr);
  }

  void launch(PrefillKernel& kernel, Arena& arena, const Output& output) const {
    kernel.prefill(
        {arena.copy_of(prefill_.q), arena.copy_of(prefill_.k_nope), arena.copy_of(prefill_.k_rope),
         arena.copy_of(prefill_.v), arena.copy_of(prefill_.q_indptr),
         arena.copy_of(prefill_.kv_indptr), output.out, output.lse},
        nullptr);
  }

  void run(const KernelEntry& entry, const DeviceInfo& device, Arena& arena,
           const Output& result) const {
    FaultWord fault = 0;
    const TensorView host_fault = dense_view(&fault, DType::int64, {}, {1});
    const TensorView device_fault = arena.copy_of(host_fault);
    const auto kernel =
        entry.create({config_, device, arena.zeroed(entry.scratch_bytes(config_, device)),
                      static_cast<FaultWord*>(device_fault.data)});
    const Output output{arena.copy_of(result.out), arena.copy_of(result.lse)};
    if (entry.traits.operation == Operation::decode) {
      launch(static_cast<DecodeKernel&>(*kernel), arena, output);
    } else {
      launch(static_cast<PrefillKernel&>(*kernel), arena, output);
    }
    arena.download(result.out, output.out);
    arena.download(result.lse, output.lse);
    arena.download(host_fault, device_fault);
    if (fault != 0) fail("it reported a fault in valid metadata");
  }

  // The comparisons are written so that NaN fails them.
  void compare(const Output& got, KernelCheck& check) const {
    int token = 0;
    for (int request = 0; request <= kRequests; ++request) {
      const int end = request < kRequests ? token + requests_.at(request).queries : tokens_;
      double error = 0;
      double norm = 0;
      for (; token < end; ++token) {
        for (int head = 0; head < config_.heads; ++head) {
          require_close_lse(reference::get(at(got.lse, token), head),
                            reference::get(at(exact_.lse, token), head));
          const TensorView row = at(got.out, token, head);
          const TensorView exact_row = at(exact_.out, token, head);
          for (std::int64_t index = 0; index < row.shape[0]; ++index) {
            const double exact = reference::get(exact_row, index);
            error += std::pow(reference::get(row, index) - exact, 2);
            norm += exact * exact;
          }
        }
      }
      if (std::isnan(error)) fail("its output holds NaN");
      if (norm == 0 && error != 0) fail("a row without keys is not zero");
      if (norm != 0) check.error = std::max(check.error, std::sqrt(error / norm));
    }
    if (check.error > kRelativeError) {
      fail("its relative error is ", check.error, ", and the limit is ", kRelativeError);
    }
  }

  static void require_close_lse(double got, double exact) {
    const double limit = kLseAbsoluteError + kLseRelativeError * std::abs(exact);
    if (std::isinf(exact) ? got == exact : std::abs(got - exact) <= limit) return;
    fail("it gave an LSE of ", got, " for ", exact);
  }

  Requests requests_;
  int tokens_;
  Config config_;
  Arena host_;
  TensorView scale_ = host_.poisoned(DType::float32, {1});
  unsigned seed_ = 0;
  Batch batch_;
  DecodeArgs decode_;
  TensorView cache_;
  PrefillArgs prefill_;
  Output exact_;
};

void check_reachable(Operation operation, const std::vector<KernelEntry>& entries,
                     const Config& config, Dispatcher& dispatcher,
                     std::vector<KernelCheck>& checks) {
  if (dispatcher.reachable(operation).empty()) return;
  Trial trial(operation, config);
  std::set<std::size_t> checked;
  for (bool barred = true; barred;) {
    barred = false;
    for (const std::size_t index : dispatcher.reachable(operation)) {
      if (!checked.insert(index).second) continue;
      KernelCheck& check =
          checks.emplace_back(KernelCheck{std::string(entries[index].traits.name), operation});
      trial.judge(entries[index], dispatcher, check);
      if (check.failure.empty()) continue;
      dispatcher.bar(index, check.failure);
      barred = true;
    }
  }
}

}  // namespace

std::vector<KernelCheck> self_check(const Registry& registry, const Config& config,
                                    Dispatcher& dispatcher) {
  std::vector<KernelCheck> checks;
  check_reachable(Operation::decode, registry.kernels, config, dispatcher, checks);
  check_reachable(Operation::prefill, registry.kernels, config, dispatcher, checks);
  return checks;
}

}  // namespace latentia::detail
