#include "tools/scheduler.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace latentia::detail {
namespace {

// A page's key chains the hash ids of every block up to the one that holds its last token, so it
// holds for any page size.
std::vector<PagePool::Key> page_keys(const TraceRequest& request, std::int64_t block_size,
                                     std::int64_t page_size) {
  const std::int64_t named_tokens =
      std::min<std::int64_t>(request.input_length, std::ssize(request.hash_ids) * block_size);
  std::vector<PagePool::Key> keys;
  std::uint64_t chain = 0;
  std::int64_t blocks = 0;
  for (std::int64_t end = page_size; end <= named_tokens; end += page_size) {
    while (blocks * block_size < end) chain = mix(chain, request.hash_ids[blocks++]);
    keys.push_back(mix(chain, ~end));
  }
  return keys;
}

// Each running request holds its window, and one of them may hold a whole step besides.
std::int64_t most_running(const StepLayout& layout, const PagePool* window_pool) {
  if (layout.window_width == 0) return layout.config.max_batch;
  if (window_pool == nullptr || window_pool->available() < layout.window_width) {
    throw Error("the window's pool must have pages for a whole step");
  }
  const std::int64_t spare = window_pool->available() - layout.window_width;
  return std::min<std::int64_t>(1 + spare / layout.window.most_pages(1), layout.config.max_batch);
}

}  // namespace

Scheduler::Scheduler(const Trace& trace, const StepLayout& layout, PagePool& pool,
                     const SchedulerOptions& options)
    : trace_(&trace),
      layout_(layout),
      pool_(&pool),
      window_pool_(options.window_pool),
      most_running_(most_running(layout, window_pool_)),
      vocabulary_(options.vocabulary) {
  const int limit = options.context_limit.value_or(layout.config.max_context);
  for (int index = 0; index < std::ssize(trace.requests); ++index) {
    const TraceRequest& request = trace.requests[index];
    const std::int64_t length = request.cached_length();
    if (length > limit) {
      skipped_.push_back({request.line, "its " + std::to_string(length) +
                                            " tokens pass the context limit of " +
                                            std::to_string(limit)});
    } else if (pages_for(request) > pool.available() || length > layout.config.max_context) {
      skipped_.push_back({request.line, "it needs " + std::to_string(pages_for(request)) +
                                            " pages and the pool has " +
                                            std::to_string(pool.available())});
    } else {
      waiting_.push_back({.request = index});
    }
  }
  choose_probes(options);
  std::ranges::reverse(waiting_);
}

// One request from each stretch of the trace, and in turn each place where a fault would show.
void Scheduler::choose_probes(const SchedulerOptions& options) {
  const std::int64_t requests = std::ssize(waiting_);
  const std::int64_t probes = std::min<std::int64_t>(options.probes, requests);
  for (std::int64_t probe = 0; probe < probes; ++probe) {
    const std::uint64_t random = mix(options.seed, probe);
    const std::int64_t first = probe * requests / probes;
    const std::int64_t stretch = (probe + 1) * requests / probes - first;
    Entry& entry = waiting_[first + mix(random, 0) % stretch];
    const TraceRequest& request = request_of(entry);
    const int last = static_cast<int>(request.cached_length() - 1);
    const int in_prompt = static_cast<int>(mix(random, 1) % request.input_length);
    const int after_shared_prefix = 0;
    const std::array places{last, request.input_length - 1, after_shared_prefix, in_prompt};
    entry.probe = places.at(probe % places.size());
  }
}

std::optional<ScheduledStep> Scheduler::next(std::span<std::int32_t> buffer) {
  const Config& config = layout_.config;
  std::int64_t wanted = 0;
  for (const Entry& entry : running_) wanted += wanted_tokens(entry);
  while (wanted < config.max_tokens && std::ssize(running_) < most_running_ && admit()) {
    wanted += wanted_tokens(running_.back());
  }
  if (running_.empty()) return std::nullopt;

  // A request enters only a step with room for all before it, so just the last can be cut short.
  ScheduledStep step;
  StepWriter writer(layout_, buffer, pool_->pages(), std::exchange(table_changed_, false));
  for (Entry& entry : running_) {
    const int room = config.max_tokens - writer.shape().tokens;
    write(entry, std::min(wanted_tokens(entry), room), writer, step.probes);
  }
  step.shape = writer.finish();
  retire();
  return step;
}

bool Scheduler::admit() {
  if (waiting_.empty() || pool_full_) return false;
  Entry& entry = waiting_.back();
  const TraceRequest& request = request_of(entry);
  const int page_size = layout_.config.page_size;
  const auto keys = page_keys(request, trace_->block_size, page_size);
  // The prompt's last token is always computed: it gives the first output.
  std::size_t shareable =
      std::min<std::size_t>(keys.size(), (request.input_length - 1) / page_size);
  if (window_pool_ != nullptr) {
    // A prefix can be shared only as far as its window is still there.
    const int published = pool_->published_run(std::span(keys).first(shareable));
    entry.window_pages = layout_.window.resume(*window_pool_, std::span(keys).first(published));
    entry.keys = keys;
    shareable = entry.window_pages.size();
  }
  try {
    auto allocation =
        pool_->allocate(static_cast<int>(pages_for(request)), std::span(keys).first(shareable));
    entry.pages = std::move(allocation.pages);
    entry.cached = allocation.shared * page_size;
  } catch (const PoolFull&) {
    if (window_pool_ != nullptr) Window::release(*window_pool_, entry.window_pages);
    if (running_.empty()) throw;  // Someone else has taken pages, and waiting would not help.
    pool_full_ = true;
    return false;
  }
  // The next request enters no earlier than the step that ends this prompt, and a step appends all
  // its tokens before any attends. So the pages are written by the time that they are shared.
  for (std::size_t page = 0; page < keys.size(); ++page)
    pool_->publish(entry.pages[page], keys[page]);
  totals_.prompt_tokens += request.input_length;
  totals_.shared_tokens += entry.cached;
  running_.push_back(std::move(entry));
  waiting_.pop_back();
  table_changed_ = true;
  return true;
}

void Scheduler::write(Entry& entry, int count, StepWriter& writer, std::vector<Probe>& probes) {
  const TraceRequest& request = request_of(entry);
  const int end = entry.cached + count;
  if (entry.probe != kNoProbe && entry.probe < end) {
    const int position = std::max(std::exchange(entry.probe, kNoProbe), entry.cached);
    probes.push_back({.request = entry.request,
                      .position = position,
                      .batch_row = static_cast<int>(writer.shape().q_lens.size()),
                      .token_row = writer.shape().tokens + position - entry.cached});
  }

  const auto ids = writer.add(entry.pages, entry.cached, count);
  for (int index = 0; index < count; ++index) {
    ids[index] = token_id(request, trace_->block_size, entry.cached + index, vocabulary_);
  }
  if (window_pool_ != nullptr) write_window(entry, count, writer);
  entry.cached = end;
  totals_.computed_tokens += count;
}

void Scheduler::write_window(Entry& entry, int count, StepWriter& writer) {
  const Window& window = layout_.window;
  window.slide(*window_pool_, entry.window_pages, entry.cached, count);
  writer.add_window(entry.window_pages, window_pool_->pages());
  const auto full =
      std::min<std::int64_t>((entry.cached + count) / window.page_size, std::ssize(entry.keys));
  for (std::int64_t page = entry.cached / window.page_size; page < full; ++page) {
    window_pool_->publish(entry.window_pages[page], entry.keys[page]);
  }
}

void Scheduler::retire() {
  const auto finished = [this](const Entry& entry) {
    return entry.cached == request_of(entry).cached_length();
  };
  for (Entry& entry : running_) {
    if (window_pool_ != nullptr) {
      layout_.window.slide(*window_pool_, entry.window_pages, entry.cached, 0);
      if (finished(entry)) Window::release(*window_pool_, entry.window_pages);
    }
    if (!finished(entry)) continue;
    pool_->release(entry.pages);
    ++totals_.requests;
    totals_.output_tokens += request_of(entry).output_length;
    table_changed_ = true;
    pool_full_ = false;
  }
  std::erase_if(running_, finished);
}

const TraceRequest& Scheduler::request_of(const Entry& entry) const {
  return trace_->requests[entry.request];
}

int Scheduler::wanted_tokens(const Entry& entry) const {
  return std::max(request_of(entry).input_length - entry.cached, 1);
}

std::int64_t Scheduler::pages_for(const TraceRequest& request) const {
  return (request.cached_length() - 1) / layout_.config.page_size + 1;
}

}  // namespace latentia::detail
