// The key source of decode: a request's keys in order, through its row of the block table.
#pragma once

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/ptx/divisor.hpp"
#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::gpu {

struct KeyPlace {
  int page;  // Negative if there is no key to read.
  int offset;
};

struct PagedKeys {
  const std::byte* cache;
  std::int64_t page_bytes;
  std::int64_t key_bytes;
  FaultWord* fault;
  Divisor page_size;
  int pages;

  __device__ const std::int32_t* entry_place(const Piece& piece, int key) const {
    return piece.table + page_size.quotient(key);
  }

  // Finding a key takes two steps, so that the first can be taken early.
  __device__ int table_entry(const Piece& piece, int key) const {
    return key < piece.key_end ? __ldg(entry_place(piece, key)) : -1;
  }

  // Reports a page that lies outside the cache.
  __device__ KeyPlace place(const Piece& piece, int key, int page) const {
    if (static_cast<unsigned>(page) < static_cast<unsigned>(pages)) {
      return {page, key - page_size.quotient(key) * page_size.value()};
    }
    if (key < piece.key_end) report(fault, FaultKind::page, piece.request, page);
    return {-1, 0};
  }

  __device__ const std::byte* key_row(KeyPlace place) const {
    return cache + place.page * page_bytes + place.offset * key_bytes;
  }
};

}  // namespace latentia::detail::gpu
