// The C API passes each argument to its place, and turns every error into a status.
#include <gtest/gtest.h>

#include <cmath>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "latentia/latentia.h"

namespace {

constexpr latentia_device kCpu{LATENTIA_CPU, 0};

#define ASSERT_OK(call) ASSERT_EQ(call, LATENTIA_OK) << latentia_last_error()

void expect_error(latentia_status status, const std::string& text) {
  EXPECT_EQ(status, LATENTIA_ERROR);
  EXPECT_NE(std::string(latentia_last_error()).find(text), std::string::npos)
      << latentia_last_error();
}

// One head, with a latent of one value and a rotary part of two.
class CApi : public testing::Test {
 protected:
  void SetUp() override {
    config.heads = config.latent_dim = config.nope_dim = config.value_dim = 1;
    config.softmax_scale = 1;
    config.rope_dim = 2;
    config.dtype = LATENTIA_FLOAT32;
    config.page_size = 4;
    ASSERT_OK(latentia_attention_create(&config, kCpu, nullptr, nullptr, &attention));
    ASSERT_OK(latentia_attention_new_cache(attention, 1, &owned_cache));
    cache = latentia_cache_tensor(owned_cache);
    ASSERT_OK(latentia_attention_append(attention, cache, nullptr, floats({3, 1}, {1, 2, 6}),
                                        floats({3, 2}), ints({3}, {0, 1, 2}), nullptr));
  }

  void TearDown() override {
    latentia_cache_destroy(owned_cache);
    latentia_attention_destroy(attention);
  }

  template <class Value>
  const latentia_tensor* tensor(int dtype, std::vector<int64_t> shape, std::vector<Value> values) {
    auto& bytes = memory_.emplace_back(values.size() * sizeof(Value) + 256);
    std::ranges::copy(values, reinterpret_cast<Value*>(bytes.data()));
    return &views_.emplace_back(
        latentia_dense(bytes.data(), dtype, kCpu, static_cast<int>(shape.size()), shape.data()));
  }
  const latentia_tensor* floats(std::vector<int64_t> shape, std::vector<float> values = {}) {
    return tensor(LATENTIA_FLOAT32, std::move(shape), std::move(values));
  }
  const latentia_tensor* ints(std::vector<int64_t> shape, std::vector<int32_t> values) {
    return tensor(LATENTIA_INT32, std::move(shape), std::move(values));
  }
  static float at(const latentia_tensor* view, int index) {
    return static_cast<const float*>(view->data)[index];
  }

  latentia_config config = latentia_default_config();
  latentia_attention* attention = nullptr;
  latentia_cache* owned_cache = nullptr;
  const latentia_tensor* cache = nullptr;

 private:
  std::deque<std::vector<char>> memory_;
  std::deque<latentia_tensor> views_;
};

TEST_F(CApi, DecodeFollowsThePlansOptions) {
  const latentia_tensor *out = floats({2, 1, 1}), *lse = floats({2, 1});
  const auto decode = [&](const latentia_plan_options* options) {
    ASSERT_OK(latentia_attention_plan(attention, ints({2}, {0, 2}), ints({1}, {3}),
                                      ints({1, 1}, {0}), options, nullptr));
    ASSERT_OK(latentia_attention_decode(attention, floats({2, 1, 1}), floats({2, 1, 2}), cache,
                                        nullptr, out, lse, nullptr));
  };
  decode(nullptr);
  EXPECT_FLOAT_EQ(at(out, 0), 1.5);
  EXPECT_FLOAT_EQ(at(lse, 1), std::log(3.0F));
  const latentia_plan_options open{.non_causal = true};
  decode(&open);
  EXPECT_FLOAT_EQ(at(out, 0), 3);
  const latentia_plan_options siblings{.tree_mask = tensor<int64_t>(LATENTIA_INT64, {2}, {1, 2})};
  decode(&siblings);
  EXPECT_FLOAT_EQ(at(out, 1), 3.5);
}

TEST_F(CApi, SparseTakesLengthsSinksAndASecondList) {
  const latentia_tensor *out = floats({1, 1, 1}), *lse = floats({1, 1});
  const latentia_sparse_options options{.lengths = ints({1}, {1}),
                                        .sinks = floats({1}, {0}),
                                        .extra_cache = cache,
                                        .extra_indices = ints({1, 3}, {2, 2, 1}),
                                        .extra_lengths = ints({1}, {2}),
                                        .max_logits = floats({1, 1}, {9})};
  ASSERT_OK(latentia_attention_sparse(attention, floats({1, 1, 1}), floats({1, 1, 2}), cache,
                                      nullptr, ints({1, 2}, {0, 1}), out, lse, &options, nullptr));
  EXPECT_FLOAT_EQ(at(out, 0), (1 + 6 + 6) / 4.0F);
  EXPECT_EQ(at(options.max_logits, 0), 0);
}

TEST_F(CApi, KeysAreRotatedMovedAndGathered) {
  const latentia_norm_and_rotary steps{.q_rope = floats({1, 1, 2}, {0, 1}),
                                       .positions = ints({1}, {2}),
                                       .norm_weight = floats({1}, {7}),
                                       .inverse_frequencies = floats({1}, {0.5}),
                                       .rotary_scale = 1,
                                       .rotary_style = LATENTIA_ROTARY_INTERLEAVED};
  ASSERT_OK(latentia_attention_fused_append(attention, cache, nullptr, floats({1, 1}, {-3}),
                                            floats({1, 2}, {1, 0}), ints({1}, {3}), &steps,
                                            nullptr));
  const latentia_tensor *table = ints({1, 1}, {0}), *starts = ints({1}, {1});
  ASSERT_OK(latentia_attention_keep_accepted(
      attention, cache, table, starts, tensor<int64_t>(LATENTIA_INT64, {1}, {0b110}), nullptr));
  const latentia_tensor *latent = floats({2, 1}), *rope = floats({2, 2});
  ASSERT_OK(latentia_attention_gather(attention, cache, nullptr, table, starts, ints({2}, {0, 2}),
                                      latent, rope, nullptr));
  EXPECT_FLOAT_EQ(at(latent, 0), 6);
  EXPECT_FLOAT_EQ(at(latent, 1), -7);
  EXPECT_FLOAT_EQ(at(rope, 3), std::sin(1.0F));
  EXPECT_FLOAT_EQ(at(steps.q_rope, 1), std::cos(1.0F));
}

TEST_F(CApi, LocateFindsThisRanksSlots) {
  const latentia_tensor *positions = ints({2}, {}),
                        *slots = tensor<int64_t>(LATENTIA_INT64, {2}, {});
  const latentia_locate_options options{.rank = 1, .ranks = 2};
  ASSERT_OK(latentia_attention_locate(attention, ints({2}, {0, 2}), ints({1}, {4}),
                                      ints({1, 1}, {5}), positions, slots, &options, nullptr));
  EXPECT_EQ(static_cast<int32_t*>(positions->data)[1], 3);
  EXPECT_EQ(static_cast<int64_t*>(slots->data)[0], -1);
  EXPECT_EQ(static_cast<int64_t*>(slots->data)[1], 5 * 4 + 1);
}

TEST_F(CApi, PrefillsMerge) {
  const latentia_tensor *out = floats({1, 1, 1}), *lse = floats({1, 1});
  ASSERT_OK(latentia_attention_prefill(attention, floats({1, 1, 3}), floats({2, 1, 1}),
                                       floats({2, 2}), floats({2, 1, 1}, {1, 2}), ints({2}, {0, 1}),
                                       ints({2}, {0, 2}), out, lse, true, nullptr));
  ASSERT_OK(latentia_merge(out, lse, floats({1, 1, 1}, {6}), floats({1, 1}), out, lse, nullptr));
  EXPECT_FLOAT_EQ(at(out, 0), 3);
}

TEST_F(CApi, TakesAWorkspaceAndAForcedBackend) {
  size_t bytes = 0;
  ASSERT_OK(latentia_workspace_bytes(&config, kCpu, &bytes));
  const auto* workspace =
      tensor(LATENTIA_UINT8, {static_cast<int64_t>(bytes)}, std::vector<char>(bytes));
  const latentia_dispatch dispatch{.prefill_backend = "reference"};
  latentia_attention_destroy(attention);
  ASSERT_OK(latentia_attention_create(&config, kCpu, &dispatch, workspace, &attention));
  const char* text = nullptr;
  ASSERT_OK(latentia_attention_explain(attention, &text));
  EXPECT_NE(std::string(text).find("reference_prefill is chosen"), std::string::npos) << text;
  int32_t barred = -1;
  ASSERT_OK(latentia_attention_self_check(attention, &barred));
  EXPECT_EQ(barred, 0);
}

TEST_F(CApi, TheIndexerReportsItsSizesAndKernel) {
  latentia_indexer_config sizes = latentia_default_indexer_config();
  sizes.heads = sizes.top_k = 2;
  int64_t row_bytes = 0;
  ASSERT_OK(latentia_indexer_cache_row_bytes(&sizes, &row_bytes));
  EXPECT_EQ(row_bytes, 132);
  latentia_indexer* indexer = nullptr;
  expect_error(latentia_indexer_create(&sizes, kCpu, nullptr,
                                       tensor<char>(LATENTIA_UINT8, {1}, {0}), &indexer),
               "workspace");
  ASSERT_OK(latentia_indexer_create(&sizes, kCpu, "reference", nullptr, &indexer));
  const char* text = "";
  EXPECT_EQ(latentia_indexer_explain(indexer, &text), LATENTIA_OK);
  EXPECT_NE(std::string(text).find("reference_indexer is chosen"), std::string::npos) << text;
  expect_error(latentia_indexer_plan(indexer, ints({1}, {0}), ints({0}, {}), ints({0, 0}, {}), 1, 0,
                                     nullptr),
               "ratio is 0");
  latentia_indexer_destroy(indexer);
}

TEST_F(CApi, BadArgumentsGiveAStatusAndAMessage) {
  expect_error(latentia_attention_check(nullptr), "attention is NULL");
  expect_error(latentia_cache_row_bytes(&config, nullptr), "bytes is NULL");
  const auto append = [&](const latentia_tensor* slots) {
    return latentia_attention_append(attention, cache, nullptr, floats({1, 1}), floats({1, 2}),
                                     slots, nullptr);
  };
  expect_error(append(nullptr), "slots is NULL");
  expect_error(append(ints({1, 1, 1, 1, 1}, {0})), "slots has rank 5");
  expect_error(append(ints({INT64_MAX, 4}, {0})), "slots has rank -1");
  expect_error(append(tensor<int>(256 + LATENTIA_INT32, {1}, {0})), "slots has dtype 259");
  expect_error(append(ints({2}, {0, 1})), "slots");
  ASSERT_OK(append(ints({1}, {4})));
  expect_error(latentia_attention_check(attention), "slot 4");

  latentia_attention* other = attention;
  expect_error(latentia_attention_create(&config, {7, 0}, nullptr, nullptr, &other), "type 7");
  EXPECT_EQ(other, nullptr);
  config.fp8_products = true;
  expect_error(latentia_attention_create(&config, kCpu, nullptr, nullptr, &other), "fp8_products");
  config.cache_format = "int4";
  expect_error(latentia_attention_create(&config, kCpu, nullptr, nullptr, &other), "'int4'");
  std::thread([] { EXPECT_STREQ(latentia_last_error(), ""); }).join();
}

}  // namespace
