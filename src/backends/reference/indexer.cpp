#include <algorithm>
#include <functional>
#include <numeric>
#include <span>

#include "backends/reference/cache_rows.hpp"
#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"
#include "base/request_rows.hpp"

namespace latentia::detail {
namespace reference {
namespace {

class Indexer final : public IndexerKernel {
 public:
  // The best keys, all heads of a query, one key, and the bytes of one rounded head.
  static std::size_t scratch_bytes(const IndexerConfig& config, const DeviceInfo& /*device*/) {
    return sizeof(ScoredKey) * (config.top_k + 1) +
           sizeof(double) * (config.heads + 1) * config.dim +
           rounded_query_layout(config).token_bytes();
  }

  explicit Indexer(const IndexerContext& context)
      : config_(context.config),
        fault_(context.fault),
        best_(static_cast<ScoredKey*>(static_cast<void*>(context.scratch))),
        query_(static_cast<double*>(static_cast<void*>(best_ + config_.top_k + 1))),
        key_(query_ + std::ptrdiff_t{config_.heads} * config_.dim, config_.dim),
        rounded_head_(static_cast<std::byte*>(static_cast<void*>(key_.data() + config_.dim))) {}

  void plan(const IndexerBatch& /*batch*/, Stream /*stream*/) override {}

  void select(const IndexerBatch& batch, const SelectArgs& args, Stream /*stream*/) override {
    const std::int64_t tokens = args.picked.shape[0];
    for (std::int64_t token = 0; token < tokens; ++token) std::ranges::fill(picks(args, token), -1);
    const auto requests = static_cast<int>(batch.kv_lens.shape[0]);
    RequestRows rows;
    for (int request = 0; request < requests; ++request) {
      rows = request_rows(batch.q_indptr, request, tokens, FaultKind::q_indptr, fault_)
                 .owned(tokens, rows.end);
      const std::int64_t length = get_integer(batch.kv_lens, request);
      const TensorView pages = at(batch.block_table, request);
      if (!keys_exist(args.keys, pages, request, length, config_.max_context, fault_, batch.ratio))
        continue;
      for (int token = rows.begin; token < rows.end; ++token) {
        select_row(args, token, pages,
                   visible_index_keys(static_cast<int>(length), rows.end - 1 - token, batch.ratio));
      }
    }
  }

 private:
  static std::span<std::int32_t> picks(const SelectArgs& args, std::int64_t token) {
    return {static_cast<std::int32_t*>(at(args.picked, token).data),
            static_cast<std::size_t>(args.picked.shape[1])};
  }

  [[nodiscard]] std::span<double> query(int head) const {
    return {query_ + std::ptrdiff_t{head} * config_.dim, key_.size()};
  }

  void read_head(const TensorView& given, std::span<double> values) const {
    if (given.dtype == DType::uint8) {
      const auto* codes = static_cast<const std::uint8_t*>(given.data);
      std::transform(codes, codes + config_.dim, values.begin(), from_e4m3);
    } else if (config_.cache_format == CacheFormat::native) {
      read(given, values);
    } else {
      const CacheLayout layout = rounded_query_layout(config_);
      const Cache rounded(dense_view(rounded_head_, DType::uint8, {}, {1, 1, layout.token_bytes()}),
                          layout);
      store_token(rounded, rounded.at_slot(0), given, slice(given, 0, 0));
      for (int index = 0; index < config_.dim; ++index)
        values[index] = stored_value(rounded, rounded.at_slot(0), index);
    }
  }

  [[nodiscard]] float score(const Cache& keys, int slot, const TensorView& weights) const {
    for (int index = 0; index < config_.dim; ++index)
      key_[index] = stored_value(keys, keys.at_slot(slot), index);
    double sum = 0;
    for (int head = 0; head < config_.heads; ++head) {
      const double product =
          std::transform_reduce(key_.begin(), key_.end(), query(head).begin(), 0.0);
      sum += get(weights, head) * (product < 0 ? 0 : product);
    }
    return static_cast<float>(sum);
  }

  void select_row(const SelectArgs& args, std::int64_t token, const TensorView& pages,
                  int keys) const {
    const int page_size = config_.page_size;
    const auto slot_of = [&](int key) {
      return static_cast<int>(get_integer(pages, key / page_size)) * page_size + key % page_size;
    };
    for (int head = 0; head < config_.heads; ++head)
      read_head(at(args.q, token, head), query(head));

    // A heap whose top is the worst of the best.
    int count = 0;
    for (int key = 0; key < keys; ++key) {
      best_[count++] = scored_key(score(args.keys, slot_of(key), at(args.weights, token)), key);
      std::push_heap(best_, best_ + count, std::greater());
      if (count > config_.top_k) std::pop_heap(best_, best_ + count--, std::greater());
    }
    std::sort_heap(best_, best_ + count, std::greater());

    std::transform(best_, best_ + count, picks(args, token).begin(), [&](ScoredKey key) {
      return args.slots ? slot_of(position_of(key)) : position_of(key);
    });
  }

  IndexerConfig config_;
  FaultWord* fault_;
  ScoredKey* best_;
  double* query_;
  std::span<double> key_;
  std::byte* rounded_head_;
};

}  // namespace
}  // namespace reference

IndexerEntry reference_indexer_entry() {
  return {
      .traits = {.name = "reference_indexer",
                 .backend = "reference",
                 .operation = Operation::indexer,
                 .formats = kIndexerFormats},
      .limits = [](const IndexerConfig&, const DeviceInfo& device) { return unless_cpu(device); },
      .scratch_bytes = reference::Indexer::scratch_bytes,
      .create =
          [](const IndexerContext& context) {
            return std::make_unique<reference::Indexer>(context);
          }};
}

}  // namespace latentia::detail
