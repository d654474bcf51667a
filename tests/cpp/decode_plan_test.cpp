// The arithmetic of the GPU's decode planners and masks, run on the host.
#include <gtest/gtest.h>

#include <climits>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "backends/cuda/keys/mask.hpp"
#include "backends/cuda/plan/scratch.hpp"
#include "backends/cuda/plan/sparse_plan.hpp"

namespace latentia::detail::gpu {
namespace {

// Does in a loop what the planner's threads do with scans.
class SerialPlanner : UnitCutter {
 public:
  SerialPlanner(const PlanParams& params, std::vector<RequestRecord>& requests)
      : UnitCutter(params, requests.data()) {}

  using UnitCutter::repair_ranges;

  // Without `cut_the_line`, units are cut into equal parts of at most two shares.
  std::vector<Piece> plan(bool cut_the_line) {
    std::vector<UnitRecord> units;
    int total_cost = 0;
    for (int request = 0; request < params_.batch; ++request) {
      requests_[request].first_unit = static_cast<int>(units.size());
      for (int left = units_of(requests_[request]); left > 0; --left) {
        UnitRecord record{.first_quantum = total_cost + params_.piece_cost};
        total_cost += measure(static_cast<int>(units.size()), request, record);
        units.push_back(record);
      }
    }
    cuts_the_line_ = cut_the_line && params_.force_splits == 0 && !params_.invariant;
    share_ = ceil_div(total_cost, params_.partitions.value());
    if (!cut_the_line && !params_.invariant) share_ *= 2;
    for (UnitRecord& record : units) piece_count_ += parts_of(record);

    std::vector<Piece> pieces;
    int partial_rows = 0;
    for (int unit = 0; unit < std::ssize(units); ++unit) {
      const int parts = parts_of(units[unit]);
      for (int part = 0; part < parts; ++part) {
        Piece piece = describe(unit, units[unit].request);
        piece.part = part;
        piece.parts = parts;
        piece.partial_row = partial_rows;
        const int index = static_cast<int>(pieces.size());
        const int partition = params_.invariant ? place_invariant(piece, units[unit], index)
                                                : place(piece, units[unit], index);
        EXPECT_TRUE(0 <= partition && partition < params_.partitions.value());
        pieces.push_back(piece);
      }
      if (parts > 1) partial_rows += parts * pieces.back().rows;
    }
    return pieces;
  }
};

// For each row, the ranges of keys that it meets.
using Coverage = std::map<int, std::multiset<std::pair<int, int>>>;

// Where the ranges end, if they start at zero and have neither gaps nor overlaps; otherwise -1.
int covered_keys(const std::multiset<std::pair<int, int>>& ranges) {
  int covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin >= end) continue;
    if (begin != covered) return -1;
    covered = end;
  }
  return covered;
}

// No two partial results may share a row of the scratch, and all must fit.
void expect_to_fit(const std::vector<Piece>& pieces, const PlanScratch& scratch,
                   const Config& config) {
  const auto room = (scratch.bytes - scratch.partial_out) / (2 * config.latent_dim);
  std::vector<bool> is_taken(room);
  int split_pieces = 0;
  for (const Piece& piece : pieces) {
    if (piece.parts == 1) continue;
    ++split_pieces;
    for (int row = 0; row < piece.rows; ++row) {
      ASSERT_FALSE(is_taken.at(piece.partial_of(row)));
      is_taken[piece.partial_of(row)] = true;
    }
  }
  EXPECT_LE(split_pieces, scratch.split_capacity);
  EXPECT_LE(std::ssize(pieces), scratch.piece_capacity);
}

class DecodePlan : public testing::Test {
 protected:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  // Small values are as likely as large ones.
  int up_to_power(int bits) { return between(0, (1 << between(0, bits)) - 1); }

  WorkShape random_shape() {
    return {16 << between(0, 4), between(1, 132), 32 * between(1, 2), between(1, 2)};
  }

  std::mt19937 random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): the seed is fixed, to repeat.
};

TEST_F(DecodePlan, ADivisorDivides) {
  for (int round = 0; round < 2000; ++round) {
    const int value = 1 + up_to_power(30);
    for (const int number :
         {0, value - 1, value, INT_MAX, INT_MAX / value * value - 1, up_to_power(30)}) {
      ASSERT_EQ(Divisor(value).quotient(number), number / value) << number << " / " << value;
    }
  }
}

TEST_F(DecodePlan, EveryRowMeetsEachKeyThatItSeesOnce) {
  for (int round = 0; round < 200 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    const WorkShape shape = random_shape();
    Config config{.heads = 1 + up_to_power(7),
                  .max_batch = between(1, 8),
                  .max_tokens = 0,
                  .max_context = 1 << 30,
                  .batch_invariant = round % 4 == 2,
                  .force_splits = round % 4 == 3 ? between(1, 9) : 0};
    std::vector<RequestRecord> requests;
    for (int request = 0; request < config.max_batch; ++request) {
      const int first_token = std::exchange(config.max_tokens, config.max_tokens + up_to_power(3));
      requests.push_back(
          {0, first_token, config.max_tokens, up_to_power(round % 5 == 0 ? 30 : 16)});
    }
    const PlanScratch scratch(config, shape);
    const int shift = scratch.quantum_shift(shape, round % 5 == 0 ? 1 << 30 : 1 << 16);
    const PlanParams params{.heads = Divisor(config.heads),
                            .unit_rows = Divisor(shape.unit_rows),
                            .partitions = Divisor(shape.partitions),
                            .quantum_shift = shift,
                            .piece_cost = shape.piece_cost * shape.key_quantum >> shift,
                            .batch = config.max_batch,
                            .force_splits = config.force_splits,
                            .causal = between(0, 3) > 0,
                            .invariant = config.batch_invariant};
    const std::vector<Piece> pieces = SerialPlanner(params, requests).plan(round % 4 == 0);
    expect_to_fit(pieces, scratch, config);

    const Mask mask{.heads = params.heads};
    Coverage coverage;
    for (const Piece& piece : pieces) {
      ASSERT_TRUE(piece.key_begin == piece.key_end || piece.key_begin % shape.key_quantum == 0);
      for (int row = 0; row < piece.rows; ++row) {
        coverage[piece.first_row + row].emplace(piece.key_begin, mask.key_limit(piece, row));
      }
    }
    ASSERT_EQ(std::ssize(coverage), config.max_tokens * config.heads);
    for (const RequestRecord& request : requests) {
      for (int row = request.first_token * config.heads; row < request.q_end * config.heads;
           ++row) {
        const int hidden = params.causal ? request.q_end - 1 - row / config.heads : 0;
        ASSERT_EQ(covered_keys(coverage[row]), std::max(request.kv_len - hidden, 0));
      }
    }
  }
}

TEST_F(DecodePlan, RepairedRangesHaveNoGapsAndOnlyOwnersKeepTheirKeys) {
  constexpr int kRequests = 6, kTokens = 9, kKeys = 70;
  for (int round = 0; round < 2000; ++round) {
    std::vector<int> indptr(kRequests + 1);
    for (int entry = 0; entry <= kRequests; ++entry) {
      indptr[entry] = between(0, 3) == 0 ? between(-1, kTokens + 1) : entry + 1;
    }
    const PlanParams params{.q_indptr = indptr.data(), .batch = kRequests, .max_tokens = kTokens};
    std::vector<RequestRecord> records(kRequests, {.kv_len = kKeys});
    std::set<int> reported;
    const int end = SerialPlanner(params, records).repair_ranges([&](int request, int) {
      reported.insert(request);
    });
    RequestRows owned;
    for (int request = 0; request < kRequests; ++request) {
      const RequestRows range = RequestRows::read(indptr.data(), request, kRequests);
      owned = range.owned(kTokens, owned.end);
      const RequestRecord& record = records[request];
      ASSERT_EQ(reported.contains(request), !range.lies_within(kTokens));
      ASSERT_EQ(record.first_token, owned.begin);
      ASSERT_EQ(record.q_end, request + 1 < kRequests ? records[request + 1].first_token : end);
      ASSERT_EQ(record.kv_len, owned.size() > 0 ? kKeys : 0);
      ASSERT_TRUE(record.kv_len == 0 || record.q_end == owned.end);
    }
  }
}

TEST_F(DecodePlan, InvariantCutsDependOnTheRequestAlone) {
  for (int round = 0; round < 50; ++round) {
    const int heads = between(1, 16);
    const int keys = up_to_power(18);
    // The cuts of the last request, on a random GPU.
    const auto cuts = [&](std::vector<RequestRecord> requests) {
      const WorkShape shape = random_shape();
      const PlanParams params{.heads = Divisor(heads),
                              .unit_rows = Divisor(shape.unit_rows),
                              .partitions = Divisor(shape.partitions),
                              .quantum_shift = 6,
                              .piece_cost = shape.piece_cost,
                              .batch = static_cast<int>(requests.size()),
                              .causal = true,
                              .invariant = true};
      std::vector<int> ends;
      for (const Piece& piece : SerialPlanner(params, requests).plan(true)) {
        if (piece.request == params.batch - 1) ends.push_back(piece.key_end);
      }
      return ends;
    };
    ASSERT_EQ(cuts({{0, 0, 1, keys}}), cuts({{0, 0, 5, up_to_power(20)}, {0, 5, 6, keys}}));
  }
}

TEST_F(DecodePlan, SparsePiecesCoverEveryListOnce) {
  for (int round = 0; round < 100 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    const WorkShape shape = random_shape();
    const Config config{.heads = 1 + up_to_power(6),
                        .max_tokens = 1 + up_to_power(8),
                        .batch_invariant = round % 4 == 0};
    const int top_k = up_to_power(12);
    const SparsePlan plan(shape, config.heads, config.max_tokens, top_k, !config.batch_invariant);
    const auto keys_of = [&](int token) {
      return token % 3 == 0 ? token * 37 % (top_k + 1) : top_k;
    };
    std::vector<bool> is_taken(SparsePlan::most_partial_rows(shape, config.heads));
    int split_pieces = 0;
    Coverage coverage;
    for (int partition = 0; partition < shape.partitions; ++partition) {
      for (int step = plan.has_piece(0, partition) ? 0 : Piece::kNone; step != Piece::kNone;) {
        Piece piece = plan.piece_at(step, partition);
        plan.fit(piece, keys_of(piece.request));
        ASSERT_TRUE(piece.parts == 1 || !config.batch_invariant);
        split_pieces += piece.parts > 1 ? 1 : 0;
        for (int row = 0; row < piece.rows; ++row) {
          coverage[piece.first_row + row].emplace(piece.key_begin, piece.key_end);
          if (piece.parts == 1) continue;
          ASSERT_FALSE(is_taken.at(piece.partial_of(row)));
          is_taken[piece.partial_of(row)] = true;
        }
        step = piece.next;
      }
    }
    for (int index = 0; index < plan.line_pieces(); ++index) {
      split_pieces -= plan.line_piece(index).rows > 0 ? 1 : 0;
    }
    EXPECT_EQ(split_pieces, 0) << "the merge meets each part once";
    ASSERT_EQ(std::ssize(coverage), config.max_tokens * config.heads);
    for (const auto& [row, ranges] : coverage) {
      ASSERT_EQ(covered_keys(ranges), keys_of(row / config.heads));
    }
  }
}

TEST_F(DecodePlan, AMaskShowsTheKeysThatCausalityAndTheTreeAllow) {
  for (int round = 0; round < 200; ++round) {
    const int heads = between(1, 3);
    const int tokens = between(1, kMaxTreeTokens + 8);
    const int keys = between(0, 200);
    std::vector<KeySet> tree(tokens);
    for (KeySet& word : tree) word = std::uniform_int_distribution<KeySet>()(random_);
    const Mask mask{tree.data(), round % 4 == 0 ? 0 : tokens, Divisor(heads)};
    const PlanParams params{.heads = mask.heads,
                            .unit_rows = Divisor(256),
                            .partitions = Divisor(1),
                            .quantum_shift = 6,
                            .batch = 1,
                            .causal = true};
    std::vector<RequestRecord> requests{{0, 0, tokens, keys}};
    const Piece piece = SerialPlanner(params, requests).plan(true).at(0);
    const int row = between(0, piece.rows - 1);
    const bool is_tree = mask.tree_tokens > 0 && tokens <= kMaxTreeTokens;
    for (int key = 0; key < 256; ++key) {
      const int draft = key - (keys - tokens);
      const bool sees =
          draft <= row / heads && (!is_tree || draft < 0 || (tree[row / heads] >> draft & 1) != 0);
      const KeySet visible =
          mask.visible_keys(piece, row, key / 64 * 64, mask.hidden_tokens(piece, row));
      ASSERT_EQ((visible >> key % 64 & 1) != 0, sees) << "round " << round << ", key " << key;
      ASSERT_TRUE(sees || key >= mask.open_limit(piece, row));
    }
  }
}

}  // namespace
}  // namespace latentia::detail::gpu
