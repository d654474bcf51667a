// Attention for 16 query rows in one warp's registers, on mma.sync.
//
// Of every 8 columns of a product, lane l holds columns 2 (l % 4) and 2 (l % 4) + 1 of two rows:
// l / 4 (its half 0) and l / 4 + 8 (its half 1). The four lanes that share rows are a quad.
#pragma once

#include "backends/cuda/ptx/stash.cuh"
#include "backends/cuda/ptx/weight_range.cuh"
#include "backends/portable/tile.cuh"

namespace latentia::detail::gpu::portable {

constexpr int kQuadLanes = 4;

__device__ inline int quad_lane() { return thread_lane() % kQuadLanes; }
__device__ inline int row_of_half(int half) { return thread_lane() / kQuadLanes + 8 * half; }

// Transposes the 4 x 4 matrix that the lanes of a quad hold a row each of. The whole warp calls it.
__device__ inline void transpose_in_quad(Fragment& row) {
  const auto trade = [](std::uint32_t& first, std::uint32_t& second, int distance) {
    const bool upper = (quad_lane() & distance) != 0;
    const std::uint32_t received = __shfl_xor_sync(kAllLanes, upper ? first : second, distance);
    first = upper ? received : first;
    second = upper ? second : received;
  };
  trade(row[0], row[1], 1);
  trade(row[2], row[3], 1);
  trade(row[0], row[2], 2);
  trade(row[1], row[3], 2);
}

// sums += left * right, for 16 x 16 times 16 x 8.
template <class Element>
__device__ inline void multiply_add(float (&sums)[4], const Fragment& left, std::uint32_t right_low,
                                    std::uint32_t right_high) {
#define LATENTIA_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high))
  if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
    LATENTIA_MMA("bf16");
  } else {
    LATENTIA_MMA("f16");
  }
#undef LATENTIA_MMA
}

// 16 rows of float32 sums.
template <class Element, int kColumns>
struct Product {
  static constexpr int kChunks = kColumns / kChunkColumns;
  float sums[kChunks][4] = {};

  // Adds the product of two squares to the 16 columns from `column` on.
  __device__ void add(int column, const Fragment& left, const Fragment& right) {
    multiply_add<Element>(sums[column / kChunkColumns], left, right[0], right[1]);
    multiply_add<Element>(sums[column / kChunkColumns + 1], left, right[2], right[3]);
  }

  // Visits what this lane holds of one row.
  template <class Visit>
  __device__ void for_each(int half, Visit visit) {
#pragma unroll
    for (auto& chunk : sums) {
      visit(chunk[2 * half]);
      visit(chunk[2 * half + 1]);
    }
  }

  __device__ void mask_from(int half, int first_column) {
    const int limit = first_column - 2 * quad_lane();
#pragma unroll
    for (int index = 0; index < 2 * kChunks; ++index) {
      if (index / 2 * kChunkColumns + index % 2 >= limit) {
        sums[index / 2][2 * half + index % 2] = -kInfinity;
      }
    }
  }

  __device__ void scale_columns(const float* factors) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const float2 pair =
          reinterpret_cast<const float2*>(factors)[chunk * kQuadLanes + quad_lane()];
#pragma unroll
      for (int index = 0; index < 4; ++index)
        sums[chunk][index] *= index % 2 == 0 ? pair.x : pair.y;
    }
  }

  [[nodiscard]] __device__ std::uint32_t rounded_pair(int half, int chunk) const {
    return pack_pair<Element>(sums[chunk][2 * half], sums[chunk][2 * half + 1]);
  }

  // The 16 columns from `column` on, as the left operand of another product.
  __device__ void round(Fragment& fragment, int column) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      fragment[index] = rounded_pair(index % 2, column / kChunkColumns + index / 2);
    }
  }

  // The whole warp calls this: each quad first trades pairs, so that a lane stores whole chunks.
  __device__ void store_rounded(int half, Chunk* row, bool valid) const {
#pragma unroll
    for (int first = 0; first < kChunks; first += kQuadLanes) {
      Fragment pairs;
#pragma unroll
      for (int index = 0; index < 4; ++index) pairs[index] = rounded_pair(half, first + index);
      transpose_in_quad(pairs);
      if (valid) row[first + quad_lane()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  __device__ void store(int half, float* row) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      reinterpret_cast<float2*>(row)[chunk * kQuadLanes + quad_lane()] = {
          sums[chunk][2 * half], sums[chunk][2 * half + 1]};
    }
  }
};

// The running softmax of 16 rows, with their weighted sums of `kColumns` value columns.
template <class Element, int kColumns, int kKeys>
struct RunningSoftmax {
  // The caller holds it apart, so that nothing else goes to local memory with it.
  using OwnStash = Stash<kColumns / 2, 2, kKeys>;
  using Range = WeightRange<Element, false>;
  // How far a maximum may pass the reference, so that few steps rescale. float16 has no range to
  // spare.
  static constexpr float kMargin = Range::kIsNarrow ? 0 : WeightRange<Element, true>::kLimit;

  Product<Element, kColumns> output;
  float largest[2] = {kLowestMaximum, kLowestMaximum};  // The references of WeightRange.
  float mass[2] = {};                                   // This lane's share.

  // Turns scores into weights in place. `scale` includes the change to base 2.
  __device__ void weigh(Product<Element, kKeys>& scores, float scale) {
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = -kInfinity;
      scores.for_each(half, [&](float score) { peak = fmaxf(peak, score); });
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
      peak = __fmul_rn(peak, scale) - Range::kBias;
      peak = peak > largest[half] + kMargin ? peak : largest[half];
      decay[half] = fast_exp2(largest[half] - peak);
      largest[half] = peak;
      float added = 0;
      scores.for_each(half, [&](float& score) {
        score = fast_exp2(fmaf(score, scale, -peak));
        added += score;
      });
      mass[half] = fmaf(mass[half], decay[half], added);
    }
    if (__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) {
      multiply_output(0, decay[0]);
      multiply_output(1, decay[1]);
    }
  }

  // Where there is more than one run of keys, call this after each.
  __device__ void end_run(bool is_first, bool is_last, OwnStash& stash) {
    stash.end_run(is_first, is_last, largest, [this](auto visit) {
#pragma unroll
      for (int chunk = 0; chunk < output.kChunks; ++chunk)
        visit_sums(output.sums[chunk], visit, 4 * chunk);
    });
  }

  // Divides a row's output by its mass, and returns its LSE.
  __device__ float finish(int half) {
    float total = mass[half];
    total += __shfl_xor_sync(kAllLanes, total, 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    const float lse = log_sum(largest[half], total);
    multiply_output(half, reciprocal_or_zero(total));
    return lse;
  }

 private:
  __device__ void multiply_output(int half, float factor) {
    output.for_each(half, [=](float& value) { value *= factor; });
  }
};

}  // namespace latentia::detail::gpu::portable
