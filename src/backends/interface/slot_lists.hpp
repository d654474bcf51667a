// The slots that a token attends to in a window and in a compressed cache. This arithmetic runs on
// the host and on the device, and no entry of the metadata is trusted to index with.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace latentia::detail {

// Kernels take it by value.
struct SlotLists {
  // Outside every cache, so that its user reports a fault where -1 would be skipped in silence.
  static constexpr int kMissing = std::numeric_limits<std::int32_t>::max();

  const std::int32_t* requests = nullptr;
  const std::int32_t* positions = nullptr;
  int tokens = 0;
  const std::int32_t* table = nullptr;
  std::int64_t table_stride = 0;
  int table_rows = 0;
  int table_width = 0;
  int page_size = 1;
  int ratio = 0;  // Zero for a window.

  std::int32_t* slots = nullptr;
  std::int64_t slots_stride = 0;
  int capacity = 0;
  std::int32_t* lengths = nullptr;
  std::int32_t* new_slots = nullptr;  // Only with a ratio.

  // `threads` threads share a token, numbered by `thread`.
  constexpr void fill(int token, int thread, int threads) const {
    const int request = requests[token];
    const bool is_real = request >= 0 && positions[token] >= 0;
    const std::int64_t seen = is_real ? std::int64_t{positions[token]} + 1 : 0;
    const std::int64_t rows = ratio == 0 ? seen : seen / ratio;
    const auto length = static_cast<int>(std::min<std::int64_t>(rows, capacity));
    std::int32_t* const list = slots + token * slots_stride;
    if (thread == 0) lengths[token] = length;
    if (ratio == 0) {
      for (std::int64_t entry = thread; entry < capacity; entry += threads) {
        list[entry] = entry < length ? window_slot(request, token, static_cast<int>(entry)) : -1;
      }
      return;
    }
    if (thread == 0) {
      const bool ends_group = seen > 0 && seen % ratio == 0;
      new_slots[token] = ends_group ? compressed_slot(request, static_cast<int>(rows - 1)) : -1;
    }
    for (std::int64_t row = thread; row < length; row += threads) {
      list[row] = compressed_slot(request, static_cast<int>(row));
    }
  }

 private:
  [[nodiscard]] constexpr int slot_in(int request, int column, int page_rows, int offset) const {
    if (request >= table_rows || column >= table_width) return kMissing;
    const std::int64_t page = table[request * table_stride + column];
    const std::int64_t slot = page * page_rows + offset;
    return page < 0 || slot > kMissing ? kMissing : static_cast<int>(slot);
  }

  [[nodiscard]] constexpr int window_slot(int request, int token, int age) const {
    const int position = positions[token] - age;
    if (table_width == 0) return kMissing;
    // In too narrow a ring, a later token of this step has taken over the position's slot.
    const std::int64_t rival = token + std::int64_t{table_width} * page_size - age;
    if (rival <= token || (rival < tokens && requests[rival] == request)) return kMissing;
    return slot_in(request, position / page_size % table_width, page_size, position % page_size);
  }

  [[nodiscard]] constexpr int compressed_slot(int request, int row) const {
    const int page_rows = page_size / ratio;
    return slot_in(request, row / page_rows, page_rows, row % page_rows);
  }
};

}  // namespace latentia::detail
