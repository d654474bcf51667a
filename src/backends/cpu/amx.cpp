// The matrix product on Intel AMX. One instruction multiplies two tile registers of 16 x 16 cells,
// where a cell is a pair of bfloat16s.
//
// Tiles 0 to 3 hold a 32 x 32 block of C. Tiles 4 and 5 hold the matching rows of A, and tiles 6
// and 7 the matching columns of B. The number of rows is rounded up to a multiple of 16. That is
// safe because the buffers have room for the extra rows, and their results are never read.
#include <atomic>

#include "backends/cpu/target.hpp"

#ifdef __x86_64__
LATENTIA_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,amx-tile,amx-bf16")
#include "backends/cpu/attend.hpp"
#include "backends/cpu/avx512.hpp"

namespace latentia::detail::cpu {
namespace {

struct Amx : Vectors512<Amx> {
  static constexpr int kBlockKeys = 128;
};

constexpr int kSide = 16;

struct alignas(64) TileConfig {
  std::uint8_t palette = 1;
  std::array<std::uint8_t, 15> reserved{};
  std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<std::uint8_t, 16> rows{kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
};

class TileMultiplier {
 public:
  static constexpr int kDepthStep = kSide;

  static void multiply(Product product, float* spare, Prefetcher<Amx>& prefetcher) {
    if (product.a_step != 1) product = with_dense_rows(product, spare);
    static constexpr TileConfig kConfig;
    // GCC's tile intrinsics do not declare the memory that they touch, so these fences keep the
    // compiler from moving loads and stores across them.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    _tile_loadconfig(&kConfig);
    for (int vector = 0; vector < product.vectors; vector += 2) {
      for (int row = 0; row < product.rows; row += 2 * kSide) {
        prefetcher.step();
        block(product, row, vector);
      }
    }
    _tile_release();
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }

  static int tiles(const Product& product) {
    return ceil_div(product.vectors, 2) * ceil_div(product.rows, 2 * kSide);
  }

 private:
  using Vectors = Simd<Amx>;

  // AMX loads a tile from contiguous rows, but the softmax leaves its weights as [key][row]. This
  // transposes them into `spare`, and returns a product that reads them there.
  static Product with_dense_rows(Product product, float* spare) {
    const std::ptrdiff_t stride = padded_stride(product.depth);
    for (int row = 0; row < product.rows; row += kSide) {
      for (int step = 0; step < product.depth; step += kSide) {
        transpose(product.a + step * product.a_step + row, product.a_step,
                  spare + row * stride + step, stride);
      }
    }
    product.a = spare;
    product.a_row = stride;
    product.a_step = 1;
    return product;
  }

  // Transposes 16 x 16 cells. Each of four rounds interleaves the first eight vectors with the last
  // eight.
  static void transpose(const float* from, std::ptrdiff_t from_stride, float* to,
                        std::ptrdiff_t to_stride) {
    constexpr Amx::Ints kLow{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    const auto low = __builtin_bit_cast(__m512i, kLow);
    const auto high = __builtin_bit_cast(__m512i, kLow + kSide / 2);
    Amx::Floats rounds[5][kSide];  // NOLINT(modernize-avoid-c-arrays): these are registers
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) rounds[0][i] = Vectors::load(from + i * from_stride);
#pragma GCC unroll 64
    for (int step = 0; step < 4 * kSide; ++step) {
      const int round = step / kSide;
      const int i = step % kSide;
      rounds[round + 1][i] = _mm512_permutex2var_ps(rounds[round][i / 2], i % 2 == 0 ? low : high,
                                                    rounds[round][i / 2 + kSide / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) Vectors::store(to + i * to_stride, rounds[4][i]);
  }

  static void block(const Product& product, int row, int vector) {
    const bool is_tall = row + kSide < product.rows;
    const bool is_wide = vector + 1 < product.vectors;
    const float* a = product.a + row * product.a_row;
    const float* b = product.b + vector * product.b_vector;
    float* top = product.c + row * product.c_row + std::ptrdiff_t{vector} * kSide;
    float* bottom = top + kSide * product.c_row;
    const std::ptrdiff_t a_bytes = 4 * product.a_row;
    const std::ptrdiff_t b_bytes = 4 * product.b_step;
    const std::ptrdiff_t c_bytes = 4 * product.c_row;

    if (product.accumulate) {
      _tile_loadd(0, top, c_bytes);
      if (is_wide) _tile_loadd(1, top + kSide, c_bytes);
      if (is_tall) _tile_loadd(2, bottom, c_bytes);
      if (is_tall && is_wide) _tile_loadd(3, bottom + kSide, c_bytes);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (int step = 0; step < product.depth; step += kSide) {
      _tile_loadd(4, a + step, a_bytes);
      _tile_loadd(6, b + step * product.b_step, b_bytes);
      _tile_dpbf16ps(0, 4, 6);
      if (is_wide) {
        _tile_loadd(7, b + step * product.b_step + product.b_vector, b_bytes);
        _tile_dpbf16ps(1, 4, 7);
      }
      if (is_tall) {
        _tile_loadd(5, a + step + kSide * product.a_row, a_bytes);
        _tile_dpbf16ps(2, 5, 6);
        if (is_wide) _tile_dpbf16ps(3, 5, 7);
      }
    }
    _tile_stored(0, top, c_bytes);
    if (is_wide) _tile_stored(1, top + kSide, c_bytes);
    if (is_tall) _tile_stored(2, bottom, c_bytes);
    if (is_tall && is_wide) _tile_stored(3, bottom + kSide, c_bytes);
  }
};

}  // namespace

constinit const InstructionSet kAmx = TileKernel<Amx, PairCells<Amx>, TileMultiplier>::kTable;

}  // namespace latentia::detail::cpu
LATENTIA_END_TARGET
#endif
