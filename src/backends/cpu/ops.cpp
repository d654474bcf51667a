// The cache operations and merge, threaded over rows.
#include <omp.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cpu/access.hpp"
#include "backends/cpu/cache_rows.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/interface/host_ops.hpp"

namespace latentia::detail {
namespace cpu {
namespace {

// Below this, waking the threads costs more than they save.
bool is_worth_threads(std::int64_t rows, std::int64_t bytes_per_row) {
  return rows * bytes_per_row >= std::int64_t{128} * 1024;
}

std::int64_t index_at(const TensorView& indices, std::int64_t position) {
  return indices.dtype == DType::int64 ? element<std::int64_t>(indices, position)
                                       : element<std::int32_t>(indices, position);
}

// Rounds twice, as DeepSeek's RMSNorm in transformers does: before the weight and after it.
void normalise(const FusedAppendArgs& args, const Converter& convert, std::int64_t token) {
  std::byte* row = address(args.append.latent, token);
  const int size = static_cast<int>(args.append.latent.shape[1]);
  Chunk values{};
  Chunk weights{};
  float squares = 0;
  for (int first = 0; first < size; first += kChunk) {
    const int count = std::min(kChunk, size - first);
    convert.load(row, first, count, values.data());
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < count; ++i) squares += values[i] * values[i];
  }
  const float factor = 1 / std::sqrt(squares / static_cast<float>(size) + args.norm_epsilon);
  for (int first = 0; first < size; first += kChunk) {
    const int count = std::min(kChunk, size - first);
    convert.load(row, first, count, values.data());
    for (int i = 0; i < count; ++i) values[i] *= factor;
    convert.store(values, row, first, count);
    convert.load(row, first, count, values.data());
    convert.load(address(args.norm_weight, 0), first, count, weights.data());
    for (int i = 0; i < count; ++i) values[i] *= weights[i];
    convert.store(values, row, first, count);
  }
}

void rotate(const FusedAppendArgs& args, const Converter& convert, std::int64_t token) {
  constexpr int kPairs = kChunk / 2;
  const int pairs = static_cast<int>(args.append.rope.shape[1] / 2);
  const std::int64_t heads = args.q_rope.shape[1];
  const auto position = static_cast<float>(index_at(args.positions, token));
  std::array<float, kPairs> cosines{};
  std::array<float, kPairs> sines{};
  const auto turn = [&](int pair, float& x, float& y) {
    const float turned_x = x * cosines[pair] - y * sines[pair];
    y = y * cosines[pair] + x * sines[pair];
    x = turned_x;
  };
  Chunk front{};
  Chunk back{};
  for (int first = 0; first < pairs; first += kPairs) {
    const int count = std::min(kPairs, pairs - first);
    for (int pair = 0; pair < count; ++pair) {
      // A float32 product, as it was when the models were trained.
      const float angle = position * element<float>(args.inverse_frequencies, first + pair);
      cosines[pair] = std::cos(angle) * args.rotary_scale;
      sines[pair] = std::sin(angle) * args.rotary_scale;
    }
    for (std::int64_t head = 0; head <= heads; ++head) {
      std::byte* row =
          head < heads ? address(args.q_rope, token, head) : address(args.append.rope, token);
      if (args.rotary_style == RotaryStyle::interleaved) {
        convert.load(row, 2 * first, 2 * count, front.data());
        for (int i = 0; i < 2 * count; i += 2) turn(i / 2, front[i], front[i + 1]);
        convert.store(front, row, 2 * first, 2 * count);
      } else {
        convert.load(row, first, count, front.data());
        convert.load(row, pairs + first, count, back.data());
        for (int i = 0; i < count; ++i) turn(i, front[i], back[i]);
        convert.store(front, row, first, count);
        convert.store(back, row, pairs + first, count);
      }
    }
  }
}

// Fills rows `begin` to `end`, with zeros where `key_row` gives null. Called by a whole team.
template <class KeyRow>
void gather_rows(const GatherArgs& args, std::int64_t begin, std::int64_t end, KeyRow key_row) {
  const CacheRows rows(args.cache, args.latent.dtype);
#pragma omp for schedule(static) nowait
  for (std::int64_t row = begin; row < end; ++row) {
    if (const StoredToken key = key_row(row); key.row != nullptr) {
      rows.load(key, address(args.latent, row), address(args.rope, row));
    } else {
      std::fill_n(address(args.latent, row), row_bytes(args.latent), std::byte{});
      std::fill_n(address(args.rope, row), row_bytes(args.rope), std::byte{});
    }
  }
}

void merge_row(const MergeArgs& args, const Converter& convert, std::int64_t token,
               std::int64_t head, std::array<float, std::size_t{2} * kChunk>& sides) {
  constexpr float kIgnored = -std::numeric_limits<float>::infinity();
  const auto read_lse = [&](const TensorView& lse) {
    const float value = element<float>(lse, token, head);
    return std::isinf(value) ? kIgnored : value;
  };
  const float lse_a = read_lse(args.lse_a);
  const float lse_b = read_lse(args.lse_b);
  const float base = lse_a == kIgnored && lse_b == kIgnored ? 0 : std::max(lse_a, lse_b);
  std::array weights{std::exp(lse_a - base), std::exp(lse_b - base)};
  const float sum = weights[0] + weights[1];
  if (sum != 0) weights = {weights[0] / sum, weights[1] / sum};
  element<float>(args.lse, token, head) = base + std::log(sum);

  const int size = static_cast<int>(args.out.shape[2]);
  for (int first = 0; first < size; first += kChunk) {
    const int count = std::min(kChunk, size - first);
    convert.load(address(args.out_a, token, head), first, count, sides.data());
    convert.load(address(args.out_b, token, head), first, count, &sides[kChunk]);
    convert.store(sides.data(), weights, address(args.out, token, head), first, count);
  }
}

class CpuOps final : public HostOps {
 public:
  // Threads share out the slots, not the tokens, so the last write to a slot always wins.
  void append(const AppendArgs& args, FaultWord* fault, Stream /*stream*/) const override {
    constexpr int kSlotsTogether = 16;
    const std::int64_t tokens = args.latent.shape[0];

    const CacheRows rows(args.cache, args.latent.dtype);
#pragma omp parallel if (is_worth_threads(tokens, args.cache.layout.token_bytes()))
    for (std::int64_t token = 0, threads = omp_get_num_threads(), thread = omp_get_thread_num();
         token < tokens; ++token) {
      const std::int64_t slot = index_at(args.slots, token);
      if (slot < 0 || slot / kSlotsTogether % threads != thread) continue;
      if (slot >= args.cache.slots()) {
        report(fault, FaultKind::slot, token, slot);
        continue;
      }
      rows.store(address(args.latent, token), address(args.rope, token),
                 args.cache.at_slot(static_cast<int>(slot)));
    }
  }

  void fused_append(const FusedAppendArgs& args, FaultWord* fault, Stream stream) const override {
    const Converter convert(args.append.latent.dtype);
    const std::int64_t tokens = args.append.latent.shape[0];
    const std::int64_t bytes =
        args.append.cache.layout.token_bytes() + args.q_rope.shape[1] * row_bytes(args.q_rope);
#pragma omp parallel for if (is_worth_threads(tokens, bytes))
    for (std::int64_t token = 0; token < tokens; ++token) {
      normalise(args, convert, token);
      if (args.rotary_style != RotaryStyle::none) rotate(args, convert, token);
    }
    append(args.append, fault, stream);
  }

  void gather(const GatherArgs& args, FaultWord* fault, Stream /*stream*/) const override {
    const PagedCache pages{args.cache, args.block_table};
    const std::int64_t rows = args.latent.shape[0];
    const auto no_key = [](std::int64_t) { return StoredToken{}; };
#pragma omp parallel if (is_worth_threads(rows, args.cache.layout.token_bytes()))
    {
      int covered = 0;
      RequestRows owned;
      for (int request = 0; request < args.starts.shape[0]; ++request) {
        const RequestRows range =
            checked_rows(args.kv_indptr, request, rows, FaultKind::kv_indptr, fault);
        owned = range.owned(rows, owned.end);
        if (owned.size() == 0) continue;
        const std::int64_t start = element<std::int32_t>(args.starts, request);
        if (!pages.check(request, start, start + range.size(), fault)) continue;
        gather_rows(args, covered, owned.begin, no_key);
        gather_rows(args, owned.begin, owned.end, [&](std::int64_t row) {
          return pages.token(request, start + row - range.begin);
        });
        covered = owned.end;
      }
      gather_rows(args, covered, rows, no_key);
    }
  }

  // A path is a few rows, too few for threads.
  void keep_accepted(const KeepAcceptedArgs& args, FaultWord* fault,
                     Stream /*stream*/) const override {
    const PagedCache pages{args.cache, args.block_table};
    for (int request = 0; request < args.starts.shape[0]; ++request) {
      auto accepted = element<std::uint64_t>(args.accepted, request);
      const std::int64_t start = element<std::int32_t>(args.starts, request);
      const std::int64_t end = start + static_cast<std::int64_t>(std::bit_width(accepted));
      if (accepted == 0 || !pages.check(request, start, end, fault)) continue;
      for (std::int64_t kept = start; accepted != 0; accepted &= accepted - 1, ++kept) {
        copy_token(args.cache, pages.token(request, start + std::countr_zero(accepted)),
                   pages.token(request, kept));
      }
    }
  }

  void merge(const MergeArgs& args, Stream /*stream*/) const override {
    const Converter convert(args.out.dtype);
    const std::int64_t heads = args.out.shape[1];
    const std::int64_t rows = args.out.shape[0] * heads;
#pragma omp parallel if (is_worth_threads(rows, row_bytes(args.out)))
    {
      std::array<float, std::size_t{2} * kChunk> sides{};
#pragma omp for
      for (std::int64_t row = 0; row < rows; ++row) {
        merge_row(args, convert, row / heads, row % heads, sides);
      }
    }
  }
};

}  // namespace
}  // namespace cpu

const DeviceOps& cpu_ops() {
  static const cpu::CpuOps ops;
  return ops;
}

}  // namespace latentia::detail
