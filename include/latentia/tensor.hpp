#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace latentia {

enum class DType : std::uint8_t { bfloat16, float16, float32, int32, int64, uint8 };

constexpr std::int64_t element_bytes(DType dtype) {
  switch (dtype) {
    case DType::uint8:
      return 1;
    case DType::bfloat16:
    case DType::float16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::int64:
      return 8;
  }
  return 0;
}

enum class DeviceType : std::uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// A `cudaStream_t`. Null is the default stream; the CPU ignores it.
using Stream = void*;

/// Memory that the caller owns. Strides count elements.
struct TensorView {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};
};

/// A view of row-major memory without gaps.
TensorView dense_view(void* data, DType dtype, Device device,
                      std::initializer_list<std::int64_t> shape);

/// As PyTorch spells them: "bfloat16", "cuda:0".
std::string_view name_of(DType dtype);
std::string name_of(Device device);

}  // namespace latentia
