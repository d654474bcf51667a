// The indexer on the CPU. Each thread takes whole rows, or in a step of fewer rows than threads a
// part of each row's keys. The selection is exact and written in order of position, so the result
// does not depend on which.
#include <omp.h>

#include <algorithm>
#include <array>
#include <functional>
#include <span>

#include "backends/cpu/access.hpp"
#include "backends/cpu/cache_rows.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/processor.hpp"
#include "base/request_rows.hpp"

namespace latentia::detail {
namespace cpu {
namespace {

constexpr int kBlockKeys = 48;

// The best top_k of the keys that are offered. It has room for twice as many, so that dropping the
// others costs a constant for each key.
class BestKeys {
 public:
  BestKeys(ScoredKey* memory, int top_k) : keys_(memory), top_k_(top_k) {}

  void clear() {
    count_ = 0;
    threshold_ = 0;
  }

  void offer(ScoredKey key) {
    if (key < threshold_) return;
    keys_[count_++] = key;
    if (count_ == 2 * top_k_) trim();
  }

  std::span<ScoredKey> trim() {
    if (count_ > top_k_) {
      std::nth_element(keys_, keys_ + top_k_ - 1, keys_ + count_, std::greater());
      threshold_ = keys_[top_k_ - 1];
      count_ = top_k_;
    }
    return {keys_, keys_ + count_};
  }

 private:
  ScoredKey* keys_;
  int top_k_;
  int count_ = 0;
  ScoredKey threshold_ = 0;
};

// Offsets into one thread's memory, in floats. Its best keys come first.
struct ThreadLayout {
  explicit ThreadLayout(const IndexerConfig& config)
      : heads(round_up(config.heads, kMaxLanes)),
        queries(
            padded_stride(2 * config.top_k * static_cast<int>(sizeof(ScoredKey) / sizeof(float)))),
        weights(queries + std::ptrdiff_t{heads} * config.dim),
        keys(weights + heads),
        products(keys + kBlockKeys * padded_stride(config.dim)),
        rounded_head(products + std::ptrdiff_t{kBlockKeys} * heads),
        end(rounded_head + padded_stride(config.dim + 1)) {}

  int heads;
  std::ptrdiff_t queries, weights, keys, products, rounded_head, end;
};

// One thread's share of the work. It starts a cache line, since it is written for every key.
class alignas(64) Scorer {
 public:
  Scorer(const InstructionSet& instructions, const IndexerConfig& config,
         const ThreadLayout& layout, float* memory)
      : instructions_(instructions),
        config_(config),
        tile_{config.heads,
              layout.heads,
              config.dim,
              memory + layout.queries,
              memory + layout.weights,
              memory + layout.keys,
              memory + layout.products},
        rounded_head_(reinterpret_cast<std::byte*>(memory + layout.rounded_head)),
        best_(reinterpret_cast<ScoredKey*>(memory), config.top_k) {}

  BestKeys& best() { return best_; }

  // Finds the best of a request's keys from `first` to `end` for one token.
  void score(const SelectArgs& args, const PagedCache& pages, int request, int token, int first,
             int end) {
    load_query(args, token);
    best_.clear();
    std::array<float, kBlockKeys> scores{};
    for (; first < end; first += kBlockKeys) {
      const int count = std::min(kBlockKeys, end - first);
      for (int i = 0; i < count; ++i) {
        widen(args.keys.layout, pages.token(request, first + i),
              tile_.keys + i * tile_.key_stride());
      }
      instructions_.score_keys(tile_, count, scores.data());
      for (int i = 0; i < count; ++i) best_.offer(scored_key(scores[i], first + i));
    }
  }

 private:
  void widen(const CacheLayout& layout, StoredToken token, float* values) const {
    if (!layout.latent.is_e4m3())
      return instructions_.widen(token.row, config_.dtype, config_.dim, values);
    for (int first = 0; first < config_.dim; first += layout.block_values) {
      instructions_.widen_e4m3(token.row + first, layout.scale_of(first, token.scales, 1),
                               std::min(layout.block_values, config_.dim - first), values + first);
    }
  }

  void load_query(const SelectArgs& args, int token) {
    const CacheLayout layout = rounded_query_layout(config_);
    const Cache rounded(dense_view(rounded_head_, DType::uint8, {}, {1, 1, layout.token_bytes()}),
                        layout);
    const CacheRows rounder(rounded, config_.dtype);
    float* const values = tile_.keys;
    std::fill(tile_.queries, tile_.weights + tile_.heads, 0.0F);
    for (int head = 0; head < config_.heads; ++head) {
      const std::byte* given = address(args.q, token, head);
      if (args.q.dtype == DType::uint8) {
        instructions_.widen_e4m3(given, 1, config_.dim, values);
      } else if (config_.cache_format == CacheFormat::native) {
        instructions_.widen(given, config_.dtype, config_.dim, values);
      } else {
        rounder.store(given, nullptr, rounded.at_slot(0));
        widen(layout, rounded.at_slot(0), values);
      }
      for (std::ptrdiff_t i = 0; i < config_.dim; ++i)
        tile_.queries[i * tile_.heads + head] = values[i];
      tile_.weights[head] = element<float>(args.weights, token, head);
    }
  }

  const InstructionSet& instructions_;
  IndexerConfig config_;
  IndexTile tile_;
  std::byte* rounded_head_;
  BestKeys best_;
};

class Indexer final : public IndexerKernel {
 public:
  static std::size_t scratch_bytes(const IndexerConfig& config, const DeviceInfo& device) {
    return sizeof(float) * ThreadLayout(config).end * device.multiprocessors;
  }

  Indexer(const InstructionSet& instructions, const IndexerContext& context)
      : config_(context.config), fault_(context.fault) {
    const ThreadLayout layout(config_);
    for (int thread = 0; thread < context.device.multiprocessors; ++thread) {
      scorers_.emplace_back(instructions, config_, layout,
                            reinterpret_cast<float*>(context.scratch) + thread * layout.end);
    }
  }

  void plan(const IndexerBatch& /*batch*/, Stream /*stream*/) override {}

  void select(const IndexerBatch& batch, const SelectArgs& args, Stream /*stream*/) override {
    const PagedCache pages{args.keys, batch.block_table};
    const auto tokens = static_cast<int>(args.picked.shape[0]);
#pragma omp parallel num_threads( \
    std::min(omp_get_max_threads(), static_cast <int>(scorers_.size())))
    {
#pragma omp for
      for (int token = 0; token < tokens; ++token)
        std::fill_n(picks(args, token), config_.top_k, -1);

      const auto requests = static_cast<int>(batch.kv_lens.shape[0]);
      RequestRows rows;
      for (int request = 0; request < requests; ++request) {
        rows = checked_rows(batch.q_indptr, request, tokens, FaultKind::q_indptr, fault_)
                   .owned(tokens, rows.end);
        const int length = element<std::int32_t>(batch.kv_lens, request);
        if (!keys_exist(pages, request, length, batch.ratio)) continue;
        const auto row_of = [&](int token) {
          return Row{args, pages, request, token,
                     visible_index_keys(length, rows.end - 1 - token, batch.ratio)};
        };
        if (tokens < omp_get_num_threads()) {
          for (int token = rows.begin; token < rows.end; ++token) select_together(row_of(token));
        } else {
#pragma omp for schedule(dynamic) nowait
          for (int token = rows.begin; token < rows.end; ++token) select_alone(row_of(token));
        }
      }
    }
  }

 private:
  struct Row {
    const SelectArgs& args;
    const PagedCache& pages;
    int request, token, keys;
  };

  static std::int32_t* picks(const SelectArgs& args, int token) {
    return &element<std::int32_t>(args.picked, token);
  }

  [[nodiscard]] bool keys_exist(const PagedCache& pages, int request, int length, int ratio) const {
    if (length < 0 || length > config_.max_context ||
        length / ratio > pages.block_table.shape[1] * config_.page_size) {
      report(fault_, FaultKind::kv_len, request, length);
      return false;
    }
    return pages.check(request, 0, length / ratio, fault_);
  }

  void select_alone(const Row& row) {
    Scorer& scorer = scorers_[omp_get_thread_num()];
    if (row.keys <= config_.top_k) return write_all(row);
    scorer.score(row.args, row.pages, row.request, row.token, 0, row.keys);
    write(row, scorer.best());
  }

  // The whole team calls it.
  void select_together(const Row& row) {
    const int thread = omp_get_thread_num();
    const int threads = omp_get_num_threads();
    if (row.keys <= config_.top_k) {
      if (thread == 0) write_all(row);
      return;
    }
    const auto bound = [&](std::int64_t part) {
      return static_cast<int>(row.keys * part / threads);
    };
    scorers_[thread].score(row.args, row.pages, row.request, row.token, bound(thread),
                           bound(thread + 1));
#pragma omp barrier
#pragma omp single
    {
      for (int other = 1; other < threads; ++other) {
        for (const ScoredKey key : scorers_[other].best().trim()) scorers_[0].best().offer(key);
      }
      write(row, scorers_[0].best());
    }
  }

  [[nodiscard]] int pick(const Row& row, int position) const {
    if (!row.args.slots) return position;
    const int page =
        element<std::int32_t>(row.pages.block_table, row.request, position / config_.page_size);
    return page * config_.page_size + position % config_.page_size;
  }

  // A row that keeps all its keys needs no scores.
  void write_all(const Row& row) const {
    for (int key = 0; key < row.keys; ++key) picks(row.args, row.token)[key] = pick(row, key);
  }

  void write(const Row& row, BestKeys& best) const {
    const std::span keys = best.trim();
    std::ranges::sort(keys, {}, position_of);
    std::ranges::transform(keys, picks(row.args, row.token),
                           [&](ScoredKey key) { return pick(row, position_of(key)); });
  }

  IndexerConfig config_;
  FaultWord* fault_;
  std::vector<Scorer> scorers_;  // One for each thread.
};

}  // namespace
}  // namespace cpu

std::vector<IndexerEntry> cpu_indexer_entries() {
  std::vector<IndexerEntry> entries;
  for (const cpu::Variant& variant : cpu::variants()) {
    if (variant.indexer_name.empty()) continue;
    entries.push_back(
        {.traits = {.name = variant.indexer_name,
                    .backend = "cpu",
                    .operation = Operation::indexer,
                    .formats = kIndexerFormats},
         .limits = [&variant](const IndexerConfig&,
                              const DeviceInfo& device) { return variant.refusal(device); },
         .scratch_bytes = cpu::Indexer::scratch_bytes,
         .create =
             [&variant](const IndexerContext& context) {
               return std::make_unique<cpu::Indexer>(*variant.instructions, context);
             }});
  }
  return entries;
}

}  // namespace latentia::detail
