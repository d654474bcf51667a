// Warpgroup matrix products, and the shared-memory layout that they read.
//
// Operands in shared memory are made of panels: rows of 64 16-bit values (128 bytes), aligned to
// 1,024 bytes, in which 16-byte chunk c of row r is stored at chunk c ^ (r % 8).
//
// A 64 x N accumulator gives each thread N / 2 values. Value i of lane l in warp w is at
// row 16w + l / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (l % 4) + i % 2.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/cuda/ptx/barrier.cuh"

namespace latentia::detail::hopper {

using namespace gpu;  // NOLINT(google-build-using-namespace): Hopper builds on the shared layer

constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelAlignment = 1024;
constexpr int kChunkBytes = 16;
constexpr int kProductDepth = 16;  // How far along the summed axis one wgmma goes.
constexpr int kPanelSteps = kPanelColumns / kProductDepth;

__device__ constexpr std::uint32_t swizzled(std::uint32_t row, std::uint32_t chunk) {
  return row * kPanelRowBytes + (chunk ^ (row % 8)) * kChunkBytes;
}

// Which way the summed axis runs through a panel.
enum class Summed { along_rows, down_columns };

template <Summed kSummed>
class SharedOperand {
 public:
  // `panel_bytes` is the distance between panels that lie side by side. It matters to an operand
  // that is summed down its columns and is wider than one panel. `group_bytes` is the distance
  // between a panel's groups of eight rows.
  __device__ explicit SharedOperand(std::uint32_t address, std::uint32_t panel_bytes = kChunkBytes,
                                    std::uint32_t group_bytes = kPanelAlignment)
      : low_((address & 0x3ffff) / kChunkBytes | panel_bytes / kChunkBytes << 16),
        group_bytes_(group_bytes) {}

  __device__ SharedOperand offset(int bytes) const {
    SharedOperand moved = *this;
    moved.low_ += bytes / kChunkBytes;
    return moved;
  }

  // The operand of the product `steps` further along the summed axis, within the panel.
  __device__ SharedOperand step(int steps) const {
    return offset(steps * 2 * (kSummed == Summed::along_rows ? kChunkBytes : group_bytes_));
  }

  __device__ std::uint64_t descriptor() const {
    constexpr std::uint64_t kSwizzle128 = 1;
    return kSwizzle128 << 62 | std::uint64_t{group_bytes_ / kChunkBytes} << 32 | low_;
  }

 private:
  std::uint32_t low_;
  std::uint32_t group_bytes_;
};

// e4m3 operands have panels of 64 values too. Their rows are 64 bytes, their groups of eight rows
// are aligned to 512, and chunk c of row r is stored at chunk c ^ (r / 2 % 4).
constexpr int kBytePanelGroup = 8 * kPanelColumns;
constexpr int kBytePanelSteps = 2;

__device__ constexpr std::uint32_t byte_swizzled(std::uint32_t row, std::uint32_t chunk) {
  return row * kPanelColumns + (chunk ^ (row / 2 % 4)) * kChunkBytes;
}

// Such a panel, which is always summed along its rows.
class ByteOperand {
 public:
  __device__ explicit ByteOperand(std::uint32_t address,
                                  std::uint32_t group_bytes = kBytePanelGroup)
      : wide_(address, kChunkBytes, group_bytes) {}

  __device__ ByteOperand at(int panel, int step) const {
    ByteOperand moved = *this;
    moved.wide_ = wide_.offset(panel * kBytePanelGroup).step(step);
    return moved;
  }

  // The two highest bits choose the swizzle: 1 for 128 bytes, and 2 for 64.
  __device__ std::uint64_t descriptor() const {
    return wide_.descriptor() ^ std::uint64_t{3} << 62;
  }

 private:
  SharedOperand<Summed::along_rows> wide_;
};

// Put before a warpgroup's products whenever it has touched their registers.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most the latest `kPending` committed groups are still running.
template <int kPending = 0>
__device__ inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across the point where a product starts
// or ends.
template <class Value, int kCount>
__device__ inline void pin(Value (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_array_v<Value>) {
      pin(values[i]);
    } else if constexpr (std::is_same_v<Value, float>) {
      asm volatile("" : "+f"(values[i])::"memory");
    } else {
      asm volatile("" : "+r"(values[i])::"memory");
    }
  }
}

// The counterpart of load_matrices().
template <bool kTranspose = false>
__device__ inline void store_matrices(std::uint32_t row, const std::uint32_t (&pairs)[4]) {
  if constexpr (kTranspose) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
}

}  // namespace latentia::detail::hopper

#include "backends/hopper/mma/wgmma_shapes.cuh"
