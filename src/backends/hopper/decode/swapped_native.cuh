// The products of swapped.cuh for a 16-bit cache, which wgmma reads from shared memory.
#pragma once

#include "backends/hopper/decode/swapped_softmax.cuh"

namespace latentia::detail::hopper {

template <class Element, int kLatentDim, int kRowCount>
struct NativeProducts {
  using Operand = Element;
  using KeyTile = Tile<kLatentDim>;
  using QueryTile = KeyTile;
  using ValueScaler = UnscaledValues;
  using Layout = SwappedLayout<kRowCount>;

  static constexpr int kRows = kRowCount;
  // V4's narrower tiles leave room for a third, in place of the second slot of queries.
  static constexpr bool kHasThirdSlot = kLatentDim == kV4LatentDim && kRows == 16;
  static constexpr int kSlots = kLatentDim <= 256 ? 4 : kHasThirdSlot ? 3 : 2;
  static constexpr int kQuerySlots = kHasThirdSlot ? 1 : 2;
  static constexpr int kWeightSlots = 1;
  static constexpr int kSumTiles = value_panels(kLatentDim) / kSummers;
  static constexpr bool kScalesRows = false;
  static constexpr float kScoreUnit = 1;
  static constexpr int kKeyDistance = 8;  // From a scoring thread's first key to its second.

  __device__ static int first_key(int warp) { return warp * 16 + lane_index() / 4; }
  __device__ static float cache_scale(const DecodeParams& /*params*/) { return 1; }

  template <class SetScale>
  __device__ static void prepare_queries(QueryTile /*queries*/, float /*scale*/, int /*warp*/,
                                         SetScale /*set_scale*/) {
    fence_async_proxy();
  }

  template <class Start>
  __device__ static void score(float (&scores)[Layout::kValues], KeyTile keys, QueryTile queries,
                               int /*warp*/, Start /*start_summers*/) {
    begin_products();
#pragma unroll
    for (int i = 0; i < (KeyTile::kLatentPanels + 1) * kPanelSteps; ++i) {
      const int panel = i / kPanelSteps;
      const int step = i % kPanelSteps;
      multiply<Element>(scores, keys.template operand<Summed::along_rows>(panel).step(step),
                        queries.template operand<Summed::along_rows>(panel).step(step), i > 0);
    }
    commit_products();
    wait_for_products();
    pin(scores);
  }

  __device__ static void add_values(float (&sums)[kSumTiles][Layout::kValues], KeyTile keys,
                                    std::uint32_t weights, const ValueScaler::Scales& /*scales*/,
                                    int warp) {
    const auto values = keys.template operand<Summed::down_columns>(first_panel(warp));
    pin(sums);
    begin_products();
#pragma unroll
    for (int i = 0; i < kSumTiles * kPanelSteps; ++i) {
      const int panel = i % kSumTiles;
      const int step = i / kSumTiles;
      multiply<Element>(sums[panel], values.offset(panel * kPanelAlignment).step(step),
                        SharedOperand<Summed::along_rows>(weights).step(step), true);
    }
    commit_products();
    wait_for_products();
    pin(sums);
  }

  // A summer turns its results round in the panels that it alone has read.
  __device__ static void write_results(const float (&sums)[kSumTiles][Layout::kValues],
                                       KeyTile tile, std::byte* const* destinations, int warp) {
    const int barrier = kFirstSummerBarrier + warp / kWarpgroupWarps;
    const int first = first_panel(warp);
    warp %= kWarpgroupWarps;
    sync_threads(barrier, kWarpgroupThreads);
#pragma unroll
    for (int panel = 0; panel < kSumTiles; ++panel) {
      Layout::template store_transposed<Element>(sums[panel], warp, [&](int row, int index) {
        return tile.chunk(row, first + panel, index);
      });
    }
    fence_async_proxy();  // TMA writes here next.
    sync_threads(barrier, kWarpgroupThreads);
#pragma unroll
    for (int base = 0; base < kRows; base += kWarpgroupWarps * kCopyRows) {
      const int row = base + warp * kCopyRows + lane_copy_row();
      tile.template store_row<kSumTiles>(row, first, destinations[row]);
    }
  }

 private:
  __device__ static int first_panel(int warp) { return warp / kWarpgroupWarps * kSumTiles; }
};

}  // namespace latentia::detail::hopper
