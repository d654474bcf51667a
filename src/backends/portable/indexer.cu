#include <algorithm>

#include "backends/cuda/ptx/launch.cuh"
#include "backends/portable/indexer_kernel.cuh"
#include "backends/portable/kernels.hpp"
#include "backends/portable/support.hpp"

namespace latentia::detail {
namespace gpu::portable {
namespace {

constexpr int kMaxParts = 32;
constexpr std::size_t kMostSharedBytes = buffer_bytes(kMaxGpuTopK) + query_bytes(kMaxIndexerHeads);
static_assert(kMostSharedBytes + sizeof(BestKeys::Shared) <= kSharedBytesLimit);

// Rows are cut into parts only as far as that gives this many blocks.
int most_part_blocks(const DeviceInfo& device) { return 2 * device.multiprocessors; }

std::size_t candidate_count(const IndexerConfig& config, const DeviceInfo& device) {
  return static_cast<std::size_t>(most_part_blocks(device)) * config.top_k;
}

// The candidates, and then the rows.
std::size_t scratch_bytes(const IndexerConfig& config, const DeviceInfo& device) {
  return sizeof(ScoredKey) * candidate_count(config, device) +
         sizeof(IndexerRow) * config.max_tokens;
}

Refusal limits(const IndexerConfig& config, const DeviceInfo& device) {
  if (Refusal reason = common_refusal(config, device)) return reason;
  if (config.dim > kMaxIndexerDim || config.dim % kSquare != 0) {
    return message("dim is ", config.dim, "; it must be a multiple of ", kSquare, " up to ",
                   kMaxIndexerDim);
  }
  const auto above = [](const char* name, int value, int most) {
    return message(name, " is ", value, "; it must be at most ", most);
  };
  if (config.heads > kMaxIndexerHeads) return above("heads", config.heads, kMaxIndexerHeads);
  if (config.top_k > kMaxGpuTopK) return above("top_k", config.top_k, kMaxGpuTopK);
  if (config.max_context > kMaxGpuIndexerContext)
    return above("max_context", config.max_context, kMaxGpuIndexerContext);
  return std::nullopt;
}

template <class Element>
auto score_kernel_for(const IndexerConfig& config) {
  return config.cache_format == CacheFormat::fp8 ? score_kernel<Element, true>
                                                 : score_kernel<Element, false>;
}

class Indexer final : public IndexerKernel {
 public:
  explicit Indexer(const IndexerContext& context)
      : context_(context),
        score_(context.config.dtype == DType::bfloat16
                   ? score_kernel_for<__nv_bfloat16>(context.config)
                   : score_kernel_for<__half>(context.config)) {
    // The limit belongs to the function, which indexers of other sizes share.
    load_kernel(describe_rows_kernel);
    load_kernel(score_, kMostSharedBytes);
    load_kernel(join_kernel, kMostSharedBytes);
  }

  // What is bad depends on the number of rows and pages, which only `select` knows.
  void plan(const IndexerBatch& /*batch*/, Stream /*stream*/) override {}

  void select(const IndexerBatch& batch, const SelectArgs& args, Stream stream) override {
    const IndexerConfig& config = context_.config;
    const int tokens = static_cast<int>(args.q.shape[0]);
    auto* candidates = reinterpret_cast<ScoredKey*>(context_.scratch);
    const IndexerParams params{
        .q_indptr = static_cast<const int*>(batch.q_indptr.data),
        .kv_lens = static_cast<const int*>(batch.kv_lens.data),
        .block_table = Strided<const int>(batch.block_table),
        .q = Strided<const std::byte>(args.q),
        .weights = Strided<const float>(args.weights),
        .picked = Strided<int>(args.picked),
        .keys = args.keys,
        .table_keys = batch.block_table.shape[1] * config.page_size,
        .requests = static_cast<int>(batch.kv_lens.shape[0]),
        .tokens = tokens,
        .heads = config.heads,
        .top_k = config.top_k,
        .ratio = batch.ratio,
        .max_context = config.max_context,
        .parts =
            std::clamp(most_part_blocks(context_.device) / std::max(tokens, 1), 1, int{kMaxParts}),
        .q_is_e4m3 = args.q.dtype == DType::uint8,
        .slots = args.slots,
        .rows =
            reinterpret_cast<IndexerRow*>(candidates + candidate_count(config, context_.device)),
        .candidates = candidates,
        .fault = context_.fault};
    launch(describe_rows_kernel, {dim3(params.requests + 1), kIndexerThreads}, params, stream);
    if (tokens == 0) return;
    const std::size_t buffer = buffer_bytes(config.top_k);
    launch(score_,
           {dim3(tokens, params.parts), kIndexerThreads, buffer + query_bytes(config.heads)},
           params, stream);
    if (params.parts > 1)
      launch(join_kernel, {dim3(tokens), kIndexerThreads, buffer}, params, stream);
  }

 private:
  IndexerContext context_;
  void (*score_)(IndexerParams);
};

}  // namespace
}  // namespace gpu::portable

IndexerEntry portable_indexer_entry() {
  using namespace gpu::portable;
  return {
      .traits = {.name = "portable_indexer",
                 .backend = "portable",
                 .operation = Operation::indexer,
                 .formats = kIndexerFormats},
      .limits = limits,
      .scratch_bytes = scratch_bytes,
      .create = [](const IndexerContext& context) { return std::make_unique<Indexer>(context); }};
}

}  // namespace latentia::detail
