// Continuous batching. Requests enter in order, as soon as a place, a token of the step and all the
// pages they will need are free, so a running request is never evicted and none waits for ever.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "latentia/page_pool.hpp"
#include "runtime/step_buffer.hpp"
#include "tools/trace.hpp"

namespace latentia::detail {

struct SchedulerOptions {
  int vocabulary = 1;
  int probes = 0;  // Requests of which one token is pointed out for checking.
  std::uint64_t seed = 0;
  // The limit that the user set. The layout's may be lower, if no longer request fits the pool.
  std::optional<int> context_limit;
  PagePool* window_pool = nullptr;  // For a layout with a window. It must outlive the scheduler.
};

// A token of the step whose output is to be checked.
struct Probe {
  int request = 0;  // In the trace.
  int position = 0;
  int batch_row = 0;
  int token_row = 0;
};

struct ScheduledStep {
  StepShape shape;
  std::vector<Probe> probes;
};

struct SkippedRequest {
  std::int64_t line = 0;
  std::string reason;
};

struct ServedTotals {
  std::int64_t requests = 0;       // Finished.
  std::int64_t prompt_tokens = 0;  // Of the requests that have entered, shared tokens included.
  std::int64_t shared_tokens = 0;
  std::int64_t output_tokens = 0;
  std::int64_t computed_tokens = 0;
};

class Scheduler {
 public:
  // The trace and the pool must outlive it.
  Scheduler(const Trace& trace, const StepLayout& layout, PagePool& pool,
            const SchedulerOptions& options);

  // Writes the next step, or gives nothing once all requests are served. Steps must run in order,
  // because one may reuse the pages that the one before it gave up.
  std::optional<ScheduledStep> next(std::span<std::int32_t> buffer);

  [[nodiscard]] const std::vector<SkippedRequest>& skipped() const { return skipped_; }
  [[nodiscard]] const ServedTotals& totals() const { return totals_; }

 private:
  static constexpr int kNoProbe = -1;

  struct Entry {
    int request = 0;
    int probe = kNoProbe;  // The first computed token from this position on.
    int cached = 0;
    std::vector<std::int32_t> pages;
    std::vector<std::int32_t> window_pages;
    std::vector<PagePool::Key> keys;  // Window pages are published as they fill.
  };

  void choose_probes(const SchedulerOptions& options);
  bool admit();
  void write(Entry& entry, int count, StepWriter& writer, std::vector<Probe>& probes);
  void write_window(Entry& entry, int count, StepWriter& writer);
  void retire();
  [[nodiscard]] const TraceRequest& request_of(const Entry& entry) const;
  [[nodiscard]] int wanted_tokens(const Entry& entry) const;
  [[nodiscard]] std::int64_t pages_for(const TraceRequest& request) const;

  const Trace* trace_;
  StepLayout layout_;
  PagePool* pool_;
  PagePool* window_pool_;
  std::int64_t most_running_;
  int vocabulary_;
  std::vector<Entry> waiting_;  // The next to enter is last.
  std::vector<Entry> running_;
  bool table_changed_ = true;
  bool pool_full_ = false;  // Until a request finishes.
  std::vector<SkippedRequest> skipped_;
  ServedTotals totals_;
};

}  // namespace latentia::detail
