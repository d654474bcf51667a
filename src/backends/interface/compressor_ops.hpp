// The operations of latentia/compressor.hpp, once for each type of device. Arguments arrive
// validated, and kernels take them by value.
#pragma once

#include "backends/interface/cache.hpp"
#include "backends/interface/slot_lists.hpp"
#include "base/fault.hpp"

namespace latentia::detail {

// A row and its sines and cosines fit a GPU block's shared memory and a CPU thread's stack.
constexpr int kWidestRow = 2048;

struct Transform {
  int width = 0;
  int pairs = 0;  // Those at the row's end that turn.
  const float* inverse_frequencies = nullptr;
  float cosine_scale = 1;
  float sine_scale = 1;  // Negative for the inverse rotation.
  bool normalises = false;
  float norm_epsilon = 0;
  const float* norm_weight = nullptr;  // May be null.

  [[nodiscard]] constexpr int first_turned() const { return width - 2 * pairs; }
};

struct RotateArgs {
  TensorView rows;       // [T, H, width]
  TensorView positions;  // [T] int32 or int64
  Transform transform;
};

// A row of `state` is a token's values, as its latent, and then its gates, as its rotary part.
struct CompressArgs {
  Cache cache;
  Cache state;
  DType dtype = DType::float32;
  int tokens = 0;
  int ratio = 1;
  bool overlaps = false;
  const std::byte* values = nullptr;
  const std::byte* gates = nullptr;
  std::int64_t values_bytes = 0;  // From one token to the next.
  std::int64_t gates_bytes = 0;
  const float* position_bias = nullptr;
  std::int64_t bias_stride = 0;
  const std::int32_t* positions = nullptr;
  const std::int32_t* window = nullptr;
  std::int64_t window_stride = 0;
  const std::int32_t* new_slots = nullptr;
  Transform transform;
  FaultWord* fault = nullptr;

  // A group's members are numbered by their age: the token that completes it is 0.
  [[nodiscard]] constexpr int members(int token) const {
    return overlaps && positions[token] >= ratio ? 2 * ratio : ratio;
  }
  [[nodiscard]] constexpr int state_slot(int token, int age) const {
    return window[token * window_stride + age];
  }
  [[nodiscard]] constexpr bool is_in_state(int slot) const {
    return slot >= 0 && slot < state.slots();
  }
  // Where a member's share starts among its values, its gates and its bias.
  [[nodiscard]] constexpr int first_channel(int age) const {
    return overlaps && age < ratio ? transform.width : 0;
  }
  [[nodiscard]] constexpr const float* bias(int age) const {
    return position_bias + (ratio - 1 - age % ratio) * bias_stride;
  }
  [[nodiscard]] constexpr std::int64_t group_start(int token) const {
    return std::int64_t{positions[token]} - (ratio - 1);
  }
};

// Stateless. Each call expects its device to be the current one.
class CompressorOps {
 public:
  virtual ~CompressorOps() = default;

  // Loads the code of the operations below, so that their first call does not.
  virtual void load() const = 0;
  virtual void rotate(const RotateArgs& args, Stream stream) const = 0;
  virtual void list(const SlotLists& lists, Stream stream) const = 0;
  virtual void compress(const CompressArgs& args, Stream stream) const = 0;
};

const CompressorOps& cpu_compressor_ops();
const CompressorOps& cuda_compressor_ops();

}  // namespace latentia::detail
