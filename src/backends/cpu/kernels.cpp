#include "backends/cpu/kernels.hpp"

#include <functional>
#include <numbers>

#include "backends/cpu/access.hpp"
#include "backends/cpu/processor.hpp"
#include "backends/cpu/scheduler.hpp"
#include "base/message.hpp"

namespace latentia::detail {
namespace cpu {
namespace {

Row cache_key(const Cache& cache, StoredToken token) {
  return {.content = token.row,
          .rope = token.row + cache.layout.rope.offset,
          .value = token.row,
          .scales = token.scales};
}

class PagedKeys final : public KeySource {
 public:
  PagedKeys(const Batch& batch, const Cache& cache, const KernelContext& context)
      : pages_{cache, batch.block_table}, lengths_(batch.kv_lens), context_(context) {}

  [[nodiscard]] int count(int request) const override {
    const int length = element<std::int32_t>(lengths_, request);
    if (length > context_.config.max_context) {
      report(context_.fault, FaultKind::kv_len, request, length);
      return 0;
    }
    return pages_.check(request, 0, length, context_.fault) ? length : 0;
  }

  void locate(int request, int /*head*/, KeyBlock& block) const override {
    for (int i = 0; i < block.count; ++i) {
      block.rows[i] = cache_key(pages_.cache, pages_.token(request, block.first + i));
    }
  }

 private:
  PagedCache pages_;
  const TensorView& lengths_;
  const KernelContext& context_;
};

// Each token is a request, whose keys are the slots of its first list and then of its second.
class ListedKeys final : public KeySource {
 public:
  ListedKeys(const SparseArgs& args, FaultWord* fault) : lists_(args.lists), fault_(fault) {}

  [[nodiscard]] int count(int token) const override {
    return length(lists_[0], token) + length(lists_[1], token);
  }

  void locate(int token, int /*head*/, KeyBlock& block) const override {
    const int first_length = length(lists_[0], token);
    block.count = 0;
    for (int position = block.first; position < block.end; ++position) {
      const bool is_first = position < first_length;
      const KeyList& list = lists_[is_first ? 0 : 1];
      const int slot =
          element<std::int32_t>(list.indices, token, is_first ? position : position - first_length);
      if (slot >= list.cache.slots()) {
        report(fault_, FaultKind::slot, token, slot);
      } else if (slot >= 0) {
        block.rows[block.count++] = cache_key(list.cache, list.cache.at_slot(slot));
      }
    }
  }

 private:
  static int length(const KeyList& list, int token) {
    if (list.lengths.data == nullptr) return list.top_k();
    return std::clamp(element<std::int32_t>(list.lengths, token), 0, list.top_k());
  }

  const std::array<KeyList, 2>& lists_;
  FaultWord* fault_;
};

class DenseKeys final : public KeySource {
 public:
  DenseKeys(const PrefillArgs& args, FaultWord* fault) : args_(args), fault_(fault) {}

  [[nodiscard]] int count(int request) const override {
    const std::int64_t rows = args_.k_nope.shape[0];
    const RequestRows range =
        checked_rows(args_.kv_indptr, request, rows, FaultKind::kv_indptr, fault_);
    return range.lies_within(rows) ? range.size() : 0;
  }

  void locate(int request, int head, KeyBlock& block) const override {
    const std::int64_t first = element<std::int32_t>(args_.kv_indptr, request) + block.first;
    for (int i = 0; i < block.count; ++i) {
      block.rows[i] = {.content = address(args_.k_nope, first + i, head),
                       .rope = address(args_.k_rope, first + i),
                       .value = address(args_.v, first + i, head)};
    }
  }

 private:
  const PrefillArgs& args_;
  FaultWord* fault_;
};

HeadShape head_shape(const Variant& variant, const Config& config, bool absorbed) {
  return {.dtype = config.dtype,
          .content_dim = absorbed ? config.latent_dim : config.nope_dim,
          .rope_dim = config.rope_dim,
          .value_dim = absorbed ? absorbed_value_dim(config) : config.value_dim,
          .value_is_content = absorbed,
          .scale = static_cast<float>(config.softmax_scale * std::numbers::log2e),
          .key_layout = absorbed ? layout_of(config)
                                 : CacheLayout(format_of(CacheFormat::native), config.dtype,
                                               config.nope_dim, config.rope_dim),
          .in_pairs = variant.bfloat16_only};
}

class Decode final : public DecodeKernel {
 public:
  Decode(const Variant& variant, const KernelContext& context)
      : context_(context),
        scheduler_(*variant.instructions, head_shape(variant, context.config, true), context) {}

  // Cutting up the work costs too little to be worth keeping.
  void plan(const Batch& /*batch*/, Stream /*stream*/) override {}

  void decode(const Batch& batch, const DecodeArgs& args, Stream /*stream*/) override {
    const PagedKeys keys(batch, args.cache, context_);
    scheduler_.run({args.q_latent, args.q_rope, batch.q_indptr, args.out, args.lse, batch.causal,
                    keys, batch.tree_mask, args.cache.whole_scale(), args.empty_lse});
  }

 private:
  KernelContext context_;
  Scheduler scheduler_;
};

class Sparse final : public SparseKernel {
 public:
  Sparse(const Variant& variant, const KernelContext& context)
      : context_(context),
        scheduler_(*variant.instructions, head_shape(variant, context.config, true), context) {}

  void sparse(const SparseArgs& args, Stream /*stream*/) override {
    const DecodeArgs& step = args.decode;
    const ListedKeys keys(args, context_.fault);
    scheduler_.run({.q_content = step.q_latent,
                    .q_rope = step.q_rope,
                    .out = step.out,
                    .lse = step.lse,
                    .causal = false,
                    .keys = keys,
                    .key_scale = step.cache.whole_scale(),
                    .empty_lse = step.empty_lse,
                    .sinks = args.sinks,
                    .max_logits = args.max_logits});
  }

 private:
  KernelContext context_;
  Scheduler scheduler_;
};

class Prefill final : public PrefillKernel {
 public:
  Prefill(const Variant& variant, const KernelContext& context)
      : fault_(context.fault),
        scheduler_(*variant.instructions, head_shape(variant, context.config, false), context) {}

  void prefill(const PrefillArgs& args, Stream /*stream*/) override {
    TensorView q_rope = args.q;
    if (q_rope.data != nullptr) q_rope.data = address(args.q, 0) + row_bytes(args.k_nope);
    const DenseKeys keys(args, fault_);
    scheduler_.run({args.q, q_rope, args.q_indptr, args.out, args.lse, args.causal, keys});
  }

 private:
  FaultWord* fault_;
  Scheduler scheduler_;
};

Refusal limits(const Variant& variant, const Config& config, const DeviceInfo& device) {
  if (Refusal reason = variant.refusal(device)) return reason;
  if (variant.bfloat16_only && config.dtype != DType::bfloat16) {
    return message("dtype is ", name_of(config.dtype), "; it must be bfloat16");
  }
  return std::nullopt;
}

template <class Implementation>
KernelEntry entry(const Variant& variant, Operation operation, FeatureSet features) {
  const bool absorbed = operation != Operation::prefill;
  // Rounding a scaled value to bfloat16 would miss the error bound at large logits.
  const bool native_only = absorbed && variant.bfloat16_only;
  return {.traits = {.name = absorbed ? variant.decode_name : variant.prefill_name,
                     .backend = "cpu",
                     .operation = operation,
                     .formats = native_only ? FormatSet{CacheFormat::native} : kEveryFormat,
                     .features = features | FeatureSet{Feature::batch_invariant}},
          .limits = std::bind_front(limits, variant),
          .scratch_bytes =
              [=](const Config& config, const DeviceInfo& device) {
                return Scheduler::scratch_bytes(head_shape(variant, config, absorbed), device);
              },
          .create =
              [=](const KernelContext& context) {
                return std::make_unique<Implementation>(variant, context);
              }};
}

}  // namespace
}  // namespace cpu

std::vector<KernelEntry> cpu_entries() {
  using namespace cpu;
  std::vector<KernelEntry> entries;
  for (const Variant& variant : variants()) {
    entries.push_back(
        entry<Decode>(variant, Operation::decode, {Feature::tree_mask, Feature::empty_lse}));
    entries.push_back(entry<Sparse>(variant, Operation::sparse, kSparseFeatures));
    entries.push_back(entry<Prefill>(variant, Operation::prefill, {}));
  }
  return entries;
}

}  // namespace latentia::detail
