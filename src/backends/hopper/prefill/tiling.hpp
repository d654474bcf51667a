// How prefill cuts a request into work items, and which item a ticket stands for. This is the
// arithmetic of schedule.cuh that needs no warp, so the host can run it too.
#pragma once

#include "backends/cuda/ptx/arithmetic.hpp"

namespace latentia::detail::hopper::prefill {

using namespace gpu;  // NOLINT(google-build-using-namespace): Hopper builds on the shared layer

constexpr int kTileRows = 128;

// One block's work item: a tile of one head's queries, and the keys that it attends to. Key
// positions count from the request's first key.
struct Work {
  static constexpr int kNoMore = -1;

  int steps;       // How many steps the cluster loads, or kNoMore when no work is left.
  int idle_steps;  // This many leading steps hold keys that only the cluster's other block sees.
  int head;
  int first_row;     // The tile's first row in q and out.
  int foreign_rows;  // This many leading rows of the tile lie before the request's first row.
  int kv_begin;      // The request's first row in k and v.
  int key_end;       // Where the first step's keys end. Later steps move towards key 0.
  int visible_keys;  // The keys that the tile's first row sees. If causal, each row adds one.
  int part, parts;   // Which part of the tile's keys this is, and how many parts there are.
  int first_slot;    // The scratch slot of the tile's first part.
};

struct Request {
  int q_begin, q_len, kv_begin, kv_len;
};

// How a request's work items map to tickets. Whole items come first and take one ticket each. Split
// items follow, and take one ticket for each part.
struct RequestPlan {
  Request request;
  int items, whole_items, parts, first_ticket, first_slot;
};

// `Params` gives the launch's `heads`, `cluster_blocks`, `clusters` and `causal`.
template <int kStepKeys, class Params>
class Tiling {
 public:
  LATENTIA_HOST_DEVICE explicit Tiling(const Params& params) : params_(params) {}

  [[nodiscard]] LATENTIA_HOST_DEVICE int item_rows() const {
    return kTileRows * params_.cluster_blocks;
  }

  // The number of work items for each head.
  [[nodiscard]] LATENTIA_HOST_DEVICE int tiles(const Request& request) const {
    const unsigned single = ceil_div<unsigned>(request.q_len, kTileRows);
    return static_cast<int>(params_.cluster_blocks == 1 ? single : ceil_div(single, 2U));
  }

  // The steps of the request's longest item.
  [[nodiscard]] LATENTIA_HOST_DEVICE int longest(const Request& request) const {
    return static_cast<int>(ceil_div<unsigned>(request.kv_len, kStepKeys));
  }

  [[nodiscard]] LATENTIA_HOST_DEVICE int shortest(const Request& request) const {
    if (!params_.causal) return longest(request);
    return max(0, longest(request) - (tiles(request) - 1) * (item_rows() / kStepKeys));
  }

  // Whether a request's items all have a similar length. There are then no short items to fill the
  // gaps that the long ones leave.
  [[nodiscard]] LATENTIA_HOST_DEVICE bool is_flat(const Request& request) const {
    return 2 * shortest(request) > longest(request);
  }

  // Writes the work of the cluster's block `rank`, if the ticket is one of this request's.
  LATENTIA_HOST_DEVICE void describe(const RequestPlan& plan, int ticket, int rank,
                                     Work& work) const {
    unsigned item = ticket - plan.first_ticket;
    const unsigned tickets = plan.whole_items + (plan.items - plan.whole_items) * plan.parts;
    if (item >= tickets) return;

    unsigned part = 0;
    unsigned parts = 1;
    if (item >= static_cast<unsigned>(plan.whole_items)) {
      const unsigned piece = item - plan.whole_items;
      parts = plan.parts;
      part = piece % parts;
      item = plan.whole_items + piece / parts;
      work.first_slot = (plan.first_slot + piece - part) * params_.cluster_blocks + rank * parts;
    }
    work.part = static_cast<int>(part);
    work.parts = static_cast<int>(parts);

    // A group has few heads, so that their keys stay in L2, but enough items for the short ones to
    // balance the long ones. Groups are counted from the request's last item, so that the group
    // that runs last is a full one.
    const Request& request = plan.request;
    const unsigned tile_count = tiles(request);
    const unsigned group_heads =
        is_flat(request) ? 1 : ceil_div<unsigned>(kGroupWaves * params_.clusters, tile_count);
    const unsigned from_end = plan.items - 1 - item;
    const unsigned first_head = from_end / (group_heads * tile_count) * group_heads;
    const unsigned heads = min(group_heads, params_.heads - first_head);
    const unsigned in_group = from_end - first_head * tile_count;
    work.head = static_cast<int>(first_head + in_group % heads);

    // Tiles and steps are laid out from the request's end, which aligns them with the diagonal.
    const int rows_after_item = static_cast<int>(tile_count - 1 - in_group / heads) * item_rows();
    const int key_end = max(0, request.kv_len - (params_.causal ? rows_after_item : 0));
    const unsigned item_steps = ceil_div<unsigned>(key_end, kStepKeys);
    const int first_step = static_cast<int>(item_steps * part / parts);
    const int steps = static_cast<int>(item_steps * (part + 1) / parts) - first_step;
    work.steps = steps;
    work.kv_begin = request.kv_begin;
    work.key_end = key_end - first_step * kStepKeys;

    const int rows_after_tile = rank * kTileRows;
    const int first_row = request.q_len - rows_after_item - rows_after_tile - kTileRows;
    work.first_row = request.q_begin + first_row;
    work.foreign_rows = max(0, -first_row);
    work.visible_keys = params_.causal ? key_end - rows_after_tile - kTileRows + 1 : key_end;
    const int masked_steps = params_.causal ? rows_after_tile / kStepKeys : 0;
    work.idle_steps =
        first_row <= -kTileRows ? steps : min(steps, max(0, masked_steps - first_step));
  }

 private:
  static constexpr int kGroupWaves = 2;

  const Params& params_;
};

}  // namespace latentia::detail::hopper::prefill
