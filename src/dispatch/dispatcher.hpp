// Chooses among the kernels of a registry for one config and device.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "dispatch/preferences.hpp"
#include "dispatch/registry.hpp"
#include "latentia/dispatch.hpp"

namespace latentia::detail {

// Kernels are named by their place in the registry's list for the operation.
class Dispatcher {
 public:
  // Throws for a bad config or table, or a forced name that does not exist.
  Dispatcher(const Registry& registry, const Config& config, Device device,
             const Dispatch& dispatch);

  [[nodiscard]] const DeviceInfo& device() const { return device_; }
  // The operations that go with the decode kernels.
  [[nodiscard]] const DeviceOps& ops() const;

  // Throws unless decode can run, and prefill too if it was forced on its own.
  void require_runnable() const;
  // Throws the reasons why no kernel can run `operation`.
  [[noreturn]] void refuse(Operation operation) const;

  // It allocates nothing, since every plan calls it.
  [[nodiscard]] std::optional<std::size_t> choose(Operation operation,
                                                  const BatchShape& shape) const;
  // One kernel serves every sparse batch, with a token's heads as its rows. Tables time dense
  // steps, so the rule decides.
  [[nodiscard]] std::optional<std::size_t> choose_sparse() const;
  // The kernels that those two can return.
  [[nodiscard]] std::vector<std::size_t> reachable(Operation operation) const;
  void bar(Operation operation, std::size_t index, const std::string& failure);

  [[nodiscard]] std::vector<KernelReport> report(const BatchShape& shape) const;
  [[nodiscard]] std::string describe(const BatchShape& shape) const;

 private:
  struct Candidate {
    std::string_view name;
    std::string_view backend;
    Verdict verdict = Verdict::slower;  // Stands for "eligible" until a shape is known.
    std::string reason;
  };

  struct Pool {
    std::vector<Candidate> candidates;
    std::vector<Measurement> measurements;
    std::string forced;     // A back end's or kernel's name, or empty.
    std::string forced_by;  // The argument or variable, with its value.
    bool required = false;  // Whether having no kernel is an error from the start.
  };

  void force(const char* source, std::string_view name, std::optional<Operation> only);
  [[nodiscard]] const Measurement* measurement(Operation operation, const BatchShape& shape) const;
  [[nodiscard]] std::int64_t rows(const BatchShape& shape) const;
  [[nodiscard]] std::optional<std::size_t> by_rule(Operation operation, std::int64_t rows) const;

  Pool& pool(Operation operation) { return pools_.at(static_cast<std::size_t>(operation)); }
  [[nodiscard]] const Pool& pool(Operation operation) const {
    return pools_.at(static_cast<std::size_t>(operation));
  }

  const Registry& registry_;
  Config config_;
  DeviceInfo device_;
  std::array<Pool, 2> pools_;
};

}  // namespace latentia::detail
