// Prefill on mma.sync.
//
// Tiles:     A tile is 128 query rows of one head by 64 keys, or 64 rows where values are 256 wide.
//            Queries, keys and values have one buffer each in shared memory, which makes 88 KB for
//            keys of 128 + 64 and values of 128.
// Warps:     The four warps do the same job. Each owns a quarter of the rows, and keeps their
//            scores and output in registers. A warp with 32 rows uses each key or value fragment
//            that it loads for two groups of 16 rows.
// Barriers:  There are two for each key tile. After the first, the keys have arrived and the value
//            buffer is free, so values load during Q K^T. After the second, the values have arrived
//            and the key buffer is free, so the next keys load during the softmax and P V.
#pragma once

#include "backends/portable/attend.cuh"
#include "backends/portable/prefill_work.cuh"

namespace latentia::detail::gpu::portable {

constexpr int kPrefillWarps = 4;
constexpr int kPrefillThreads = kPrefillWarps * kWarpThreads;
constexpr int kPrefillKeys = 64;

struct PrefillParams {
  PrefillGrid grid;
  Strided<const Chunk> q, k_nope, k_rope, v;
  Strided<Chunk> out;
  Strided<float> lse;
  // When keys are split, blocks write these instead of `out` and `lse`. Their shapes are [T, H,
  // splits, value] and [T, H, splits].
  float* partial_out;
  float* partial_lse;
  int heads;
  float scale;  // The softmax scale times log2(e).
  bool causal;

  [[nodiscard]] __device__ int first_partial(int token, int head) const {
    return (token * heads + head) * grid.splits;
  }
};

template <class Element, int kNope, int kRope, int kValue>
class PrefillBlock {
  // A warp takes as many groups of 16 rows as it can while their output fits in 128 registers.
  static constexpr int kGroups = kValue <= 128 ? 2 : 1;
  static constexpr int kWarpRows = kGroups * kSquare;
  static constexpr int kDepth = kNope + kRope;

 public:
  static constexpr int kRows = kPrefillWarps * kWarpRows;

 private:
  using QueryTile = Tile<kRows, kDepth>;
  using KeyTile = Tile<kPrefillKeys, kDepth>;
  using ValueTile = Tile<kPrefillKeys, kValue>;
  using Scores = Product<Element, kPrefillKeys>;
  using Rows = RunningSoftmax<Element, kValue, kPrefillKeys>;

 public:
  static constexpr int kSharedBytes = QueryTile::kBytes + KeyTile::kBytes + ValueTile::kBytes;

  __device__ PrefillBlock(const PrefillParams& params, std::uint32_t shared)
      : params_(params),
        work_(find_work<kRows>(params.grid)),
        warp_row_(warp_index() * kWarpRows),
        queries_(shared),
        keys_(shared + QueryTile::kBytes),
        values_(shared + QueryTile::kBytes + KeyTile::kBytes) {}

  __device__ void run() {
    if (work_.head >= params_.heads) return;
    if (work_.clears_row) clear_row(work_.place * kRows + static_cast<int>(threadIdx.x));
    if (work_.tokens == 0) return;

    const int block_keys = visible_keys(work_.tokens - 1);
    const int split_keys =
        ceil_div(ceil_div(block_keys, kPrefillKeys), params_.grid.splits) * kPrefillKeys;
    const int begin = min(work_.split * split_keys, block_keys);
    const int end = begin + min(split_keys, block_keys - begin);
    const int warp_end = warp_row_ < work_.tokens ? visible_keys(warp_row_ + kWarpRows - 1) : 0;

    if (begin < end) {
      copy_rows<kRows, 0, kDepth>(queries_, params_.q, work_.first_token, work_.head, work_.tokens);
      copy_keys(begin, end);
    }
    // The stash stays out of the inner loop, which has no registers to spare for it.
    typename Rows::OwnStash stashes[kGroups];
    int key = begin;
#pragma unroll 1
    while (key < end) {
#pragma unroll 1
      do {
        attend_tile(key, end, key < warp_end);
        key += kPrefillKeys;
      } while (key < end && key % kStashKeys != 0);
      const bool is_first = (key - 1) / kStashKeys == begin / kStashKeys;
      const bool is_last = key >= end;
      if (is_first && is_last) break;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        rows_[group].end_run(is_first, is_last, stashes[group]);
      }
    }
    write_rows();
  }

 private:
  // A warp whose rows see none of the tile's keys still takes part in the copies.
  __device__ void attend_tile(int key, int end, bool sees_keys) {
    finish_copies();
    copy_rows<kPrefillKeys, 0, kValue>(values_, params_.v, work_.first_key + key, work_.head,
                                       end - key);
    Scores scores[kGroups];
    if (sees_keys) score(scores);
    finish_copies();
    if (key + kPrefillKeys < end) copy_keys(key + kPrefillKeys, end);
    if (sees_keys) {
      if (key + kPrefillKeys > visible_keys(warp_row_)) mask(scores, key);
      accumulate(scores);
    }
  }

  [[nodiscard]] __device__ int visible_keys(int row) const {
    const int later_rows = work_.end_token - work_.first_token - 1 - row;
    return max(work_.keys - (params_.causal ? max(later_rows, 0) : 0), 0);
  }

  // Rows from `count` on are filled with zeros. Stale data could hold NaN, and a weight of zero
  // times NaN is still NaN.
  template <int kTileRows, int kFirstColumn, int kCount, class Target>
  __device__ static void copy_rows(const Target& tile, const Strided<const Chunk>& source,
                                   int first, int head, int count) {
#pragma unroll
    for (int pass = 0; pass < kTileRows; pass += kPrefillThreads / kRowThreads) {
      const int row = pass + static_cast<int>(threadIdx.x / kRowThreads);
      tile.template copy_row<kFirstColumn, kCount>(row, source.at(first + row, head), row < count);
    }
  }

  __device__ void copy_keys(int key, int end) const {
    const int first = work_.first_key + key;
    copy_rows<kPrefillKeys, 0, kNope>(keys_, params_.k_nope, first, work_.head, end - key);
    copy_rows<kPrefillKeys, kNope, kRope>(keys_, params_.k_rope, first, 0, end - key);
  }

  __device__ void score(Scores (&scores)[kGroups]) const {
    const auto queries = queries_.queries(warp_row_);
    const auto keys = keys_.keys();
#pragma unroll
    for (int column = 0; column < kDepth; column += kSquare) {
      Fragment left[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        queries.load(left[group], group * kSquare, column);
      }
#pragma unroll
      for (int key = 0; key < kPrefillKeys; key += kSquare) {
        Fragment right;
        keys.load(right, key, column);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) scores[group].add(key, left[group], right);
      }
    }
  }

  __device__ void mask(Scores (&scores)[kGroups], int key) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = warp_row_ + group * kSquare + row_of_half(half);
        scores[group].mask_from(half, visible_keys(row) - key);
      }
    }
  }

  __device__ void accumulate(Scores (&scores)[kGroups]) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) rows_[group].weigh(scores[group], params_.scale);
    const auto values = values_.values();
#pragma unroll
    for (int key = 0; key < kPrefillKeys; key += kSquare) {
      Fragment left[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) scores[group].round(left[group], key);
#pragma unroll
      for (int column = 0; column < kValue; column += kSquare) {
        Fragment right;
        values.load(right, key, column);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          rows_[group].output.add(column, left[group], right);
        }
      }
    }
  }

  [[nodiscard]] __device__ float* lse_of(int token) const {
    if (params_.grid.splits == 1) return params_.lse.at(token, work_.head);
    return params_.partial_lse + params_.first_partial(token, work_.head) + work_.split;
  }

  __device__ void write_rows() {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = warp_row_ + group * kSquare + row_of_half(half);
        const int token = work_.first_token + row;
        const bool valid = row < work_.tokens;
        const float lse = rows_[group].finish(half);
        if (valid && quad_lane() == 0) *lse_of(token) = lse;
        if (params_.grid.splits == 1) {
          rows_[group].output.store_rounded(half, params_.out.at(token, work_.head), valid);
        } else if (valid) {
          const int partial = params_.first_partial(token, work_.head) + work_.split;
          rows_[group].output.store(half, params_.partial_out + partial * kValue);
        }
      }
    }
  }

  __device__ void clear_row(int token) const {
    *lse_of(token) = -kInfinity;
    if (params_.grid.splits > 1) return;
#pragma unroll 1
    for (int chunk = 0; chunk < kValue / kChunkColumns; ++chunk) {
      params_.out.at(token, work_.head)[chunk] = {};
    }
  }

  const PrefillParams& params_;
  const PrefillWork work_;
  const int warp_row_;
  const QueryTile queries_;
  const KeyTile keys_;
  const ValueTile values_;
  Rows rows_[kGroups];
};

template <class Block>
__global__ void __launch_bounds__(kPrefillThreads, 2)
    prefill_kernel(const __grid_constant__ PrefillParams params) {
  extern __shared__ __align__(128) std::byte prefill_tiles[];
  Block(params, shared_address(prefill_tiles)).run();
}

// Merges the splits of one output row in a fixed order. A block takes one row, and each of its
// threads takes one 16-byte chunk of it.
template <class Element>
__global__ void prefill_merge_kernel(const PrefillParams params) {
  const int token = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y);
  const int first = params.first_partial(token, head);
  const int end = first + params.grid.splits;
  float largest = -kInfinity;
#pragma unroll 4
  for (int partial = first; partial < end; ++partial) {
    largest = fmaxf(largest, params.partial_lse[partial]);
  }

  float mass = 0;
  Unpacked<Element> merged(Chunk{});
#pragma unroll 2
  for (int partial = first; partial < end; ++partial) {
    const float lse = params.partial_lse[partial];
    if (lse == -kInfinity) continue;
    const float weight = __expf(lse - largest);
    mass += weight;
    const auto* values = static_cast<const float*>(__builtin_assume_aligned(
        params.partial_out + (partial * blockDim.x + threadIdx.x) * kChunkColumns, sizeof(Chunk)));
    for (int index = 0; index < kChunkColumns; ++index)
      merged.values[index] += weight * values[index];
  }
  const float factor = reciprocal_or_zero(mass);
  for (float& value : merged.values) value *= factor;
  params.out.at(token, head)[threadIdx.x] = merged.pack();
  if (threadIdx.x == 0) *params.lse.at(token, head) = largest + __logf(mass);
}

}  // namespace latentia::detail::gpu::portable
