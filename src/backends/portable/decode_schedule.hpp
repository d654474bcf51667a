// When the warps of a portable decode block load, score and sum each tile of keys.
//
// A team is four warps that attend 32 rows. It takes a tile in two phases, each of which starts at
// a barrier: it scores the keys, and then takes the softmax and sums the values. Given three stages
// or more, a block's second team runs one phase late, so that one team's products fill the tensor
// cores while the other takes its softmax or starts copies. The phases differ in length, so the
// teams wait for each other only at the bars:
//
//   first team    | score 0, sum 0   | score 1, sum 1   |
//   second team   |          score 0 | sum 0,   score 1 | sum 1
#pragma once

#include "base/host_device.hpp"

namespace latentia::detail::gpu::portable {

constexpr int kTeamRows = 32;
constexpr int kTeamWarps = 4;
constexpr int kMostTeams = 2;
constexpr int kBlockRows = kMostTeams * kTeamRows;
constexpr int kFewestStages = 2;
constexpr int kMostStages = 4;

struct DecodeSchedule {
  int teams;
  int stages;
  int key_bytes;  // The shared memory of all stages.
  bool is_staggered;
  // The first team would have less than a tile's time for its copies in a ring of three stages.
  int first_loading_team;

  [[nodiscard]] LATENTIA_HOST_DEVICE bool is_late(int team) const {
    return is_staggered && team == 1;
  }

  [[nodiscard]] LATENTIA_HOST_DEVICE bool is_early(int team) const {
    return is_staggered && team == 0;
  }

  [[nodiscard]] LATENTIA_HOST_DEVICE int rows_per_loading_warp() const {
    return teams - first_loading_team == 1 ? 8 : 4;
  }

  // A team copies its share of tile t + lead while it scores tile t. The late team is then still
  // reading the tile before the early team's.
  [[nodiscard]] LATENTIA_HOST_DEVICE int lead(int team) const {
    return stages - (is_early(team) ? 2 : 1);
  }
};

}  // namespace latentia::detail::gpu::portable
