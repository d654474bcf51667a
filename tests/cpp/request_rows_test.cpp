#include "base/request_rows.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace latentia::detail {
namespace {

constexpr int kNobody = -1;

std::vector<int> owners(const std::vector<int>& indptr, int rows) {
  const int requests = static_cast<int>(indptr.size()) - 1;
  std::vector<int> result(rows, kNobody);
  int claimed = 0;
  for (int request = 0; request < requests; ++request) {
    const RequestRows owned =
        RequestRows::read(indptr.data(), request, requests).owned(rows, claimed);
    for (int row = owned.begin; row < owned.end; ++row) {
      EXPECT_EQ(result.at(row), kNobody);
      result.at(row) = request;
    }
    claimed = owned.end;
  }
  return result;
}

TEST(RequestRows, BadIndptrsGiveTheDocumentedOwners) {
  using Owners = std::vector<int>;
  EXPECT_EQ(owners({0, 6, 2, 3, 4, 5, 6}, 6), (Owners{kNobody, kNobody, 2, 3, 4, 5}));
  EXPECT_EQ(owners({0, 2, -1, 4, 6}, 6), (Owners{0, 0, kNobody, kNobody, 3, 3}));
  EXPECT_EQ(owners({0, 3, 2, 6}, 6), (Owners{0, 0, 0, 2, 2, 2}));
  EXPECT_EQ(owners({2, 3}, 4), (Owners{kNobody, kNobody, 0, kNobody}));
  EXPECT_EQ(owners({0, 2, 0, 0, 0}, 3), (Owners{0, 0, kNobody}));
}

// Every batch of five requests of up to two rows, with every value in the place of every entry.
TEST(RequestRows, OneWrongEntryHarmsOnlyItsTwoRequestsAndTheStartOfTheNext) {
  constexpr int kRequests = 5;
  for (int lengths = 0; lengths < 243; ++lengths) {
    std::vector<int> right{0};
    for (int digits = lengths; std::ssize(right) <= kRequests; digits /= 3) {
      right.push_back(right.back() + digits % 3);
    }
    const int rows = right.back() + 1;
    const std::vector<int> expected = owners(right, rows);
    for (int entry = 0; entry <= kRequests; ++entry) {
      for (int value = -1; value <= rows + 1; ++value) {
        std::vector<int> wrong = right;
        wrong[entry] = value;
        const std::vector<int> found = owners(wrong, rows);
        for (int row = 0; row < right.back(); ++row) {
          const int request = expected[row];
          if (request == entry - 1 || request == entry) continue;
          if (request == entry + 1 && row < value) continue;
          ASSERT_EQ(found[row], request) << testing::PrintToString(wrong);
        }
      }
    }
  }
}

}  // namespace
}  // namespace latentia::detail
