#include "latentia/step.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <string>

#include "latentia/error.hpp"

namespace latentia {
namespace {

using Lengths = std::vector<std::int64_t>;
using Forms = std::vector<Form>;

Config deepseek(int heads = 16) { return {.heads = heads, .softmax_scale = 0.1}; }

StepOptions options_for(DeviceType device) {
  StepOptions options;
  options.costs = measured_form_costs(device);
  return options;
}

std::string error_of(const Lengths& q_lens, const Lengths& kv_lens) {
  try {
    plan_step(deepseek(), {}, q_lens, kv_lens);
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(StepPlan, ExpandsLongPromptsButNotShortExtensions) {
  for (const DeviceType device : {DeviceType::cpu, DeviceType::cuda}) {
    for (const int heads : {8, 16, 128}) {
      const StepPlan plan =
          plan_step(deepseek(heads), options_for(device), Lengths{1, 4096, 17, 2048, 0, 64},
                    Lengths{9000, 4096, 4113, 100000, 50, 131072});
      EXPECT_EQ(plan.forms, (Forms{Form::absorbed, Form::expanded, Form::absorbed, Form::expanded,
                                   Form::absorbed, Form::absorbed}));
    }
  }
}

TEST(StepPlan, DoesNotAddLaunchesForATinyGain) {
  StepOptions options = options_for(DeviceType::cuda);
  options.costs.expanded_launch = 1;
  EXPECT_EQ(plan_step(deepseek(), options, Lengths{1, 4096}, Lengths{9, 4096}).forms,
            (Forms{Form::absorbed, Form::absorbed}));
}

TEST(StepPlan, GivesRequestsPastTopKToTheIndexer) {
  StepOptions options;
  options.form = Form::expanded;
  options.top_k = 8;
  const StepPlan plan = plan_step(deepseek(), options, Lengths{2, 1, 0, 3}, Lengths{9, 8, 50, 20});
  using Values = std::vector<std::int32_t>;
  EXPECT_EQ(plan.forms, (Forms{Form::sparse, Form::expanded, Form::expanded, Form::sparse}));
  EXPECT_EQ(plan.expanded_rows, Values{2});
  EXPECT_EQ(plan.sparse_rows, (Values{0, 1, 3, 4, 5}));
  EXPECT_EQ(plan.sparse_q_indptr, (Values{0, 2, 2, 2, 5}));
  EXPECT_EQ(plan.sparse_kv_lens, (Values{9, 0, 0, 20}));
  EXPECT_EQ(plan.sparse_max_q_len, 3);
}

// Counts how often each key of each request is attended, checking each chunk on the way.
std::vector<std::vector<int>> count_visits(const StepPlan& plan, const Lengths& q_lens,
                                           const Lengths& kv_lens, int chunk_tokens) {
  std::vector<std::vector<int>> visits;
  for (std::size_t request = 0; request < kv_lens.size(); ++request) {
    visits.emplace_back(kv_lens[request]);
    std::fill_n(visits.back().begin(), plan.kv_lens[request], 1);
  }
  for (const Chunk& chunk : plan.chunks) {
    const bool first = &chunk == plan.chunks.data();
    EXPECT_LE(chunk.kv_indptr.back(), chunk_tokens);
    EXPECT_TRUE(&chunk == &plan.chunks.back() || chunk.kv_indptr.back() == chunk_tokens);
    EXPECT_TRUE(!first || chunk.q_indptr.back() == std::ssize(plan.expanded_rows));
    for (std::size_t index = 0; index < chunk.starts.size(); ++index) {
      const std::size_t request = chunk.first_request + index;
      const int queries = chunk.q_indptr[index + 1] - chunk.q_indptr[index];
      const int end = chunk.starts[index] + chunk.kv_indptr[index + 1] - chunk.kv_indptr[index];
      for (int key = chunk.starts[index]; key < end; ++key) ++visits[request].at(key);
      EXPECT_EQ(queries, plan.forms[request] == Form::expanded ? q_lens[request] : 0);
      if (queries == 0) continue;
      const int token = plan.expanded_rows.at(chunk.first_query + chunk.q_indptr[index]);
      EXPECT_EQ(plan.token_requests[token], request);
      EXPECT_EQ(plan.token_keys[token], kv_lens[request] - queries);
      // Only the first chunk is masked, so it alone may hold new keys.
      EXPECT_TRUE(first ? end == kv_lens[request] : end <= kv_lens[request] - queries);
    }
  }
  return visits;
}

TEST(StepPlan, AttendsEveryKeyOnceWithinTheWorkspace) {
  std::mt19937 random(7);  // NOLINT(cert-msc32-c,cert-msc51-cpp): seeded on purpose
  const auto up_to = [&](int limit) { return std::uniform_int_distribution(0, limit)(random); };
  Config config = deepseek();
  config.max_tokens = 8 * 800;
  int mixed_and_chunked = 0;
  for (int trial = 0; trial < 150; ++trial) {
    StepOptions options = options_for(DeviceType::cuda);
    options.chunk_tokens = config.max_tokens + up_to(500);
    if (trial % 4 == 0) options.form = Form::expanded;
    Lengths q_lens(up_to(8));
    Lengths kv_lens;
    for (std::int64_t& queries : q_lens) {
      queries = up_to(2) == 0 ? up_to(2) : up_to(800);
      kv_lens.push_back(queries + (up_to(3) == 0 ? 0 : up_to(15000)));
    }
    const StepPlan plan = plan_step(config, options, q_lens, kv_lens);

    EXPECT_EQ(std::ssize(plan.absorbed_rows) + std::ssize(plan.expanded_rows),
              std::reduce(q_lens.begin(), q_lens.end()));
    EXPECT_EQ(plan.q_indptr.back(), plan.absorbed_rows.size());
    const auto visits = count_visits(plan, q_lens, kv_lens, *options.chunk_tokens);
    for (std::size_t request = 0; request < visits.size(); ++request) {
      EXPECT_EQ(std::ranges::count(visits[request], q_lens[request] > 0 ? 1 : 0), kv_lens[request]);
    }
    if (!plan.absorbed_rows.empty() && plan.chunks.size() > 2) ++mixed_and_chunked;
  }
  EXPECT_GT(mixed_and_chunked, 10);
}

TEST(StepPlan, NamesWhatIsPastALimit) {
  EXPECT_EQ(error_of({1}, {}), "q_lens has 1 requests; kv_lens has 0");
  EXPECT_EQ(error_of(Lengths(257), Lengths(257)), "q_lens has 257 requests; max_batch is 256");
  EXPECT_EQ(error_of({8192, 1}, {8192, 1}), "q_lens add up to 8193 tokens; max_tokens is 8192");
  EXPECT_TRUE(error_of({1, 1}, {1, 163841}).starts_with("kv_lens[1] is 163841"));
  EXPECT_TRUE(error_of({5}, {4}).starts_with("q_lens[0] is 5"));
  EXPECT_TRUE(error_of({-1}, {4}).starts_with("q_lens[0] is -1"));
}

TEST(StepWorkspace, DoesNotGrowWithTheContext) {
  Config config = deepseek();
  config.max_context = 512;
  const std::size_t bytes = step_workspace(config).bytes;
  config.max_context = 1 << 20;
  EXPECT_EQ(step_workspace(config).bytes, bytes);
}

TEST(StepWorkspace, HoldsTheNewKeysOfAnyStep) {
  EXPECT_EQ(step_workspace(deepseek(), 8192).chunk_tokens, 8192);
  EXPECT_THROW(step_workspace(deepseek(), 8191), Error);
}

}  // namespace
}  // namespace latentia
