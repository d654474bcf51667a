// How a prefill block finds its work from its index alone, with no planning kernel.
//
// The grid has numbered places, each for one tile of `rows` queries. Request b's tiles take the
// places from q_indptr[b] / rows + b on. No two requests then share a place, and the host knows
// that T / rows + B places are enough without reading q_indptr.
//
// Blocks take the places in falling order, so that a request's longest tiles start first. They do
// so for a few heads at a time, so that tiles that read the same keys run together and find them in
// L2.
#pragma once

#include "backends/cuda/ptx/arithmetic.hpp"

namespace latentia::detail::gpu::portable {

struct PrefillWork {
  int head, split, place;
  // The tile's query rows. `tokens` is zero if no request has a tile at this place.
  int first_token = 0, tokens = 0;
  // The request's keys, and the end of its query rows.
  int first_key = 0, keys = 0, end_token = 0;
  // True if row `place * rows + threadIdx.x` belongs to no request. This thread must then clear it.
  bool clears_row = false;
};

// The grid has a place even without requests, because its blocks also clear the padding rows.
inline int place_count(int tokens, int requests, int tile_rows) {
  return tokens / tile_rows + std::max(requests, 1);
}

LATENTIA_HOST_DEVICE inline int first_place(int first_token, int request, int tile_rows) {
  return first_token / tile_rows + request;
}

// Fills in the head, the split and the place. The last group's heads may pass the model's.
LATENTIA_HOST_DEVICE inline PrefillWork work_of_block(unsigned index, int places, int group_heads,
                                                      int splits) {
  const auto take = [&index](unsigned count) {
    const unsigned digit = index % count;
    index /= count;
    return static_cast<int>(digit);
  };
  PrefillWork work{
      .head = take(group_heads), .split = take(splits), .place = places - 1 - take(places)};
  work.head += static_cast<int>(index) * group_heads;
  return work;
}

}  // namespace latentia::detail::gpu::portable
