#include "runtime/step_buffer.hpp"

#include <algorithm>
#include <utility>

#include "backends/interface/tokens.hpp"
#include "base/message.hpp"

namespace latentia::detail {
namespace {

// Keeps every array on a 64-byte boundary.
std::int64_t padded(std::int64_t count) { return (count + 15) / 16 * 16; }

}  // namespace

StepLayout::StepLayout(const Config& limits, int window_reach)
    : config(limits),
      window{window_reach, limits.page_size},
      table_width((std::int64_t{limits.max_context} + limits.page_size - 1) / limits.page_size),
      window_width(window.most_pages(std::min(limits.max_tokens, limits.max_context))),
      kv_lens(padded(std::int64_t{limits.max_batch} + 1)),
      token_ids(kv_lens + padded(limits.max_batch)),
      positions(token_ids + padded(limits.max_tokens)),
      output_rows(positions + padded(limits.max_tokens)),
      slots(output_rows + padded(limits.max_tokens)),
      window_table(slots + padded(limits.max_tokens)),
      block_table(window_table + padded(limits.max_batch * window_width)),
      size(block_table + limits.max_batch * table_width) {}

StepWriter::StepWriter(const StepLayout& layout, std::span<std::int32_t> buffer, int pool_pages,
                       bool new_table)
    : layout_(&layout), buffer_(buffer), pool_pages_(pool_pages) {
  if (std::ssize(buffer) < layout.size) throw Error("the step buffer is too small");
  shape_.new_table = new_table;
  std::fill(buffer.begin(), buffer.begin() + layout.slots, 0);
  std::fill(buffer.begin() + layout.slots, buffer.begin() + layout.block_table, -1);
}

std::span<std::int32_t> StepWriter::add(std::span<const std::int32_t> pages, int cached,
                                        int count) {
  const Config& config = layout_->config;
  const std::int64_t row = std::ssize(shape_.q_lens);
  const std::int64_t length = std::int64_t{cached} + count;
  const auto refuse = [row](const auto&... problem) { fail("request ", row, " ", problem...); };
  if (cached < 0 || count < 0) refuse("has a negative length");
  if (row >= config.max_batch) refuse("passes max_batch, ", config.max_batch);
  if (count > config.max_tokens - shape_.tokens) {
    refuse("takes the step past max_tokens, ", config.max_tokens);
  }
  if (length > config.max_context) {
    refuse("has ", length, " tokens; max_context is ", config.max_context);
  }
  if (const std::int64_t room = std::ssize(pages) * config.page_size; length > room) {
    refuse("has ", length, " tokens but pages for ", room);
  }

  if (shape_.new_table) {
    const auto listed = pages.first(std::min(std::ssize(pages), layout_->table_width));
    for (const std::int32_t page : listed) {
      if (page < 0 || page >= pool_pages_) {
        refuse("lists page ", page, " of a cache of ", pool_pages_);
      }
    }
    std::ranges::copy(listed, buffer_.begin() + layout_->block_table + row * layout_->table_width);
  }
  const int first = shape_.tokens;
  for (int index = 0; index < count; ++index) {
    const int position = cached + index;
    buffer_[layout_->positions + first + index] = position;
    buffer_[layout_->slots + first + index] =
        static_cast<std::int32_t>(slot_of(pages.data(), config.page_size, position));
  }
  shape_.tokens += count;
  shape_.max_q_len = std::max(shape_.max_q_len, count);
  shape_.q_lens.push_back(count);
  shape_.kv_lens.push_back(cached + count);
  buffer_[layout_->q_indptr + row + 1] = shape_.tokens;
  buffer_[layout_->kv_lens + row] = cached + count;
  return buffer_.subspan(layout_->token_ids + first, count);
}

void StepWriter::add_window(std::span<const std::int32_t> pages, int pool_pages) {
  const Window& window = layout_->window;
  const std::int64_t row = std::ssize(shape_.q_lens) - 1;
  const int length = shape_.kv_lens.at(row);
  const int cached = length - shape_.q_lens.at(row);
  if (cached == length) return;
  const auto ring = buffer_.subspan(layout_->window_table + row * layout_->window_width);
  for (auto column = window.first_page(cached); column < window.end_page(length); ++column) {
    const std::int32_t page = column < std::ssize(pages) ? pages[column] : Window::kReleased;
    if (page < 0 || page >= pool_pages) {
      fail("request ", row, " needs window_pages[", column, "], which is missing, released or not ",
           "among the window's ", pool_pages, " pages");
    }
    ring[column % layout_->window_width] = page;
    if (column >= cached / window.page_size) written_window_pages_.push_back(page);
  }
}

void StepWriter::choose_outputs(std::span<const std::int32_t> rows, int limit) {
  if (std::ssize(rows) > limit) {
    fail("the step has ", rows.size(), " output rows; max_output_rows is ", limit);
  }
  for (std::int32_t least = 0; const std::int32_t row : rows) {
    if (row < least || row >= shape_.tokens) {
      fail("output_rows holds ", row, "; they must rise, and lie within the step's ", shape_.tokens,
           " tokens");
    }
    least = row + 1;
  }
  std::ranges::copy(rows, buffer_.begin() + layout_->output_rows);
  shape_.outputs = static_cast<int>(rows.size());
}

std::vector<std::int32_t> StepWriter::last_tokens() const {
  std::vector<std::int32_t> rows;
  for (int end = 0; const int count : shape_.q_lens) {
    end += count;
    if (count > 0) rows.push_back(end - 1);
  }
  return rows;
}

// Sorts runs of adjacent slots, of which a prompt has one for each page at most.
void StepWriter::require_distinct_slots() const {
  struct Run {
    int slot, token, count;
  };
  std::vector<Run> runs;
  for (int token = 0; token < shape_.tokens; ++token) {
    const int slot = buffer_[layout_->slots + token];
    if (runs.empty() || slot != runs.back().slot + runs.back().count) {
      runs.push_back({slot, token, 0});
    }
    ++runs.back().count;
  }
  std::ranges::sort(runs, {}, &Run::slot);
  const auto clash = std::ranges::adjacent_find(
      runs, [](const Run& run, const Run& next) { return next.slot < run.slot + run.count; });
  if (clash == runs.end()) return;
  const Run& next = *std::next(clash);
  const auto [first, second] =
      std::minmax({request_of(clash->token + next.slot - clash->slot), request_of(next.token)});
  const int page_size = layout_->config.page_size;
  fail(first == second ? message("two tokens of request ", first)
                       : message("requests ", first, " and ", second),
       " would both write row ", next.slot % page_size, " of page ", next.slot / page_size,
       "; each new token needs a slot of its own");
}

int StepWriter::request_of(int token) const {
  const StepTokens step{&buffer_[layout_->q_indptr], &buffer_[layout_->kv_lens],
                        static_cast<int>(shape_.q_lens.size()), shape_.tokens};
  return step.request_of(token, true);
}

StepShape StepWriter::finish() {
  require_distinct_slots();
  std::ranges::sort(written_window_pages_);
  if (const auto twice = std::ranges::adjacent_find(written_window_pages_);
      twice != written_window_pages_.end()) {
    fail("window page ", *twice, " would be written twice; new tokens need pages of their own");
  }
  const auto q_indptr = buffer_.subspan(layout_->q_indptr, layout_->config.max_batch + 1);
  std::ranges::fill(q_indptr.subspan(shape_.q_lens.size()), shape_.tokens);
  return std::move(shape_);
}

}  // namespace latentia::detail
