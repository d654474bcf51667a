// The planner for shared prefixes, run on the host.
#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "backends/cuda/keys/mask.hpp"
#include "backends/cuda/plan/scratch.hpp"

namespace latentia::detail::gpu {
namespace {

// It goes backwards where it may, so that nothing can depend on the order of a block's threads.
struct SerialTeam {
  static void each(int count, auto body) {
    while (count > 0) body(--count);
  }

  static bool any(int count, auto holds) {
    bool held = false;
    each(count, [&](int index) { held |= holds(index); });
    return held;
  }

  static int scan(int count, auto value, auto keep) {
    int total = 0;
    for (int index = 0; index < count; ++index) {
      const int own = value(index);
      keep(index, std::exchange(total, total + own));
    }
    return total;
  }

  static int first(int begin, int end, auto holds) {
    while (begin < end && !holds(begin)) ++begin;
    return begin;
  }

  static void add(int& sum, int value) { sum += value; }
  static void lower(int& least, int value) { least = std::min(least, value); }
  static void store(auto* destination, const auto& record) { *destination = record; }
};

class StackedPlan : public testing::Test {
 protected:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  // It shares the full pages of the first `shared` keys of `source`.
  void add_request(int tokens, int kv_len, int source = 0, int shared = 0) {
    std::vector<int> pages(ceil_div(kv_len, config_.page_size));
    std::iota(pages.begin(), pages.end(), next_page_);
    next_page_ += static_cast<int>(pages.size());
    if (shared > 0) {
      const int count = std::min({shared, kv_len, kv_lens_[source]}) / config_.page_size;
      std::copy_n(rows_[source].begin(), count, pages.begin());
    }
    rows_.push_back(pages);
    kv_lens_.push_back(kv_len);
    q_indptr_.push_back(q_indptr_.back() + tokens);
  }

  // Returns each partition's pieces, or nothing if the plain plan stays.
  std::vector<std::vector<Piece>> plan() {
    const std::int64_t requests = std::ssize(rows_);
    const std::int64_t width = std::ranges::max(kv_lens_) / config_.page_size + 1;
    table_.assign(requests * width, -1);
    for (int request = 0; request < requests; ++request) {
      std::ranges::copy(rows_[request], table_.begin() + request * width);
    }
    config_.max_batch = static_cast<int>(requests);
    config_.max_tokens = std::max(q_indptr_.back(), 1);
    const auto view = [](std::vector<int>& values, std::initializer_list<std::int64_t> shape) {
      return dense_view(values.data(), DType::int32, {}, shape);
    };
    const Batch batch{view(q_indptr_, {requests + 1}),
                      view(kv_lens_, {requests}),
                      view(table_, {requests, width}),
                      causal_,
                      {},
                      true,
                      is_forced_};
    const PlanScratch layout(config_, shape_);
    scratch_.assign(layout.partial_lse / sizeof(Piece), {});
    params_ =
        layout.stack_params(reinterpret_cast<std::byte*>(scratch_.data()), config_, shape_, batch,
                            {.read = 3, .plain = 1.5F, .stacked = 1.5F, .l2_tiles = 700});
    SerialTeam team;
    for (int request = 0; request < requests; ++request) {
      params_.links[request] = find_link(params_.step, request, team);
    }
    const auto memory = std::make_unique<StackPlanner<SerialTeam>::Memory>();
    if (!StackPlanner(params_, *memory, team).run()) return {};
    std::vector<std::vector<Piece>> partitions(shape_.partitions);
    for (int index = 0; index < shape_.partitions; ++index) {
      for (Piece piece = params_.plan.first_pieces[index]; piece.rows > 0;) {
        partitions[index].push_back(piece);
        if (piece.next == Piece::kNone) break;
        piece = params_.plan.pieces[piece.next];
      }
    }
    return partitions;
  }

  // Each token must meet exactly the keys that it sees, in its own pages, and each of its parts
  // must be written once and merged once.
  void expect_right(const std::vector<std::vector<Piece>>& partitions) {
    const int heads = config_.heads;
    const Mask mask{.heads = Divisor(heads)};
    std::map<int, std::multiset<std::pair<int, int>>> ranges;
    std::map<int, std::multiset<int>> written;  // The partial rows of a token's last head.
    for (const auto& pieces : partitions) {
      for (const Piece& piece : pieces) {
        ASSERT_LE(piece.rows, shape_.stacked_rows);
        for (int index = 0; index < piece.rows / heads; ++index) {
          const StackedToken stacked = params_.tokens[piece.first_stacked + index];
          const int token = stacked.first_row / heads;
          const int end = mask.key_limit(piece, index * heads);
          if (piece.key_begin < end) {
            const int* const own = params_.step.table(request_of(token));
            const int first = piece.key_begin / config_.page_size;
            ASSERT_TRUE(std::equal(own + first, own + ceil_div(end, config_.page_size),
                                   piece.table + first));
          }
          ranges[token].emplace(piece.key_begin, end);
          if (stacked.parts == 1) continue;
          written[token].insert(stacked.partial_row + (heads - 1) * stacked.parts + piece.part);
        }
      }
    }
    ASSERT_EQ(std::ssize(ranges), q_indptr_.back() - q_indptr_.front());
    for (const auto& [token, runs] : ranges) {
      int covered = 0;
      for (const auto& [begin, end] : runs) {
        if (begin >= end) continue;
        ASSERT_EQ(begin, std::exchange(covered, end));
      }
      const int request = request_of(token);
      const int hidden = causal_ ? q_indptr_[request + 1] - 1 - token : 0;
      ASSERT_EQ(covered, std::max(kv_lens_[request] - hidden, 0));
      ASSERT_EQ(written.contains(token), runs.size() > 1);
    }

    std::map<int, std::multiset<int>> merged;
    std::set<int> taken;
    ASSERT_LE(params_.plan.header->split_pieces, params_.plan.split_capacity);
    for (int index = 0; index < params_.plan.header->split_pieces; ++index) {
      const SplitPiece piece = params_.plan.split_pieces[index];
      ASSERT_LE(piece.rows, shape_.unit_rows);
      for (int row = heads - 1; row < piece.rows; row += heads) {
        const int partial = piece.partial_row + row * piece.parts + piece.part;
        ASSERT_LT(partial, params_.partial_capacity);
        ASSERT_TRUE(taken.insert(partial).second);
        merged[(piece.first_row + row) / heads].insert(partial);
      }
    }
    ASSERT_EQ(merged, written);
  }

  [[nodiscard]] int request_of(int token) const {
    return static_cast<int>(std::ranges::upper_bound(q_indptr_, token) - q_indptr_.begin()) - 1;
  }

  static int tiles_in(const std::vector<Piece>& pieces) {
    int tiles = 0;
    for (const Piece& piece : pieces) tiles += ceil_div(piece.key_end - piece.key_begin, 64);
    return tiles;
  }

  std::mt19937 random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): the seed is fixed, to repeat.
  Config config_{.heads = 16};
  WorkShape shape_{16, 132, 64, 1, 64};
  bool causal_ = true;
  bool is_forced_ = false;
  std::vector<std::vector<int>> rows_;
  std::vector<int> q_indptr_{0}, kv_lens_, table_;
  int next_page_ = 0;
  std::vector<Piece> scratch_;
  StackParams params_{};
};

TEST_F(StackedPlan, EveryTokenMeetsItsKeysOnceInAnyForest) {
  int stacked = 0;
  for (int round = 0; round < 150 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    shape_ = {16 << between(0, 2), between(1, 132), 64, 1, 64};
    config_.heads = between(1, shape_.unit_rows);
    config_.page_size = std::array{8, 16, 64, 100, 256}[round % 5];
    causal_ = round % 3 > 0;
    is_forced_ = round % 4 > 0;
    rows_.clear();
    kv_lens_.clear();
    q_indptr_ = {between(0, 2)};
    const int keys = between(300, 12000);
    const int most_tokens = between(1, 5);
    add_request(1, keys);
    for (int request = 1, batch = between(2, 70); request < batch; ++request) {
      const int kv_len =
          between(0, 9) == 0 ? between(0, 4) : keys + between(0, 2) * between(0, 500);
      add_request(between(0, most_tokens), kv_len, between(0, request - 1),
                  keys * between(1, 7) / 6);
      if (between(0, 19) == 0 && kv_len > 0) rows_.back()[rows_.back().size() / 2] = next_page_++;
    }
    if (const auto partitions = plan(); !partitions.empty()) {
      expect_right(partitions);
      ++stacked;
    }
  }
  EXPECT_GT(stacked, 75);
}

TEST_F(StackedPlan, BothLevelsOfRolloutsAreReadOnceAndSpreadEvenly) {
  add_request(1, 640);  // It shares too little to matter.
  add_request(1, 2048 + 8192 + 64, 0, 64);
  for (int request = 2; request <= 64; ++request) {
    const bool starts_task = request <= 8;
    add_request(1, 2048 + 8192 + 64, starts_task ? 1 : (request - 1) % 8 + 1,
                starts_task ? 2048 : 2048 + 8192);
  }
  const auto partitions = plan();
  expect_right(partitions);
  constexpr int kTiles = 10 + 16 * 32 + 16 * 128 + 64;
  int all = 0;
  for (const auto& pieces : partitions) {
    all += tiles_in(pieces);
    EXPECT_LE(tiles_in(pieces), kTiles / 132 + 4);
  }
  EXPECT_EQ(all, kTiles);
}

TEST_F(StackedPlan, TheUnitsOfAGroupStartAtTheSameKeys) {
  for (int request = 0; request < 32; ++request) {
    add_request(1, 65536 + 100, 0, request > 0 ? 65536 : 0);
  }
  std::map<int, int> starts;
  for (const auto& pieces : plan()) {
    if (pieces.size() == 1 && pieces[0].is_reread != 0) ++starts[pieces[0].key_begin];
  }
  EXPECT_GE(std::ranges::count(starts, 8, &std::pair<const int, int>::second), 15);
}

TEST_F(StackedPlan, LittleSharingAndBadMetadataKeepThePlainPlan) {
  add_request(1, 30000);
  for (int request = 1; request < 8; ++request) add_request(1, 30000, 0, 512);
  EXPECT_TRUE(plan().empty());
  for (int request = 0; request < 24; ++request) add_request(1, 30000, 0, 30000);
  EXPECT_FALSE(plan().empty());
  for (int* entry : {&kv_lens_[3], &q_indptr_[5]}) {
    const int right = std::exchange(*entry, -1);
    EXPECT_TRUE(plan().empty());
    *entry = right;
  }
}

}  // namespace
}  // namespace latentia::detail::gpu
