// The planner: one block that turns lengths into the pieces of piece.cuh.
//
// It lays the units end to end by cost and cuts that line into equal shares. Where it costs little
// more, it deals equal parts of units, or whole units, round the partitions instead, so that no
// partition starts more pieces than it must. With batch invariance the cuts are given
// (InvariantCuts), and each piece goes to the share in which its middle lies.
#pragma once

#include <climits>
#include <cub/block/block_scan.cuh>

#include "backends/cuda/plan/piece.cuh"
#include "backends/cuda/ptx/divisor.cuh"
#include "backends/cuda/ptx/primitives.cuh"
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
  __host__ __device__ static int most_partial_rows(int heads) {
    return min(kMostParts * heads, 4096);
  }

  __device__ static int steps(int kv_len) { return max(kv_len - 1, 0) / kStepKeys + 1; }

  // Short parts serve a request that is alone on the GPU, and long ones a full batch, the more so
  // the more rows each writes. The square root balances the two losses.
  __device__ static int parts(int kv_len, int rows, int heads) {
    const float longest = rows <= 32 ? 8 : rows <= 64 ? 12 : 16;
    const auto all = static_cast<float>(steps(kv_len));
    const float length = fminf(ceilf(sqrtf(all * static_cast<float>(rows) / 64)), longest);
    const int most_parts = min(most_partial_rows(heads) / rows, kMostParts);
    return max(1, min(static_cast<int>(ceilf(all / length)), most_parts));
  }

  __device__ static int first_key(int kv_len, int part, int parts) {
    const unsigned size = steps(kv_len) / static_cast<unsigned>(parts);
    const unsigned larger_parts = steps(kv_len) - size * parts;
    return min((part * size + min(part, larger_parts)) * kStepKeys, kv_len);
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
  bool causal;
  bool invariant;
};

class BlockPlanner {
 public:
  static constexpr int kThreads = 512;
  static constexpr int kSharedRecords = 1024;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    RequestRecord requests[kSharedRecords];
    UnitRecord units[kSharedRecords];
    int list_heads[WorkShape::kMaxPartitions];
    Scan::TempStorage scans[2];  // Taken in turn, which saves a barrier.
    int whole_share;
    int split_pieces;
    int partial_rows;
    int end_token;
  };

  __device__ BlockPlanner(const PlanParams& params, Shared& shared)
      : params_(params),
        shared_(shared),
        thread_(static_cast<int>(threadIdx.x)),
        requests_(params.batch <= kSharedRecords ? shared.requests : params.requests) {}

  __device__ void run() {
    static_assert(WorkShape::kMaxPartitions <= kThreads);
    shared_.list_heads[thread_] = Piece::kNone;
    if (thread_ == 0) {
      shared_.split_pieces = shared_.partial_rows = shared_.end_token = 0;
      shared_.whole_share = INT_MAX;
    }
    fetch_parameters(params_);
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    read_requests();
    choose_share(measure_units());
    count_parts();
    write_pieces();
    if (thread_ == 0) {
      const int first_token = params_.batch > 0 ? requests_[0].first_token : 0;
      *params_.plan.header = {params_.plan.signature, shared_.split_pieces, first_token,
                              shared_.end_token};
    }
  }

 private:
  // The sum of `value` over earlier threads and earlier calls; `total` carries the latter.
  __device__ int sum_before(int value, int& total) {
    int before;
    int sum;
    Scan(shared_.scans[scan_count_++ % 2]).ExclusiveSum(value, before, sum);
    before += total;
    total += sum;
    return before;
  }

  // The last record whose `first` is at most `index`.
  template <class Record>
  __device__ static int owner(const Record* records, int count, int Record::*first, int index) {
    int low = 0;
#pragma unroll 1
    for (int step = 1 << ((31 - __clz(count)) & ~1); step > 0; step >>= 2) {
      int passed = 0;  // Three reads at once halve the number of steps.
#pragma unroll
      for (int i = 1; i < 4; ++i)
        passed += low + i * step < count && records[low + i * step].*first <= index;
      low += passed * step;
    }
    return low;
  }

  __device__ int units_of(const RequestRecord& record) const {
    const int rows = (record.q_end - record.first_token) * params_.heads.value();
    return params_.unit_rows.quotient(rows + params_.unit_rows.value() - 1);
  }

  __device__ void read_requests() {
    bool is_usual = true;
    bool is_ordered = true;
#pragma unroll 1
    for (int request = thread_; request < params_.batch; request += kThreads) {
      RequestRecord record{request, params_.q_indptr[request], params_.q_indptr[request + 1],
                           params_.kv_lens[request]};
      if (record.kv_len < 0 || record.kv_len > params_.max_keys) {
        report(params_.fault, FaultKind::kv_len, request, record.kv_len);
        record.kv_len = 0;
      }
      is_ordered &= RequestRows{record.first_token, record.q_end}.lies_within(params_.max_tokens);
      is_usual &= is_ordered && units_of(record) == 1;
      requests_[request] = record;
      if (request == params_.batch - 1) shared_.end_token = record.q_end;
    }
    unit_count_ = params_.batch;
    units_are_requests_ = __syncthreads_and(is_usual);
    if (units_are_requests_) return;
    if (!__syncthreads_and(is_ordered)) {
      if (thread_ == 0) repair_ranges();
      __syncthreads();
    }
    unit_count_ = 0;
#pragma unroll 1
    for (int request = thread_; request - thread_ < params_.batch; request += kThreads) {
      const bool exists = request < params_.batch;
      const int first_unit = sum_before(exists ? units_of(requests_[request]) : 0, unit_count_);
      if (exists) requests_[request].first_unit = first_unit;
    }
    __syncthreads();
  }

  // Applies the rule for a bad q_indptr. Rows without an owner always follow a request that claims
  // none. That request is given those rows and no keys, so that they are written as empty.
  __device__ void repair_ranges() {
    int claimed = 0;
#pragma unroll 1
    for (int request = 0; request < params_.batch; ++request) {
      const auto queries = RequestRows::read(params_.q_indptr, request, params_.batch);
      if (!queries.lies_within(params_.max_tokens)) {
        report(params_.fault, FaultKind::q_indptr, request, queries.end);
      }
      const RequestRows owned = queries.owned(params_.max_tokens, claimed);
      if (request > 0 && owned.begin > claimed) requests_[request - 1].q_end = owned.begin;
      RequestRecord& record = requests_[request];
      record = {request, owned.begin, owned.end, owned.size() > 0 ? record.kv_len : 0};
      claimed = owned.end;
    }
    shared_.end_token = claimed;
  }

  // The fields that all pieces of a unit share.
  __device__ Piece describe(int unit, int request) const {
    const RequestRecord record = requests_[request];
    const int heads = params_.heads.value();
    const int unit_rows = params_.unit_rows.value();
    Piece piece{};
    piece.table = params_.block_table + request * params_.table_stride;
    piece.request = request;
    piece.q_end = record.q_end;
    piece.first_row = record.first_token * heads + (unit - record.first_unit) * unit_rows;
    piece.rows = min(unit_rows, record.q_end * heads - piece.first_row);
    piece.key_end = record.kv_len;
    piece.visible_offset = params_.causal ? record.kv_len - record.q_end + 1 : record.kv_len;
    const int tokens = record.q_end - record.first_token;
    piece.tree_begin = tokens <= kMaxTreeTokens ? record.kv_len - tokens : Piece::kNoTree;
    return piece;
  }

  __device__ int invariant_parts(int request) const {
    if (params_.force_splits != 0) return params_.force_splits;
    const RequestRecord record = requests_[request];
    const int heads = params_.heads.value();
    return InvariantCuts::parts(record.kv_len, (record.q_end - record.first_token) * heads, heads);
  }

  __device__ unsigned quanta(int keys) const {
    return (max(keys - 1, 0) >> params_.quantum_shift) + 1;
  }

  __device__ int measure_units() {
    units_ = unit_count_ <= kSharedRecords ? shared_.units : params_.units;
    int total_cost = 0;
#pragma unroll 1
    for (int unit = thread_; unit - thread_ < unit_count_; unit += kThreads) {
      int cost = 0;
      if (unit < unit_count_) {
        const int request = units_are_requests_
                                ? unit
                                : owner(requests_, params_.batch, &RequestRecord::first_unit, unit);
        const Piece piece = describe(unit, request);
        const int last_token = params_.heads.quotient(piece.first_row + piece.rows - 1);
        int keys = max(0, min(piece.key_end, piece.visible_offset + last_token));
        cost = params_.piece_cost;
        if (params_.invariant) {
          // Whole steps, so that a row meets the same tiles whichever rows share its unit.
          keys = min(InvariantCuts::steps(keys) * InvariantCuts::kStepKeys, piece.key_end);
          cost *= invariant_parts(request);
        }
        units_[unit].request = request;
        units_[unit].keys = keys;
        cost += static_cast<int>(quanta(keys));
      }
      most_cost_ = max(most_cost_, cost);
      const int start = sum_before(cost, total_cost);
      if (unit < unit_count_) units_[unit].first_quantum = start + params_.piece_cost;
    }
    return total_cost;
  }

  __device__ void choose_share(int total_cost) {
    const int partitions = params_.partitions.value();
    share_ = params_.partitions.quotient(total_cost + partitions - 1);
    cuts_the_line_ = params_.force_splits == 0 && !params_.invariant;
    if (!cuts_the_line_) return;
    // Cutting the line adds a piece to each share, and makes the merge longer by about as much.
    const int affordable = static_cast<int>(share_) + 2 * params_.piece_cost;
    if (unit_count_ > partitions) {
      const std::int64_t rounds = params_.partitions.quotient(unit_count_ + partitions - 1);
      cuts_the_line_ = __syncthreads_or(rounds * most_cost_ > affordable);
      if (!cuts_the_line_) share_ = affordable;
      return;
    }
    // A warp tries each size of part, from the largest that is affordable downwards.
    constexpr int kSizes = 8;
    const int warp = thread_ / kWarpThreads;
    const int size = affordable - params_.piece_cost - warp;
    if (warp < kSizes && size > 0) {
      unsigned parts = 0;
#pragma unroll 1
      for (int unit = thread_ % kWarpThreads; unit < unit_count_; unit += kWarpThreads) {
        parts += ceil_div<unsigned>(quanta(units_[unit].keys), size);
      }
      parts = __reduce_add_sync(kAllLanes, parts);
      if (parts <= partitions && thread_ % kWarpThreads == 0) atomicMin(&shared_.whole_share, size);
    }
    __syncthreads();
    cuts_the_line_ = shared_.whole_share == INT_MAX;
    if (!cuts_the_line_) share_ = shared_.whole_share;
  }

  __device__ int parts_of(UnitRecord& record) const {
    if (params_.invariant) return invariant_parts(record.request);
    if (params_.force_splits != 0) return params_.force_splits;
    const unsigned begin = cuts_the_line_ ? record.first_quantum : 0;
    record.first_partition = static_cast<int>(begin / share_);
    return static_cast<int>((begin + quanta(record.keys) - 1) / share_) - record.first_partition +
           1;
  }

  __device__ void count_parts() {
#pragma unroll 1
    for (int unit = thread_; unit - thread_ < unit_count_; unit += kThreads) {
      const int parts = unit < unit_count_ ? parts_of(units_[unit]) : 0;
      if (parts > 1) {
        // Atomics decide where things are stored and, below, in which order; never what is summed.
        UnitRecord& record = units_[unit];
        record.first_split_piece = atomicAdd(&shared_.split_pieces, parts);
        record.partial_row =
            atomicAdd(&shared_.partial_rows, parts * describe(unit, record.request).rows);
      }
      const int first_piece = sum_before(parts, piece_count_);
      if (unit < unit_count_) units_[unit].first_piece = first_piece;
    }
    __syncthreads();
  }

  // Fills in a piece's keys, and returns its partition.
  __device__ int place(Piece& piece, const UnitRecord& record, int index) const {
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
      const unsigned size = unit_quanta / piece.parts;
      const unsigned larger_parts = unit_quanta - size * piece.parts;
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

  __device__ int place_invariant(Piece& piece, const UnitRecord& record, int index) const {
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

  // Saves each decode part of a wait for memory, and costs the plan one. A step with more units
  // than partitions is too long to gain from that.
  __device__ int likely_page(const Piece& piece) const {
    if (unit_count_ > params_.partitions.value() || piece.key_begin >= piece.key_end)
      return Piece::kNone;
    return piece.table[params_.page_size.quotient(piece.key_begin)];
  }

  __device__ void write_pieces() {
#pragma unroll 1
    for (int index = thread_; index - thread_ < piece_count_; index += kThreads) {
      Piece piece{};
      int partition = 0;
      if (index < piece_count_) {
        const int unit = owner(units_, unit_count_, &UnitRecord::first_piece, index);
        const UnitRecord record = units_[unit];
        const int piece_end = unit + 1 < unit_count_ ? units_[unit + 1].first_piece : piece_count_;
        piece = describe(unit, record.request);
        piece.part = index - record.first_piece;
        piece.parts = piece_end - record.first_piece;
        partition =
            params_.invariant ? place_invariant(piece, record, index) : place(piece, record, index);
        piece.likely_page = likely_page(piece);
        piece.next = atomicExch(&shared_.list_heads[partition], index);
        if (piece.parts > 1) {
          piece.partial_row = record.partial_row;
          store_whole(params_.plan.split_pieces + record.first_split_piece + piece.part,
                      SplitPiece::of(piece));
        }
      }
      __syncthreads();
      // A later round may put another piece before this one.
      const bool is_first = shared_.list_heads[partition] == index;
      const bool is_last_round = index - thread_ + kThreads >= piece_count_;
      if (is_first) store_whole(params_.plan.first_pieces + partition, piece);
      if (index < piece_count_ && !(is_first && is_last_round)) {
        store_whole(params_.plan.pieces + index, piece);
      }
      if (!is_last_round) __syncthreads();
    }
    if (thread_ < params_.partitions.value() && shared_.list_heads[thread_] == Piece::kNone) {
      params_.plan.first_pieces[thread_].rows = 0;
    }
  }

  const PlanParams& params_;
  Shared& shared_;
  const int thread_;
  RequestRecord* const requests_;
  UnitRecord* units_ = nullptr;
  unsigned scan_count_ = 0;
  int unit_count_ = 0;
  int piece_count_ = 0;
  int most_cost_ = 0;   // Of this thread's units.
  unsigned share_ = 0;  // In quanta.
  bool units_are_requests_ = false;
  bool cuts_the_line_ = false;
};

}  // namespace latentia::detail::gpu
