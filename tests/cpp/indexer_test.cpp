#include "latentia/indexer.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <limits>

#include "backends/interface/indexer_kernel.hpp"

namespace latentia {
namespace {

using Limits = std::numeric_limits<float>;

TEST(Indexer, RanksOrderEveryKindOfScore) {
  using detail::rank_of;
  const std::array rising{Limits::quiet_NaN(),   -Limits::infinity(),
                          Limits::lowest(),      -1.0F,
                          -Limits::denorm_min(), 0.0F,
                          Limits::denorm_min(),  1.0F,
                          Limits::max(),         Limits::infinity()};
  for (std::size_t i = 1; i < rising.size(); ++i)
    EXPECT_LT(rank_of(rising[i - 1]), rank_of(rising[i]));
  EXPECT_EQ(rank_of(-0.0F), rank_of(0.0F));
  EXPECT_EQ(rank_of(-Limits::quiet_NaN()), rank_of(Limits::quiet_NaN()));
  EXPECT_GT(detail::scored_key(1, 7), detail::scored_key(1, 8));
}

TEST(Indexer, OverloadsLeaveBracedListsToConfig) {
  const IndexerConfig config{.heads = 1, .top_k = 1};
  EXPECT_EQ(cache_row_bytes(config), 132);
  EXPECT_EQ(explain(config, {}).front().operation, Operation::indexer);
  EXPECT_EQ(explain({1, 1}, {}).front().operation, Operation::decode);
  EXPECT_NE(workspace_bytes({1, 1}, {}), workspace_bytes(config, {}));
}

TEST(Indexer, SelectsFromItsOwnCacheAndWorkspace) {
  Indexer indexer({.heads = 1, .top_k = 2, .dim = 1, .dtype = DType::float32, .page_size = 2}, {});
  const auto view = [](auto& values, DType dtype, std::initializer_list<std::int64_t> shape) {
    return dense_view(values.data(), dtype, {}, shape);
  };
  const Tensor keys = indexer.new_cache(2);
  std::array<float, 4> k{3, 1, 4, 3};
  std::array<std::int32_t, 4> slots{2, 3, 0, 1};
  indexer.append(keys, view(k, DType::float32, {4, 1}), view(slots, DType::int32, {4}));

  // At a ratio of 2, the two tokens see three keys and four.
  std::array<std::int32_t, 2> q_indptr{0, 2};
  std::array<std::int32_t, 1> kv_lens{8};
  std::array<std::int32_t, 2> table{1, 0};
  indexer.plan(view(q_indptr, DType::int32, {2}), view(kv_lens, DType::int32, {1}),
               view(table, DType::int32, {1, 2}), {.max_q_len = 2, .ratio = 2});
  std::array<float, 2> q{1, 1};
  std::array<float, 2> weights{-1, 1};
  std::array<std::int32_t, 4> picked{};
  const auto select = [&](Picks picks) {
    indexer.select(view(q, DType::float32, {2, 1, 1}), view(weights, DType::float32, {2, 1}), keys,
                   view(picked, DType::int32, {2, 2}), picks);
    std::sort(picked.begin(), picked.begin() + 2);
    std::sort(picked.begin() + 2, picked.end());
    return picked;
  };
  EXPECT_EQ(select(Picks::positions), (std::array{0, 1, 0, 2}));
  EXPECT_EQ(select(Picks::slots), (std::array{2, 3, 0, 2}));
  indexer.check();

  table[1] = 2;
  EXPECT_EQ(select(Picks::slots), (std::array{-1, -1, -1, -1}));
  EXPECT_THROW(indexer.check(), Error);
}

}  // namespace
}  // namespace latentia
