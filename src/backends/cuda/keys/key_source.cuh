// Where a piece's keys lie in the cache.
#pragma once

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/ptx/divisor.hpp"
#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::gpu {

struct KeyPlace {
  int page;  // Negative if there is no key to read.
  int offset;
};

struct KeySource {
  const std::byte* cache;
  std::int64_t page_bytes;
  std::int64_t key_bytes;
  FaultWord* fault;
  Divisor page_size;
  Divisor entry_keys;  // The keys that one entry of a piece's table stands for.
  int pages;
  bool is_sparse;

  // Finding a key takes two steps, so that the first can be taken early.
  __device__ int table_entry(const Piece& piece, int key) const {
    return key < piece.key_end ? __ldg(piece.table + entry_keys.quotient(key)) : -1;
  }

  // Reports an entry that lies outside the cache.
  __device__ KeyPlace place(const Piece& piece, int key, int entry) const {
    const int position = is_sparse ? entry : key;
    const int index = page_size.quotient(position);
    const int page = is_sparse && entry >= 0 ? index : entry;
    if (static_cast<unsigned>(page) < static_cast<unsigned>(pages)) {
      return {page, position - index * page_size.value()};
    }
    if (is_sparse ? entry >= 0 : key < piece.key_end) {
      report(fault, is_sparse ? FaultKind::slot : FaultKind::page, piece.request, entry);
    }
    return {-1, 0};
  }

  __device__ const std::byte* key_row(KeyPlace place) const {
    return cache + place.page * page_bytes + place.offset * key_bytes;
  }
};

}  // namespace latentia::detail::gpu
