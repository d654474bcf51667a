// The planner's arithmetic: what a unit costs, and where it is cut. It needs no other thread, so
// the host can run it too. plan_kernel.cuh does the sums over units.
#pragma once

#include <cmath>

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/ptx/arithmetic.hpp"
#include "backends/cuda/ptx/divisor.hpp"
#include "backends/interface/kernel.hpp"
#include "base/request_rows.hpp"

namespace latentia::detail::gpu {

struct alignas(16) RequestRecord {
  int first_unit;
  int first_token;
  int q_end;
  int kv_len;
};

struct UnitRecord {
  int request;
  int keys;
  int first_quantum;  // Where its keys start on the line of costs.
  int first_partition;
  int first_piece;
  int first_split_piece;
  int partial_row;
};

// Where a request is cut, from its own size alone.
struct InvariantCuts {
  static constexpr int kStepKeys = 64;
  static constexpr int kMostParts = 128;

  // Of one request. It bounds the scratch.
  LATENTIA_HOST_DEVICE static int most_partial_rows(int heads) {
    return min(kMostParts * heads, 4096);
  }

  LATENTIA_HOST_DEVICE static int steps(int kv_len) { return max(kv_len - 1, 0) / kStepKeys + 1; }

  // Short parts serve a request that is alone on the GPU, and long ones a full batch, the more so
  // the more rows each writes. The square root balances the two losses.
  LATENTIA_HOST_DEVICE static int parts(int kv_len, int rows, int heads) {
    const float longest = rows <= 32 ? 8 : rows <= 64 ? 12 : 16;
    const auto all = static_cast<float>(steps(kv_len));
    const float length = fminf(ceilf(sqrtf(all * static_cast<float>(rows) / 64)), longest);
    const int most_parts = min(most_partial_rows(heads) / rows, kMostParts);
    return max(1, min(static_cast<int>(ceilf(all / length)), most_parts));
  }

  LATENTIA_HOST_DEVICE static int first_key(int kv_len, int part, int parts) {
    const unsigned size = steps(kv_len) / static_cast<unsigned>(parts);
    const unsigned larger_parts = steps(kv_len) - size * parts;
    return static_cast<int>(
        min((part * size + min(static_cast<unsigned>(part), larger_parts)) * kStepKeys,
            static_cast<unsigned>(kv_len)));
  }
};

struct PlanParams {
  PlanView plan;
  RequestRecord* requests;  // These two serve batches that outgrow shared memory.
  UnitRecord* units;
  FaultWord* fault;
  const std::int32_t* q_indptr;
  const std::int32_t* kv_lens;
  const std::int32_t* block_table;
  std::int64_t table_stride;
  Divisor heads;
  Divisor page_size;
  Divisor unit_rows;
  Divisor partitions;
  int quantum_shift;  // Large enough that all costs add up to less than 2^31.
  int piece_cost;
  int batch;
  int max_tokens;
  int max_keys;
  int force_splits;
  int l2_quanta;  // What L2 holds. Zero if the kernel would gain nothing from finding keys there.
  bool causal;
  bool invariant;
};

class UnitCutter {
 protected:
  LATENTIA_HOST_DEVICE UnitCutter(const PlanParams& params, RequestRecord* requests)
      : params_(params), requests_(requests) {}

  LATENTIA_HOST_DEVICE int units_of(const RequestRecord& record) const {
    const int rows = (record.q_end - record.first_token) * params_.heads.value();
    return params_.unit_rows.quotient(rows + params_.unit_rows.value() - 1);
  }

  // Applies the rule for a bad q_indptr. Rows without an owner always follow a request that claims
  // none. That request is given those rows and no keys, so that they are written as empty.
  // Returns the end of the last request.
  template <class Report>
  LATENTIA_HOST_DEVICE int repair_ranges(Report report_range) const {
    int claimed = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int request = 0; request < params_.batch; ++request) {
      const auto queries = RequestRows::read(params_.q_indptr, request, params_.batch);
      if (!queries.lies_within(params_.max_tokens)) {
        report_range(request, queries.end);
      }
      const RequestRows owned = queries.owned(params_.max_tokens, claimed);
      if (request > 0 && owned.begin > claimed) requests_[request - 1].q_end = owned.begin;
      RequestRecord& record = requests_[request];
      record = {request, owned.begin, owned.end, owned.size() > 0 ? record.kv_len : 0};
      claimed = owned.end;
    }
    return claimed;
  }

  // The fields that all pieces of a unit share.
  LATENTIA_HOST_DEVICE Piece describe(int unit, int request) const {
    const RequestRecord record = requests_[request];
    const int heads = params_.heads.value();
    const int unit_rows = params_.unit_rows.value();
    Piece piece{};
    piece.table = params_.block_table + request * params_.table_stride;
    piece.request = request;
    piece.first_row = record.first_token * heads + (unit - record.first_unit) * unit_rows;
    piece.rows = min(unit_rows, record.q_end * heads - piece.first_row);
    piece.key_end = record.kv_len;
    piece.set_mask(record.first_token, record.q_end, record.kv_len, params_.causal);
    return piece;
  }

  LATENTIA_HOST_DEVICE int invariant_parts(int request) const {
    if (params_.force_splits != 0) return params_.force_splits;
    const RequestRecord record = requests_[request];
    const int heads = params_.heads.value();
    return InvariantCuts::parts(record.kv_len, (record.q_end - record.first_token) * heads, heads);
  }

  LATENTIA_HOST_DEVICE unsigned quanta(int keys) const {
    return (max(keys - 1, 0) >> params_.quantum_shift) + 1;
  }

  // Fills in a unit's request and keys, and returns its cost in quanta.
  LATENTIA_HOST_DEVICE int measure(int unit, int request, UnitRecord& record) const {
    const Piece piece = describe(unit, request);
    const int last_token = params_.heads.quotient(piece.first_row + piece.rows - 1);
    int keys = max(0, min(piece.key_end, piece.visible_offset + last_token));
    int cost = params_.piece_cost;
    if (params_.invariant) {
      // Whole steps, so that a row meets the same tiles whichever rows share its unit.
      keys = min(InvariantCuts::steps(keys) * InvariantCuts::kStepKeys, piece.key_end);
      cost *= invariant_parts(request);
    }
    record.request = request;
    record.keys = keys;
    return cost + static_cast<int>(quanta(keys));
  }

  LATENTIA_HOST_DEVICE int parts_of(UnitRecord& record) const {
    if (params_.invariant) return invariant_parts(record.request);
    if (params_.force_splits != 0) return params_.force_splits;
    const unsigned begin = cuts_the_line_ ? record.first_quantum : 0;
    record.first_partition = static_cast<int>(begin / share_);
    return static_cast<int>((begin + quanta(record.keys) - 1) / share_) - record.first_partition +
           1;
  }

  // Fills in a piece's keys, and returns its partition.
  LATENTIA_HOST_DEVICE int place(Piece& piece, const UnitRecord& record, int index) const {
    const unsigned unit_quanta = quanta(record.keys);
    const unsigned part = piece.part;
    unsigned partition;
    unsigned begin;
    unsigned end;
    if (cuts_the_line_) {
      partition = record.first_partition + part;
      end = (partition + 1) * share_ - record.first_quantum;
      begin = part == 0 ? 0 : end - share_;
    } else {
      partition = index - params_.partitions.quotient(index) * params_.partitions.value();
      const unsigned size = aligns_parts_ ? share_ : unit_quanta / piece.parts;
      const unsigned larger_parts = aligns_parts_ ? 0 : unit_quanta - size * piece.parts;
      begin = part * size + min(part, larger_parts);
      end = begin + size + (part < larger_parts ? 1 : 0);
    }
    const auto key_at = [&](unsigned quantum) {
      return quantum < unit_quanta ? static_cast<int>(quantum << params_.quantum_shift)
                                   : record.keys;
    };
    piece.key_begin = key_at(begin);
    piece.key_end = key_at(end);
    return static_cast<int>(partition);
  }

  LATENTIA_HOST_DEVICE int place_invariant(Piece& piece, const UnitRecord& record,
                                           int index) const {
    const int kv_len = piece.key_end;
    piece.key_begin = min(InvariantCuts::first_key(kv_len, piece.part, piece.parts), record.keys);
    piece.key_end = min(InvariantCuts::first_key(kv_len, piece.part + 1, piece.parts), record.keys);
    const int partitions = params_.partitions.value();
    if (piece_count_ <= partitions) return index;
    const unsigned middle = record.first_quantum + piece.part * params_.piece_cost -
                            params_.piece_cost / 2 +
                            ((0U + piece.key_begin + piece.key_end) / 2 >> params_.quantum_shift);
    return min(static_cast<int>(middle / share_), partitions - 1);
  }

  const PlanParams& params_;
  RequestRecord* const requests_;
  int piece_count_ = 0;
  unsigned share_ = 0;  // In quanta.
  bool cuts_the_line_ = false;
  bool aligns_parts_ = false;  // Whether all units are cut at the same keys.
};

}  // namespace latentia::detail::gpu
