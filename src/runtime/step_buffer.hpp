// All that a step sends to the device, in one int32 buffer, so that one copy carries it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "latentia/config.hpp"
#include "latentia/window.hpp"

namespace latentia::detail {

// Where each array starts. The block table is last, so a copy can stop after the rows in use.
struct StepLayout {
  explicit StepLayout(const Config& limits, int window_reach = 0);

  Config config;
  Window window;
  std::int64_t table_width;
  std::int64_t window_width;  // Of the ring of pages that each request has, or 0 without a window.
  std::int64_t q_indptr = 0;
  std::int64_t kv_lens;
  std::int64_t token_ids;
  std::int64_t positions;
  std::int64_t output_rows;
  std::int64_t slots;
  std::int64_t window_table;
  std::int64_t block_table;
  std::int64_t size;
};

// What the host keeps of a step.
struct StepShape {
  std::vector<int> q_lens;
  std::vector<int> kv_lens;
  int tokens = 0;
  int max_q_len = 0;
  int outputs = 0;  // The tokens that were chosen, if any were.
  // False if the block table was not written, because the last step's still holds.
  bool new_table = true;
};

class StepWriter {
 public:
  // Until requests are added the buffer holds only padding: no queries, no keys, slots of -1.
  StepWriter(const StepLayout& layout, std::span<std::int32_t> buffer, int pool_pages,
             bool new_table = true);

  // Adds a request that has `cached` tokens in `pages` and brings `count` more. Returns the place
  // for their ids. Throws Error if it passes a limit.
  std::span<std::int32_t> add(std::span<const std::int32_t> pages, int cached, int count);

  // Gives the latest request its window. `pages` has an entry for each page of its tokens, but only
  // those that the step reads count.
  void add_window(std::span<const std::int32_t> pages, int pool_pages);

  // Names the tokens whose results are wanted, once all requests are added. Throws Error if they
  // do not rise, pass the step's tokens, or are more than `limit`.
  void choose_outputs(std::span<const std::int32_t> rows, int limit);
  // The last token of each request that has one.
  [[nodiscard]] std::vector<std::int32_t> last_tokens() const;

  [[nodiscard]] const StepShape& shape() const { return shape_; }
  // Throws Error if two tokens would be cached in one slot.
  StepShape finish();

 private:
  void require_distinct_slots() const;
  [[nodiscard]] int request_of(int token) const;

  const StepLayout* layout_;
  std::span<std::int32_t> buffer_;
  int pool_pages_;
  StepShape shape_;
  std::vector<std::int32_t> written_window_pages_;
};

}  // namespace latentia::detail
