// Where things are in the registers of swapped.cuh, whose accumulators have a row of the
// batch in each column.
#pragma once

#include "backends/hopper/decode/tile.cuh"

namespace latentia::detail::hopper {

constexpr int kSummers = 2;

enum SwappedBarrier { kScorerBarrier = 1, kFirstSummerBarrier };

template <int kRows>
struct SwappedLayout {
  static constexpr int kValues = kRows / 2;      // Of one accumulator, in a thread.
  static constexpr int kThreadRows = kRows / 4;  // That those values belong to.

  __device__ static constexpr int slot_of(int value) { return value / 4 * 2 + value % 2; }
  // Which of the thread's two keys, or value columns.
  __device__ static constexpr int half_of(int value) { return value / 2 % 2; }
  __device__ static constexpr int value_at(int slot, int half) {
    return slot / 2 * 4 + half * 2 + slot % 2;
  }

  __device__ static int row_of(unsigned slot) {
    return slot / 2 * 8 + lane_index() % 4 * 2 + slot % 2;
  }

  // Calls `action(slot, row)` for each of the thread's rows.
  template <class Action>
  __device__ static void for_rows(Action action) {
    const int first = row_of(0);
#pragma unroll
    for (int slot = 0; slot < kThreadRows; ++slot) action(slot, first + slot / 2 * 8 + slot % 2);
  }

  // Calls `action(index, slot, sum)` for each of the thread's sums.
  template <int kTiles, class Action>
  __device__ static void visit(float (&sums)[kTiles][kValues], Action action) {
#pragma unroll
    for (int i = 0; i < kTiles * kValues; ++i) {
      action(i, slot_of(i % kValues), sums[i / kValues][i % kValues]);
    }
  }

  template <int kTiles, class FactorOf>
  __device__ static void scale(float (&sums)[kTiles][kValues], FactorOf factor_of) {
    for_rows([&](int slot, int row) {
      const float factor = factor_of(slot, row);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) sums[i / 2][value_at(slot, i % 2)] *= factor;
    });
  }

  // Reduces each row over the warp's 16 keys, into the warp's place in `results`, and with what is
  // there if it `continues`. At each step a lane hands half of its rows to its partner.
  template <int kStep = 4, int kCount = kThreadRows, class Reduce>
  __device__ static void reduce_keys(float (&values)[kThreadRows], float4* results, int warp,
                                     Reduce reduce, bool continues = false, int first_slot = 0) {
    if constexpr (kStep < kWarpThreads) {
      constexpr int kNext = ceil_div(kCount, 2);
      const bool keeps_upper = (lane_index() & kStep) != 0;
#pragma unroll
      for (int i = 0; i < kNext; ++i) {
        const float lower = values[i];
        const float upper = values[i + kCount / 2];
        values[i] = reduce(keeps_upper ? upper : lower,
                           __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, kStep));
      }
      reduce_keys<2 * kStep, kNext>(values, results, warp, reduce, continues,
                                    first_slot + (keeps_upper ? kCount / 2 : 0));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float& result = reinterpret_cast<float*>(results + row_of(first_slot + i))[warp];
        result = continues ? reduce(result, values[i]) : values[i];
      }
    }
  }

  // Writes a warp's share of an accumulator by rows. `chunk_at(row, index)` gives the addresses.
  template <class Element, class ChunkAt>
  __device__ static void store_transposed(const float (&values)[kValues], int warp,
                                          ChunkAt chunk_at) {
    const unsigned lane = lane_index();
#pragma unroll
    for (int first = 0; first < kValues; first += 8) {
      std::uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = pack_pair<Element>(values[first + 2 * i], values[first + 2 * i + 1]);
      }
      store_matrices<true>(chunk_at(2 * first + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2),
                           pairs);
    }
  }

  // Writes a warp's 64 columns of every row, where a thread's two columns of each accumulator are
  // neighbours. kRoundRows at a time pass through `address(row, byte)`, in a tile of keys.
  template <class Element, int kRoundRows, class Address>
  __device__ static void write_column_pairs(const float (&sums)[kPanelSteps][kValues],
                                            Address address, std::byte* const* destinations,
                                            int warp) {
#pragma unroll
    for (int first = 0; first < kRows; first += kRoundRows) {
      const std::uint32_t corner = address(row_of(0), lane_index() / 4 * 4) - address(0, 0);
#pragma unroll
      for (int slot = first / 4; slot < (first + kRoundRows) / 4; ++slot) {
#pragma unroll
        for (int i = 0; i < kPanelSteps; ++i) {
          store_shared(corner + address(slot / 2 * 8 + slot % 2, i * 2 * kChunkBytes),
                       pack_pair<Element>(sums[i][value_at(slot, 0)], sums[i][value_at(slot, 1)]));
        }
      }
      if (first + kRoundRows == kRows) fence_async_proxy();  // TMA writes here next.
      __syncwarp();
      const int byte = lane_index() % kPanelChunks * kChunkBytes;
#pragma unroll 4
      for (int base = first; base < first + kRoundRows; base += kCopyRows) {
        const int row = base + lane_copy_row();
        std::byte* const destination = destinations[row];
        store_global_if(destination != nullptr, destination + warp * kPanelRowBytes + byte,
                        load_shared<uint4>(address(row, byte)));
      }
      __syncwarp();
    }
  }
};

}  // namespace latentia::detail::hopper
