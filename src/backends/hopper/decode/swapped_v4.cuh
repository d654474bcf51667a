// The products of swapped.cuh for DeepSeek-V4's FP8 cache, whose rotary part is a value too.
//
// Its scales are powers of two, so bfloat16 holds every real value exactly. A code's bits are moved
// into those of a bfloat16, which gives its value times 2^-120, and one multiplication applies the
// scale. That factor would overflow for large scales, so all operands stay 2^48 times too small;
// the softmax's scale and the normalisers make up for it.
#pragma once

#include "backends/hopper/decode/fp8_tile.cuh"
#include "backends/hopper/decode/swapped_softmax.cuh"

namespace latentia::detail::hopper {

using V4Tile = Fp8Tile<CacheFormat::fp8_v4>;

struct V4Widening {
  static constexpr int kShortfall = 48;
  static constexpr float kUnit = 0x1p48F;
  static constexpr int kFractionBits = 7;
  // The factor for the rotary part, twice.
  static constexpr std::uint32_t kRotaryFactors = ((127 - kShortfall) << kFractionBits) * 0x10001U;

  // The exponent fields of the factors for four scale bytes. A scale past 2^55 gives infinity.
  __device__ static std::uint32_t factor_fields(std::uint32_t scales) {
    return __vaddus4(scales, (120 - kShortfall) * 0x01010101U);
  }

  // One of those factors, twice.
  __device__ static std::uint32_t factors(std::uint32_t fields, unsigned index) {
    return __byte_perm(fields, 0, 0x4040 + index * 0x0101) << kFractionBits;
  }

  __device__ static std::uint32_t scaled(std::uint32_t pair, std::uint32_t factors) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(0x80008000U));
    return pair;
  }

  // Two of four codes, as a pair.
  template <unsigned kLow, unsigned kHigh>
  __device__ static std::uint32_t pair(std::uint32_t codes, std::uint32_t factors) {
    constexpr unsigned kSignOf = 8;
    constexpr unsigned kExtended =
        kLow | (kLow | kSignOf) << 4 | kHigh << 8 | (kHigh | kSignOf) << 12;
    asm volatile("prmt.b32 %0, %0, 0, %1;" : "+r"(codes) : "n"(kExtended));
    return scaled(codes << 4 & 0x87f087f0U, factors);
  }
};

// Passes each key's factors on to the summers.
class V4ValueScaler : public UnscaledValues {
 public:
  using Scales = ValueScales<2 * 4>;

  // Lane i of a quad takes blocks i and i + 4 of the quad's two keys.
  __device__ bool read(V4Tile keys, int warp) {
    scales_ = keys.row(V4Tile::first_key(warp)) + V4Tile::kKeyBytes;
    return false;
  }

  __device__ void share(Scales& scales, int warp) const {
    const uint2 first = load_shared<uint2>(scales_);
    const uint2 second = load_shared<uint2>(scales_ + V4Tile::kRowBytes);
    const unsigned block = lane_index() % 4;
    const auto factor = [block](std::uint32_t bytes) {
      return static_cast<std::uint16_t>(
          V4Widening::factors(V4Widening::factor_fields(bytes), block));
    };
    scales.set(block, warp, factor(first.x), factor(second.x));
    scales.set(block + 4, warp, factor(first.y), factor(second.y));
  }

  __device__ static float unit() { return V4Widening::kUnit; }

 private:
  std::uint32_t scales_;  // Their address.
};

template <int kRowCount>
struct V4Products {
  using Operand = __nv_bfloat16;
  using KeyTile = V4Tile;
  using QueryTile = Tile<kV4LatentDim>;
  using ValueScaler = V4ValueScaler;
  using Layout = SwappedLayout<kRowCount>;

  static constexpr int kRows = kRowCount;
  static constexpr int kSlots = kRows < 64 ? 4 : 3;
  static constexpr int kQuerySlots = kRows < 64 ? 2 : 1;
  static constexpr int kWeightSlots = 2;
  static constexpr int kSumTiles = 4;  // Each is one block, or the rotary part.
  static constexpr bool kScalesRows = false;
  static constexpr float kScoreUnit = V4Widening::kUnit;
  static constexpr int kKeyDistance = 1;

  __device__ static int first_key(int warp) { return KeyTile::first_key(warp); }
  __device__ static float cache_scale(const DecodeParams& /*params*/) { return 1; }

  // wgmma wants each thread to hold columns 2t, 2t + 1, 2t + 8 and 2t + 9 of the keys, and gets 4t
  // to 4t + 3. The latent queries are reordered in place to match, eight rows of a panel at a time.
  template <class SetScale>
  __device__ static void prepare_queries(QueryTile queries, float /*scale*/, int warp,
                                         SetScale /*set_scale*/) {
    constexpr int kGroups = kRows / kGroupRows;
    constexpr int kItems = kGroups * QueryTile::kLatentPanels;
    constexpr int kBatch = kRows == 16 ? 4 : 7;
    const unsigned lane = lane_index();
    const auto chunk = [&](unsigned item, int half) {
      return queries.chunk(item % kGroups * kGroupRows + lane % 8, item / kGroups,
                           lane / 8 * 2 + half);
    };
#pragma unroll 1
    for (int first = warp * kBatch; first < kItems; first += kWarpgroupWarps * kBatch) {
      uint4 runs[kBatch][2];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        runs[i / 2][i % 2] = load_shared<uint4>(chunk(first + i / 2, i % 2));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (kItems % kBatch != 0 && first + i >= kItems) break;
        const auto [low, high] = runs[i];
        store_shared(chunk(first + i, 0), uint4{low.x, low.z, high.x, high.z});
        store_shared(chunk(first + i, 1), uint4{low.y, low.w, high.y, high.w});
      }
    }
    fence_async_proxy();
    sync_threads(kScorerBarrier, kWarpgroupThreads);
  }

  // While a panel of keys is multiplied, the next is widened and the one after that is read.
  template <class Start>
  __device__ static void score(float (&scores)[Layout::kValues], KeyTile keys, QueryTile queries,
                               int warp, Start start_summers) {
    const std::uint32_t matrices = keys.matrices(warp);
    KeyBytes bytes;
    KeyPanel panels[2];
    read_keys(bytes, matrices);
    std::uint32_t fields[2][2];
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const uint2 scales = load_shared<uint2>(keys.row(first_key(warp)) + key * KeyTile::kRowBytes +
                                              KeyTile::kKeyBytes);
      fields[key][0] = V4Widening::factor_fields(scales.x);
      fields[key][1] = V4Widening::factor_fields(scales.y);
    }
#pragma unroll
    for (int index = 0; index <= QueryTile::kRotaryPanel; ++index) {
      KeyPanel& panel = panels[index % 2];
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step) {
        if (index == QueryTile::kRotaryPanel) {
          load_matrices(panel[step], matrices + KeyTile::kRotaryOffset + 2 * step * kChunkBytes);
          for (std::uint32_t& pair : panel[step]) {
            pair = V4Widening::scaled(pair, V4Widening::kRotaryFactors);
          }
          continue;
        }
#pragma unroll
        for (int key = 0; key < 2; ++key) {
          const std::uint32_t codes = bytes[step / 2][step % 2 * 2 + key];
          const std::uint32_t factors = V4Widening::factors(fields[key][index / 4], index % 4);
          panel[step][key] = V4Widening::pair<0, 1>(codes, factors);
          panel[step][key + 2] = V4Widening::pair<2, 3>(codes, factors);
        }
      }
      if (index + 1 < QueryTile::kLatentPanels) {
        read_keys(bytes, matrices + (index + 1) * kPanelColumns);
      }
      multiply_panel<Operand>(scores, panel, queries, index);
      start_summers(index + 1);
      wait_for_products<1>();
    }
    wait_for_products();
    pin(scores);
  }

  __device__ static void add_values(float (&sums)[kSumTiles][Layout::kValues], KeyTile keys,
                                    std::uint32_t weights, const ValueScaler::Scales& scales,
                                    int warp) {
    if (warp < kWarpgroupWarps) {
      add_blocks<0>(sums, keys, weights, scales, warp);
    } else {
      add_blocks<kSumTiles>(sums, keys, weights, scales, warp - kWarpgroupWarps);
    }
  }

  // A summer turns its results round in the 256 bytes of each key that it alone has read. Two keys
  // hold its half of a row, so 32 rows fit.
  __device__ static void write_results(const float (&sums)[kSumTiles][Layout::kValues],
                                       KeyTile tile, std::byte* const* destinations, int warp) {
    constexpr int kRoundRows = kRows < 32 ? kRows : 32;
    constexpr int kOwnBytes = kSumTiles * kPanelColumns;
    const int summer = warp / kWarpgroupWarps;
    warp %= kWarpgroupWarps;
    const auto offset = [](unsigned row, unsigned byte) {
      return row % 8 * KeyTile::kGroupBytes +
             (row % kRoundRows / 8 * 2 + byte / kOwnBytes) * KeyTile::kRowBytes + byte % kOwnBytes;
    };
    const std::uint32_t start = tile.address + summer * kOwnBytes;
#pragma unroll
    for (int first = 0; first < kRows; first += kRoundRows) {
      sync_threads(kFirstSummerBarrier + summer, kWarpgroupThreads);
      const std::uint32_t corner = start + offset(Layout::row_of(0), warp * 2 * kChunkBytes);
      // A thread holds columns 2g and 2g + 1 of a block, but g and g + 8 of the rotary part.
      const unsigned quad = lane_index() / 4;
      const std::uint32_t last_low = corner + quad * (summer == 1 ? 2 : 4);
      const std::uint32_t last_high = last_low + (summer == 1 ? kChunkBytes : 2);
#pragma unroll
      for (int slot = first / 4; slot < (first + kRoundRows) / 4; ++slot) {
#pragma unroll
        for (int i = 0; i < kSumTiles; ++i) {
          const unsigned place = offset(slot / 2 * 8 + slot % 2, i * kPanelRowBytes);
          const std::uint32_t pair = pack_pair<Operand>(sums[i][Layout::value_at(slot, 0)],
                                                        sums[i][Layout::value_at(slot, 1)]);
          if (i + 1 < kSumTiles) {
            store_shared(corner + quad * 4 + place, pair);
          } else {
            store_shared(last_low + place, static_cast<std::uint16_t>(pair));
            store_shared(last_high + place, static_cast<std::uint16_t>(pair >> 16));
          }
        }
      }
      if (first + kRoundRows == kRows) fence_async_proxy();  // TMA writes here next.
      sync_threads(kFirstSummerBarrier + summer, kWarpgroupThreads);
      const int byte = lane_index() * kChunkBytes;
#pragma unroll 4
      for (int base = first; base < first + kRoundRows; base += kWarpgroupWarps) {
        std::byte* const destination = destinations[base + warp];
        store_global_if(destination != nullptr, destination + summer * 2 * kOwnBytes + byte,
                        load_shared<uint4>(start + offset(base + warp, byte)));
      }
    }
  }

 private:
  // A warp has 16 columns of each block, and widens two blocks at a time.
  template <int kFirstBlock>
  __device__ static void add_blocks(float (&sums)[kSumTiles][Layout::kValues], KeyTile keys,
                                    std::uint32_t weights, const ValueScaler::Scales& scales,
                                    int warp) {
    constexpr int kRounds = kSumTiles / 2;
    const std::uint32_t blocks = keys.matrices(0, kPanelColumns) + warp * kChunkBytes;
    const std::uint32_t rotary = keys.matrices(0) + KeyTile::kRotaryOffset + warp * 2 * kChunkBytes;
    std::uint32_t operands[2][2][4];
    pin(sums);
#pragma unroll
    for (int i = 0; i < kPanelSteps * kRounds; ++i) {
      const int step = i / kRounds;
      const int first = i % kRounds * 2;
      const int rows = 2 * step * KeyTile::kRowBytes;
      std::uint32_t codes[4];
      load_matrices<true>(codes, blocks + rows + (kFirstBlock + first) * kPanelColumns);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        auto& operand = operands[i % 2][tile];
        const int block = kFirstBlock + first + tile;
        if (block == KeyTile::kBlocks) {
          std::uint32_t pairs[4];
          load_matrices<true>(pairs, rotary + rows);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            operand[j] = V4Widening::scaled(pairs[j / 2 + j % 2 * 2], V4Widening::kRotaryFactors);
          }
          continue;
        }
        // A transposing ldmatrix gives two columns of two keys.
        const uint2 factors = scales.pairs(block, step);
        operand[0] = V4Widening::pair<0, 2>(codes[2 * tile], factors.x);
        operand[1] = V4Widening::pair<1, 3>(codes[2 * tile], factors.x);
        operand[2] = V4Widening::pair<0, 2>(codes[2 * tile + 1], factors.y);
        operand[3] = V4Widening::pair<1, 3>(codes[2 * tile + 1], factors.y);
      }
      pin(operands[i % 2]);
      begin_products();
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        multiply<Operand>(sums[first + tile], operands[i % 2][tile],
                          SharedOperand<Summed::along_rows>(weights).step(step), true);
      }
      commit_products();
      wait_for_products<1>();
    }
    wait_for_products();
    pin(sums);
  }
};

}  // namespace latentia::detail::hopper
