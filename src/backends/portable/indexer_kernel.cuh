// The indexer on mma.sync, in three kernels. No block waits for another.
//
// describe_rows:  a block checks one request, and notes for each of its rows how many keys it sees.
// score:          a block takes one row, or one part of its keys if the step has few rows. Each
// warp
//                 scores 32 keys at a time straight from the cache, and BestKeys keeps the best.
// join:           a block finds the best among one row's parts.
//
// A row is written in order of position, so it does not depend on the number of parts.
#pragma once

#include <type_traits>

#include "backends/cuda/cache/cache_row.cuh"
#include "backends/portable/attend.cuh"
#include "backends/portable/best_keys.cuh"
#include "base/request_rows.hpp"

namespace latentia::detail::gpu::portable {

constexpr int kIndexerThreads = BestKeys::kThreads;
constexpr int kMaxIndexerDim = 128;
constexpr int kMaxIndexerHeads = 128;
constexpr int kTileHeads = 8;
// A head in shared memory. The padding puts the four heads that half a warp reads in other banks.
constexpr int kHeadHalfChunks = (kMaxIndexerDim + kSquare) / 4;

struct IndexerRow {
  int request;
  int keys;  // Zero if no good request owns the row.
};

struct IndexerParams {
  const int* q_indptr;
  const int* kv_lens;
  Strided<const int> block_table;
  Strided<const std::byte> q;
  Strided<const float> weights;
  Strided<int> picked;
  Cache keys;
  std::int64_t table_keys;  // What a row of the block table can hold.
  int requests, tokens, heads, top_k, ratio, max_context;
  int parts;  // The most that a row is cut into.
  bool q_is_e4m3, slots;
  IndexerRow* rows;       // [tokens]
  ScoredKey* candidates;  // [tokens][parts][top_k], unless there is one part.
  FaultWord* fault;

  // A part is worth its merge only if it drops most of its keys.
  [[nodiscard]] __device__ int parts_of(IndexerRow row) const {
    return min(parts, ceil_div(row.keys, 2 * top_k + kIndexerThreads));
  }

  [[nodiscard]] __device__ int page_of(IndexerRow row, int position) const {
    return *block_table.at(row.request, position / keys.page_size);
  }

  // `position_at(index)` is negative past the row's last pick.
  template <class PositionAt>
  __device__ void write_row(int token, IndexerRow row, PositionAt position_at) const {
    for (int index = static_cast<int>(threadIdx.x); index < top_k; index += kIndexerThreads) {
      int pick = position_at(index);
      if (slots && pick >= 0) pick = page_of(row, pick) * keys.page_size + pick % keys.page_size;
      *picked.at(token, index) = pick;
    }
  }

  __device__ void write_best(int token, IndexerRow row, const BestKeys& best) const {
    write_row(token, row, [&](int index) { return position_of(best[index]); });
  }
};

static_assert(position_of(BestKeys::kNone) == -1);

// Dynamic shared memory holds the buffer of BestKeys, then the query, then its weights.
constexpr std::size_t buffer_bytes(int top_k) {
  return sizeof(ScoredKey) * BestKeys::capacity(top_k);
}
constexpr std::size_t query_bytes(int heads) {
  return ceil_div(heads, kTileHeads) * kTileHeads *
         (kHeadHalfChunks * sizeof(HalfChunk) + sizeof(float));
}

// The whole block calls it.
__device__ inline bool keys_exist(const IndexerParams& params, int request, int length) {
  const int keys = length / params.ratio;
  if (length < 0 || length > params.max_context || keys > params.table_keys) {
    if (threadIdx.x == 0) report(params.fault, FaultKind::kv_len, request, length);
    return false;
  }
  bool has_bad_page = false;
  const int columns = ceil_div(keys, params.keys.page_size);
  for (int column = static_cast<int>(threadIdx.x); column < columns; column += kIndexerThreads) {
    const int page = *params.block_table.at(request, column);
    if (page >= 0 && page < params.keys.pages) continue;
    report(params.fault, FaultKind::page, request, page);
    has_bad_page = true;
  }
  return __syncthreads_or(has_bad_page) == 0;
}

// One block more than there are requests. It takes the rows after the last.
__global__ void __launch_bounds__(kIndexerThreads)
    describe_rows_kernel(const __grid_constant__ IndexerParams params) {
  __shared__ int claimed;
  const int request = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0) claimed = 0;
  __syncthreads();
  int claim = 0;
  for (int earlier = thread; earlier < request; earlier += kIndexerThreads) {
    claim = max(claim,
                RequestRows::read(params.q_indptr, earlier, params.requests).claim(params.tokens));
  }
  atomicMax(&claimed, claim);
  __syncthreads();

  RequestRows owned{params.tokens, params.tokens};
  int length = 0;
  if (request < params.requests) {
    const RequestRows range = RequestRows::read(params.q_indptr, request, params.requests);
    if (thread == 0 && !range.lies_within(params.tokens))
      report(params.fault, FaultKind::q_indptr, request, range.end);
    owned = range.owned(params.tokens, claimed);
    length = params.kv_lens[request];
    if (!keys_exist(params, request, length)) length = 0;
  }
  for (int token = claimed + thread; token < owned.end; token += kIndexerThreads) {
    const int keys = visible_index_keys(length, owned.end - 1 - token, params.ratio);
    params.rows[token] = {request, token < owned.begin ? 0 : keys};
  }
}

// One token's query in shared memory, and the scores of keys against it. E4m3 values are widened to
// float16, which holds them exactly.
template <class Element, bool kFp8>
class IndexScorer {
 public:
  // The whole block calls it. `memory` holds query_bytes().
  __device__ IndexScorer(const IndexerParams& params, int token, void* memory)
      : params_(params),
        dim_(params.keys.layout.latent.values),
        padded_heads_(ceil_div(params.heads, kTileHeads) * kTileHeads),
        query_(static_cast<HalfChunk*>(memory)),
        weights_(reinterpret_cast<float*>(query_ + padded_heads_ * kHeadHalfChunks)) {
    for (int head = warp_index(); head < padded_heads_; head += kIndexerThreads / kWarpThreads) {
      load_head(token, head);
    }
    __syncthreads();
  }

  // A whole warp calls it, each lane with a key of its own.
  [[nodiscard]] __device__ float score(StoredToken key) const {
    // The four keys of a quad are its two rows in each of two squares. A lane holds four
    // neighbouring values of every 16, of keys and queries alike, which only reorders the sum.
    Fragment squares[2][kSteps] = {};
#pragma unroll
    for (int member = 0; member < kQuadLanes; ++member) {
      const auto* row = reinterpret_cast<const std::byte*>(__shfl_sync(
          kAllLanes, reinterpret_cast<unsigned long long>(key.row), member, kQuadLanes));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step * kSquare >= dim_) continue;
        const HalfChunk values = load_values(row, step * kQuadLanes + quad_lane(), kFp8);
        squares[member / 2][step][member % 2] = values.x;
        squares[member / 2][step][member % 2 + 2] = values.y;
      }
    }

    float sums[kQuadLanes] = {};
#pragma unroll 1
    for (int first_head = 0; first_head < padded_heads_; first_head += kTileHeads) {
      const HalfChunk* query =
          query_ + (first_head + thread_lane() / kQuadLanes) * kHeadHalfChunks + quad_lane();
      float products[2][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step * kSquare >= dim_) continue;
        const HalfChunk values = query[step * kQuadLanes];
        multiply_add<Operand>(products[0], squares[0][step], values.x, values.y);
        multiply_add<Operand>(products[1], squares[1][step], values.x, values.y);
      }
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const int head = first_head + 2 * quad_lane() + column;
#pragma unroll
        for (int member = 0; member < kQuadLanes; ++member) {
          const float product = products[member / 2][2 * (member % 2) + column];
          // Unlike fmaxf, the comparison passes NaN on.
          if (head < params_.heads) sums[member] += weights_[head] * (product < 0 ? 0 : product);
        }
      }
    }

    float own = 0;
#pragma unroll
    for (int member = 0; member < kQuadLanes; ++member) {
      sums[member] += __shfl_xor_sync(kAllLanes, sums[member], 1);
      sums[member] += __shfl_xor_sync(kAllLanes, sums[member], 2);
      if (member == quad_lane()) own = sums[member];
    }
    return kFp8 ? own * *reinterpret_cast<const float*>(key.scales) : own;
  }

 private:
  using Operand = std::conditional_t<kFp8, __half, Element>;
  static constexpr int kSteps = kMaxIndexerDim / kSquare;

  // Values 4 * index to 4 * index + 3 of a row.
  __device__ static HalfChunk load_values(const std::byte* row, int index, bool is_e4m3) {
    return is_e4m3 ? dequantise<Operand>(reinterpret_cast<const std::uint32_t*>(row)[index], 1)
                   : reinterpret_cast<const HalfChunk*>(row)[index];
  }

  // A whole warp calls it. The head's scale goes into its weight.
  __device__ void load_head(int token, int head) const {
    const int lane = thread_lane();
    HalfChunk values{};
    if (head < params_.heads && 4 * lane < dim_) {
      values = load_values(params_.q.at(token, head), lane, params_.q_is_e4m3);
    }
    float scale = 1;
    if (kFp8 && !params_.q_is_e4m3) {
      const float2 low = unpack_pair<Element>(values.x);
      const float2 high = unpack_pair<Element>(values.y);
      float largest = 0;
      for (const float value : {low.x, low.y, high.x, high.y})
        largest = fmaxf(largest, fabsf(value));
      for (int distance = 1; distance < kWarpThreads; distance *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
      }
      scale = block_scale(largest, params_.keys.layout.least_power);
      values = dequantise<Operand>(quantise<Element>(values, scale), 1);
    }
    query_[head * kHeadHalfChunks + lane] = values;
    if (lane == 0 && head < params_.heads)
      weights_[head] = *params_.weights.at(token, head) * scale;
  }

  const IndexerParams& params_;
  int dim_;
  int padded_heads_;
  HalfChunk* query_;
  float* weights_;
};

// The grid is tokens by parts.
template <class Element, bool kFp8>
__global__ void __launch_bounds__(kIndexerThreads)
    score_kernel(const __grid_constant__ IndexerParams params) {
  extern __shared__ ScoredKey best_buffer[];
  __shared__ BestKeys::Shared shared;
  const int token = static_cast<int>(blockIdx.x);
  const int part = static_cast<int>(blockIdx.y);
  const int thread = static_cast<int>(threadIdx.x);
  const IndexerRow row = params.rows[token];
  if (row.keys <= params.top_k) {
    if (part == 0)
      params.write_row(token, row, [&](int index) { return index < row.keys ? index : -1; });
    return;
  }
  const int parts = params.parts_of(row);
  if (part >= parts) return;

  const IndexScorer<Element, kFp8> scorer(params, token,
                                          best_buffer + BestKeys::capacity(params.top_k));
  BestKeys best(shared, best_buffer, params.top_k);
  const int part_keys = ceil_div(row.keys, parts);
  const int end = min((part + 1) * part_keys, row.keys);
  for (int first = part * part_keys; first < end; first += kIndexerThreads) {
    // A lane past the end scores the last key again, so that it reads no unused memory.
    const int position = min(first + thread, end - 1);
    const float score = scorer.score(
        params.keys.token(params.page_of(row, position), position % params.keys.page_size));
    best.offer(first + thread < end ? scored_key(score, position) : BestKeys::kNone);
  }
  best.finish();
  if (parts == 1) return params.write_best(token, row, best);
  ScoredKey* candidates = params.candidates + (token * params.parts + part) * params.top_k;
  for (int index = thread; index < params.top_k; index += kIndexerThreads)
    candidates[index] = best[index];
}

__global__ void __launch_bounds__(kIndexerThreads)
    join_kernel(const __grid_constant__ IndexerParams params) {
  extern __shared__ ScoredKey best_buffer[];
  __shared__ BestKeys::Shared shared;
  const int token = static_cast<int>(blockIdx.x);
  const IndexerRow row = params.rows[token];
  const int parts = params.parts_of(row);
  if (parts <= 1) return;

  BestKeys best(shared, best_buffer, params.top_k);
  const ScoredKey* candidates = params.candidates + token * params.parts * params.top_k;
  const int count = parts * params.top_k;
  for (int first = 0; first < count; first += kIndexerThreads) {
    const int index = first + static_cast<int>(threadIdx.x);
    best.offer(index < count ? candidates[index] : BestKeys::kNone);
  }
  best.finish();
  params.write_best(token, row, best);
}

}  // namespace latentia::detail::gpu::portable
