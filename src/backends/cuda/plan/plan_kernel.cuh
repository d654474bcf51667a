// The planner: one block that turns lengths into the pieces of piece.hpp.
//
// It lays the units end to end by cost and cuts that line into equal shares. Where it costs little
// more, it deals equal parts of units, or whole units, round the partitions instead, so that no
// partition starts more pieces than it must. With batch invariance the cuts are given
// (InvariantCuts), and each piece goes to the share in which its middle lies.
//
// Requests that share pages find each other's keys in L2, if they read them at about the same time.
// Where many do, the planner accepts a worse balance in order to cut them all at the same keys.
#pragma once

#include <climits>
#include <cub/block/block_scan.cuh>

#include "backends/cuda/plan/cuts.hpp"
#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::gpu {

class BlockPlanner : UnitCutter {
 public:
  static constexpr int kThreads = 512;
  static constexpr int kSharedRecords = 1024;
  static constexpr int kProbeBuckets = 2 * kThreads;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  // Only a small batch is probed, which leaves room after its records.
  struct Probes {
    RequestRecord requests[kThreads];
    int pages[kThreads];
    int first_requests[kProbeBuckets];
  };

  struct Shared {
    union {
      RequestRecord requests[kSharedRecords];
      Probes probes;
    };
    UnitRecord units[kSharedRecords];
    int list_heads[WorkShape::kMaxPartitions];
    Scan::TempStorage scans[2];  // Taken in turn, which saves a barrier.
    int whole_share;
    int split_pieces;
    int partial_rows;
    int end_token;
  };

  __device__ BlockPlanner(const PlanParams& params, Shared& shared)
      : UnitCutter(params, params.batch <= kSharedRecords ? shared.requests : params.requests),
        shared_(shared),
        thread_(static_cast<int>(threadIdx.x)) {}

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
      if (thread_ == 0) {
        shared_.end_token = repair_ranges([this](int request, int end) {
          report(params_.fault, FaultKind::q_indptr, request, end);
        });
      }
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
        cost = measure(unit, request, units_[unit]);
      }
      most_cost_ = max(most_cost_, cost);
      const int start = sum_before(cost, total_cost);
      if (unit < unit_count_) units_[unit].first_quantum = start + params_.piece_cost;
    }
    return total_cost;
  }

  // Whether a third of the requests have the page of an earlier one, halfway along the mean
  // length, and the others' keys are too many to stay in L2 anyway.
  __device__ bool shares_many_pages(int total_cost) {
    const int batch = params_.batch;
    const bool is_long = params_.l2_quanta > 0 && total_cost > 2 * params_.l2_quanta;
    if (!is_long || !units_are_requests_ || batch < 2 || batch > kThreads) return false;
    const int key = (total_cost / batch - params_.piece_cost) / 2 << params_.quantum_shift;
    int page = -1;
    if (thread_ < batch && key < requests_[thread_].kv_len) {
      const std::int32_t* table = params_.block_table + thread_ * params_.table_stride;
      page = table[params_.page_size.quotient(key)];
      if (page == table[0]) page = -1;  // The pages may be assigned only after the plan.
    }
    shared_.probes.first_requests[thread_] = shared_.probes.first_requests[kThreads + thread_] =
        kThreads;
    shared_.probes.pages[thread_] = page;
    __syncthreads();
    constexpr unsigned kGoldenRatio = 0x9e3779b9U;
    int& first = shared_.probes.first_requests[__umulhi(page * kGoldenRatio, kProbeBuckets)];
    if (page >= 0) atomicMin(&first, thread_);
    __syncthreads();
    const int repeats =
        __syncthreads_count(page >= 0 && first < thread_ && shared_.probes.pages[first] == page);
    return 3 * repeats >= batch && total_cost / batch * (batch - repeats) > params_.l2_quanta;
  }

  __device__ void choose_share(int total_cost) {
    const int partitions = params_.partitions.value();
    share_ = params_.partitions.quotient(total_cost + partitions - 1);
    cuts_the_line_ = params_.force_splits == 0 && !params_.invariant;
    if (!cuts_the_line_) return;
    rereads_keys_ = shares_many_pages(total_cost);
    // Cutting the line adds a piece to each share, and makes the merge longer by about as much.
    const int affordable = static_cast<int>(share_) + 2 * params_.piece_cost;
    if (unit_count_ > partitions) {
      const std::int64_t rounds = params_.partitions.quotient(unit_count_ + partitions - 1);
      cuts_the_line_ = __syncthreads_or(rounds * most_cost_ > affordable);
      if (!cuts_the_line_) share_ = affordable;
      return;
    }
    // A warp tries each size of part, from the largest that is affordable downwards. For the sake
    // of L2 the other warps try sizes of up to a quarter more.
    constexpr int kSizes = 8;
    const int warp = thread_ / kWarpThreads;
    const int largest = affordable - params_.piece_cost;
    const int size =
        warp < kSizes ? largest - warp : largest + (warp - kSizes + 1) * ceil_div(largest, 32);
    if ((warp < kSizes || rereads_keys_) && size > 0) {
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
    aligns_parts_ = rereads_keys_ && !cuts_the_line_;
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
        piece.is_reread = rereads_keys_ && !aligns_parts_;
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

  Shared& shared_;
  const int thread_;
  UnitRecord* units_ = nullptr;
  unsigned scan_count_ = 0;
  int unit_count_ = 0;
  int most_cost_ = 0;  // Of this thread's units.
  bool units_are_requests_ = false;
  bool rereads_keys_ = false;
};

}  // namespace latentia::detail::gpu
