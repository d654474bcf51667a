#include <gtest/gtest.h>

#include <random>
#include <set>

#include "tools/scheduler.hpp"
#include "tools/trace.hpp"

namespace latentia::detail {
namespace {

constexpr int kVocabulary = 1 << 30;

// Stands in for a device: the cache holds token ids, and each request must read back its own.
class Simulation {
 public:
  Simulation(const Trace& trace, const Config& config, int pages)
      : trace_(&trace),
        layout_(config),
        pool_(pages),
        scheduler_(trace, layout_, pool_,
                   {.vocabulary = kVocabulary, .probes = std::numeric_limits<int>::max()}),
        cache_(std::size_t(pages) * config.page_size, -1) {}

  void run() {
    std::vector<std::int32_t> buffer(layout_.size);
    while (const auto step = scheduler_.next(buffer)) {
      if (step->shape.new_table) table_.assign(buffer.begin() + layout_.block_table, buffer.end());
      ASSERT_NO_FATAL_FAILURE(append(*step, buffer));
      for (const Probe& probe : step->probes) ASSERT_NO_FATAL_FAILURE(read_back(probe, buffer));
      std::ranges::fill(buffer, -7);
    }
    EXPECT_EQ(pool_.used(), 0);
    EXPECT_EQ(std::ssize(probed_), totals().requests);
    EXPECT_EQ(totals().requests + std::ssize(skipped()), std::ssize(trace_->requests));
  }

  [[nodiscard]] const ServedTotals& totals() const { return scheduler_.totals(); }
  [[nodiscard]] const std::vector<SkippedRequest>& skipped() const { return scheduler_.skipped(); }

 private:
  [[nodiscard]] int slot_of(int row, int position) const {
    const int page_size = layout_.config.page_size;
    return table_[row * layout_.table_width + position / page_size] * page_size +
           position % page_size;
  }

  void append(const ScheduledStep& step, const std::vector<std::int32_t>& buffer) {
    std::set<int> written;
    for (int row = 0; row < layout_.config.max_batch; ++row) {
      const int end = buffer[layout_.q_indptr + row + 1];
      const int length = buffer[layout_.kv_lens + row];
      ASSERT_EQ(end > buffer[layout_.q_indptr + row], row < std::ssize(step.shape.q_lens));
      for (int token = buffer[layout_.q_indptr + row]; token < end; ++token) {
        const int slot = buffer[layout_.slots + token];
        ASSERT_EQ(buffer[layout_.positions + token], length - (end - token));
        ASSERT_EQ(slot, slot_of(row, length - (end - token)));
        written.insert(slot);
        cache_.at(slot) = buffer[layout_.token_ids + token];
      }
    }
    ASSERT_EQ(std::ssize(written), step.shape.tokens);
    for (int token = step.shape.tokens; token < layout_.config.max_tokens; ++token) {
      ASSERT_EQ(buffer[layout_.slots + token], -1);
    }
  }

  void read_back(const Probe& probe, const std::vector<std::int32_t>& buffer) {
    ASSERT_TRUE(probed_.insert(probe.request).second);
    ASSERT_EQ(buffer[layout_.positions + probe.token_row], probe.position);
    const TraceRequest& request = trace_->requests[probe.request];
    for (int position = 0; position <= probe.position; ++position) {
      ASSERT_EQ(cache_[slot_of(probe.batch_row, position)],
                token_id(request, trace_->block_size, position, kVocabulary));
    }
  }

  const Trace* trace_;
  StepLayout layout_;
  PagePool pool_;
  Scheduler scheduler_;
  std::vector<std::int32_t> cache_;
  std::vector<std::int32_t> table_;
  std::set<int> probed_;
};

TEST(Scheduler, SharesWholePagesOfEqualLeadingIdsAndSkipsWhatCannotFit) {
  const Trace trace{{{1, 32, 3, {1, 2}},
                     {2, 32, 1, {1, 2}},  // All but the page of its last token.
                     {3, 40, 0, {1, 3, 4}},
                     {4, 32, 1, {5, 2}},  // An equal id after a different one is no prefix.
                     {5, 100, 2, {}},
                     {6, 200, 2, {}}},
                    16};
  Simulation simulation(trace, {.page_size = 8, .max_tokens = 16, .max_context = 128}, 12);
  simulation.run();
  EXPECT_EQ(simulation.totals().shared_tokens, 24 + 16);
  EXPECT_EQ(simulation.totals().computed_tokens, 34 + 8 + 24 + 32);
  EXPECT_EQ(simulation.totals().output_tokens, 5);
  ASSERT_EQ(simulation.skipped().size(), 2);
  EXPECT_EQ(simulation.skipped()[0].reason, "it needs 13 pages and the pool has 12");
  EXPECT_EQ(simulation.skipped()[1].reason, "its 201 tokens pass the context limit of 128");
}

TEST(Scheduler, EveryRequestOfARandomTraceReadsItsOwnTokens) {
  std::int64_t shared = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    Trace trace{.block_size = up_to(24)};
    for (int line = 1; line <= 40; ++line) {
      TraceRequest request{.line = line, .input_length = up_to(90), .output_length = up_to(20) - 1};
      request.hash_ids.resize((request.input_length - 1) / trace.block_size + up_to(2) - 1);
      for (auto& id : request.hash_ids) id = up_to(6) == 1 ? 1 : 0;
      trace.requests.push_back(request);
    }
    const Config config{.page_size = up_to(20),
                        .max_batch = up_to(12),
                        .max_tokens = up_to(64),
                        .max_context = 100};
    Simulation simulation(trace, config, up_to(400 / config.page_size));
    simulation.run();
    shared += simulation.totals().shared_tokens;
  }
  EXPECT_GT(shared, 0);
}

}  // namespace
}  // namespace latentia::detail
