// A kernel's entry in the registry. It says what the kernel can run, never how fast. Dispatch,
// `explain`, the self-check and the conformance suite all read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/fault.hpp"
#include "formats/format.hpp"
#include "latentia/dispatch.hpp"
#include "latentia/error.hpp"

namespace latentia::detail {

struct DeviceInfo {
  Device device;
  std::string name;
  int compute_capability = 0;  // 90 for Hopper, 0 for a CPU.
  int multiprocessors = 0;
  std::size_t shared_bytes_per_block = 0;
};

// An option that a kernel may lack. Each is named after its config field or argument.
enum class Feature : std::uint8_t {
  batch_invariant,
  tree_mask,
  rope_in_value,
  lengths,
  sinks,
  extra,
  max_logits,
  empty_lse,        // DecodeArgs::empty_lse may be +inf.
  shared_prefixes,  // Only a hint, so a kernel that lacks it is not refused.
  fp8_products,     // Only a permission. A kernel that lacks it stays exact, and is not refused.
};

using FeatureSet = EnumSet<Feature>;

// All that `sparse` can be asked for.
constexpr FeatureSet kSparseFeatures{Feature::rope_in_value, Feature::lengths,
                                     Feature::sinks,         Feature::extra,
                                     Feature::max_logits,    Feature::empty_lse};

std::string_view name_of(Feature feature);

// The features that a config asks of an operation's kernel. The others are asked for by a call.
FeatureSet features_of(const Config& config, Operation operation);
inline FeatureSet features_of(const IndexerConfig& /*config*/, Operation /*operation*/) {
  return {};
}

// Against float64 on the stored values: the norm of a request's error over that of its output.
constexpr double kExactErrorBound = 0.005;
// The same with FP8 products, over 16 rows or more. Rounding a query moves its logits in proportion
// to their spread, so this holds for logits with a standard deviation of up to 3.5.
constexpr double kFp8ProductsErrorBound = 0.125;
// Queries that are e4m3 values lose nothing, which leaves the rounding of the weights.
constexpr double kFp8WeightsErrorBound = 0.04;

struct KernelTraits {
  std::string_view name;  // Unique within its operation.
  std::string_view backend;
  Operation operation = Operation::decode;
  FormatSet formats;  // Prefill reads no cache, and so takes them all.
  FeatureSet features;
  int tile_rows = 0;  // The rows that share one pass over the keys; zero if it has no such size.
  double error_bound = kExactErrorBound;
};

inline bool runs_fp8_products(const KernelTraits& traits, const Config& config) {
  return config.fp8_products && traits.features.contains(Feature::fp8_products);
}

// Building a kernel loads its code. After that no call allocates or synchronises.
class Kernel {
 public:
  virtual ~Kernel() = default;
};

// Everything a kernel keeps for its lifetime.
template <class Settings>
struct ContextOf {
  Settings config;
  DeviceInfo device;
  // Aligned to 256 bytes and zeroed once, when the kernel is built. The kernels of one operation
  // share it, and it belongs to whichever planned last.
  std::byte* scratch = nullptr;
  FaultWord* fault = nullptr;  // On the device.
};

// Why a kernel cannot run, naming the field and the valid values; nothing if it can.
using Refusal = std::optional<std::string>;

Refusal unless_cpu(const DeviceInfo& device);

// The first of the format and the features that `traits` does not declare.
Refusal undeclared(const KernelTraits& traits, CacheFormat format, FeatureSet features);

template <class Settings>
struct EntryOf {
  KernelTraits traits;
  // For what the traits cannot say: devices, dtypes and sizes.
  std::function<Refusal(const Settings&, const DeviceInfo&)> limits;
  // Enough for every step within the config's limits.
  std::function<std::size_t(const Settings&, const DeviceInfo&)> scratch_bytes;
  // The kernel must have the interface of its operation.
  std::function<std::unique_ptr<Kernel>(const ContextOf<Settings>&)> create;

  [[nodiscard]] Refusal refusal(const Settings& config, const DeviceInfo& device) const {
    if (Refusal reason = limits(config, device)) return reason;
    return undeclared(traits, config.cache_format, features_of(config, traits.operation));
  }
};

using KernelContext = ContextOf<Config>;
using KernelEntry = EntryOf<Config>;

}  // namespace latentia::detail
