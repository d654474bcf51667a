#include "latentia/sizing.hpp"

#include <gtest/gtest.h>

#include <random>

#include "latentia/error.hpp"

namespace latentia {
namespace {

constexpr std::int64_t kGibibyte = std::int64_t{1} << 30;

CacheSize size_of(const char* preset, const SizingOptions& options = {}) {
  const Model model = Model::from_config(preset);
  return size_cache(model, model.config(), kGibibyte + options.workspace_bytes, options);
}

TEST(Sizing, OneGibibyteHolds238PagesOfDeepSeekV3WhateverTheWorkspace) {
  for (const std::int64_t workspace : {std::int64_t{0}, kGibibyte}) {
    const CacheSize size =
        size_of("deepseek-v3", {.workspace_bytes = workspace, .average_length = 1000});
    EXPECT_EQ(size.bytes_per_token, 70272);
    EXPECT_EQ(size.pages, 238);
    EXPECT_EQ(size.tokens, 238 * 64);
    EXPECT_EQ(size.requests, 14);
  }
}

TEST(Sizing, CountsTheLayersThatThisRankCaches) {
  EXPECT_EQ(size_of("kimi-k3").bytes_per_token, 24 * 1152);
  EXPECT_EQ(size_of("deepseek-v3", {.draft = true}).bytes_per_token, 62 * 1152);
  EXPECT_EQ(size_of("deepseek-v3", {.layers = 1}).bytes_per_token, 1152);
  EXPECT_EQ(size_of("deepseek-v3", {.pipeline_parallel = 4}).bytes_per_token, 16 * 1152);
  // The second stage has layers 48 to 93: every fourth, and the last.
  EXPECT_EQ(size_of("kimi-k3", {.pipeline_parallel = 2}).bytes_per_token, 13 * 1152);
  EXPECT_EQ(size_of("deepseek-v3", {.context_parallel = 4}).tokens, 4 * 238 * 64);
}

TEST(Sizing, AnIndexerGetsASecondPool) {
  const CacheSize inferred = size_of("deepseek-v3.2");
  ASSERT_EQ(inferred.pools.size(), 2);
  EXPECT_EQ(inferred.bytes_per_token, 61 * (1152 + 256));
  EXPECT_EQ(inferred.pools[0].pages, 195);
  EXPECT_EQ(inferred.pools[1].pages, 195);

  const CacheSize halves = size_of("deepseek-v3.2", {.pool_ratios = {1, 1}});
  EXPECT_EQ(halves.pools[0].pages, 119);
  EXPECT_EQ(halves.pools[1].pages, 537);
  EXPECT_EQ(halves.pages, 119);
}

TEST(Sizing, RefusesOptionsThatDoNotFitTheModel) {
  EXPECT_THROW(size_of("deepseek-v3", {.pool_ratios = {1, 1}}), Error);
  EXPECT_THROW(size_of("deepseek-v3.2", {.pool_ratios = {1, 0}}), Error);
  EXPECT_THROW(size_of("deepseek-v3", {.pipeline_parallel = 62}), Error);
  EXPECT_THROW(size_of("kimi-k2.5", {.draft = true}), Error);
}

std::int64_t stated_minimum(const Model& model, const Config& config,
                            const SizingOptions& options) {
  try {
    size_cache(model, config, 0, options);
  } catch (const Error& error) {
    const std::string message = error.what();
    const std::string lead = "the minimum is ";
    return std::stoll(message.substr(message.find(lead) + lead.size()));
  }
  return -1;
}

TEST(Sizing, EveryByteIsAccountedForAndTheStatedMinimumIsExact) {
  std::vector<Model> models;
  for (const auto& name : Model::presets()) models.push_back(Model::from_config(name));
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    const Model& model = models[random() % models.size()];
    Config config = model.config();
    config.page_size = 1 + below(256);
    config.cache_format = static_cast<CacheFormat>(below(3));
    SizingOptions options{.workspace_bytes = below(1 << 30),
                          .activation_bytes = below(1 << 30),
                          .draft = model.draft_layers > 0 && below(2) == 0,
                          .pipeline_parallel = 1 + below(8),
                          .context_parallel = 1 + below(4),
                          .average_length = below(2) * below(50000)};
    if (model.indexer_dim > 0 && below(2) == 0) options.pool_ratios = {0.1 + below(9), 0.3};
    if (model.window > 0) {
      config.page_size = 128 << below(2);
      options.context_parallel = 1;
    }

    const std::int64_t minimum = stated_minimum(model, config, options);
    EXPECT_THROW(size_cache(model, config, minimum - 1, options), Error);
    const CacheSize least = size_cache(model, config, minimum, options);
    EXPECT_GE(least.tokens, std::max(options.average_length, 1));

    const std::int64_t budget = minimum + std::int64_t{64} * below(1 << 30);
    const CacheSize size = size_cache(model, config, budget, options);
    std::int64_t total = size.workspace_bytes + size.activation_bytes + size.unused_bytes;
    for (const PoolSize& pool : size.pools) {
      total += pool.pages * pool.page_rows * pool.layers * pool.row_bytes;
      const bool is_in_window = model.window > 0 && pool.page_rows == config.page_size;
      EXPECT_GE(pool.pages, is_in_window ? size.window_pages : size.pages);
    }
    EXPECT_EQ(total, budget);
    EXPECT_GE(size.unused_bytes, 0);
    EXPECT_LT(size.unused_bytes, size.bytes_per_token * config.page_size + 2);
    EXPECT_LE(size.requests * size.request_length, size.tokens);
  }
}

}  // namespace
}  // namespace latentia
