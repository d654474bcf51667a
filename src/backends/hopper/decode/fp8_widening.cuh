// How the keys of `fp8` and `fp8_block` are widened to float16, exactly, and scaled.
#pragma once

#include "backends/hopper/decode/fp8_tile.cuh"

namespace latentia::detail::hopper {

// Four e4m3 values as two pairs of float16.
__device__ inline void widen(std::uint32_t bytes, std::uint32_t& low, std::uint32_t& high) {
  asm volatile(
      "{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(low), "=r"(high)
      : "r"(bytes));
}

// wgmma wants each thread to hold columns 2t, 2t + 1, 2t + 8 and 2t + 9, and gets 4t to 4t + 3.
// The queries are reordered to match.
__device__ inline void widen_keys(std::uint32_t (&operand)[4], std::uint32_t first_key,
                                  std::uint32_t second_key) {
  widen(first_key, operand[0], operand[2]);
  widen(second_key, operand[1], operand[3]);
}

// A transposing ldmatrix gives two columns of two keys. Rows g and g + 8 of the operand become
// value columns 2g and 2g + 1.
__device__ inline void widen_values(std::uint32_t (&operand)[4], std::uint32_t early_keys,
                                    std::uint32_t late_keys) {
  constexpr unsigned kByColumn = 0x3120;
  widen(__byte_perm(early_keys, 0, kByColumn), operand[0], operand[1]);
  widen(__byte_perm(late_keys, 0, kByColumn), operand[2], operand[3]);
}

// Applies fp8_block's scales to a thread's two keys by Horner's rule, which needs one accumulator:
// after each block the scores so far are restated in units of the next block's scale.
struct BlockSteps {
  using KeyTile = Fp8Tile<CacheFormat::fp8_block>;
  static constexpr int kBlocks = KeyTile::kBlocks;

  float after[kBlocks][2];

  __device__ void read(KeyTile keys, int warp) {
    // A scale that is zero, or next to nothing beside the others, cannot be a unit.
    constexpr float kLeastRatio = 0x1p-40F;
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const auto stored = load_shared<uint4>(keys.row(KeyTile::first_key(warp)) +
                                             key * KeyTile::kRowBytes + KeyTile::kLatentDim);
      float scales[] = {__uint_as_float(stored.x), __uint_as_float(stored.y),
                        __uint_as_float(stored.z), __uint_as_float(stored.w)};
      float least = std::numeric_limits<float>::min();
      for (const float scale : scales) least = fmaxf(least, fabsf(scale) * kLeastRatio);
      float next = 1;
#pragma unroll
      for (int block = kBlocks - 1; block >= 0; --block) {
        const float scale = fabsf(scales[block]) < least ? least : scales[block];
        after[block][key] = block == kBlocks - 1 ? scale : scale * fast_reciprocal(next);
        next = scale;
      }
    }
  }
};

// Brings fp8_block's scales into float16's range for the values, as multiples of a power of two
// that rises with the largest so far, like a softmax's maximum.
class BlockValueScaler {
  using KeyTile = Fp8Tile<CacheFormat::fp8_block>;

 public:
  static constexpr int kRegisters = 8;  // That the scorer needs for it.

  using Scales = ValueScales<KeyTile::kBlocks>;

  struct Scratch {
    uint4 largest;  // For each warp.
  };

  // Each lane of a quad takes one block of the quad's two keys. True if the unit must rise.
  __device__ bool read(KeyTile keys, int warp) {
    const std::uint32_t first =
        keys.row(KeyTile::first_key(warp)) + KeyTile::kLatentDim + lane_index() % 4 * 4;
    scales_ = {load_shared<float>(first), load_shared<float>(first + KeyTile::kRowBytes)};
    return outgrows(largest());
  }

  __device__ void propose(Scratch& scratch, int warp) const {
    reinterpret_cast<unsigned*>(&scratch.largest)[warp] = __reduce_max_sync(kAllLanes, largest());
  }

  // Returns the factor for what was summed before.
  __device__ float agree(const Scratch& scratch) {
    const uint4 warps = scratch.largest;
    const unsigned bits = max(max(warps.x, warps.y), max(warps.z, warps.w));
    const float old = unit();
    const int field = min(static_cast<int>(bits >> kFractionBits) - kUsualPower, kLargestField);
    unit_field_ = warp_uniform(outgrows(bits) ? field : unit_field_);
    return old * inverse_unit();
  }

  __device__ void share(Scales& scales, int warp) const {
    const auto bits = [&](float scale) {
      return __half_as_ushort(__float2half_rn(scale * inverse_unit()));
    };
    scales.set(lane_index() % 4, warp, bits(scales_.x), bits(scales_.y));
  }

  __device__ float unit() const { return __int_as_float(unit_field_ << kFractionBits); }

 private:
  static constexpr int kFractionBits = 23;
  static constexpr int kLargestField = 253;
  // A scale is less than 2^7 units, so that 448 times it is finite, and mostly about 2^3.
  static constexpr int kUsualPower = 3;
  static constexpr int kExcessivePower = 7;

  __device__ unsigned largest() const {
    return __float_as_uint(fmaxf(fabsf(scales_.x), fabsf(scales_.y)));
  }

  __device__ bool outgrows(unsigned bits) const {
    return static_cast<int>(bits >> kFractionBits) >= unit_field_ + kExcessivePower;
  }

  __device__ float inverse_unit() const {
    return __int_as_float((kLargestField + 1 - unit_field_) << kFractionBits);
  }

  int unit_field_ = 1;  // The unit's exponent, as a float holds it.
  float2 scales_;
};

}  // namespace latentia::detail::hopper
