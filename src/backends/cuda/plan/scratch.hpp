// The room that every plan within a config's limits fits into.
#pragma once

#include <bit>
#include <climits>
#include <string>

#include "backends/cuda/plan/cuts.hpp"
#include "backends/cuda/plan/stacked_plan.hpp"

namespace latentia::detail::gpu {

inline int most_keys(const Config& config, const Batch& batch) {
  return static_cast<int>(
      std::min<std::int64_t>(batch.block_table.shape[1] * config.page_size, config.max_context));
}

// Stacking changes where a request's keys are cut, and it needs a token's rows to fit in a unit.
inline bool can_stack(const Config& config, const WorkShape& shape) {
  return shape.stacked_rows > 0 && config.heads <= shape.unit_rows && config.max_batch > 1 &&
         !config.batch_invariant && config.force_splits == 0;
}

// Capacities, and offsets into the scratch. The header is at 0 for every shape.
struct PlanScratch {
  std::int64_t unit_capacity, piece_capacity, split_capacity;
  std::int64_t partial_rows = 0;
  std::int64_t stacked_units = 0;
  std::size_t links = 0, stacked_tokens = 0;
  std::size_t first_pieces, pieces, split_pieces, requests, units, partial_lse, partial_out;
  std::size_t bytes = 0;

  PlanScratch(const Config& config, const WorkShape& shape) {
    const bool forced = config.force_splits != 0;
    const std::int64_t rows = std::int64_t{config.max_tokens} * config.heads;
    unit_capacity = rows / shape.unit_rows + config.max_batch;
    if (forced) {
      split_capacity = piece_capacity = unit_capacity * config.force_splits;
      partial_rows = config.force_splits > 1 ? rows * config.force_splits : 0;
    } else if (config.batch_invariant) {
      const std::int64_t batch = config.max_batch;
      const std::int64_t parts = std::min(InvariantCuts::kMostParts,
                                          (config.max_context - 1) / InvariantCuts::kStepKeys + 1);
      partial_rows = std::min(batch * InvariantCuts::most_partial_rows(config.heads), rows * parts);
      split_capacity = partial_rows / shape.unit_rows + batch * parts;
      piece_capacity = unit_capacity + split_capacity;
    } else {
      // A partition shares at most its first and its last unit with others.
      split_capacity = 2 * shape.partitions;
      piece_capacity = unit_capacity + shape.partitions;
      partial_rows = std::min(split_capacity * shape.unit_rows, rows * shape.partitions);
    }
    if (can_stack(config, shape)) make_room_to_stack(config, shape);
    if (std::max({rows, piece_capacity, partial_rows}) > INT_MAX / 2) {
      throw Error("max_tokens=" + std::to_string(config.max_tokens) +
                  " with heads=" + std::to_string(config.heads) + " and force_splits=" +
                  std::to_string(config.force_splits) + " needs more than 2^30 rows of scratch");
    }
    take(sizeof(PlanHeader));
    first_pieces = take(shape.partitions * sizeof(Piece));
    split_pieces = take(split_capacity * sizeof(SplitPiece));
    pieces = take(piece_capacity * sizeof(Piece));
    requests = take(config.max_batch * sizeof(RequestRecord));
    units = take(unit_capacity * sizeof(UnitRecord));
    if (stacked_units > 0) {
      links = take(std::min(config.max_batch, StackLimits::kRequests) * sizeof(PrefixLink));
      stacked_tokens =
          take(stacked_units * (shape.stacked_rows / config.heads) * sizeof(StackedToken));
    }
    partial_lse = take(partial_rows * sizeof(float));
    partial_out = take(partial_rows * config.latent_dim * element_bytes(config.dtype));
  }

  template <class Value>
  static Value* at(std::byte* scratch, std::size_t offset) {
    return reinterpret_cast<Value*>(scratch + offset);
  }

  [[nodiscard]] PlanView view(std::byte* scratch, const WorkShape& shape) const {
    return {at<PlanHeader>(scratch, 0),       at<Piece>(scratch, first_pieces),
            at<Piece>(scratch, pieces),       at<SplitPiece>(scratch, split_pieces),
            static_cast<int>(split_capacity), shape.signature()};
  }

  // Needs can_stack().
  [[nodiscard]] StackParams stack_params(std::byte* scratch, const Config& config,
                                         const WorkShape& shape, const Batch& batch,
                                         const TileCosts& costs) const {
    const auto integers = [](const TensorView& tensor) {
      return static_cast<const std::int32_t*>(tensor.data);
    };
    PlanView plan = view(scratch, shape);
    plan.signature |= PlanHeader::kStacked;
    return {.step = {.q_indptr = integers(batch.q_indptr),
                     .kv_lens = integers(batch.kv_lens),
                     .block_table = integers(batch.block_table),
                     .table_stride = batch.block_table.strides[0],
                     .page_size = Divisor(config.page_size),
                     .batch = static_cast<int>(batch.kv_lens.shape[0]),
                     .max_keys = most_keys(config, batch)},
            .plan = plan,
            .links = at<PrefixLink>(scratch, links),
            .tokens = at<StackedToken>(scratch, stacked_tokens),
            .unit_tokens = Divisor(shape.stacked_rows / config.heads),
            .merge_tokens = Divisor(shape.unit_rows / config.heads),
            .heads = config.heads,
            .partitions = shape.partitions,
            .max_tokens = config.max_tokens,
            .unit_capacity = static_cast<int>(stacked_units),
            .partial_capacity = static_cast<int>(partial_rows),
            .costs = costs,
            .causal = batch.causal,
            .is_forced = batch.always_shares};
  }

  // Huge limits get a coarser quantum, so that the kernel can add costs in 32 bits.
  [[nodiscard]] int quantum_shift(const WorkShape& shape, std::int64_t max_keys) const {
    const std::int64_t most_cost =
        unit_capacity * max_keys + piece_capacity * shape.piece_cost * shape.key_quantum;
    int shift = std::countr_zero(static_cast<unsigned>(shape.key_quantum));
    while (most_cost >> shift > INT_MAX / 4) ++shift;
    return shift;
  }

 private:
  // Each row has a part for each of its segments, and each cut adds one to a unit's rows. Room for
  // the worst case would be large, so a step that needs more than this keeps the plain plan.
  void make_room_to_stack(const Config& config, const WorkShape& shape) {
    constexpr std::int64_t kMostSegmentRows = 1 << 15;
    constexpr int kSegments = StackLimits::kLevels + 1;
    const std::int64_t tokens = std::min(config.max_tokens, StackLimits::kTokens);
    const std::int64_t rows =
        std::min(tokens * config.heads, std::int64_t{config.max_batch} * shape.unit_rows);
    stacked_units = std::min<std::int64_t>(kSegments * tokens, StackLimits::kUnits);
    partial_rows = std::max(
        partial_rows, std::min(kSegments * rows, kMostSegmentRows) +
                          2 * shape.partitions * std::min<std::int64_t>(rows, shape.stacked_rows));
    split_capacity = std::max(split_capacity, partial_rows / config.heads);
    piece_capacity = std::max(piece_capacity, stacked_units);
  }

  std::size_t take(std::size_t size) {
    constexpr std::size_t kAlignment = 256;
    const std::size_t offset = bytes;
    bytes += ceil_div(size, kAlignment) * kAlignment;
    return offset;
  }
};

}  // namespace latentia::detail::gpu
