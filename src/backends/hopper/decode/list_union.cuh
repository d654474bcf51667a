// Builds the unions of list_union.hpp. A block takes one group of tokens.
//
// A hash table finds the first entry that names each key. Those entries are kept, in their order,
// so the result does not depend on which thread came first. A key that one token lists twice counts
// twice, which no mask can say; such a group keeps all its entries.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <algorithm>
#include <bit>

#include "backends/cuda/keys/listed_keys.cuh"
#include "backends/hopper/decode/list_union.hpp"

namespace latentia::detail::hopper {

using namespace gpu;  // NOLINT(google-build-using-namespace): Hopper builds on the shared layer

struct UnionParams {
  ListedKeys keys;
  UnitedKey* united;
  int* lengths;
  Divisor top_k;  // Of both lists together.
  int first_token;
  int end_token;
  int group_tokens;
  int table_bits;  // The table has at least twice as many places as a group has entries.
};

class ListUnion {
 public:
  static constexpr int kMostThreads = 1024;
  using WarpCounts = int[kMostThreads / kWarpThreads];

  // Short lists get small blocks, so that more of them are resident at once.
  static int threads(unsigned entries) {
    return std::clamp<int>(std::bit_floor(entries / 4), kWarpThreads, kMostThreads);
  }

  // The table, then a name and a byte of tokens for each entry.
  static constexpr std::size_t shared_bytes(int table_bits) {
    return (sizeof(std::uint32_t) << table_bits) + ((sizeof(std::uint32_t) + 1) << table_bits) / 2;
  }

  __device__ ListUnion(const UnionParams& params, std::uint32_t* shared)
      : params_(params),
        entries_(params.group_tokens * params.top_k.value()),
        table_(shared),
        names_(table_ + places()),
        token_words_(names_ + places() / 2) {
    for (int place = threadIdx.x; place < places(); place += blockDim.x) table_[place] = kNothing;
    for (int word = threadIdx.x; word < places() / 8; word += blockDim.x) token_words_[word] = 0;
  }

  __device__ void run(WarpCounts& counts) const {
    read_names();
    __syncthreads();
    for (int entry = threadIdx.x; entry < entries_; entry += blockDim.x) insert(entry);
    __syncthreads();
    bool repeats = false;
    for (int entry = threadIdx.x; entry < entries_; entry += blockDim.x) repeats |= mark(entry);
    repeats = __syncthreads_or(repeats);
    write(repeats, counts);
  }

 private:
  static constexpr std::uint32_t kNothing = ~0U;
  static constexpr int kListShift = 31;  // A name is a slot, with its list above it.

  __device__ int places() const { return 1 << params_.table_bits; }

  __device__ unsigned home_of(std::uint32_t name) const {
    constexpr std::uint32_t kGoldenRatio = 0x9e3779b9U;
    return name * kGoldenRatio >> (32 - params_.table_bits);
  }

  __device__ unsigned token_bit(int entry) const { return 1U << params_.top_k.quotient(entry); }

  // Calls `visit(token, list, names)` for each list of the group.
  template <class Visit>
  __device__ void for_lists(Visit visit) const {
    const int first = params_.first_token + static_cast<int>(blockIdx.x) * params_.group_tokens;
    std::uint32_t* names = names_;
#pragma unroll 1
    for (int token = first; token < first + params_.group_tokens; ++token) {
#pragma unroll
      for (int list = 0; list < 2; ++list) {
        visit(token, list, names);
        names += params_.keys.lists[list].top_k;
      }
    }
  }

  // Each thread copies all its entries before it waits for any.
  __device__ void read_names() const {
    const ListedKeys& keys = params_.keys;
    for_lists([&](int token, int list, std::uint32_t* names) {
      const SlotList& slots = keys.lists[list];
      const int count = token < params_.end_token ? slots.top_k : 0;
      const std::int32_t* indices = slots.indices + token * slots.stride;
#pragma unroll 1
      for (int index = threadIdx.x; index < count; index += blockDim.x) {
        __pipeline_memcpy_async(names + index, indices + index, sizeof(int));
      }
    });
    __pipeline_commit();
    __pipeline_wait_prior(0);
    for_lists([&](int token, unsigned list, std::uint32_t* names) {
      const int length = token < params_.end_token ? keys.lists[list].length(token) : 0;
#pragma unroll 1
      for (int index = threadIdx.x; index < keys.lists[list].top_k; index += blockDim.x) {
        const bool counts =
            index < length && keys.holds(list, static_cast<int>(names[index]), token);
        names[index] = counts ? names[index] | list << kListShift : kNothing;
      }
    });
  }

  __device__ void insert(unsigned entry) const {
    const std::uint32_t name = names_[entry];
    if (name == kNothing) return;
    for (unsigned place = home_of(name);; place = (place + 1) & (places() - 1)) {
      const std::uint32_t other = atomicCAS(table_ + place, kNothing, entry);
      if (other == kNothing) return;
      if (names_[other] != name) continue;
      if (entry < other) atomicMin(table_ + place, entry);
      return;
    }
  }

  // Notes the entry's token at the first entry of its key. True if it was there already.
  __device__ bool mark(int entry) const {
    const std::uint32_t name = names_[entry];
    if (name == kNothing) return false;
    unsigned place = home_of(name);
    while (names_[table_[place]] != name) place = (place + 1) & (places() - 1);
    const unsigned first = table_[place];
    const unsigned bit = token_bit(entry) << first % 4 * 8;
    return (atomicOr(token_words_ + first / 4, bit) & bit) != 0;
  }

  // Each warp takes a run of entries.
  __device__ void write(bool keeps_all, WarpCounts& counts) const {
    const auto tokens_of = [&](int entry) -> unsigned {
      if (entry >= entries_) return 0;
      if (keeps_all) return names_[entry] == kNothing ? 0 : token_bit(entry);
      return reinterpret_cast<const std::uint8_t*>(token_words_)[entry];
    };
    const int run = ceil_div<int>(entries_, blockDim.x) * kWarpThreads;
    const int first = static_cast<int>(threadIdx.x / kWarpThreads) * run + thread_lane();
    int own = 0;
    for (int entry = first; entry < first + run; entry += kWarpThreads)
      own += tokens_of(entry) != 0;
    const unsigned warp = threadIdx.x / kWarpThreads;
    own = __reduce_add_sync(kAllLanes, own);
    if (lane_index() == 0) counts[warp] = own;
    __syncthreads();
    const int before = __reduce_add_sync(kAllLanes, lane_index() < warp ? counts[lane_index()] : 0);
    if (threadIdx.x == blockDim.x - 1) params_.lengths[blockIdx.x] = before + own;
    UnitedKey* next = params_.united + blockIdx.x * entries_ + before;
    for (int entry = first; entry < first + run; entry += kWarpThreads) {
      const unsigned tokens = tokens_of(entry);
      const unsigned kept = __ballot_sync(kAllLanes, tokens != 0);
      if (tokens != 0) {
        const std::uint32_t name = names_[entry];
        next[__popc(kept & ((1U << thread_lane()) - 1))] = {
            static_cast<int>(name & ~(1U << kListShift)),
            tokens | name >> kListShift << UnitedKey::kListBit};
      }
      next += __popc(kept);
    }
  }

  const UnionParams& params_;
  const int entries_;
  std::uint32_t* const table_;  // Entries.
  std::uint32_t* const names_;
  std::uint32_t* const token_words_;
};

}  // namespace latentia::detail::hopper
