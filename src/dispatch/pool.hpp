// The kernels of one operation on one device, and the choice among them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "backends/interface/entry.hpp"
#include "dispatch/preferences.hpp"

namespace latentia::detail {

// Kernels are named by their place in the registry's list.
class KernelPool {
 public:
  template <class Settings>
  KernelPool(Operation operation, const std::vector<EntryOf<Settings>>& entries,
             const Settings& config, const DeviceInfo& device)
      : operation_(operation), device_(device.device) {
    for (std::size_t index = 0; index < entries.size(); ++index) {
      if (entries[index].traits.operation != operation) continue;
      const Refusal refusal = entries[index].refusal(config, device);
      candidates_.push_back({index, entries[index].traits,
                             refusal ? Verdict::unsupported : Verdict::slower,
                             refusal.value_or("")});
    }
  }

  [[nodiscard]] Operation operation() const { return operation_; }
  // The names of its kernels, and of their back ends.
  [[nodiscard]] std::set<std::string_view> names() const;
  [[nodiscard]] bool has_backend(std::string_view name) const;

  // Excludes all but the kernel or back end `name`, unless something was forced before. `source` is
  // the argument or variable that gave the name.
  void force(std::string_view source, std::string_view name);
  void bar(std::size_t index, const std::string& failure);

  // It allocates nothing, since every plan calls it. `measured` may overrule the rule.
  [[nodiscard]] std::optional<std::size_t> choose(std::int64_t rows = 1,
                                                  const Measurement* measured = nullptr) const;
  // Throws the reasons why no kernel can run.
  [[noreturn]] void refuse() const;
  [[nodiscard]] std::vector<KernelReport> report(std::int64_t rows = 1,
                                                 const Measurement* measured = nullptr) const;

 private:
  struct Candidate {
    std::size_t index;
    KernelTraits traits;
    Verdict verdict;  // `slower` stands for "eligible" until a shape is known.
    std::string reason;

    [[nodiscard]] bool is_eligible() const { return verdict == Verdict::slower; }
    [[nodiscard]] bool is_named(std::string_view name) const {
      return traits.name == name || traits.backend == name;
    }
  };

  [[nodiscard]] const Candidate* by_rule(std::int64_t rows) const;
  [[nodiscard]] const Candidate* best(std::int64_t rows, const Measurement* measured) const;

  Operation operation_;
  Device device_;
  std::vector<Candidate> candidates_;
  std::string forced_;     // A back end's or kernel's name, or empty.
  std::string forced_by_;  // The argument or variable, with its value.
};

// An environment variable's value; empty if it is not set.
std::string environment(const char* name);

// Throws for a forced name that is none of `valid`.
[[noreturn]] void refuse_name(std::string_view source, std::string_view name,
                              const std::set<std::string_view>& valid);

// A line for each kernel, with the chosen ones first in each operation.
std::string describe(std::vector<KernelReport> reports);

}  // namespace latentia::detail
