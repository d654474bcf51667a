// How an indexer step is shared out over a Hopper GPU.
//
// A group is a few neighbouring tokens of one request, whose heads together fill the products'
// columns. A strip is 512 keys. The scorer writes a rank for each token and key, and the highest
// rank of each run of eight keys, to scratch; the selector reads them back.
//
// The scratch has a fixed size, so a large step takes several rounds of scorer and selector. The
// groups lie end to end by the scratch that they need, and a round takes those that start in its
// part of that line. Within a round, each worker scores an equal share of the strips.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/arithmetic.hpp"

namespace latentia::detail::hopper::indexer {

constexpr int kDim = 128;
constexpr int kPassColumns = 128;  // The heads, of one or more tokens, in one product.
constexpr int kPasses = 2;
constexpr int kStripKeys = 512;
constexpr int kRunKeys = 8;
constexpr int kStripRuns = kStripKeys / kRunKeys;

constexpr int group_tokens(int heads) { return kPasses * kPassColumns / heads; }

struct alignas(16) Group {
  int request;
  int first_token;
  int tokens;
  int later_tokens;  // Of the request, after the group's first.
  int length;        // Of the request, in tokens.
  int strips;        // Zero if every token keeps all that it sees.
  int first_strip;   // In the round's scratch, where each token has `strips` of them.
  int is_alone;      // Whether no other group reads the same keys.
};

// From strip `begin` of one group to just before strip `end` of the same or a later one.
struct alignas(16) Share {
  Group first;  // A copy, which saves the worker a dependent load.
  int first_group;
  int begin;
  int last_group;
  int end;
};

// A token that no request owns has no keys.
struct alignas(16) Row {
  int request = 0;
  int q_end = 0;
  int length = 0;
  int first_strip = 0;
};

struct PlanView {
  int* rounds;        // How many have any tokens.
  int* round_tokens;  // Each round's first token, and then one past the last round's.
  Share* shares;      // By round, then by worker.
  Group* groups;
  Row* rows;
};

// What both kernels of a round read.
struct Round {
  PlanView plan;
  std::uint32_t* ranks;
  std::uint32_t* run_ranks;
  int index;
  int tokens;
  int ratio;
};

}  // namespace latentia::detail::hopper::indexer
