#include "latentia/page_pool.hpp"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace latentia {
namespace {

using Keys = std::vector<PagePool::Key>;
using Pages = std::vector<std::int32_t>;

Pages allocate_and_publish(PagePool& pool, const Keys& keys) {
  Pages pages = pool.allocate(static_cast<int>(keys.size()), keys).pages;
  for (std::size_t index = 0; index < keys.size(); ++index) pool.publish(pages[index], keys[index]);
  return pages;
}

TEST(PagePool, SharesOnlyTheLeadingRunOfAPrefix) {
  PagePool pool(8);
  const Pages first = allocate_and_publish(pool, {1, 2, 3});
  const auto second = pool.allocate(4, Keys{1, 9, 3});
  EXPECT_EQ(second.shared, 1);
  EXPECT_EQ(second.pages[0], first[0]);
  EXPECT_EQ(pool.used(), 6);
  pool.release(first);
  EXPECT_EQ(pool.used(), 4);
  EXPECT_EQ(pool.peak_used(), 6);
}

TEST(PagePool, EvictsTheEndOfTheOldestPrefixFirst) {
  PagePool pool(6);
  pool.release(allocate_and_publish(pool, {1, 2, 3}));
  pool.release(allocate_and_publish(pool, {4, 5}));
  pool.release(pool.allocate(2).pages);
  EXPECT_EQ(pool.allocate(2, Keys{4, 5}).shared, 2);
  EXPECT_EQ(pool.allocate(3, Keys{1, 2, 3}).shared, 2);
}

TEST(PagePool, AFullPoolLosesNeitherPagesNorPrefixes) {
  PagePool pool(4);
  pool.release(allocate_and_publish(pool, {1, 2}));
  const Pages other = pool.allocate(1).pages;
  EXPECT_THROW(pool.allocate(4, Keys{1, 2}), PoolFull);
  EXPECT_EQ(pool.available(), 3);
  pool.release(other);
  EXPECT_EQ(pool.allocate(4, Keys{1, 2}).shared, 2);
}

TEST(PagePool, MisuseIsRefusedAndChangesNothing) {
  PagePool pool(4);
  const Pages pages = pool.allocate(2).pages;
  EXPECT_THROW(pool.release(Pages{pages[0], pages[1], pages[0]}), Error);
  EXPECT_THROW(pool.release(Pages{pages[0], -1}), Error);
  EXPECT_THROW(pool.retain(Pages{pages[0], 3}), Error);
  EXPECT_THROW(pool.publish(4, 1), Error);
  EXPECT_THROW(pool.allocate(-1), Error);
  pool.release(pages);
  EXPECT_EQ(pool.used(), 0);
}

// The test keeps its own count of holders, and what each page would hold.
TEST(PagePool, RandomUseKeepsCountsAndContents) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    PagePool pool(8 + static_cast<int>(random() % 40));
    std::vector<Pages> owners;
    std::map<std::int32_t, int> holders;
    std::map<std::int32_t, PagePool::Key> contents;
    const auto hold = [&](const Pages& pages) {
      for (const auto page : pages) ++holders[page];
      owners.push_back(pages);
    };
    const auto drop = [&](std::size_t owner) {
      pool.release(owners[owner]);
      for (const auto page : owners[owner]) {
        if (--holders[page] == 0) holders.erase(page);
      }
      owners.erase(owners.begin() + static_cast<std::ptrdiff_t>(owner));
    };
    const auto allocate = [&] {
      Keys keys(random() % 12);
      PagePool::Key path = 1;
      for (auto& key : keys) key = path = path * 2 + (random() % 4 == 0 ? 1 : 0);
      const auto [pages, shared] = pool.allocate(static_cast<int>(keys.size()), keys);
      for (int index = 0; index < std::ssize(keys); ++index) {
        if (index < shared) {
          ASSERT_EQ(contents[pages[index]], keys[index]);
          continue;
        }
        ASSERT_LT(pages[index], pool.pages());
        ASSERT_FALSE(holders.contains(pages[index]));
        contents[pages[index]] = keys[index];
        if (random() % 8 != 0) pool.publish(pages[index], keys[index]);
      }
      hold(pages);
    };

    for (int turn = 0; turn < 500; ++turn) {
      const auto action = owners.empty() ? 0 : random() % 8;
      if (action < 4) {
        try {
          allocate();
        } catch (const PoolFull&) {
          ASSERT_LT(pool.available(), 11);
        }
      } else if (action == 4) {
        const Pages forked = owners[random() % owners.size()];
        pool.retain(forked);
        hold(forked);
      } else {
        drop(random() % owners.size());
      }
      ASSERT_EQ(pool.used(), std::ssize(holders)) << "seed " << seed;
    }
    while (!owners.empty()) drop(0);
    hold(pool.allocate(pool.pages()).pages);
    EXPECT_EQ(std::ssize(holders), pool.pages());
  }
}

}  // namespace
}  // namespace latentia
