// Tiles of 16-bit values in shared memory: filled by cp.async, read by ldmatrix.
//
// A tile is stored as panels of 64 columns, so that a panel's row is 128 bytes, or eight chunks.
// Chunk c of row r lies at position c ^ (r % 8), which keeps both kinds of access free of bank
// conflicts. A tile must start at a multiple of 128 bytes.
#pragma once

#include "backends/cuda/ptx/strided.cuh"

namespace latentia::detail::gpu::portable {

constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kChunkColumns = 8;
// The threads that copy one row together.
constexpr int kRowThreads = kPanelColumns / kChunkColumns;
// Both sides of the squares that ldmatrix reads and mma.sync multiplies.
constexpr int kSquare = 16;

// A lane's share of a square.
using Fragment = std::uint32_t[4];

__device__ inline int warp_index() {
  return warp_uniform(static_cast<int>(threadIdx.x / kWarpThreads));
}

// Keeps an address in a register. Otherwise ptxas works it out again at each use, in a chain of
// instructions that a warp alone on its scheduler must wait for.
__device__ inline std::uint32_t pinned(std::uint32_t address) {
  return __shfl_sync(kAllLanes, address, thread_lane());
}

// Predicated, so that it can stand among products without a branch.
__device__ inline void copy_async_if(bool condition, std::uint32_t destination, const void* source,
                                     bool valid) {
  asm volatile(
      "{ .reg .pred go; setp.ne.b32 go, %3, 0;\n"
      "@go cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(destination),
      "l"(source), "r"(valid ? 16 : 0), "r"(int{condition})
      : "memory");
}

constexpr int tile_bytes(int rows, int columns) {
  return ceil_div(columns, kPanelColumns) * rows * kPanelRowBytes;
}

template <int kRows, int kColumns>
class Tile {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

 public:
  static constexpr int kBytes = tile_bytes(kRows, kColumns);

  // Reads the squares that lie below and to the right of a corner.
  template <bool kTranspose>
  struct Reader {
    std::uint32_t lane_address;

    // The same corner in a later tile of an array.
    [[nodiscard]] __device__ Reader in_tile(int index) const {
      return {lane_address + index * kBytes};
    }

    // Moves the corner from one column, which starts a panel, to another.
    [[nodiscard]] __device__ Reader moved(unsigned from, unsigned to) const {
      return {(lane_address ^ (to % kPanelColumns * 2)) +
              (to / kPanelColumns - from / kPanelColumns) * kPanelBytes};
    }

    // `column` must share no bit with the corner's, as the two are joined by exclusive or.
    __device__ void load(Fragment& fragment, int row, int column) const {
      load_matrices<kTranspose>(fragment, (lane_address ^ (column % kPanelColumns * 2)) +
                                              column / kPanelColumns * kPanelBytes +
                                              row * kPanelRowBytes);
    }
  };

  __device__ explicit Tile(std::uint32_t start) : start_(start) {}

  // Starts to copy `kCount` columns into a row, or to zero them unless `valid`. Eight neighbouring
  // threads call this with the same arguments.
  template <int kFirstColumn, int kCount>
  __device__ void copy_row(int row, const Chunk* source, bool valid) const {
    static_assert(kFirstColumn % kPanelColumns == 0 && kFirstColumn + kCount <= kColumns);
    const int chunk = static_cast<int>(threadIdx.x % kRowThreads);
    const std::uint32_t target = address(row, kFirstColumn / kChunkColumns + chunk);
#pragma unroll
    for (int panel = 0; panel * kPanelColumns < kCount; ++panel) {
      if (panel * kPanelColumns + chunk * kChunkColumns < kCount) {
        copy_async(target + panel * kPanelBytes, source + panel * kRowThreads + chunk, valid);
      }
    }
  }

  // The same for a whole row, which is zeroed if `source` is null. It does nothing unless
  // `condition`.
  __device__ void copy_row_if(bool condition, int row, const Chunk* source) const {
    const int chunk = static_cast<int>(threadIdx.x % kRowThreads);
    const std::uint32_t target = address(row, chunk);
#pragma unroll
    for (int panel = 0; panel * kPanelColumns < kColumns; ++panel) {
      copy_async_if(condition && panel * kPanelColumns + chunk * kChunkColumns < kColumns,
                    target + panel * kPanelBytes, source + panel * kRowThreads + chunk,
                    source != nullptr);
    }
  }

  __device__ void store(int row, int chunk, Chunk values) const {
    *static_cast<Chunk*>(__cvta_shared_to_generic(address(row, chunk))) = values;
  }

  // The three operands' registers hold a square's quarters in different orders.
  [[nodiscard]] __device__ Reader<false> queries(int first_row) const {
    const int lane = thread_lane();
    return {address(first_row + lane % 16, lane / 16)};
  }

  [[nodiscard]] __device__ Reader<false> keys(int first_column = 0) const {
    const int lane = thread_lane();
    return {address(lane % 8 + lane / 16 * 8, first_column / kChunkColumns + lane / 8 % 2)};
  }

  [[nodiscard]] __device__ Reader<true> values(int first_column = 0) const {
    const int lane = thread_lane();
    return {address(lane % 16, first_column / kChunkColumns + lane / 16)};
  }

 private:
  [[nodiscard]] __device__ std::uint32_t address(unsigned row, unsigned chunk) const {
    return start_ + chunk / kRowThreads * kPanelBytes + row * kPanelRowBytes +
           ((chunk ^ row) % kRowThreads) * static_cast<unsigned>(sizeof(Chunk));
  }

  std::uint32_t start_;
};

// Closes a group of this thread's copies, which may be empty.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest `pending`, which is at most 2.
__device__ inline void wait_for_copies(int pending) {
  asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (pending < 2) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending < 1) asm volatile("cp.async.wait_group 0;" ::: "memory");
}

// Returns once every copy that the block has started can be read, and every warp has finished with
// what it was reading.
__device__ inline void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

}  // namespace latentia::detail::gpu::portable
