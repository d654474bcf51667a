#include "latentia/attention.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "api/arguments.hpp"
#include "api/faults.hpp"
#include "api/new_cache.hpp"
#include "api/overlap.hpp"
#include "api/planning.hpp"
#include "api/self_check/self_check.hpp"
#include "api/workspace.hpp"
#include "backends/interface/current_device.hpp"
#include "base/message.hpp"
#include "base/planners.hpp"
#include "dispatch/dispatcher.hpp"

namespace latentia {

using namespace detail;

namespace {

constexpr std::int64_t kMaxTopK = 1 << 30;  // Padded to whole tiles, it stays within 32 bits.

}  // namespace

class Attention::State {
 public:
  State(const Registry& registry, const Config& config, Device device, const Dispatch& dispatch,
        const std::optional<TensorView>& workspace)
      : registry(registry),
        dispatcher(registry, validated(config), registry.info(device), dispatch),
        config(config),
        device(dispatcher.device().device),
        ops(dispatcher.ops()),
        arguments(this->device, config.dtype),
        cache_layout(layout_of(config)),
        layout(registry.kernels, config, dispatcher.device()) {
    dispatcher.require_runnable();
    const CurrentDevice current(ops, this->device);
    if (workspace) {
      const TensorView given =
          arguments.bytes("workspace", *workspace, static_cast<std::int64_t>(layout.bytes()));
      memory = given.data;
    } else {
      owned_memory = allocate(ops, layout.bytes());
      memory = owned_memory.get();
    }
    scratch =
        dense_view(memory, DType::uint8, this->device, {static_cast<std::int64_t>(layout.bytes())});
    ops.load();
    build_kernels();
  }

  // Builds every kernel that dispatch can reach, and forgets the plan.
  void build_kernels() {
    batch.reset();
    shape = {};
    kernels.clear();
    dispatcher.require_runnable();
    ops.zero(memory, layout.bytes());
    fault = WorkspaceLayout::fault(memory);
    kernels.resize(registry.kernels.size());
    for (const Operation operation : kAttentionOperations) {
      for (const std::size_t index : dispatcher.reachable(operation)) {
        kernels[index] = registry.kernels[index].create(
            {config, dispatcher.device(), layout.scratch(memory, operation), fault});
      }
      chosen[operation] = dispatcher.choose(operation);
    }
  }

  // The chosen kernel of an operation, if it takes the features that a call asks for.
  template <class Interface>
  [[nodiscard]] Interface& kernel(Operation operation, FeatureSet features = {}) const {
    if (kernels.empty()) dispatcher.require_runnable();
    const std::optional<std::size_t> index = chosen.at(operation);
    if (!index) dispatcher.refuse(operation);
    const KernelTraits& traits = registry.kernels[*index].traits;
    if (const Refusal reason = undeclared(traits, config.cache_format, features)) {
      fail(traits.name, " cannot run this call: ", *reason);
    }
    return static_cast<Interface&>(*kernels[*index]);
  }

  [[nodiscard]] std::string_view kernel_name(Operation operation) const {
    const std::scoped_lock lock(turn);
    const std::optional<std::size_t> index = chosen.at(operation);
    return index ? registry.kernels[*index].traits.name : "";
  }

  // For a call that moves bytes, and so needs no scale.
  [[nodiscard]] Cache unscaled_cache(const TensorView& view, bool written) const {
    return arguments.cache("cache", view, format_of(config.cache_format), cache_layout,
                           config.page_size, written);
  }

  [[nodiscard]] Cache cache(const CacheView& pool, bool written) const {
    Cache checked = unscaled_cache(pool.rows, written);
    checked.scale = arguments.scale(pool.scale, format_of(config.cache_format));
    return checked;
  }

  // The latent and rotary rows of some tokens.
  [[nodiscard]] std::pair<TensorView, TensorView> rows(const TensorView& latent,
                                                       const TensorView& rope, bool written) const {
    const auto check = written ? &Arguments::output : &Arguments::input;
    const TensorView first =
        (arguments.*check)("latent", latent, {"[T, latent_dim]", {kAnySize, config.latent_dim}});
    const TensorView second =
        (arguments.*check)("rope", rope, {"[T, rope_dim]", {first.shape[0], config.rope_dim}});
    return {first, second};
  }

  [[nodiscard]] AppendArgs append_args(const CacheView& pool, const TensorView& latent,
                                       const TensorView& rope, const TensorView& slots,
                                       bool in_place) const {
    AppendArgs args{.cache = cache(pool, true)};
    std::tie(args.latent, args.rope) = rows(latent, rope, in_place);
    require_at_most("latent", args.latent.shape[0], "tokens", "the limit", Fault::kMaxIndex);
    args.slots = arguments.indices("slots", slots, args.latent.shape[0]);
    return args;
  }

  [[nodiscard]] Batch checked_batch(const TensorView& q_indptr, const TensorView& kv_lens,
                                    const TensorView& block_table,
                                    const std::optional<TensorView>& tree_mask) const {
    Batch checked{.q_indptr = arguments.indptr("q_indptr", q_indptr, config.max_batch)};
    const std::int64_t requests = checked.q_indptr.shape[0] - 1;
    checked.kv_lens = arguments.plain("kv_lens", kv_lens, DType::int32, {"[B]", {requests}});
    checked.block_table =
        arguments.plain("block_table", block_table, DType::int32, {"[B, W]", {requests, kAnySize}});
    if (tree_mask) {
      checked.tree_mask =
          arguments.plain("tree_mask", *tree_mask, DType::int64, {"[T]", {kAnySize}});
    }
    return checked;
  }

  [[nodiscard]] TensorView queries(const char* name, const TensorView& view, const char* spelling,
                                   std::int64_t width) const {
    const TensorView checked =
        arguments.input(name, view, {spelling, {kAnySize, config.heads, width}});
    require_at_most(name, checked.shape[0], "tokens", "max_tokens", config.max_tokens);
    return checked;
  }

  [[nodiscard]] DecodeArgs decode_args(const TensorView& q_latent, const TensorView& q_rope,
                                       const CacheView& pool, const Output& output) const {
    DecodeArgs args{.q_latent =
                        queries("q_latent", q_latent, "[T, heads, latent_dim]", config.latent_dim)};
    const std::int64_t tokens = args.q_latent.shape[0];
    args.q_rope = arguments.input(
        "q_rope", q_rope, {"[T, heads, rope_dim]", {tokens, config.heads, config.rope_dim}});
    args.cache = cache(pool, false);
    const char* spelling =
        config.rope_in_value ? "[T, heads, latent_dim + rope_dim]" : "[T, heads, latent_dim]";
    const Output result =
        arguments.result(output, {spelling, {tokens, config.heads, absorbed_value_dim(config)}});
    args.out = result.out;
    args.lse = result.lse;
    if (lse_features.contains(Feature::empty_lse)) args.empty_lse = -args.empty_lse;
    return args;
  }

  [[nodiscard]] KeyList key_list(const Cache& keys, const char* indices_name,
                                 const TensorView& indices, const char* lengths_name,
                                 const std::optional<TensorView>& lengths,
                                 std::int64_t tokens) const {
    KeyList list{keys, arguments.plain(indices_name, indices, DType::int32,
                                       {"[T, top_k]", {tokens, kAnySize}})};
    if (lengths)
      list.lengths = arguments.plain(lengths_name, *lengths, DType::int32, {"[T]", {tokens}});
    return list;
  }

  void refuse_rope_in_value(const char* call) const {
    if (config.rope_in_value) fail(call, " does not take rope_in_value; only sparse does");
  }

  const Registry& registry;
  Dispatcher dispatcher;
  const Config config;
  const Device device;
  const DeviceOps& ops;
  const Arguments arguments;

  const CacheLayout cache_layout;
  const WorkspaceLayout layout;
  std::shared_ptr<void> owned_memory;  // Declared before the kernels, so that it outlives them.
  void* memory = nullptr;
  TensorView scratch;  // The same memory, for telling arguments apart from it.
  FaultWord* fault = nullptr;
  std::vector<std::unique_ptr<Kernel>> kernels;  // By place in the registry.
  std::map<Operation, std::optional<std::size_t>> chosen;
  std::optional<Batch> batch;
  BatchShape shape;
  Planners planners;
  mutable std::mutex turn;  // Held by each call that touches the workspace or the plan.
  FeatureSet lse_features;  // What every decode and sparse call asks for.
};

void detail::use_positive_empty_lse(Attention& attention) {
  attention.state_->lse_features.insert(Feature::empty_lse);
}

std::size_t workspace_bytes(const Config& config, Device device) {
  return workspace_bytes(config, builtin_registry().info(device));
}

std::size_t detail::workspace_bytes(const Config& config, const DeviceInfo& device) {
  return WorkspaceLayout(builtin_registry().kernels, validated(config), device).bytes();
}

Attention::Attention(const Config& config, Device device, const Dispatch& dispatch,
                     const std::optional<TensorView>& workspace)
    : Attention(builtin_registry(), config, device, dispatch, workspace) {}

Attention::Attention(const Registry& registry, const Config& config, Device device,
                     const Dispatch& dispatch, const std::optional<TensorView>& workspace)
    : state_(std::make_unique<State>(registry, config, device, dispatch, workspace)) {}

Attention::Attention(Attention&&) noexcept = default;
Attention& Attention::operator=(Attention&&) noexcept = default;
Attention::~Attention() = default;

const Config& Attention::config() const { return state_->config; }

Device Attention::device() const { return state_->device; }

Tensor Attention::new_cache(std::int64_t pages) const {
  const State& state = *state_;
  return zeroed_cache(state.ops, state.device, state.cache_layout, pages, state.config.page_size);
}

void Attention::locate(const TensorView& q_indptr, const TensorView& kv_lens,
                       const TensorView& block_table, const TokenPlaces& places,
                       const LocateOptions& options, Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const Config& config = state.config;
  const Arguments& arguments = state.arguments;
  const Batch batch = state.checked_batch(q_indptr, kv_lens, block_table, options.tree_mask);
  const std::int64_t tokens =
      arguments.plain("positions", places.positions, DType::int32, {"[T]", {kAnySize}}).shape[0];
  require_at_most("positions", tokens, "tokens", "the limit", Fault::kMaxIndex);
  arguments.plain("slots", places.slots, DType::int64, {"[T]", {tokens}});
  if (places.requests)
    arguments.plain("requests", *places.requests, DType::int32, {"[T]", {tokens}});
  if (options.tree_mask && batch.tree_mask.shape[0] < tokens) {
    fail("tree_mask has ", batch.tree_mask.shape[0], " words; it must have ", tokens);
  }
  require_range("ranks", options.share.ranks, 1, kMaxInt32);
  require_range("rank", options.share.rank, 0, options.share.ranks - 1);
  require_range("interleave", options.share.interleave, 1, kMaxInt32);
  require_apart({{"positions", places.positions},
                 {"slots", places.slots},
                 {"requests", places.requests},
                 {"workspace", state.scratch}},
                {{"q_indptr", q_indptr},
                 {"kv_lens", kv_lens},
                 {"block_table", block_table},
                 {"tree_mask", options.tree_mask}});

  const auto integers = [](const TensorView& view) {
    return static_cast<std::int32_t*>(view.data);
  };
  const std::int64_t table_keys = batch.block_table.shape[1] * config.page_size;
  const LocateArgs args{
      .step = {integers(q_indptr), integers(kv_lens), static_cast<int>(kv_lens.shape[0]),
               static_cast<int>(tokens)},
      .block_table = integers(batch.block_table),
      .table_stride = batch.block_table.strides[0],
      .page_size = config.page_size,
      .most_keys = static_cast<int>(std::min<std::int64_t>(table_keys, config.max_context)),
      .tree_mask = static_cast<const std::uint64_t*>(batch.tree_mask.data),
      .share = options.share,
      .requests = places.requests ? integers(*places.requests) : nullptr,
      .positions = integers(places.positions),
      .slots = static_cast<std::int64_t*>(places.slots.data)};
  const CurrentDevice current(state.ops, state.device);
  state.ops.locate(args, state.fault, stream);
}

void Attention::append(const CacheView& cache, const TensorView& latent, const TensorView& rope,
                       const TensorView& slots, Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const AppendArgs args = state.append_args(cache, latent, rope, slots, false);
  require_apart({{"cache", cache.rows}, {"workspace", state.scratch}},
                {{"latent", latent}, {"rope", rope}, {"slots", slots}, {"scale", cache.scale}});
  const CurrentDevice current(state.ops, state.device);
  state.ops.append(args, state.fault, stream);
}

void Attention::fused_append(const CacheView& cache, const TensorView& latent,
                             const TensorView& rope, const TensorView& slots,
                             const NormAndRotary& steps, Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const Config& config = state.config;
  const Arguments& arguments = state.arguments;
  FusedAppendArgs args{.append = state.append_args(cache, latent, rope, slots, true),
                       .norm_epsilon = steps.norm_epsilon,
                       .rotary_scale = steps.rotary_scale,
                       .rotary_style = steps.rotary_style};
  const std::int64_t tokens = args.append.latent.shape[0];
  args.q_rope = arguments.output("q_rope", steps.q_rope,
                                 {"[T, heads, rope_dim]", {tokens, config.heads, config.rope_dim}});
  args.positions = arguments.indices("positions", steps.positions, tokens);
  args.norm_weight =
      arguments.input("norm_weight", steps.norm_weight, {"[latent_dim]", {config.latent_dim}});
  if (!(steps.norm_epsilon >= 0)) {
    fail("norm_epsilon is ", steps.norm_epsilon, "; it must be zero or more");
  }
  if (steps.rotary_style != RotaryStyle::none) {
    if (config.rope_dim % 2 != 0) {
      fail("rope_dim is ", config.rope_dim, "; it must be even to be rotated in pairs");
    }
    args.inverse_frequencies =
        arguments.plain("inverse_frequencies", steps.inverse_frequencies, DType::float32,
                        {"[rope_dim / 2]", {config.rope_dim / 2}});
  }
  require_apart({{"q_rope", args.q_rope},
                 {"rope", rope},
                 {"latent", latent},
                 {"cache", cache.rows},
                 {"workspace", state.scratch}},
                {{"slots", slots},
                 {"scale", cache.scale},
                 {"positions", args.positions},
                 {"norm_weight", args.norm_weight},
                 {"inverse_frequencies", args.inverse_frequencies}});
  const CurrentDevice current(state.ops, state.device);
  state.ops.fused_append(args, state.fault, stream);
}

void Attention::gather(const CacheView& cache, const TensorView& block_table,
                       const TensorView& starts, const TensorView& kv_indptr,
                       const TensorView& latent, const TensorView& rope, Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  GatherArgs args{
      .cache = state.cache(cache, false),
      .kv_indptr = state.arguments.indptr("kv_indptr", kv_indptr, state.config.max_batch)};
  const std::int64_t requests = args.kv_indptr.shape[0] - 1;
  args.block_table = state.arguments.plain("block_table", block_table, DType::int32,
                                           {"[B, W]", {requests, kAnySize}});
  args.starts = state.arguments.plain("starts", starts, DType::int32, {"[B]", {requests}});
  std::tie(args.latent, args.rope) = state.rows(latent, rope, true);
  require_apart({{"rope", rope}, {"latent", latent}, {"workspace", state.scratch}},
                {{"cache", cache.rows},
                 {"scale", cache.scale},
                 {"block_table", block_table},
                 {"starts", starts},
                 {"kv_indptr", kv_indptr}});
  const CurrentDevice current(state.ops, state.device);
  state.ops.gather(args, state.fault, stream);
}

void Attention::keep_accepted(const TensorView& cache, const TensorView& block_table,
                              const TensorView& starts, const TensorView& accepted, Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const Arguments& arguments = state.arguments;
  KeepAcceptedArgs args{
      .cache = state.unscaled_cache(cache, true),
      .starts = arguments.plain("starts", starts, DType::int32, {"[B]", {kAnySize}})};
  const std::int64_t requests = args.starts.shape[0];
  require_at_most("starts", requests, "requests", "max_batch", state.config.max_batch);
  args.block_table =
      arguments.plain("block_table", block_table, DType::int32, {"[B, W]", {requests, kAnySize}});
  args.accepted = arguments.plain("accepted", accepted, DType::int64, {"[B]", {requests}});
  require_apart({{"cache", cache}, {"workspace", state.scratch}},
                {{"block_table", block_table}, {"starts", starts}, {"accepted", accepted}});
  const CurrentDevice current(state.ops, state.device);
  state.ops.keep_accepted(args, state.fault, stream);
}

void Attention::plan(const TensorView& q_indptr, const TensorView& kv_lens,
                     const TensorView& block_table, const PlanOptions& options, Stream stream) {
  State& state = *state_;
  state.refuse_rope_in_value("plan");
  const std::scoped_lock lock(state.turn);
  Batch batch = state.checked_batch(q_indptr, kv_lens, block_table, options.tree_mask);
  batch.causal = options.causal;
  batch.shared_prefixes = options.shared_prefixes;
  const std::int64_t requests = batch.kv_lens.shape[0];
  if (options.max_q_len < 0) fail("max_q_len is ", options.max_q_len, "; it must be zero or more");
  FeatureSet features;
  if (options.tree_mask) {
    features.insert(Feature::tree_mask);
    if (!options.causal)
      fail("tree_mask was given, but causal is false; a tree narrows the causal mask");
  }

  require_apart({{"workspace", state.scratch}}, {{"q_indptr", q_indptr},
                                                 {"kv_lens", kv_lens},
                                                 {"block_table", block_table},
                                                 {"tree_mask", options.tree_mask}});
  const CurrentDevice current(state.ops, state.device);
  state.batch.reset();  // If the launch fails, the old plan may be half overwritten.
  state.shape = {static_cast<int>(requests), options.max_q_len};
  state.chosen[Operation::decode] = state.dispatcher.choose(Operation::decode, state.shape);
  state.kernel<DecodeKernel>(Operation::decode, features).plan(batch, stream);
  state.batch = batch;
  state.planners.add_this_thread();
}

void Attention::decode(const TensorView& q_latent, const TensorView& q_rope, const CacheView& cache,
                       const Output& output, Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  state.refuse_rope_in_value("decode");
  if (!state.batch) fail("decode has no plan; call plan first");
  state.planners.require_own_plan("Attention");
  const DecodeArgs args = state.decode_args(q_latent, q_rope, cache, output);
  const TensorView& tree_mask = state.batch->tree_mask;
  if (tree_mask.rank != 0 && tree_mask.shape[0] < args.q_latent.shape[0]) {
    fail("q_latent has ", args.q_latent.shape[0], " tokens, but the plan's tree_mask has ",
         tree_mask.shape[0], "; it must have a word for each");
  }
  require_apart({{"out", output.out}, {"lse", output.lse}, {"workspace", state.scratch}},
                {{"q_latent", q_latent},
                 {"q_rope", q_rope},
                 {"cache", cache.rows},
                 {"scale", cache.scale},
                 {"q_indptr", state.batch->q_indptr},
                 {"kv_lens", state.batch->kv_lens},
                 {"block_table", state.batch->block_table},
                 {"tree_mask", tree_mask}});
  const CurrentDevice current(state.ops, state.device);
  state.kernel<DecodeKernel>(Operation::decode, state.lse_features)
      .decode(*state.batch, args, stream);
}

void Attention::sparse(const TensorView& q_latent, const TensorView& q_rope, const CacheView& cache,
                       const TensorView& indices, const Output& output, Stream stream) {
  sparse(q_latent, q_rope, cache, indices, output, SparseOptions{}, stream);
}

void Attention::sparse(const TensorView& q_latent, const TensorView& q_rope, const CacheView& cache,
                       const TensorView& indices, const Output& output,
                       const SparseOptions& options, Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const Arguments& arguments = state.arguments;
  FeatureSet features = state.lse_features;
  SparseArgs args{.decode = state.decode_args(q_latent, q_rope, cache, output)};
  const std::int64_t tokens = args.decode.q_latent.shape[0];
  auto& [first, second] = args.lists;
  first = state.key_list(args.decode.cache, "indices", indices, "lengths", options.lengths, tokens);
  if (options.lengths) features.insert(Feature::lengths);
  TensorView extra_cache;
  if (const std::optional<ExtraKeys>& extra = options.extra) {
    extra_cache = extra->cache;
    features.insert(Feature::extra);
    if (extra->lengths) features.insert(Feature::lengths);
    Cache keys =
        arguments.cache("extra's cache", extra->cache, format_of(state.config.cache_format),
                        state.cache_layout, kAnySize, false);
    keys.scale = first.cache.scale;
    second = state.key_list(keys, "extra's indices", extra->indices, "extra's lengths",
                            extra->lengths, tokens);
  }
  require_at_most("indices", std::int64_t{first.top_k()} + second.top_k(), "slots for a token",
                  "the limit", kMaxTopK);
  if (options.sinks) {
    features.insert(Feature::sinks);
    args.sinks =
        arguments.plain("sinks", *options.sinks, DType::float32, {"[heads]", {state.config.heads}});
  }
  if (options.max_logits) {
    features.insert(Feature::max_logits);
    args.max_logits = arguments.lse_output("max_logits", *options.max_logits, args.decode.out);
  }

  require_apart({{"out", output.out},
                 {"lse", output.lse},
                 {"max_logits", options.max_logits},
                 {"workspace", state.scratch}},
                {{"q_latent", q_latent},
                 {"q_rope", q_rope},
                 {"cache", cache.rows},
                 {"scale", cache.scale},
                 {"indices", indices},
                 {"lengths", options.lengths},
                 {"sinks", options.sinks},
                 {"extra's cache", extra_cache},
                 {"extra's indices", second.indices},
                 {"extra's lengths", second.lengths}});
  const CurrentDevice current(state.ops, state.device);
  state.kernel<SparseKernel>(Operation::sparse, features).sparse(args, stream);
}

void Attention::prefill(const TensorView& q, const TensorView& k_nope, const TensorView& k_rope,
                        const TensorView& v, const TensorView& q_indptr,
                        const TensorView& kv_indptr, const Output& output, bool causal,
                        Stream stream) {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const Config& config = state.config;
  const Arguments& arguments = state.arguments;
  state.refuse_rope_in_value("prefill");
  auto& kernel = state.kernel<PrefillKernel>(Operation::prefill);
  PrefillArgs args{
      .q = state.queries("q", q, "[T, heads, nope_dim + rope_dim]",
                         config.nope_dim + config.rope_dim),
      .k_nope = arguments.input(
          "k_nope", k_nope, {"[S, heads, nope_dim]", {kAnySize, config.heads, config.nope_dim}}),
      .q_indptr = state.arguments.indptr("q_indptr", q_indptr, state.config.max_batch),
      .causal = causal};
  const std::int64_t keys = args.k_nope.shape[0];
  args.k_rope = arguments.input("k_rope", k_rope, {"[S, rope_dim]", {keys, config.rope_dim}});
  args.v =
      arguments.input("v", v, {"[S, heads, value_dim]", {keys, config.heads, config.value_dim}});
  args.kv_indptr =
      arguments.plain("kv_indptr", kv_indptr, DType::int32, {"[B + 1]", {args.q_indptr.shape[0]}});
  const Output result = arguments.result(
      output, {"[T, heads, value_dim]", {args.q.shape[0], config.heads, config.value_dim}});
  args.out = result.out;
  args.lse = result.lse;
  require_apart({{"out", args.out}, {"lse", args.lse}, {"workspace", state.scratch}},
                {{"q", q},
                 {"k_nope", k_nope},
                 {"k_rope", k_rope},
                 {"v", v},
                 {"q_indptr", q_indptr},
                 {"kv_indptr", kv_indptr}});
  const CurrentDevice current(state.ops, state.device);
  kernel.prefill(args, stream);
}

void Attention::check() {
  const State& state = *state_;
  const std::scoped_lock lock(state.turn);
  throw_any_fault(state.ops, state.device, state.fault, state.config.max_context);
}

std::vector<KernelCheck> Attention::self_check() { return self_check(false); }

std::vector<KernelCheck> Attention::self_check(bool list_all) {
  State& state = *state_;
  const std::scoped_lock lock(state.turn);
  const CurrentDevice current(state.ops, state.device);
  std::vector<KernelCheck> checks =
      checking::self_check(state.registry, state.config, state.dispatcher);
  if (checking::any_failed(checks)) state.build_kernels();
  std::erase_if(checks, [list_all](const KernelCheck& one) {
    return !list_all && one.failure.empty() && one.operation != Operation::decode &&
           one.operation != Operation::prefill;
  });
  return checks;
}

std::string_view Attention::decode_kernel() const { return state_->kernel_name(Operation::decode); }

std::string_view Attention::sparse_kernel() const { return state_->kernel_name(Operation::sparse); }

std::string_view Attention::prefill_kernel() const {
  return state_->kernel_name(Operation::prefill);
}

std::string Attention::explain() const {
  const std::scoped_lock lock(state_->turn);
  return state_->dispatcher.describe(state_->shape);
}

}  // namespace latentia
