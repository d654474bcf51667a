#include "latentia/indexer.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include "api/arguments.hpp"
#include "api/faults.hpp"
#include "api/new_cache.hpp"
#include "api/overlap.hpp"
#include "api/planning.hpp"
#include "api/self_check/indexer_trial.hpp"
#include "api/self_check/self_check.hpp"
#include "api/workspace.hpp"
#include "base/message.hpp"
#include "base/planners.hpp"
#include "dispatch/pool.hpp"
#include "dispatch/registry.hpp"

namespace latentia {

using namespace detail;

namespace {

// The first setting that names an indexer's kernel or back end wins.
KernelPool forced_pool(const IndexerConfig& config, const DeviceInfo& device,
                       std::string_view backend) {
  const Registry& registry = builtin_registry();
  KernelPool pool(Operation::indexer, registry.indexers, validated(config), device);
  const auto force = [&](const char* source, std::string_view name, bool is_for_all) {
    if (name.empty() || name == "auto") return;
    // A setting for all operations may name a kernel of attention, and then forces only that.
    if (is_for_all && has_kernel(registry.kernels, name)) return;
    if (!pool.names().contains(name)) refuse_name(source, name, pool.names());
    pool.force(source, name);
  };
  force("backend", backend, true);
  force("LATENTIA_INDEXER_BACKEND", environment("LATENTIA_INDEXER_BACKEND"), false);
  force("LATENTIA_BACKEND", environment("LATENTIA_BACKEND"), true);
  return pool;
}

std::int64_t rows_of(const IndexerConfig& config, const BatchShape& shape) {
  return std::int64_t{config.heads} * std::max(shape.max_q_len, 1);
}

}  // namespace

class Indexer::State {
 public:
  State(const IndexerConfig& config, const DeviceInfo& info, std::string_view backend,
        const std::optional<TensorView>& workspace)
      : config(config),
        info(info),
        device(info.device),
        pool(forced_pool(config, info, backend)),
        chosen(choose({})),
        ops(builtin_registry().ops_beside(device.type, entries[chosen].traits.backend)),
        arguments(device, config.dtype),
        cache_layout(layout_of(config)),
        layout(entries, config, info) {
    const CurrentDevice current(ops, device);
    if (!workspace) owned_memory = allocate(ops, layout.bytes());
    const auto bytes = static_cast<std::int64_t>(layout.bytes());
    void* memory =
        workspace ? arguments.bytes("workspace", *workspace, bytes).data : owned_memory.get();
    scratch = dense_view(memory, DType::uint8, device, {bytes});
    ops.load();
    build_kernels();
  }

  // The kernels that choose() can return. Past kMostRowsToFit the choice no longer changes.
  [[nodiscard]] std::set<std::size_t> reachable() const {
    std::set<std::size_t> found;
    for (int q_len = 1; q_len <= kMostRowsToFit / config.heads + 1; ++q_len) {
      if (const auto index = pool.choose(rows_of(config, {.max_q_len = q_len})))
        found.insert(*index);
    }
    return found;
  }

  // Builds every kernel that can be chosen, and forgets the plan.
  void build_kernels() {
    batch.reset();
    shape = {};
    kernels.clear();
    chosen = choose({});
    ops.zero(scratch.data, layout.bytes());
    fault = WorkspaceLayout::fault(scratch.data);
    kernels.resize(entries.size());
    for (const std::size_t index : reachable()) {
      kernels[index] = entries[index].create(
          {config, info, layout.scratch(scratch.data, Operation::indexer), fault});
    }
  }

  [[nodiscard]] std::size_t choose(const BatchShape& step) const {
    const std::optional<std::size_t> index = pool.choose(rows_of(config, step));
    if (!index) pool.refuse();
    return *index;
  }

  [[nodiscard]] IndexerKernel& kernel() const {
    return static_cast<IndexerKernel&>(*kernels[chosen]);
  }

  [[nodiscard]] Cache cache(const TensorView& keys, bool written) const {
    return arguments.cache("keys", keys, format_of(config), cache_layout, config.page_size,
                           written);
  }

  const std::vector<IndexerEntry>& entries = builtin_registry().indexers;
  const IndexerConfig config;
  const DeviceInfo info;
  const Device device;
  KernelPool pool;
  std::size_t chosen;
  const DeviceOps& ops;
  const Arguments arguments;
  const CacheLayout cache_layout;
  const WorkspaceLayout layout;

  std::shared_ptr<void> owned_memory;  // Declared before the kernels, so that it outlives them.
  FaultWord* fault = nullptr;
  std::vector<std::unique_ptr<Kernel>> kernels;  // By place in the registry.
  std::optional<IndexerBatch> batch;
  BatchShape shape;
  TensorView scratch;  // The workspace, for telling arguments apart from it.
  Planners planners;
  mutable std::mutex turn;  // Held by each call that touches the workspace or the plan.
};

template <IsIndexerConfig Settings>
std::size_t workspace_bytes(const Settings& config, Device device) {
  return workspace_bytes(config, builtin_registry().info(device));
}
template std::size_t workspace_bytes(const IndexerConfig&, Device);

std::size_t detail::workspace_bytes(const IndexerConfig& config, const DeviceInfo& device) {
  return WorkspaceLayout(builtin_registry().indexers, validated(config), device).bytes();
}

template <IsIndexerConfig Settings>
std::vector<KernelReport> explain(const Settings& config, Device device, const BatchShape& shape,
                                  std::string_view backend) {
  return explain(config, builtin_registry().info(device), shape, backend);
}
template std::vector<KernelReport> explain(const IndexerConfig&, Device, const BatchShape&,
                                           std::string_view);

std::vector<KernelReport> detail::explain(const IndexerConfig& config, const DeviceInfo& device,
                                          const BatchShape& shape, std::string_view backend) {
  return forced_pool(config, device, backend).report(rows_of(config, shape));
}

Indexer::Indexer(const IndexerConfig& config, Device device, std::string_view backend,
                 const std::optional<TensorView>& workspace)
    : state_(std::make_unique<State>(config, builtin_registry().info(device), backend, workspace)) {
}

Indexer::Indexer(Indexer&&) noexcept = default;
Indexer& Indexer::operator=(Indexer&&) noexcept = default;
Indexer::~Indexer() = default;

const IndexerConfig& Indexer::config() const { return state_->config; }

Device Indexer::device() const { return state_->device; }

Tensor Indexer::new_cache(std::int64_t pages) const {
  const State& state = *state_;
  return zeroed_cache(state.ops, state.device, state.cache_layout, pages, state.config.page_size);
}

void Indexer::append(const TensorView& keys, const TensorView& k, const TensorView& slots,
                     Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  AppendArgs args{
      .cache = state.cache(keys, true),
      .latent = state.arguments.input("k", k, {"[T, dim]", {kAnySize, state.config.dim}})};
  const std::int64_t tokens = args.latent.shape[0];
  require_at_most("k", tokens, "tokens", "the limit", Fault::kMaxIndex);
  args.rope = dense_view(nullptr, state.config.dtype, state.device, {tokens, 0});
  args.slots = state.arguments.indices("slots", slots, tokens);
  require_apart({{"keys", keys}, {"workspace", state.scratch}}, {{"k", k}, {"slots", slots}});
  const CurrentDevice current(state.ops, state.device);
  state.ops.append(args, state.fault, stream);
}

void Indexer::plan(const TensorView& q_indptr, const TensorView& kv_lens,
                   const TensorView& block_table, const IndexerPlanOptions& options,
                   Stream stream) {
  State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const Arguments& arguments = state.arguments;
  IndexerBatch batch{.q_indptr = arguments.indptr("q_indptr", q_indptr, state.config.max_batch),
                     .max_q_len = options.max_q_len,
                     .ratio = options.ratio};
  const std::int64_t requests = batch.q_indptr.shape[0] - 1;
  batch.kv_lens = arguments.plain("kv_lens", kv_lens, DType::int32, {"[B]", {requests}});
  batch.block_table =
      arguments.plain("block_table", block_table, DType::int32, {"[B, W]", {requests, kAnySize}});
  if (options.max_q_len < 0) fail("max_q_len is ", options.max_q_len, "; it must be zero or more");
  if (options.ratio < 1) fail("ratio is ", options.ratio, "; it must be 1 or more");
  require_apart({{"workspace", state.scratch}},
                {{"q_indptr", q_indptr}, {"kv_lens", kv_lens}, {"block_table", block_table}});

  const CurrentDevice current(state.ops, state.device);
  state.batch.reset();  // If the launch fails, the old plan may be half overwritten.
  state.shape = {static_cast<int>(requests), options.max_q_len};
  state.chosen = state.choose(state.shape);
  state.kernel().plan(batch, stream);
  state.batch = batch;
  state.planners.add_this_thread();
}

void Indexer::select(const TensorView& q, const TensorView& weights, const TensorView& keys,
                     const TensorView& picked, Picks picks, Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const IndexerConfig& config = state.config;
  const Arguments& arguments = state.arguments;
  if (!state.batch) fail("select has no plan; call plan first");
  state.planners.require_own_plan("Indexer");
  const Arguments queries(state.device, q.dtype == DType::uint8 ? q.dtype : config.dtype);
  SelectArgs args{
      .q = queries.input("q", q, {"[T, heads, dim]", {kAnySize, config.heads, config.dim}}),
      .keys = state.cache(keys, false),
      .slots = picks == Picks::slots};
  const std::int64_t tokens = args.q.shape[0];
  require_at_most("q", tokens, "tokens", "max_tokens", config.max_tokens);
  args.weights =
      arguments.plain("weights", weights, DType::float32, {"[T, heads]", {tokens, config.heads}});
  args.picked =
      arguments.plain_output("out", picked, DType::int32, {"[T, top_k]", {tokens, config.top_k}});
  require_apart({{"out", picked}, {"workspace", state.scratch}},
                {{"q", q},
                 {"weights", weights},
                 {"keys", keys},
                 {"q_indptr", state.batch->q_indptr},
                 {"kv_lens", state.batch->kv_lens},
                 {"block_table", state.batch->block_table}});
  const CurrentDevice current(state.ops, state.device);
  state.kernel().select(*state.batch, args, stream);
}

void Indexer::check() {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  throw_any_fault(state.ops, state.device, state.fault, state.config.max_context);
}

std::vector<KernelCheck> Indexer::self_check() {
  State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const CurrentDevice current(state.ops, state.device);
  checking::IndexerTrial trial(state.config, state.info, state.ops);
  const std::vector<KernelCheck> checks = checking::check_reachable(
      [&] { return state.reachable(); },
      [&](std::size_t index) { return trial.judge(state.entries[index]); }, state.pool);
  if (checking::any_failed(checks)) state.build_kernels();
  return checks;
}

std::string_view Indexer::kernel() const {
  const std::scoped_lock lock(state_->turn);
  return state_->entries[state_->chosen].traits.name;
}

std::string Indexer::explain() const {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  return message(name_of(state.device), " (", state.info.name, "), requests ", state.shape.requests,
                 ", max_q_len ", state.shape.max_q_len,
                 describe(state.pool.report(rows_of(state.config, state.shape))));
}

}  // namespace latentia
