// Chooses among the attention kernels of a registry for one config and device.
#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "dispatch/pool.hpp"
#include "dispatch/registry.hpp"

namespace latentia::detail {

// The operations of an Attention, in the order of Operation.
inline constexpr std::array kAttentionOperations{Operation::decode, Operation::prefill,
                                                 Operation::sparse};

// Kernels are named by their place in the registry's list.
class Dispatcher {
 public:
  // `config` has been validated. Throws for a bad table, or a forced name that does not exist.
  Dispatcher(const Registry& registry, const Config& config, const DeviceInfo& device,
             const Dispatch& dispatch);

  [[nodiscard]] const DeviceInfo& device() const { return device_; }
  // The operations that go with the kernels that read the cache.
  [[nodiscard]] const DeviceOps& ops() const;

  // Throws unless the cache can be attended to, and every operation that was forced on its own can
  // run.
  void require_runnable() const;
  // Throws the reasons why no kernel can run `operation`.
  [[noreturn]] void refuse(Operation operation) const { slot(operation).pool.refuse(); }

  // It allocates nothing, since every plan calls it.
  [[nodiscard]] std::optional<std::size_t> choose(Operation operation,
                                                  const BatchShape& shape = {}) const;
  // The kernels that choose() can return.
  [[nodiscard]] std::vector<std::size_t> reachable(Operation operation) const;
  void bar(std::size_t index, const std::string& failure);

  [[nodiscard]] std::vector<KernelReport> report(Operation operation,
                                                 const BatchShape& shape) const;
  [[nodiscard]] std::string describe(const BatchShape& shape) const;

 private:
  struct Slot {
    KernelPool pool;
    std::vector<Measurement> measurements;
    bool is_forced = false;
    bool is_required = false;  // Whether having no kernel is an error from the start.
  };

  // The operation without which the cache cannot be attended to.
  [[nodiscard]] Operation main_operation() const {
    return config_.rope_in_value ? Operation::sparse : Operation::decode;
  }
  void force(const char* source, std::string_view name, std::initializer_list<Operation> scope);
  [[nodiscard]] const Measurement* measurement(Operation operation, const BatchShape& shape) const;
  [[nodiscard]] std::int64_t rows(Operation operation, const BatchShape& shape) const;

  Slot& slot(Operation operation) { return slots_.at(static_cast<std::size_t>(operation)); }
  [[nodiscard]] const Slot& slot(Operation operation) const {
    return slots_.at(static_cast<std::size_t>(operation));
  }

  const Registry& registry_;
  Config config_;
  DeviceInfo device_;
  std::vector<Slot> slots_;
};

}  // namespace latentia::detail
