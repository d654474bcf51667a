// The host's side of Hopper's sparse attention.
#include <bit>
#include <optional>

#include "backends/cuda/sparse_planner.cuh"
#include "backends/hopper/decode/kernels.hpp"
#include "backends/hopper/decode/list_union.cuh"
#include "backends/hopper/decode/tiles.cuh"

namespace latentia::detail {
namespace hopper {
namespace {

__global__ void __launch_bounds__(ListUnion::kMostThreads)
    unite_lists(const __grid_constant__ UnionParams params) {
  extern __shared__ std::uint32_t union_memory[];
  __shared__ ListUnion::WarpCounts counts;
  const ListUnion list_union(params, union_memory);
  wait_for_previous_kernel();
  let_next_kernel_start();
  list_union.run(counts);
}

// Attends a prompt's tokens in groups, as list_union.hpp says.
class UnitedAttention {
 public:
  // Fewer tokens are likely those of a decode step, whose requests share no keys.
  static constexpr int kFewestTokens = 512;

  // The result of a token then depends on its neighbours' lists, within rounding.
  static bool serves(const Config& config, int rows) {
    return config.cache_format == CacheFormat::native && config.latent_dim >= kV4LatentDim &&
           rows <= kMostSwappedRows && config.heads <= rows && !config.batch_invariant &&
           config.max_tokens >= kFewestTokens;
  }

  static std::size_t scratch_bytes(const Config& config, const DeviceInfo& device) {
    return lists_at(config, device) + capacity(config) * sizeof(UnitedKey) +
           config.max_tokens * sizeof(int);
  }

  explicit UnitedAttention(const KernelContext& context)
      : config_(context.config),
        shape_(work_shape(context.device, kMostBlockRows)),
        planner_(context, shape_, kMostBlockRows),
        kernel_(wide_code<UnitedParams>(config_), shape_),
        united_(reinterpret_cast<UnitedKey*>(context.scratch + lists_at(config_, context.device))),
        lengths_(reinterpret_cast<int*>(united_ + capacity(config_))) {
    load_kernel(unite_lists, ListUnion::shared_bytes(table_bits(kMostUnitedEntries)));
  }

  // False, with nothing done, if the call would not gain.
  bool attend(const SparseArgs& args, Stream stream) const {
    const auto [decode, work] = planner_.params(args);
    const int tokens = decode.output.tokens;
    const int top_k = work.keys.top_k();
    if (tokens < kFewestTokens || top_k == 0) return false;
    const int group_tokens = std::min(kMostBlockRows / config_.heads, kMostUnitedTokens);
    if (top_k > kMostUnitedEntries / group_tokens) return false;
    const int entries = group_tokens * top_k;
    const int groups = ceil_div(tokens, group_tokens);
    // The scratch holds the unions of only so many groups. Full waves leave no unit to cut.
    int round_groups = static_cast<int>(capacity(config_) / entries);
    if (round_groups > shape_.partitions) round_groups -= round_groups % shape_.partitions;
    for (int group = 0; group < groups; group += round_groups) {
      const int count = std::min(round_groups, groups - group);
      const int first = group * group_tokens;
      const int end = std::min(first + count * group_tokens, tokens);
      launch(unite_lists,
             {.blocks = dim3(count),
              .threads = dim3(ListUnion::threads(entries)),
              .shared_bytes = ListUnion::shared_bytes(table_bits(entries)),
              .start_early = true},
             UnionParams{work.keys, united_, lengths_, Divisor(top_k), first, end, group_tokens,
                         table_bits(entries)},
             stream);
      const SparsePlan plan(shape_, group_tokens * config_.heads, count, entries, true);
      const UnitedParams params{.decode = decode.of_tokens(first, end),
                                .work = {plan, work.keys},
                                .united = united_,
                                .united_lengths = lengths_,
                                .united_stride = entries};
      kernel_.run(params, stream);
      planner_.finish(params.decode, plan, stream);
    }
    return true;
  }

 private:
  static int table_bits(int entries) { return std::max<int>(std::bit_width(2U * entries - 1), 3); }

  // Entries, for at most 2,112 tokens of 2,048 keys: two waves of the largest groups on 132 blocks.
  static std::int64_t capacity(const Config& config) {
    return std::min(config.max_tokens, 2112) * std::int64_t{2048};
  }

  static std::size_t lists_at(const Config& config, const DeviceInfo& device) {
    return SparsePlanner::scratch_bytes(config, work_shape(device, kMostBlockRows), kMostBlockRows);
  }

  Config config_;
  WorkShape shape_;
  SparsePlanner planner_;
  TileKernel<UnitedParams> kernel_;
  UnitedKey* united_;
  int* lengths_;
};

bool has_aligned_rows(const KeyList& list) {
  const auto start = reinterpret_cast<std::uintptr_t>(list.cache.data);
  return (start | list.cache.page_bytes) % kChunkBytes == 0;
}

// Attends each token on its own, in units of `rows` heads.
class ListedAttention {
 public:
  static std::size_t scratch_bytes(const Config& config, const DeviceInfo& device, int rows) {
    return SparsePlanner::scratch_bytes(config, work_shape(device, rows), config.heads);
  }

  ListedAttention(const KernelContext& context, int rows)
      : shape_(work_shape(context.device, rows)),
        planner_(context, shape_, context.config.heads),
        kernel_(code_for<ListedParams>(context.config, rows), shape_) {}

  void attend(const SparseArgs& args, Stream stream) const {
    const auto [decode, work] = planner_.params(args);
    // Tokens choose many of the same keys. In a single round all of them want those at once.
    const bool reads_once = decode.output.tokens <= shape_.partitions;
    kernel_.run({.decode = decode,
                 .work = work,
                 .has_aligned_rows = std::ranges::all_of(args.lists, has_aligned_rows),
                 .reads_once = reads_once},
                stream);
    planner_.finish(decode, work.plan, stream);
  }

 private:
  WorkShape shape_;
  SparsePlanner planner_;
  TileKernel<ListedParams> kernel_;
};

class HopperSparse final : public SparseKernel {
 public:
  static std::size_t scratch_bytes(const Config& config, const DeviceInfo& device, int rows) {
    return std::max({ListedAttention::scratch_bytes(config, device, rows),
                     ListedAttention::scratch_bytes(config, device, std::min(rows, kNarrowRows)),
                     UnitedAttention::serves(config, rows)
                         ? UnitedAttention::scratch_bytes(config, device)
                         : 0});
  }

  HopperSparse(const KernelContext& context, int rows)
      : usual_(context, rows), multiprocessors_(context.device.multiprocessors) {
    const Config& config = context.config;
    if (UnitedAttention::serves(config, rows)) united_.emplace(context);
    // Only an FP8 cache gives the same bits in units of every size.
    const bool keeps_bits = !config.batch_invariant || config.cache_format != CacheFormat::native;
    if (rows > kNarrowRows && keeps_bits) narrow_.emplace(context, kNarrowRows);
  }

  void sparse(const SparseArgs& args, Stream stream) override {
    if (united_ && united_->attend(args, stream)) return;
    (narrow_ && is_small(args) ? *narrow_ : usual_).attend(args, stream);
  }

 private:
  static constexpr int kNarrowRows = 32;

  // Narrow units read the keys more often, but start sooner and leave less to merge. They win while
  // a block has only a few tiles.
  [[nodiscard]] bool is_small(const SparseArgs& args) const {
    constexpr int kMostTiles = 6;
    const TensorView& queries = args.decode.q_latent;
    const std::int64_t units =
        queries.shape[0] * ceil_div<std::int64_t>(queries.shape[1], kNarrowRows);
    const int tiles = ceil_div(args.lists[0].top_k() + args.lists[1].top_k(), kTileKeys);
    return units <= multiprocessors_ && units * tiles <= kMostTiles * multiprocessors_;
  }

  ListedAttention usual_;
  std::optional<ListedAttention> narrow_;
  std::optional<UnitedAttention> united_;
  int multiprocessors_;
};

}  // namespace
}  // namespace hopper

std::vector<KernelEntry> hopper_sparse_entries() {
  return hopper::tile_entries<hopper::HopperSparse>(
      {.operation = Operation::sparse,
       .formats = {CacheFormat::native, CacheFormat::fp8, CacheFormat::fp8_block,
                   CacheFormat::fp8_v4},
       .features = kSparseFeatures | FeatureSet{Feature::batch_invariant}});
}

}  // namespace latentia::detail
