// The products of swapped.cuh for an FP8 cache. Keys and values pass through registers,
// where one instruction widens two of them to float16, so the products are in float16 for either
// dtype. bfloat16 queries lose nothing by that: each row is first scaled into range by a power of
// two. fp8_block's scales multiply each block's scores in float32.
#pragma once

#include "backends/hopper/decode/fp8_widening.cuh"
#include "backends/hopper/decode/swapped_softmax.cuh"

namespace latentia::detail::hopper {

template <class Element, CacheFormat kFormat, int kRowCount>
struct Fp8Products {
  using Operand = __half;
  using KeyTile = Fp8Tile<kFormat>;
  using QueryTile = Tile<KeyTile::kLatentDim>;
  using ValueScaler = std::conditional_t<KeyTile::kHasBlocks, BlockValueScaler, UnscaledValues>;
  using Layout = SwappedLayout<kRowCount>;

  static constexpr int kRows = kRowCount;
  static constexpr int kSlots = kRows == 16 ? 4 : 3;
  static constexpr int kQuerySlots = kRows < 64 ? 2 : 1;
  static constexpr int kWeightSlots = 2;
  static constexpr int kSumTiles = 4;  // A summing warp has 64 columns, and so part of one block.
  static constexpr bool kScalesRows = true;
  static constexpr int kKeyDistance = 1;

  __device__ static int first_key(int warp) { return KeyTile::first_key(warp); }

  __device__ static float cache_scale(const DecodeParams& params) {
    return KeyTile::kHasBlocks ? 1 : *params.products.cache_scale;
  }

  // Rewrites the queries in place for widen_keys(). Two quads of lanes share a row, and
  // neighbouring quads take neighbouring rows, whose chunks lie in other banks.
  template <class SetScale>
  __device__ static void prepare_queries(QueryTile queries, float scale, int warp,
                                         SetScale set_scale) {
    sync_threads(kScorerBarrier, kWarpgroupThreads);  // No warp still needs the old scales.
    // The softmax needs a positive scale.
    const std::uint32_t signs = scale < 0 ? 0x80008000U : 0;
    constexpr int kRuns = 5;  // Of 16 columns. The last is rotary, which two lanes hold alike.
    const unsigned index = lane_index();
#pragma unroll 1
    for (int base = warp * kCopyRows; base < kRows; base += kWarpgroupWarps * kCopyRows) {
      const int row = base + index / 16 * 2 + index / 4 % 2;
      const auto chunk = [&](int run, int half) {
        const int panel = run < kRuns - 1 ? 2 * run + index / 8 % 2 : QueryTile::kRotaryPanel;
        return queries.chunk(row, panel, index % 4 * 2 + half);
      };
      uint4 runs[kRuns][2];
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i)
        runs[i / 2][i % 2] = load_shared<uint4>(chunk(i / 2, i % 2));
      const float2 factors = range_factors(reinterpret_cast<std::uint32_t(&)[8 * kRuns]>(runs));
      set_scale(row, fmaxf(fabsf(scale) * factors.y, std::numeric_limits<float>::min()));
      __syncwarp();
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const auto [low, high] = runs[run];
        if (run == kRuns - 1 && KeyTile::kHasBlocks) {
          store_shared(chunk(run, 0), rescaled<Element>(low, factors.x, signs));
          store_shared(chunk(run, 1), rescaled<Element>(high, factors.x, signs));
        } else {
          store_shared(chunk(run, 0),
                       rescaled<__half>({low.x, low.z, high.x, high.z}, factors.x, signs));
          store_shared(chunk(run, 1),
                       rescaled<__half>({low.y, low.w, high.y, high.w}, factors.x, signs));
        }
      }
    }
    fence_async_proxy();
    sync_threads(kScorerBarrier, kWarpgroupThreads);
  }

  // While a panel of keys is multiplied, the next is widened and the one after that is read.
  // `start_summers` is called where the tensor cores begin to have time for them.
  template <class Start>
  __device__ static void score(float (&scores)[Layout::kValues], KeyTile keys, QueryTile queries,
                               int warp, Start start_summers) {
    constexpr int kBytePanels = QueryTile::kLatentPanels + (KeyTile::kHasBlocks ? 0 : 1);
    constexpr int kBlockPanels = KeyTile::kBlockColumns / kPanelColumns;
    const std::uint32_t matrices = keys.matrices(warp);
    KeyBytes bytes;
    KeyPanel panels[2];
    read_keys(bytes, matrices);
    BlockSteps steps;
#pragma unroll
    for (int index = 0; index <= QueryTile::kRotaryPanel; ++index) {
      KeyPanel& panel = panels[index % 2];
      if (index < kBytePanels) {
#pragma unroll
        for (int step = 0; step < kPanelSteps; ++step) {
          widen_keys(panel[step], bytes[step / 2][step % 2 * 2], bytes[step / 2][step % 2 * 2 + 1]);
        }
      } else {
        read_rotary(panel, matrices + KeyTile::kRotaryOffset);
      }
      if (index + 1 < kBytePanels) read_keys(bytes, matrices + (index + 1) * kPanelColumns);
      if (KeyTile::kHasBlocks && index > 0 && index % kBlockPanels == 0) {
        wait_for_products();
        pin(scores);
#pragma unroll
        for (int i = 0; i < Layout::kValues; ++i) {
          scores[i] *= steps.after[index / kBlockPanels - 1][Layout::half_of(i)];
        }
        pin(scores);
      }
      if (index < kBytePanels) {
        multiply_panel<__half>(scores, panel, queries, index);
      } else {
        multiply_panel<Element>(scores, panel, queries, index);
      }
      if constexpr (KeyTile::kHasBlocks) {
        if (index == 0) steps.read(keys, warp);
      }
      start_summers(index);
      wait_for_products<1>();
    }
    wait_for_products();
    pin(scores);
  }

  __device__ static void add_values(float (&sums)[kSumTiles][Layout::kValues], KeyTile keys,
                                    std::uint32_t weights,
                                    const typename ValueScaler::Scales& scales, int warp) {
    constexpr int kTiles = kRows < 64 ? kSumTiles : 2;  // Widened at once. At 64 rows there are no
    // registers for more, nor for reading ahead.
    constexpr int kRounds = kSumTiles / kTiles;
    const std::uint32_t matrices = keys.matrices(0) + warp * kPanelColumns;
    std::uint32_t bytes[kTiles / 2][4];
    const auto read = [&](int i) {
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 2) {
        load_matrices<true>(bytes[tile / 2], matrices + 2 * (i / kRounds) * KeyTile::kRowBytes +
                                                 (i % kRounds * kTiles + tile) * kChunkBytes);
      }
    };
    std::uint32_t operands[2][kTiles][4];
    if (kRounds == 1) read(0);
    pin(sums);
#pragma unroll
    for (int i = 0; i < kPanelSteps * kRounds; ++i) {
      const int step = i / kRounds;
      const int first = i % kRounds * kTiles;
      auto& operand = operands[i % 2];
      if (kRounds > 1) read(i);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        widen_values(operand[tile], bytes[tile / 2][tile % 2 * 2],
                     bytes[tile / 2][tile % 2 * 2 + 1]);
      }
      if (kRounds == 1 && i + 1 < kPanelSteps) read(i + 1);
      if constexpr (KeyTile::kHasBlocks) {
        const uint2 pairs = scales.pairs(warp * kPanelColumns / KeyTile::kBlockColumns, step);
#pragma unroll
        for (int j = 0; j < 4 * kTiles; ++j) {
          asm("mul.rn.f16x2 %0, %0, %1;"
              : "+r"(operand[j / 4][j % 4])
              : "r"(j % 4 < 2 ? pairs.x : pairs.y));
        }
      }
      pin(operand);
      begin_products();
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        multiply<__half>(sums[first + tile], operand[tile],
                         SharedOperand<Summed::along_rows>(weights).step(step), true);
      }
      commit_products();
      wait_for_products<1>();
    }
    wait_for_products();
    pin(sums);
  }

  // A warp turns its results round in the 64 bytes of each key that it alone has read. Two keys
  // hold its part of a row, so 32 rows fit.
  __device__ static void write_results(const float (&sums)[kSumTiles][Layout::kValues],
                                       KeyTile tile, std::byte* const* destinations, int warp) {
    constexpr int kRoundRows = kRows < 32 ? kRows : 32;
    constexpr int kHalfBytes = kPanelRowBytes / 2;
    const auto address = [&](unsigned row, unsigned byte) {
      return tile.group(row % 8) +
             (row % kRoundRows / 8 * 2 + byte / kHalfBytes) * KeyTile::kRowBytes +
             warp * kHalfBytes + byte % kHalfBytes;
    };
    Layout::template write_column_pairs<Element, kRoundRows>(sums, address, destinations, warp);
  }

 private:
  // A power of two that puts a row's largest magnitude just under 2^15, and its inverse.
  template <int kCount>
  __device__ static float2 range_factors(const std::uint32_t (&pairs)[kCount]) {
    if constexpr (std::is_same_v<Element, __half>) return {1, 1};
    __nv_bfloat162 chains[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      chains[i % 4] =
          __hmax2(chains[i % 4], __habs2(reinterpret_cast<const __nv_bfloat162&>(pairs[i])));
    }
    const __nv_bfloat162 largest =
        __hmax2(__hmax2(chains[0], chains[1]), __hmax2(chains[2], chains[3]));
    constexpr int kOne = 127;  // The exponent field of 1.
    constexpr int kTarget = 14;
    constexpr int kMostGain = 64;
    int field = __bfloat16_as_ushort(__hmax(largest.x, largest.y)) >> 7;
    for (const int step : {1, 2, 8}) {
      field = max(field, __shfl_xor_sync(kAllLanes, field, step));
    }
    const int gain = min(kOne + kTarget - field, kMostGain);
    return {__int_as_float((kOne + gain) << 23), __int_as_float((kOne - gain) << 23)};
  }

  template <class Result>
  __device__ static uint4 rescaled(uint4 pairs, float factor, std::uint32_t signs) {
    const std::uint32_t factors = pack_pair<Element>(factor, factor) ^ signs;
    const auto convert = [&](std::uint32_t pair) {
      if constexpr (std::is_same_v<Element, __half>) return pair ^ signs;
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
      const float2 values = unpack_pair<Element>(pair);
      return std::is_same_v<Result, Element> ? pair : pack_pair<Result>(values.x, values.y);
    };
    return {convert(pairs.x), convert(pairs.y), convert(pairs.z), convert(pairs.w)};
  }

  // fp8_block keeps this part in bfloat16, whatever the dtype.
  __device__ static void read_rotary(KeyPanel& panel, std::uint32_t matrices) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      load_matrices(panel[step], matrices + 2 * step * kChunkBytes);
      if constexpr (std::is_same_v<Element, __half>) {
        for (std::uint32_t& pair : panel[step]) {
          const float2 values = unpack_pair<__nv_bfloat16>(pair);
          // Rounding to bfloat16 can have carried the largest float16 values out of range.
          asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values.y), "f"(values.x));
        }
      }
    }
  }
};

}  // namespace latentia::detail::hopper
