#include "dispatch/chips.hpp"

#include "base/message.hpp"

namespace latentia::detail {
namespace {

// `product` is the name that CUDA reports, by which tuning tables are found.
Chip describe(std::string_view name, const char* product, int compute_capability,
              int multiprocessors, std::size_t shared_kib, std::int64_t memory_gib) {
  const DeviceInfo info{.device = {DeviceType::cuda, 0},
                        .name = product,
                        .compute_capability = compute_capability,
                        .multiprocessors = multiprocessors,
                        .shared_bytes_per_block = shared_kib << 10};
  return {name, info, memory_gib << 30};
}

}  // namespace

const std::vector<Chip>& known_chips() {
  static const std::vector<Chip> chips{
      describe("a100", "NVIDIA A100-SXM4-80GB", 80, 108, 163, 79),
      describe("h100", "NVIDIA H100 80GB HBM3", 90, 132, 227, 79),
      describe("h200", "NVIDIA H200", 90, 132, 227, 139),
      describe("h20", "NVIDIA H20", 90, 78, 227, 95),
      describe("b200", "NVIDIA B200", 100, 148, 227, 178),
  };
  return chips;
}

const Chip& find_chip(std::string_view name) {
  std::string valid;
  for (const Chip& chip : known_chips()) {
    if (chip.name == name) return chip;
    append_item(valid, chip.name);
  }
  fail("chip is '", name, "'; it must be one of ", valid);
}

}  // namespace latentia::detail
