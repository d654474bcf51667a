// The self-check of the operations that write, read and move cached keys, and of the merge.
#include <algorithm>
#include <limits>
#include <numeric>

#include "api/self_check/compare.hpp"
#include "api/self_check/host_cache.hpp"
#include "api/self_check/self_check.hpp"
#include "backends/reference/cache_rows.hpp"
#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"
#include "base/message.hpp"
#include "latentia/attention.hpp"

namespace latentia::detail::checking {
namespace {

// One request's keys, which begin near the end of the last page and go on in earlier ones.
constexpr int kKeys = 8;

// An implementation of the operations, and the keys that it works on.
struct Side {
  const DeviceOps& ops;
  Arena arena;
  HostCache cache;
};

// Each method runs an operation on the device and on the reference, and adds up the differences.
class OpsTrial {
 public:
  OpsTrial(const Config& config, const DeviceOps& ops, Device device)
      : config_(config),
        start_(std::max(config.page_size - 3, 0)),
        pages_((start_ + kKeys - 1) / config.page_size + 1),
        tested_{ops, Arena(ops, device), HostCache(host_, config, pages_)},
        exact_{reference_ops(), Arena(), HostCache(host_, config, pages_)} {
    std::vector<std::int32_t> pages(pages_);
    std::iota(pages.rbegin(), pages.rend(), 0);
    table_ = host_.int32s(pages);
    table_ = dense_view(table_.data, DType::int32, {}, {1, pages_});
    for (int key = start_; key < start_ + kKeys; ++key) {
      slots_.push_back(pages[key / config.page_size] * config.page_size + key % config.page_size);
    }
    exact_.cache.randomise(host_, slots_);
    std::ranges::copy(bytes_of(exact_.cache.tensor()), bytes_of(tested_.cache.tensor()).begin());
  }

  // The keys are a tree's tokens, and a row of padding follows them.
  void locate() {
    constexpr int kTokens = kKeys + 1;
    const TensorView tree =
        host_.list<std::int64_t>(DType::int64, {1, 3, 5, 11, 19, 37, 69, 139, 0});
    const auto locate_on = [&](Side& side) {
      Arena& arena = side.arena;
      const auto upload = [&](const TensorView& host) {
        return static_cast<std::int32_t*>(arena.copy_of(host).data);
      };
      const TensorView positions = arena.copy_of(host_.poisoned(DType::int32, {kTokens}));
      const TensorView slots = arena.copy_of(host_.poisoned(DType::int64, {kTokens}));
      side.ops.locate({.step = {upload(host_.int32s({0, kKeys})),
                                upload(host_.int32s({start_ + kKeys})), 1, kTokens},
                       .block_table = upload(table_),
                       .table_stride = pages_,
                       .page_size = config_.page_size,
                       .most_keys = start_ + kKeys,
                       .tree_mask = static_cast<const std::uint64_t*>(arena.copy_of(tree).data),
                       .positions = static_cast<std::int32_t*>(positions.data),
                       .slots = static_cast<std::int64_t*>(slots.data)},
                      arena.fault(), nullptr);
      return std::pair(arena.values_of<std::int32_t>(positions),
                       arena.values_of<std::int64_t>(slots));
    };
    if (locate_on(tested_) != locate_on(exact_)) fail("a token has a wrong position or slot");
  }

  void append() {
    const TensorView latent = rows(config_.latent_dim), rope = rows(config_.rope_dim);
    for (Side* side : {&tested_, &exact_}) append_on(*side, latent, rope);
    compare_caches();
  }

  void fused_append() {
    const int rope_dim = config_.rope_dim;
    fused_append_in(RotaryStyle::none);
    if (rope_dim > 0 && rope_dim % 2 == 0) {
      fused_append_in(RotaryStyle::interleaved);
      fused_append_in(RotaryStyle::half_split);
    }
  }

  void gather() {
    const auto gather_on = [this](Side& side) {
      Arena& arena = side.arena;
      // The last row belongs to no request, and must be zeroed.
      const std::vector parts{host_.poisoned(config_.dtype, {kKeys + 1, config_.latent_dim}),
                              host_.poisoned(config_.dtype, {kKeys + 1, config_.rope_dim})};
      const GatherArgs args{.cache = side.cache.upload(arena),
                            .block_table = arena.copy_of(table_),
                            .starts = arena.copy_of(host_.int32s({start_})),
                            .kv_indptr = arena.copy_of(host_.int32s({0, kKeys})),
                            .latent = arena.copy_of(parts[0]),
                            .rope = arena.copy_of(parts[1])};
      side.ops.gather(args, arena.fault(), nullptr);
      arena.download(parts[0], args.latent);
      arena.download(parts[1], args.rope);
      return parts;
    };
    compare(gather_on(tested_), gather_on(exact_));
  }

  void keep_accepted() {
    for (Side* side : {&tested_, &exact_}) {
      Arena& arena = side->arena;
      const KeepAcceptedArgs args{
          .cache = side->cache.upload(arena),
          .block_table = arena.copy_of(table_),
          .starts = arena.copy_of(host_.int32s({start_})),
          .accepted = arena.copy_of(host_.list<std::int64_t>(DType::int64, {0b10101101}))};
      side->ops.keep_accepted(args, arena.fault(), nullptr);
      side->cache.download(arena, args.cache);
    }
    compare_caches();
  }

  void merge() {
    const auto outputs = [this] {
      return host_.normal(config_.dtype, {kKeys, config_.heads, config_.latent_dim});
    };
    const auto lses = [this] { return host_.normal(DType::float32, {kKeys, config_.heads}); };
    const Output a{outputs(), lses()}, b{outputs(), lses()};
    reference::fill(reference::at(b.lse, 0), -std::numeric_limits<double>::infinity());
    const auto merge_on = [&](Side& side) {
      Arena& arena = side.arena;
      const Output merged{outputs(), lses()};
      const MergeArgs args{arena.copy_of(a.out),      arena.copy_of(a.lse),
                           arena.copy_of(b.out),      arena.copy_of(b.lse),
                           arena.copy_of(merged.out), arena.copy_of(merged.lse)};
      side.ops.merge(args, nullptr);
      arena.download(merged.out, args.out);
      arena.download(merged.lse, args.lse);
      return merged;
    };
    const Output got = merge_on(tested_), exact = merge_on(exact_);
    require_close_logs("an LSE", got.lse, exact.lse);
    compare({got.out}, {exact.out});
  }

  // The largest relative error so far. Throws if the tested operation reported a fault.
  [[nodiscard]] double error() const {
    tested_.arena.require_no_fault();
    return error_;
  }

 private:
  TensorView rows(int width) { return host_.normal(config_.dtype, {kKeys, width}); }

  // The second token is skipped, so its slot keeps its old key.
  AppendArgs append_args(Side& side, const TensorView& latent, const TensorView& rope) {
    std::vector<std::int32_t> slots = slots_;
    slots[1] = -1;
    return {side.cache.upload(side.arena), side.arena.copy_of(latent), side.arena.copy_of(rope),
            side.arena.copy_of(host_.int32s(slots))};
  }

  void append_on(Side& side, const TensorView& latent, const TensorView& rope) {
    const AppendArgs args = append_args(side, latent, rope);
    side.ops.append(args, side.arena.fault(), nullptr);
    side.cache.download(side.arena, args.cache);
  }

  void fused_append_in(RotaryStyle style) {
    const std::vector inputs{rows(config_.latent_dim), rows(config_.rope_dim),
                             host_.normal(config_.dtype, {kKeys, config_.heads, config_.rope_dim})};
    const TensorView weight = host_.normal(config_.dtype, {config_.latent_dim});
    const TensorView frequencies = host_.normal(DType::float32, {config_.rope_dim / 2}, 0.3);
    const auto run_on = [&](Side& side) {
      Arena& arena = side.arena;
      const FusedAppendArgs args{
          .append = append_args(side, inputs[0], inputs[1]),
          .q_rope = arena.copy_of(inputs[2]),
          .positions = arena.copy_of(host_.int32s({0, 1, 2, 3, 9, 77, 500, 4096})),
          .norm_weight = arena.copy_of(weight),
          .inverse_frequencies = arena.copy_of(frequencies),
          .norm_epsilon = 0.1F,
          .rotary_scale = 1.25F,
          .rotary_style = style};
      side.ops.fused_append(args, arena.fault(), nullptr);
      side.cache.download(arena, args.append.cache);
      std::vector<TensorView> results;
      for (const TensorView& own : {args.append.latent, args.append.rope, args.q_rope}) {
        arena.download(results.emplace_back(host_.copy_of(inputs[results.size()])), own);
      }
      return results;
    };
    const std::vector got = run_on(tested_);
    compare(got, run_on(exact_));
    // Quantising would magnify a difference in the last bit, so the reference stores the same rows.
    append_on(exact_, got[0], got[1]);
    compare_caches();
  }

  void compare(const std::vector<TensorView>& got, const std::vector<TensorView>& exact) {
    for (std::size_t index = 0; index < got.size(); ++index) {
      RelativeError own;
      own.add(got[index], exact[index]);
      error_ = std::max(error_, own.value());
    }
  }

  void compare_caches() {
    const Cache got = tested_.cache.view(), exact = exact_.cache.view();
    RelativeError own;
    for (const std::int32_t slot : slots_) {
      for (int index = 0; index < config_.latent_dim + config_.rope_dim; ++index) {
        own.add(reference::stored_value(got, got.at_slot(slot), index),
                reference::stored_value(exact, exact.at_slot(slot), index));
      }
    }
    error_ = std::max(error_, own.value());
  }

  const Config& config_;
  int start_;
  int pages_;
  Arena host_;
  Side tested_, exact_;
  TensorView table_;
  std::vector<std::int32_t> slots_;
  double error_ = 0;
};

}  // namespace

std::vector<KernelCheck> check_device_ops(const OpsEntry& entry, const Config& config,
                                          Device device) {
  constexpr std::pair<Operation, void (OpsTrial::*)()> kTrials[] = {
      {Operation::locate, &OpsTrial::locate},
      {Operation::append, &OpsTrial::append},
      {Operation::fused_append, &OpsTrial::fused_append},
      {Operation::gather, &OpsTrial::gather},
      {Operation::keep_accepted, &OpsTrial::keep_accepted},
      {Operation::merge, &OpsTrial::merge}};
  std::vector<KernelCheck> checks;
  for (const auto& [operation, run] : kTrials) {
    KernelCheck check{message(entry.backend, "_", name_of(operation)), operation};
    try {
      OpsTrial trial(config, *entry.ops, device);
      (trial.*run)();
      check.error = trial.error();
      require_within(check.error, kExactErrorBound);
    } catch (const Error& error) {
      fail(check.name, " failed the self-check, and nothing can take its place: ", error.what());
    }
    checks.push_back(check);
  }
  return checks;
}

}  // namespace latentia::detail::checking
