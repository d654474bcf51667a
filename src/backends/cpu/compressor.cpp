// Rotation, slot lists and compression, threaded over tokens.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cpu/access.hpp"
#include "backends/cpu/cache_rows.hpp"
#include "backends/interface/compressor_ops.hpp"

namespace latentia::detail {
namespace cpu {
namespace {

// With fewer tokens, waking the threads costs more than they save.
constexpr int kLeastTokensForThreads = 16;

using Row = std::array<float, kWidestRow>;

// One position's transform.
class RowTransformer {
 public:
  RowTransformer(const Transform& transform, std::int64_t position) : transform_(transform) {
    for (int pair = 0; pair < transform.pairs; ++pair) {
      // The angle is a float32 product, as it was when the models were trained.
      const float angle = static_cast<float>(position) * transform.inverse_frequencies[pair];
      cosines_[pair] = std::cos(angle) * transform.cosine_scale;
      sines_[pair] = std::sin(angle) * transform.sine_scale;
    }
  }

  void apply(Row& row) const {
    if (transform_.normalises) normalise(row);
    for (int pair = 0; pair < transform_.pairs; ++pair) {
      float& first = row[transform_.first_turned() + 2 * pair];
      float& second = row[transform_.first_turned() + 2 * pair + 1];
      const float turned = first * cosines_[pair] - second * sines_[pair];
      second = second * cosines_[pair] + first * sines_[pair];
      first = turned;
    }
  }

 private:
  void normalise(Row& row) const {
    const int width = transform_.width;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < width; ++i) squares += row[i] * row[i];
    const float factor =
        1 / std::sqrt(squares / static_cast<float>(width) + transform_.norm_epsilon);
    const float* weight = transform_.norm_weight;
    for (int i = 0; i < width; ++i) row[i] *= weight == nullptr ? factor : factor * weight[i];
  }

  Transform transform_;
  std::array<float, kWidestRow / 2> cosines_{};
  std::array<float, kWidestRow / 2> sines_{};
};

void store(const Converter& convert, const Row& row, int width, std::byte* to) {
  convert.store(row.data(), std::array{1.0F}, to, 0, width);
}

void store_state(const CompressArgs& args, int token) {
  const int slot = args.state_slot(token, 0);
  if (slot < 0) return;
  if (!args.is_in_state(slot)) return report(args.fault, FaultKind::slot, token, slot);
  const CacheLayout& layout = args.state.layout;
  std::byte* const row = args.state.at_slot(slot).row;
  std::memmove(row, args.values + token * args.values_bytes, layout.latent.bytes());
  std::memmove(row + layout.rope.offset, args.gates + token * args.gates_bytes,
               layout.rope.bytes());
}

// Whether the token's group, and the row that it gives, lie in their caches.
bool check_group(const CompressArgs& args, int token) {
  if (args.new_slots[token] >= args.cache.slots()) {
    report(args.fault, FaultKind::slot, token, args.new_slots[token]);
    return false;
  }
  for (int age = 0; age < args.members(token); ++age) {
    if (const int slot = args.state_slot(token, age); !args.is_in_state(slot)) {
      report(args.fault, FaultKind::slot, token, slot);
      return false;
    }
  }
  return true;
}

Row pool(const CompressArgs& args, const Converter& convert, int token) {
  const int width = args.transform.width;
  Row values{};
  Row logits{};
  const auto load = [&](int age) {
    const std::byte* row = args.state.at_slot(args.state_slot(token, age)).row;
    const int first = args.first_channel(age);
    convert.load(row, first, width, values.data());
    convert.load(row + args.state.layout.rope.offset, first, width, logits.data());
    for (int i = 0; i < width; ++i) logits[i] += args.bias(age)[first + i];
  };
  Row largest{};
  largest.fill(std::numeric_limits<float>::lowest());
  for (int age = 0; age < args.members(token); ++age) {
    load(age);
    for (int i = 0; i < width; ++i) largest[i] = std::max(largest[i], logits[i]);
  }
  Row totals{};
  Row sums{};
  for (int age = 0; age < args.members(token); ++age) {
    load(age);
    for (int i = 0; i < width; ++i) {
      const float weight = std::exp(logits[i] - largest[i]);
      totals[i] += weight;
      sums[i] += weight * values[i];
    }
  }
  for (int i = 0; i < width; ++i) sums[i] /= totals[i];
  return sums;
}

void write_row(const CompressArgs& args, const Converter& convert, int token) {
  Row row = pool(args, convert, token);
  RowTransformer(args.transform, args.group_start(token)).apply(row);
  alignas(float) std::array<std::byte, sizeof(Row)> rounded{};
  store(convert, row, args.transform.width, rounded.data());
  const std::byte* rope =
      rounded.data() + args.cache.layout.latent.values * element_bytes(args.dtype);
  CacheRows(args.cache, args.dtype)
      .store(rounded.data(), rope, args.cache.at_slot(args.new_slots[token]));
}

class CpuCompressorOps final : public CompressorOps {
 public:
  void load() const override {}

  void rotate(const RotateArgs& args, Stream /*stream*/) const override {
    const Converter convert(args.rows.dtype);
    const std::int64_t tokens = args.rows.shape[0];
#pragma omp parallel for if (tokens >= kLeastTokensForThreads)
    for (std::int64_t token = 0; token < tokens; ++token) {
      const RowTransformer transformer(args.transform,
                                       args.positions.dtype == DType::int64
                                           ? element<std::int64_t>(args.positions, token)
                                           : element<std::int32_t>(args.positions, token));
      Row row{};
      for (std::int64_t head = 0; head < args.rows.shape[1]; ++head) {
        std::byte* const stored = address(args.rows, token, head);
        convert.load(stored, 0, args.transform.width, row.data());
        transformer.apply(row);
        store(convert, row, args.transform.width, stored);
      }
    }
  }

  void list(const SlotLists& lists, Stream /*stream*/) const override {
#pragma omp parallel for if (lists.tokens >= kLeastTokensForThreads)
    for (int token = 0; token < lists.tokens; ++token) lists.fill(token, 0, 1);
  }

  void compress(const CompressArgs& args, Stream /*stream*/) const override {
    const Converter convert(args.dtype);
#pragma omp parallel if (args.tokens >= kLeastTokensForThreads)
    {
#pragma omp for
      for (int token = 0; token < args.tokens; ++token) store_state(args, token);
#pragma omp for
      for (int token = 0; token < args.tokens; ++token) {
        if (args.new_slots[token] >= 0 && check_group(args, token)) write_row(args, convert, token);
      }
    }
  }
};

}  // namespace
}  // namespace cpu

const CompressorOps& cpu_compressor_ops() {
  static const cpu::CpuCompressorOps ops;
  return ops;
}

}  // namespace latentia::detail
