// The key source of sparse attention: the slots in a token's first list, and then those in its
// second. Each list has a cache of its own.
#pragma once

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/ptx/divisor.hpp"
#include "backends/cuda/ptx/primitives.cuh"
#include "backends/interface/kernel.hpp"

namespace latentia::detail::gpu {

struct SlotList {
  const std::int32_t* indices;
  std::int64_t stride;
  const std::int32_t* lengths;  // Null if all `top_k` entries count.
  int top_k;

  __device__ int length(int token) const {
    return lengths == nullptr ? top_k : max(min(__ldg(lengths + token), top_k), 0);
  }
};

struct SlotCache {
  std::byte* data;
  std::int64_t page_bytes;
  std::int64_t row_bytes;    // From one row of a page to the next.
  std::int64_t scale_plane;  // From the start of a page.
  Divisor page_size;
  int slots;
};

struct ListedKeys {
  SlotList lists[2];
  SlotCache caches[2];
  FaultWord* fault;
  int scale_plane_bytes;  // For each key.

  ListedKeys() = default;

  ListedKeys(const SparseArgs& args, FaultWord* fault_word)
      : fault(fault_word), scale_plane_bytes(args.decode.cache.layout.scale_plane_bytes) {
    for (int i = 0; i < 2; ++i) {
      const auto& [cache, indices, lengths] = args.lists[i];
      lists[i] = {static_cast<const std::int32_t*>(indices.data), indices.strides[0],
                  static_cast<const std::int32_t*>(lengths.data), args.lists[i].top_k()};
      const auto offsets = [&](int row) {
        return args.lists[i].cache.layout.offsets(row, args.lists[i].cache.page_size,
                                                  args.lists[i].cache.token_bytes);
      };
      caches[i] = {cache.data,        cache.page_bytes,         offsets(1).row,
                   offsets(0).scales, Divisor(cache.page_size), cache.slots()};
    }
  }

  [[nodiscard]] int top_k() const { return lists[0].top_k + lists[1].top_k; }

  __device__ static int list_of(const Piece& piece, int key) { return key >= piece.second_list; }

  __device__ const std::int32_t* entry_place(const Piece& piece, int key) const {
    const int list = list_of(piece, key);
    return lists[list].indices + piece.request * lists[list].stride +
           (list == 0 ? key : key - piece.second_list);
  }

  // Finding a key takes two steps, so that the first can be taken early.
  __device__ int slot_of(const Piece& piece, int key) const {
    if (key >= piece.key_end) return -1;
    return __ldg(entry_place(piece, key));
  }

  // Reports a slot that lies past the end of its cache.
  __device__ bool holds(int list, int slot, int token) const {
    if (slot >= caches[list].slots) report(fault, FaultKind::slot, token, slot);
    return static_cast<unsigned>(slot) < static_cast<unsigned>(caches[list].slots);
  }

  // The row is null if there is no key to read. The scales are those of a plane of their own.
  __device__ StoredToken find(int list, int slot, int token) const {
    if (!holds(list, slot, token)) return {};
    const SlotCache& cache = caches[list];
    const unsigned page = cache.page_size.quotient(slot);
    const unsigned offset = slot - page * cache.page_size.value();
    std::byte* start = cache.data + page * cache.page_bytes;
    return {start + offset * cache.row_bytes,
            start + cache.scale_plane + std::int64_t{offset} * scale_plane_bytes};
  }
};

}  // namespace latentia::detail::gpu
