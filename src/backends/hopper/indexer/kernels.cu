// The host's side of the Hopper indexer: what it can run, its scratch, and its launches.
#include <algorithm>

#include "backends/cuda/ptx/launch.cuh"
#include "backends/hopper/indexer/kernels.hpp"
#include "backends/hopper/indexer/plan.cuh"
#include "backends/hopper/indexer/scorer.cuh"
#include "backends/hopper/indexer/selector.cuh"
#include "base/message.hpp"

namespace latentia::detail {
namespace hopper::indexer {
namespace {

__global__ void __launch_bounds__(Planner::kThreads)
    plan_groups(const __grid_constant__ PlanParams params) {
  __shared__ Planner::Scan::TempStorage storage;
  Planner(params, storage).run();
}

Refusal limits(const IndexerConfig& config, const DeviceInfo& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU (compute capability 9.0)";
  if (config.dtype == DType::float32) return "dtype is float32; it takes bfloat16 or float16";
  if (config.dim != kDim) return message("dim is ", config.dim, "; it takes ", kDim);
  if (config.heads != 16 && config.heads != 32 && config.heads != 64) {
    return message("heads is ", config.heads, "; it takes 16, 32 or 64");
  }
  if (config.top_k > kMaxGpuTopK) {
    return message("top_k is ", config.top_k, "; it takes at most ", kMaxGpuTopK);
  }
  if (config.max_context > kMaxGpuIndexerContext) {
    return message("max_context is ", config.max_context, "; it takes at most ",
                   kMaxGpuIndexerContext);
  }
  return std::nullopt;
}

// Capacities, and offsets into the scratch.
struct Scratch {
  // 288 MiB. Each round costs a few microseconds, even one that finds no work.
  static constexpr std::int64_t kMostRoundStrips = 1 << 17;

  int workers, round_strips, max_rounds;
  std::size_t rounds, round_tokens, shares, groups, rows, requests, starts, ranks, run_ranks;
  std::size_t bytes = 0;

  Scratch(const IndexerConfig& config, const DeviceInfo& device) : workers(device.multiprocessors) {
    const std::int64_t row_strips = ceil_div(config.max_context, kStripKeys);
    const std::int64_t all_strips = row_strips * config.max_tokens;
    round_strips = static_cast<int>(std::min(all_strips, kMostRoundStrips));
    max_rounds = rounds_for(config.max_tokens, config.max_context);
    const std::int64_t group_count =
        std::int64_t{config.max_tokens} / group_tokens(config.heads) + config.max_batch;
    // A round's last group may reach past its end.
    const std::int64_t strips =
        std::min(all_strips, round_strips + group_tokens(config.heads) * row_strips);
    rounds = take<int>(1);
    round_tokens = take<int>(max_rounds + 1);
    shares = take<Share>(std::int64_t{max_rounds} * workers);
    groups = take<Group>(group_count);
    rows = take<Row>(config.max_tokens);
    requests = take<RequestRecord>(config.max_batch);
    starts = take<GroupStart>(group_count + 1);
    ranks = take<std::uint32_t>(strips * kStripKeys);
    run_ranks = take<std::uint32_t>(strips * kStripRuns);
  }

  // The host does not know the lengths, so it allows for the longest.
  [[nodiscard]] int rounds_for(std::int64_t tokens, int most_keys) const {
    return static_cast<int>((tokens - 1) * ceil_div(most_keys, kStripKeys) / round_strips + 1);
  }

  template <class Value>
  std::size_t take(std::int64_t count) {
    constexpr std::size_t kAlignment = 256;
    return std::exchange(bytes, bytes + ceil_div(count * sizeof(Value), kAlignment) * kAlignment);
  }
};

struct ScorerCode {
  void (*function)(ScoreParams);
  std::size_t shared_bytes;
};

template <int kHeads>
ScorerCode scorer_code(bool whole_slices) {
  if (whole_slices)
    return {score_keys<kHeads, true>, sizeof(typename Scorer<kHeads, true>::Shared)};
  return {score_keys<kHeads, false>, sizeof(typename Scorer<kHeads, false>::Shared)};
}

ScorerCode scorer_code(const IndexerConfig& config) {
  const bool whole_slices = config.page_size % kSliceKeys == 0;
  if (config.heads == 16) return scorer_code<16>(whole_slices);
  return config.heads == 32 ? scorer_code<32>(whole_slices) : scorer_code<64>(whole_slices);
}

// How the selector is launched. The picks do not depend on it.
struct SelectorShape {
  static constexpr int kThreadRuns = kThreadRanks / kRunKeys;
  // Over half of a multiprocessor's, or two blocks would pile up on the first that falls free.
  static constexpr std::size_t kLoneSharedBytes = 116 << 10;

  int threads;
  int spare_runs;
  int blocks;
  std::size_t shared_bytes;

  SelectorShape(int top_k, int tokens, int most_keys, int multiprocessors) {
    const bool is_lone = tokens <= multiprocessors;
    const int wanted_spare = top_k / 8;
    // A third level is slower than idle warps, unless these keep another block out.
    const int for_two_levels = std::min(ceil_div(most_keys, kThreadRanks * kRunKeys),
                                        is_lone ? kMostSelectorThreads : kLeastFullThreads);
    const int for_runs = ceil_div(top_k + (is_lone ? wanted_spare : 0), kThreadRuns);
    threads = std::min(std::max(for_two_levels, for_runs), ceil_div(most_keys, kThreadRanks));
    threads = std::clamp(ceil_div(threads, kWarpThreads) * kWarpThreads, TopRanks::kReaders,
                         kMostSelectorThreads);
    spare_runs = std::clamp(threads * kThreadRuns - top_k, 0, wanted_spare);
    blocks = std::min(tokens, kMostSelectorThreads / threads * multiprocessors);
    shared_bytes =
        is_lone ? kLoneSharedBytes : Selector::shared_bytes(top_k + spare_runs, most_keys);
    static_assert(Selector::shared_bytes(kMaxGpuTopK, kMaxGpuIndexerContext) <= kLoneSharedBytes);
  }
};

class HopperIndexer final : public IndexerKernel {
 public:
  explicit HopperIndexer(const IndexerContext& context)
      : context_(context),
        scratch_(context.config, context.device),
        scorer_(scorer_code(context.config)) {
    load_kernel(plan_groups);
    load_kernel(scorer_.function, scorer_.shared_bytes);
    load_kernel(select_keys, SelectorShape::kLoneSharedBytes);
  }

  void plan(const IndexerBatch& batch, Stream stream) override {
    const IndexerConfig& config = context_.config;
    const PlanParams params{.plan = plan_view(),
                            .requests = at<RequestRecord>(scratch_.requests),
                            .starts = at<GroupStart>(scratch_.starts),
                            .fault = context_.fault,
                            .q_indptr = static_cast<const std::int32_t*>(batch.q_indptr.data),
                            .kv_lens = static_cast<const std::int32_t*>(batch.kv_lens.data),
                            .batch = static_cast<int>(batch.kv_lens.shape[0]),
                            .max_tokens = config.max_tokens,
                            .max_length = max_length(batch),
                            .ratio = batch.ratio,
                            .top_k = config.top_k,
                            .group_tokens = group_tokens(config.heads),
                            .round_strips = scratch_.round_strips,
                            .max_rounds = scratch_.max_rounds,
                            .workers = scratch_.workers};
    launch(plan_groups, {.blocks = 1, .threads = Planner::kThreads}, params, stream);
  }

  void select(const IndexerBatch& batch, const SelectArgs& args, Stream stream) override {
    const int tokens = static_cast<int>(args.q.shape[0]);
    if (tokens == 0) return;
    const PagedKeys keys{args.keys.data,
                         args.keys.page_bytes,
                         std::int64_t{args.keys.page_size} * kDim,
                         Strided<const int>(batch.block_table),
                         Divisor(args.keys.page_size),
                         args.keys.pages};
    const Queries queries{Strided<const Chunk>(args.q), Strided<const float>(args.weights),
                          args.q.dtype};
    const int most_keys = max_length(batch) / batch.ratio;
    const int rounds = scratch_.rounds_for(tokens, most_keys);
    const SelectorShape selector(context_.config.top_k, tokens, most_keys, scratch_.workers);
    for (int index = 0; index < rounds; ++index) {
      const Round round{plan_view(),
                        at<std::uint32_t>(scratch_.ranks),
                        at<std::uint32_t>(scratch_.run_ranks),
                        index,
                        tokens,
                        batch.ratio};
      launch(scorer_.function,
             {.blocks = dim3(scratch_.workers),
              .threads = kScorerThreads,
              .shared_bytes = scorer_.shared_bytes,
              .start_early = true},
             ScoreParams{round, keys, queries}, stream);
      const SelectParams params{.round = round,
                                .keys = keys,
                                .picked = Strided<int>(args.picked),
                                .fault = context_.fault,
                                .top_k = context_.config.top_k,
                                .spare_runs = selector.spare_runs,
                                .slots = args.slots};
      launch(select_keys,
             {.blocks = dim3(selector.blocks),
              .threads = dim3(selector.threads),
              .shared_bytes = selector.shared_bytes,
              .start_early = true},
             params, stream);
    }
  }

 private:
  template <class Value>
  [[nodiscard]] Value* at(std::size_t offset) const {
    return reinterpret_cast<Value*>(context_.scratch + offset);
  }

  [[nodiscard]] PlanView plan_view() const {
    return {at<int>(scratch_.rounds), at<int>(scratch_.round_tokens), at<Share>(scratch_.shares),
            at<Group>(scratch_.groups), at<Row>(scratch_.rows)};
  }

  // The most tokens whose keys all lie within a row of the table.
  [[nodiscard]] int max_length(const IndexerBatch& batch) const {
    const std::int64_t limit = context_.config.max_context;
    const std::int64_t keys =
        std::min(batch.block_table.shape[1] * context_.config.page_size, limit);
    return static_cast<int>(std::min((keys + 1) * batch.ratio - 1, limit));
  }

  IndexerContext context_;
  Scratch scratch_;
  ScorerCode scorer_;
};

}  // namespace
}  // namespace hopper::indexer

IndexerEntry hopper_indexer_entry() {
  using namespace hopper::indexer;
  return {
      .traits = {.name = "hopper_indexer",
                 .backend = "hopper",
                 .operation = Operation::indexer,
                 .formats = {CacheFormat::fp8}},
      .limits = limits,
      .scratch_bytes = [](const IndexerConfig& config,
                          const DeviceInfo& device) { return Scratch(config, device).bytes; },
      .create =
          [](const IndexerContext& context) { return std::make_unique<HopperIndexer>(context); }};
}

}  // namespace latentia::detail
