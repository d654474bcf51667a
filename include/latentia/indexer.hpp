// The indexer of sparse models: it scores every key for each query token, and keeps the best.
// Shapes use T query tokens, H heads and B requests.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "latentia/attention.hpp"

namespace latentia {

struct IndexerPlanOptions {
  int max_q_len = 1;  ///< A hint for choosing a kernel: a wrong one costs speed only.
  int ratio = 1;      ///< The tokens that a key stands for: position p sees (p + 1) / ratio keys.
};

/// What `select` writes for a key.
enum class Picks : std::uint8_t {
  positions,  ///< Its place within its request.
  slots,      ///< page * page_size + offset, as Attention::sparse takes it.
};

/// Enough for every step within the limits of `config`, whichever kernel is chosen.
template <IsIndexerConfig Settings>
std::size_t workspace_bytes(const Settings& config, Device device);

/// This build's indexer kernels, and what dispatch makes of them. Nothing is built or run.
template <IsIndexerConfig Settings>
std::vector<KernelReport> explain(const Settings& config, Device device,
                                  const BatchShape& shape = {}, std::string_view backend = "auto");

/// Serves one stream at a time. Once built, only `new_cache`, `check` and `self_check` allocate or
/// synchronise, so every other call can be captured in a CUDA graph.
class Indexer {
 public:
  /// `backend` names a back end or a kernel. If it is "auto", LATENTIA_INDEXER_BACKEND and then
  /// LATENTIA_BACKEND are read. `workspace` is the caller's uint8 memory, which must outlive this;
  /// without it one is allocated.
  Indexer(const IndexerConfig& config, Device device, std::string_view backend = "auto",
          const std::optional<TensorView>& workspace = {});
  Indexer(Indexer&& other) noexcept;
  Indexer& operator=(Indexer&& other) noexcept;
  ~Indexer();

  [[nodiscard]] const IndexerConfig& config() const;
  [[nodiscard]] Device device() const;

  /// Zeroed [pages, page_size, dim] of the config's dtype, or for CacheFormat::fp8, uint8
  /// [pages, page_size, cache_row_bytes(config)]. The caller's own memory works as well.
  [[nodiscard]] Tensor new_cache(std::int64_t pages) const;

  /// Stores k [T, dim] at slots [T] (int32 or int64). Negative slots are skipped.
  void append(const TensorView& keys, const TensorView& k, const TensorView& slots,
              Stream stream = nullptr);

  /// Once per step, for all layers. q_indptr [B + 1], kv_lens [B] and block_table [B, W] are int32
  /// on the device, and must live until the next plan. Lengths count tokens, the new ones included.
  void plan(const TensorView& q_indptr, const TensorView& kv_lens, const TensorView& block_table,
            const IndexerPlanOptions& options = {}, Stream stream = nullptr);

  /// Fills picked [T, top_k] (int32) with each token's best keys, and then -1. A key's score is the
  /// sum over the heads of weights * max(0, q . key). q is [T, H, dim] in the config's dtype, or
  /// uint8 for e4m3; weights is [T, H] float32.
  void select(const TensorView& q, const TensorView& weights, const TensorView& keys,
              const TensorView& picked, Picks picks = Picks::positions, Stream stream = nullptr);

  /// Synchronises, and throws if a kernel has met bad metadata since the last check.
  void check();

  /// Compares the kernels with the reference at this config's sizes. Those that fail are barred,
  /// and the next take over. That discards the plan, so call this before capturing graphs.
  std::vector<KernelCheck> self_check();

  /// The kernel for the current plan; before any, for one request of one token.
  [[nodiscard]] std::string_view kernel() const;
  /// Which kernel runs for the current plan, and why not the others.
  [[nodiscard]] std::string explain() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace latentia
