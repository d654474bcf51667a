// Writing new tokens into the paged cache.
//
// append:        one warp copies one token.
// fused_append:  one block takes one token. Warp 0 normalises the latent. The other warps fill a
//                shared table with the token's sines and cosines, meet at barrier 1, and rotate the
//                key and every head's query, four pairs a thread.
#pragma once

#include <numbers>

#include "backends/cuda/cache/cache_row.cuh"
#include "backends/cuda/ptx/prefetch.cuh"
#include "backends/interface/device_ops.hpp"

namespace latentia::detail::gpu {

constexpr int kAppendWarps = 4;
constexpr int kRotatingThreads = 128;

// A vector of int32 or int64.
class Indices {
 public:
  explicit Indices(const TensorView& view) : items_(view), wide_(view.dtype == DType::int64) {}

  __device__ std::int64_t operator[](std::int64_t index) const {
    const void* item = items_.at(index);
    return wide_ ? *static_cast<const std::int64_t*>(item) : *static_cast<const int*>(item);
  }

 private:
  Strided<const void> items_;
  bool wide_;
};

struct AppendParams {
  Cache cache;
  Strided<Chunk> latent, rope;
  Indices slots;
  std::int64_t tokens;
  FaultWord* fault;

  AppendParams(const AppendArgs& args, FaultWord* fault_word)
      : cache(args.cache),
        latent(args.latent),
        rope(args.rope),
        slots(args.slots),
        tokens(args.latent.shape[0]),
        fault(fault_word) {}

  // The row is null if the token is skipped or its slot is outside the cache.
  __device__ StoredToken destination(std::int64_t token) const {
    const std::int64_t slot = slots[token];
    if (slot < 0) return {};
    if (slot < cache.slots()) return cache.at_slot(static_cast<int>(slot));
    if (thread_lane() == 0) {
      report(fault, FaultKind::slot, static_cast<int>(token), saturate(slot));
    }
    return {};
  }
};

template <class Element>
__global__ void __launch_bounds__(kAppendWarps* kWarpThreads)
    append_kernel(const __grid_constant__ AppendParams params) {
  const std::int64_t token = std::int64_t{blockIdx.x} * kAppendWarps + threadIdx.x / kWarpThreads;
  if (token >= params.tokens) return;
  const int lane = thread_lane();
  const RowWriter<Element> row(params.cache, params.destination(token));
  const Chunk* latent = params.latent.at(token);
  const int chunks = chunks_of(params.cache.layout.latent);
#pragma unroll 1
  for (int chunk = lane; chunk - lane < chunks; chunk += kWarpThreads) {
    row.store_latent(chunk, chunk < chunks ? latent[chunk] : Chunk{});
  }
  row.copy_rope(params.rope.at(token), lane, kWarpThreads);
}

struct FusedAppendParams {
  AppendParams append;
  Strided<Chunk> q_rope;
  Indices positions;
  const Chunk* norm_weight;
  Strided<const float> inverse_frequencies;
  int heads;
  float norm_epsilon, rotary_scale;
  RotaryStyle rotary_style;
};

// Rounds twice, as DeepSeek's RMSNorm in transformers does: before the weight and after it.
template <class Element>
__device__ void normalise(const FusedAppendParams& params, Chunk* latent,
                          const RowWriter<Element>& cache_row) {
  using Values = Unpacked<Element>;
  const int chunks = chunks_of(params.append.cache.layout.latent);
  float squares = 0;
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kWarpThreads) {
    const Values input(latent[chunk]);
    for (const float value : input.values) squares += value * value;
  }
  const float mean_square = warp_sum(squares) / static_cast<float>(chunks * Values::kCount);
  const float factor = rsqrtf(mean_square + params.norm_epsilon);

#pragma unroll 1
  for (int first = 0; first < chunks; first += kWarpThreads) {
    const int chunk = first + static_cast<int>(threadIdx.x);
    Chunk result{};
    if (chunk < chunks) {
      const Values weight(params.norm_weight[chunk]);
      Values normal(latent[chunk]);
      for (float& value : normal.values) value *= factor;
      Values weighted(normal.pack());
      for (int index = 0; index < Values::kCount; ++index) {
        weighted.values[index] *= weight.values[index];
      }
      latent[chunk] = result = weighted.pack();
    }
    cache_row.store_latent(chunk, result);
  }
}

// (cosine, sine). The angle is a float32 product, as it was when the models were trained. It is
// reduced in float64, so the result is as accurate at position 1,000,000 as at 1.
__device__ inline float2 rotation(std::int64_t position, float inverse_frequency, float scale) {
  const float angle = static_cast<float>(position) * inverse_frequency;
  const double turns = angle * (std::numbers::inv_pi / 2);
  float sine, cosine;
  sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
  return {cosine * scale, sine * scale};
}

// Four neighbouring pairs of a rotary row: one chunk if interleaved, else half a chunk from each
// half of the row.
template <bool kInterleaved>
struct FourPairs {
  int index;
  int count;  // In a row.

  [[nodiscard]] __device__ Chunk load(const Chunk* row) const {
    if constexpr (kInterleaved) return row[index];
    const auto* halves = reinterpret_cast<const uint2*>(row);
    const uint2 first = halves[index];
    const uint2 second = halves[count + index];
    return {first.x, first.y, second.x, second.y};
  }

  __device__ void store(Chunk* row, Chunk chunk) const {
    if constexpr (kInterleaved) {
      row[index] = chunk;
    } else {
      auto* halves = reinterpret_cast<uint2*>(row);
      halves[index] = {chunk.x, chunk.y};
      halves[count + index] = {chunk.z, chunk.w};
    }
  }

  template <class Element>
  __device__ void store(const RowWriter<Element>& row, Chunk chunk) const {
    row.store_rope(kInterleaved ? 2 * index : index, {chunk.x, chunk.y});
    row.store_rope(kInterleaved ? 2 * index + 1 : count + index, {chunk.z, chunk.w});
  }

  template <class Element>
  [[nodiscard]] __device__ Chunk rotate(Chunk chunk, const float2* rotations) const {
    Unpacked<Element> pairs(chunk);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      float& first = pairs.values[kInterleaved ? 2 * pair : pair];
      float& second = pairs.values[kInterleaved ? 2 * pair + 1 : pair + 4];
      const auto [cosine, sine] = rotations[4 * index + pair];
      const float rotated_first = first * cosine - second * sine;
      second = second * cosine + first * sine;
      first = rotated_first;
    }
    return pairs.pack();
  }
};

template <class Element, bool kInterleaved>
__device__ void rotate_token(const FusedAppendParams& params, int thread,
                             const RowWriter<Element>& cache_row) {
  extern __shared__ float2 rotations[];
  const std::int64_t token = blockIdx.x;
  const int chunks = chunks_of(params.append.cache.layout.rope);
  for (int pair = thread; pair < 4 * chunks; pair += kRotatingThreads) {
    rotations[pair] = rotation(params.positions[token], *params.inverse_frequencies.at(pair),
                               params.rotary_scale);
  }
  sync_threads(1, kRotatingThreads);

  for (int item = thread; item < (params.heads + 1) * chunks; item += kRotatingThreads) {
    const int head = item / chunks;
    const bool is_key = head == params.heads;
    Chunk* row = is_key ? params.append.rope.at(token) : params.q_rope.at(token, head);
    const FourPairs<kInterleaved> pairs{item % chunks, chunks};
    const Chunk rotated = pairs.template rotate<Element>(pairs.load(row), rotations);
    pairs.store(row, rotated);
    if (is_key) pairs.store(cache_row, rotated);
  }
}

template <class Element>
__global__ void __launch_bounds__(kWarpThreads + kRotatingThreads)
    fused_append_kernel(const __grid_constant__ FusedAppendParams params) {
  const AppendParams& append = params.append;
  const std::int64_t token = blockIdx.x;
  let_next_kernel_start();
  if (token == 0 && threadIdx.x == 0) {
    prefetch_early(params.norm_weight, chunks_of(append.cache.layout.latent) * sizeof(Chunk));
    if (params.rotary_style != RotaryStyle::none && append.cache.layout.rope.values > 0)
      prefetch_line(params.inverse_frequencies.at(0));
  }
  fetch_parameters(params);
  wait_for_previous_kernel();
  const RowWriter<Element> cache_row(append.cache, append.destination(token));
  if (threadIdx.x < kWarpThreads) {
    normalise<Element>(params, append.latent.at(token), cache_row);
    return;
  }
  const int thread = static_cast<int>(threadIdx.x) - kWarpThreads;
  if (params.rotary_style == RotaryStyle::interleaved) {
    rotate_token<Element, true>(params, thread, cache_row);
  } else if (params.rotary_style == RotaryStyle::half_split) {
    rotate_token<Element, false>(params, thread, cache_row);
  } else {
    cache_row.copy_rope(append.rope.at(token), thread, kRotatingThreads);
  }
}

}  // namespace latentia::detail::gpu
