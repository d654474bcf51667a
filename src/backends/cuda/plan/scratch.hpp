// The room that every plan within a config's limits fits into.
#pragma once

#include <bit>
#include <climits>
#include <string>

#include "backends/cuda/plan/cuts.hpp"

namespace latentia::detail::gpu {

// Capacities, and offsets into the scratch. The header is at 0 for every shape.
struct PlanScratch {
  std::int64_t unit_capacity, piece_capacity, split_capacity;
  std::size_t first_pieces, pieces, split_pieces, requests, units, partial_lse, partial_out;
  std::size_t bytes = 0;

  PlanScratch(const Config& config, const WorkShape& shape) {
    const bool forced = config.force_splits != 0;
    const std::int64_t rows = std::int64_t{config.max_tokens} * config.heads;
    unit_capacity = rows / shape.unit_rows + config.max_batch;
    std::int64_t partial_rows = 0;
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
    partial_lse = take(partial_rows * sizeof(float));
    partial_out = take(partial_rows * config.latent_dim * element_bytes(config.dtype));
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
  std::size_t take(std::size_t size) {
    constexpr std::size_t kAlignment = 256;
    const std::size_t offset = bytes;
    bytes += ceil_div(size, kAlignment) * kAlignment;
    return offset;
  }
};

}  // namespace latentia::detail::gpu
