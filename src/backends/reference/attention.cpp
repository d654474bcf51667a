#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/reference/cache_rows.hpp"
#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"

namespace latentia::detail {
namespace reference {
namespace {

constexpr double kNoKeys = -std::numeric_limits<double>::infinity();

// A query or key, whose two parts may lie apart.
struct Parts {
  TensorView content;
  TensorView rope;
};

// softmax(scale * query . keys) . values for one query row, taking one key at a time.
class RowAttention {
 public:
  static std::size_t scratch_bytes(const Config& config, const DeviceInfo& /*device*/) {
    const int widest = std::max({config.latent_dim, config.nope_dim, config.value_dim});
    return 4 * sizeof(double) * static_cast<std::size_t>(widest + config.rope_dim);
  }

  RowAttention(const KernelContext& context, const Parts& query, std::size_t value_dim)
      : scale_(context.config.softmax_scale) {
    const auto key_dim = static_cast<std::size_t>(query.content.shape[0] + query.rope.shape[0]);
    query_ = {static_cast<double*>(static_cast<void*>(context.scratch)), key_dim};
    key_ = {query_.data() + key_dim, key_dim};
    value_ = {key_.data() + key_dim, value_dim};
    weighted_sum_ = {value_.data() + value_dim, value_dim};
    read_parts(query, query_);
    std::ranges::fill(weighted_sum_, 0.0);
  }

  void add(const Parts& key, const TensorView& value) {
    read_parts(key, key_);
    read(value, value_);
    accumulate();
  }

  // The absorbed form: a cache row is the key, and its leading part is the value.
  void add(const Cache& cache, StoredToken stored) {
    const CacheLayout& layout = cache.layout;
    if (layout.scaling == Scaling::none) {
      read(dense_view(stored.row, layout.tensor_dtype(), {}, {layout.tensor_width()}), key_);
    } else {
      for (std::int64_t index = 0; index < std::ssize(key_); ++index)
        key_[index] = stored_value(cache, stored, index);
    }
    std::ranges::copy(key_.first(value_.size()), value_.begin());
    accumulate();
  }

  [[nodiscard]] double largest_logit() const { return largest_; }

  // A sink takes its share of the softmax, and has no value.
  void write(const TensorView& out, const TensorView& lse, std::int64_t token, int head,
             double empty_lse = kNoKeys, double sink = kNoKeys) const {
    const TensorView row = at(out, token, head);
    const double total = total_weight_ + std::exp(sink - largest_);
    for (std::int64_t index = 0; index < row.shape[0]; ++index) {
      set(row, index, total_weight_ == 0 ? 0 : weighted_sum_[index] / total);
    }
    set(at(lse, token), head, total_weight_ == 0 ? empty_lse : largest_ + std::log(total_weight_));
  }

 private:
  void accumulate() {
    const double score =
        scale_ * std::transform_reduce(query_.begin(), query_.end(), key_.begin(), 0.0);
    // Weights are relative to the largest score so far, so that none overflows.
    const double largest = std::max(largest_, score);
    const double rescale = std::exp(largest_ - largest);
    const double weight = std::exp(score - largest);
    for (std::size_t index = 0; index < value_.size(); ++index) {
      weighted_sum_[index] = weighted_sum_[index] * rescale + weight * value_[index];
    }
    total_weight_ = total_weight_ * rescale + weight;
    largest_ = largest;
  }

  static void read_parts(const Parts& parts, std::span<double> values) {
    read(parts.content, values.first(parts.content.shape[0]));
    read(parts.rope, values.last(parts.rope.shape[0]));
  }

  double scale_;
  double largest_ = kNoKeys;
  double total_weight_ = 0;
  std::span<double> query_, key_, value_, weighted_sum_;
};

// Rows that no request owns stay like this.
void write_empty_rows(const TensorView& out, const TensorView& lse, double empty_lse = kNoKeys) {
  for (std::int64_t token = 0; token < out.shape[0]; ++token) {
    for (std::int64_t head = 0; head < out.shape[1]; ++head) fill(at(out, token, head), 0);
    fill(at(lse, token), empty_lse);
  }
}

// The causal mask is aligned at the bottom right: the last query sees every key.
std::int64_t visible_keys(std::int64_t query, std::int64_t queries, std::int64_t keys,
                          bool causal) {
  return causal ? keys - queries + query + 1 : keys;
}

// `slot_of(key)` is negative for a key that the token does not see.
template <class SlotOf>
void attend(const KernelContext& context, const DecodeArgs& args, std::int64_t token,
            std::int64_t keys, SlotOf slot_of) {
  const Config& config = context.config;
  for (int head = 0; head < config.heads; ++head) {
    RowAttention row(context, {at(args.q_latent, token, head), at(args.q_rope, token, head)},
                     config.latent_dim);
    for (std::int64_t key = 0; key < keys; ++key) {
      const std::int64_t slot = slot_of(key);
      if (slot < 0) continue;
      row.add(args.cache, args.cache.at_slot(static_cast<int>(slot)));
    }
    row.write(args.out, args.lse, token, head, args.empty_lse);
  }
}

class Decode final : public DecodeKernel {
 public:
  explicit Decode(KernelContext context) : context_(std::move(context)) {}

  void plan(const Batch& /*batch*/, Stream /*stream*/) override {}

  void decode(const Batch& batch, const DecodeArgs& args, Stream /*stream*/) override {
    const int page_size = context_.config.page_size;
    write_empty_rows(args.out, args.lse, args.empty_lse);
    const std::int64_t tokens = args.out.shape[0];
    RequestRows queries;
    for (std::int64_t request = 0; request < batch.kv_lens.shape[0]; ++request) {
      queries = request_rows(batch.q_indptr, request, tokens, FaultKind::q_indptr, context_.fault)
                    .owned(tokens, queries.end);
      const std::int64_t keys = get_integer(batch.kv_lens, request);
      const TensorView pages = at(batch.block_table, request);
      if (!keys_exist(args.cache, pages, request, keys, context_.config.max_context,
                      context_.fault))
        continue;
      for (std::int64_t query = 0; query < queries.size(); ++query) {
        const std::int64_t token = queries.begin + query;
        const std::int64_t first_new = keys - queries.size();
        const bool is_tree = batch.tree_mask.data != nullptr && queries.size() <= kMaxTreeTokens;
        const auto slot_of = [&](std::int64_t key) -> std::int64_t {
          if (is_tree && key >= first_new &&
              (get_integer(batch.tree_mask, token) >> (key - first_new) & 1) == 0) {
            return -1;
          }
          return get_integer(pages, key / page_size) * page_size + key % page_size;
        };
        attend(context_, args, token, visible_keys(query, queries.size(), keys, batch.causal),
               slot_of);
      }
    }
  }

 private:
  KernelContext context_;
};

class Sparse final : public SparseKernel {
 public:
  explicit Sparse(KernelContext context) : context_(std::move(context)) {}

  void sparse(const SparseArgs& args, Stream /*stream*/) override {
    const DecodeArgs& step = args.decode;
    for (std::int64_t token = 0; token < step.out.shape[0]; ++token) {
      for (int head = 0; head < context_.config.heads; ++head) {
        RowAttention row(context_, {at(step.q_latent, token, head), at(step.q_rope, token, head)},
                         absorbed_value_dim(context_.config));
        for (const KeyList& list : args.lists) add_keys(list, token, row);
        const double sink = args.sinks.data == nullptr ? kNoKeys : get(args.sinks, head);
        row.write(step.out, step.lse, token, head, step.empty_lse, sink);
        if (args.max_logits.data != nullptr)
          set(at(args.max_logits, token), head, row.largest_logit());
      }
    }
  }

 private:
  void add_keys(const KeyList& list, std::int64_t token, RowAttention& row) const {
    std::int64_t length = list.top_k();
    if (list.lengths.data != nullptr) length = std::min(length, get_integer(list.lengths, token));
    for (std::int64_t key = 0; key < length; ++key) {
      const std::int64_t slot = get_integer(at(list.indices, token), key);
      if (slot >= list.cache.slots()) {
        report(context_.fault, FaultKind::slot, token, slot);
      } else if (slot >= 0) {
        row.add(list.cache, list.cache.at_slot(static_cast<int>(slot)));
      }
    }
  }

  KernelContext context_;
};

class Prefill final : public PrefillKernel {
 public:
  explicit Prefill(KernelContext context) : context_(std::move(context)) {}

  void prefill(const PrefillArgs& args, Stream /*stream*/) override {
    write_empty_rows(args.out, args.lse);
    const std::int64_t tokens = args.out.shape[0];
    RequestRows queries;
    for (std::int64_t request = 0; request + 1 < args.q_indptr.shape[0]; ++request) {
      queries = request_rows(args.q_indptr, request, tokens, FaultKind::q_indptr, context_.fault)
                    .owned(tokens, queries.end);
      const RequestRows keys = request_rows(args.kv_indptr, request, args.v.shape[0],
                                            FaultKind::kv_indptr, context_.fault);
      if (!keys.lies_within(args.v.shape[0])) continue;
      for (std::int64_t query = 0; query < queries.size(); ++query) {
        attend(args, queries.begin + query, keys.begin,
               visible_keys(query, queries.size(), keys.size(), args.causal));
      }
    }
  }

 private:
  void attend(const PrefillArgs& args, std::int64_t token, std::int64_t first_key,
              std::int64_t keys) const {
    const Config& config = context_.config;
    for (int head = 0; head < config.heads; ++head) {
      const TensorView query = at(args.q, token, head);
      RowAttention row(
          context_,
          {slice(query, 0, config.nope_dim), slice(query, config.nope_dim, config.rope_dim)},
          config.value_dim);
      for (std::int64_t key = first_key; key < first_key + keys; ++key) {
        row.add({at(args.k_nope, key, head), at(args.k_rope, key)}, at(args.v, key, head));
      }
      row.write(args.out, args.lse, token, head);
    }
  }

  KernelContext context_;
};

template <class Implementation>
KernelEntry entry(std::string_view name, Operation operation, FeatureSet features) {
  return {
      .traits = {.name = name,
                 .backend = "reference",
                 .operation = operation,
                 .formats = kEveryFormat,
                 .features = features | FeatureSet{Feature::batch_invariant}},
      .limits = [](const Config&, const DeviceInfo& device) { return unless_cpu(device); },
      .scratch_bytes = RowAttention::scratch_bytes,
      .create =
          [](const KernelContext& context) { return std::make_unique<Implementation>(context); }};
}

}  // namespace
}  // namespace reference

std::vector<KernelEntry> reference_entries() {
  using namespace reference;
  return {entry<Decode>("reference_decode", Operation::decode,
                        {Feature::tree_mask, Feature::empty_lse}),
          entry<Sparse>("reference_decode", Operation::sparse, kSparseFeatures),
          entry<Prefill>("reference_prefill", Operation::prefill, {})};
}

KernelEntry reference_entry(Operation operation) {
  const std::vector<KernelEntry> entries = reference_entries();
  return *std::ranges::find(entries, operation,
                            [](const KernelEntry& entry) { return entry.traits.operation; });
}

}  // namespace latentia::detail
