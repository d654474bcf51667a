// The instruction sets that were compiled in, and which of them this processor has.
#pragma once

#include <array>
#include <string_view>

#include "backends/cpu/instruction_set.hpp"
#include "backends/interface/entry.hpp"

namespace latentia::detail::cpu {

struct Variant {
  std::string_view decode_name;
  std::string_view prefill_name;
  std::string_view features;
  bool is_available;
  bool bfloat16_only;
  const InstructionSet* instructions;
  std::string_view indexer_name{};  // Empty for the sets that multiply bfloat16.

  [[nodiscard]] Refusal refusal(const DeviceInfo& device) const {
    if (Refusal reason = unless_cpu(device)) return reason;
    if (!is_available) return "this processor lacks " + std::string(features);
    return std::nullopt;
  }
};

#ifdef __x86_64__
constexpr std::size_t kVariantCount = 5;
#else
constexpr std::size_t kVariantCount = 1;
#endif

// Fastest first.
const std::array<Variant, kVariantCount>& variants();

}  // namespace latentia::detail::cpu
