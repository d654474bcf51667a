// The arithmetic with which the GPU's prefill kernels find their work, run on the host.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "backends/hopper/prefill/tiling.hpp"
#include "backends/portable/prefill_places.hpp"

namespace latentia::detail {
namespace {

using namespace hopper::prefill;
using namespace gpu::portable;

struct Launch {
  int heads, cluster_blocks, clusters;
  bool causal;
};

class PrefillSchedule : public testing::Test {
 protected:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  // Every row must meet each key that it sees exactly once, and no other key.
  template <int kStepKeys>
  void cover_a_random_request() {
    const Launch launch{between(1, 5), between(1, 2), between(1, 132), between(0, 1) == 1};
    const Request request{between(0, 99), between(1, 600), between(0, 99), between(0, 900)};
    const Tiling<kStepKeys, Launch> tiling(launch);
    const int items = tiling.tiles(request) * launch.heads;
    const RequestPlan plan{request,       items,          between(0, items),
                           between(2, 4), between(0, 50), between(0, 50)};
    const int tickets = plan.whole_items + (items - plan.whole_items) * plan.parts;

    std::map<std::pair<int, int>, std::set<std::pair<int, int>>> ranges;  // By head and row.
    std::set<int> slots;
    for (int ticket = -1; ticket <= tickets; ++ticket) {
      for (int rank = 0; rank < launch.cluster_blocks; ++rank) {
        Work work{.steps = Work::kNoMore};
        tiling.describe(plan, plan.first_ticket + ticket, rank, work);
        ASSERT_EQ(work.steps == Work::kNoMore, ticket < 0 || ticket == tickets);
        if (work.steps == Work::kNoMore) continue;
        ASSERT_LE(work.steps, tiling.longest(request));
        if (work.parts > 1) {
          const int slot = work.first_slot + work.part - plan.first_slot * launch.cluster_blocks;
          ASSERT_TRUE(slots.insert(slot).second);
          ASSERT_GE(slot, 0);
          ASSERT_LT(slot, (tickets - plan.whole_items) * launch.cluster_blocks);
        }
        for (int row = work.foreign_rows; row < kTileRows; ++row) {
          const int begin = std::max(work.key_end - work.steps * kStepKeys, 0);
          const int end = std::min(work.key_end - work.idle_steps * kStepKeys,
                                   work.visible_keys + (launch.causal ? row : 0));
          auto& own = ranges[{work.head, work.first_row + row - request.q_begin}];
          ASSERT_TRUE(begin >= end || own.emplace(begin, end).second);
        }
      }
    }

    ASSERT_EQ(std::ssize(ranges), launch.heads * request.q_len);
    for (const auto& [place, own] : ranges) {
      const auto [head, row] = place;
      ASSERT_TRUE(0 <= head && head < launch.heads && 0 <= row && row < request.q_len);
      int covered = 0;
      for (const auto& [begin, end] : own) {
        ASSERT_EQ(begin, covered);
        covered = end;
      }
      const int hidden = launch.causal ? request.q_len - 1 - row : 0;
      ASSERT_EQ(covered, std::max(request.kv_len - hidden, 0));
    }
  }

 private:
  std::mt19937 random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): the seed is fixed, to repeat.
};

TEST_F(PrefillSchedule, HoppersTicketsCoverEveryVisibleKeyOnce) {
  for (int round = 0; round < 60 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    cover_a_random_request<64>();
    cover_a_random_request<128>();
  }
}

TEST_F(PrefillSchedule, PortableRequestsNeverShareAPlace) {
  for (int round = 0; round < 500; ++round) {
    const int rows = 64 * between(1, 2);
    const int requests = between(0, 40);
    int token = between(0, 200);
    int used_places = 0;
    for (int request = 0; request < requests; ++request) {
      const int length = between(0, 1) == 0 ? between(0, 2) : between(0, 400);
      ASSERT_GE(first_place(token, request, rows), used_places);
      used_places = first_place(token, request, rows) + ceil_div(length, rows);
      token += length;
    }
    ASSERT_LE(used_places, place_count(token, requests, rows));
    ASSERT_GE(place_count(token, requests, rows) * rows, token) << "padding rows must be cleared";
  }
}

TEST_F(PrefillSchedule, PortableBlocksTakeEachHeadSplitAndPlaceOnce) {
  constexpr int kPlaces = 5, kGroupHeads = 3, kSplits = 4, kGroups = 2;
  std::set<std::tuple<int, int, int>> seen;
  for (int block = 0; block < kPlaces * kGroupHeads * kSplits * kGroups; ++block) {
    const PrefillWork work = work_of_block(block, kPlaces, kGroupHeads, kSplits);
    ASSERT_TRUE(work.head < kGroups * kGroupHeads && work.split < kSplits);
    ASSERT_TRUE(0 <= work.place && work.place < kPlaces);
    ASSERT_TRUE(seen.emplace(work.head, work.split, work.place).second);
  }
  EXPECT_EQ(work_of_block(0, kPlaces, kGroupHeads, kSplits).place, kPlaces - 1) << "longest first";
}

}  // namespace
}  // namespace latentia::detail
