// Small device functions that kernels for every GPU share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "backends/cuda/ptx/arithmetic.hpp"
#include "base/fault.hpp"

namespace latentia::detail::gpu {

constexpr int kWarpThreads = 32;
constexpr unsigned kAllLanes = 0xffffffffU;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Where a running maximum starts. It is finite, so that a row with no keys never meets inf - inf.
constexpr float kLowestMaximum = -1e38F;
constexpr float kLog2OfE = 1.4426950408889634F;
constexpr float kLogOf2 = 0.6931471805599453F;

// A loop for bodies that are too long for `#pragma unroll`.
template <int kCount, int kIndex = 0, class Body>
__device__ __forceinline__ void for_each_constant(Body body) {
  if constexpr (kIndex < kCount) {
    body(std::integral_constant<int, kIndex>());
    for_each_constant<kCount, kIndex + 1>(body);
  }
}

// Read anew at each call. Otherwise the compiler hoists everything that depends on it out of
// loops, and runs out of registers.
__device__ inline unsigned lane_index() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < kWarpThreads);
  return lane;
}

// Unlike lane_index(), it lets the compiler move addresses out of loops.
__device__ inline int thread_lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }

// Tells the compiler that all lanes hold the same value, so that it may use uniform registers and
// knows that a branch keeps the warp together.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <class Value>
__device__ inline Value* pointer_of_lane(Value* pointer, int lane) {
  return reinterpret_cast<Value*>(
      __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(pointer), lane));
}

// The largest value of any lane up to this one.
__device__ inline int warp_running_max(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    value = max(value, __shfl_up_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Hides how a pointer was made. Otherwise the compiler folds later constant offsets into the terms
// that it came from, at a register and a 64-bit addition for each.
template <class Value>
__device__ inline const Value* opaque(const Value* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// ptxas moves no instruction across a loop, even one that never runs. No grid here has a depth.
__device__ inline void keep_order() {
  asm volatile(
      "{ .reg .pred p; again: setp.gt.u32 p, %0, 1; @p nanosleep.u32 0; @p bra.uni again; }" ::"r"(
          gridDim.z)
      : "memory");
}

__device__ inline void prefetch_line(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

__device__ inline void report(FaultWord* fault, FaultKind kind, int index, int value) {
  atomicMax(fault, Fault{kind, index, value}.pack());
}

__device__ inline float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ inline float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// What normalises a row whose weights add up to `total`; an empty row stays zero.
__device__ inline float reciprocal_or_zero(float total) {
  return fast_reciprocal(total == 0 ? kInfinity : total);
}

// The LSE of a row whose weights, relative to 2^maximum, add up to `total`.
__device__ inline float log_sum(float maximum, float total) {
  return (maximum + __log2f(total)) * kLogOf2;
}

// Two 16-bit values in a register, `low` at the lower address.
template <class Element>
__device__ inline std::uint32_t pack_pair(float low, float high) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class Element>
__device__ inline float2 unpack_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class Value>
__device__ inline Value load_shared(std::uint32_t address) {
  Value value;
  if constexpr (std::is_same_v<Value, float>) {
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  } else if constexpr (std::is_same_v<Value, float2>) {
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(value.x), "=f"(value.y)
                 : "r"(address)
                 : "memory");
  } else if constexpr (std::is_same_v<Value, uint2>) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(value.x), "=r"(value.y)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address)
                 : "memory");
  }
  return value;
}

__device__ inline void store_shared(std::uint32_t address, std::uint16_t value) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}

__device__ inline void store_shared(std::uint32_t address, std::uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

__device__ inline void store_shared(std::uint32_t address, uint2 value) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(value.x), "r"(value.y)
               : "memory");
}

__device__ inline void store_shared(std::uint32_t address, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// In the fewest stores. Left to itself the compiler splits them, and scattered stores cost the same
// whatever their size.
template <class Record>
__device__ inline void store_whole(Record* destination, const Record& record) {
  static_assert(alignof(Record) >= sizeof(uint4));
  uint4 chunks[sizeof(Record) / sizeof(uint4)];
  memcpy(chunks, &record, sizeof(Record));
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(Record) / sizeof(uint4)); ++i) {
    __stcg(reinterpret_cast<uint4*>(destination) + i, chunks[i]);
  }
}

// Predicated, so that the reads for several stores need not wait for each other.
__device__ inline void store_global_if(bool condition, void* destination, uint4 value) {
  asm volatile(
      "{ .reg .pred go; setp.ne.b32 go, %0, 0; @go st.global.cg.v4.b32 [%1], {%2, %3, %4, %5}; }" ::
          "r"(int{condition}),
      "l"(destination), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

__device__ inline void store_global_if(bool condition, void* destination, uint2 value) {
  asm volatile(
      "{ .reg .pred go; setp.ne.b32 go, %0, 0; @go st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
          int{condition}),
      "l"(destination), "r"(value.x), "r"(value.y)
      : "memory");
}

__device__ inline void store_global_if(bool condition, void* destination, std::uint32_t value) {
  asm volatile(
      "{ .reg .pred go; setp.ne.b32 go, %0, 0; @go st.global.b32 [%1], %2; }" ::"r"(int{condition}),
      "l"(destination), "r"(value)
      : "memory");
}

// Copies 16 bytes in the background; writes zeros, and reads nothing, unless `valid`.
__device__ inline void copy_async(std::uint32_t destination, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
               "l"(source), "r"(valid ? 16 : 0)
               : "memory");
}

// The same for 4 or 8 bytes, which need be aligned only to their size.
template <int kBytes>
__device__ inline void copy_async_narrow(std::uint32_t destination, const void* source,
                                         bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source),
               "n"(kBytes), "r"(valid ? kBytes : 0)
               : "memory");
}

// Four 8x8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTranspose = false>
__device__ inline void load_matrices(std::uint32_t (&pairs)[4], std::uint32_t row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(row)
                 : "memory");
  }
}

// A barrier among some of a block's warps. Id 0 is __syncthreads().
__device__ inline void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The same, and whether any of the threads met the condition.
__device__ inline bool any_thread(bool condition, int id, int threads) {
  int any;
  asm volatile(
      "{ .reg .pred own, any; setp.ne.b32 own, %1, 0; bar.red.or.pred any, %2, %3, own;\n"
      "selp.b32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(int{condition}), "r"(id), "r"(threads)
      : "memory");
  return any != 0;
}

__device__ inline void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Predicated, since a branch among running wgmma instructions would serialise them.
__device__ inline void arrive_threads_if(bool condition, int id, int threads) {
  asm volatile(
      "{ .reg .pred go; setp.ne.b32 go, %0, 0; @go bar.arrive %1, %2; }" ::"r"(int{condition}),
      "r"(id), "r"(threads)
      : "memory");
}

// Each line of a kernel's parameters misses the constant cache once. A kernel that starts early can
// take those misses together, before its wait, rather than one by one after it.
template <class Params>
__device__ inline void fetch_parameters(const Params& params) {
  constexpr int kLineWords = 16;
  constexpr int kWords = sizeof(Params) / sizeof(unsigned);
  const auto* words = reinterpret_cast<const unsigned*>(&params);
  unsigned mixed = words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) mixed ^= words[i];
  if (mixed == kAllLanes) __nanosleep(0);  // Any use, so that the reads stay.
}

// Returns once the stream's previous kernel has finished and its writes can be seen.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace latentia::detail::gpu
