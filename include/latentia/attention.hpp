// Multi-head Latent Attention over a paged cache. Shapes use T query tokens, S keys, H heads and
// B requests.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "latentia/config.hpp"
#include "latentia/dispatch.hpp"
#include "latentia/error.hpp"
#include "latentia/key_share.hpp"
#include "latentia/tensor.hpp"

namespace latentia {

class Attention;

namespace detail {
struct Registry;
// From now on `decode` and `sparse` give a row without keys an LSE of +inf, as FlashMLA does.
void use_positive_empty_lse(Attention& attention);
}  // namespace detail

/// A view together with the memory behind it, which copies share.
struct Tensor : TensorView {
  std::shared_ptr<void> memory;
};

/// Where attention's results go.
struct Output {
  TensorView out;  ///< [T, H, width]
  TensorView lse;  ///< [T, H] float32 with any strides; natural logarithm.
};

/// One layer's paged cache. A TensorView converts to it.
struct CacheView {
  // NOLINTNEXTLINE(*-explicit-*)
  CacheView(const TensorView& rows, const std::optional<TensorView>& scale = {})
      : rows(rows), scale(scale) {}

  /// [pages, page_size, latent_dim + rope_dim] of the config's dtype, or, in the FP8 formats,
  /// uint8 [pages, page_size, cache_row_bytes(config)].
  TensorView rows;
  /// For CacheFormat::fp8 alone: one float32 on the device. Real value = stored * scale.
  std::optional<TensorView> scale;
};

struct PlanOptions {
  int max_q_len = 1;  ///< A hint for choosing a kernel: a wrong one costs speed only.
  bool causal = true;
  /// [T] int64, which narrows the causal mask: a token sees its request's j-th new token only if
  /// bit j of its word is set. A request of more than 64 new tokens is a plain chain.
  std::optional<TensorView> tree_mask;
  /// Requests whose table rows start with the same pages read them once, on back ends that gain
  /// from it. The pages of the keys before the new tokens must then not change until `decode`.
  bool shared_prefixes = false;
};

/// Where `locate` puts its results. A token that no request owns gets 0, -1 and -1.
struct TokenPlaces {
  TensorView positions;                ///< [T] int32
  TensorView slots;                    ///< [T] int64
  std::optional<TensorView> requests;  ///< [T] int32
};

struct LocateOptions {
  /// As for `plan`. A token's position then follows from its depth in the tree.
  std::optional<TensorView> tree_mask;
  KeyShare share;  ///< Other ranks' tokens get slot -1, and the table lists this rank's pages.
};

/// A second list of keys for `sparse`, in the same softmax as the first.
struct ExtraKeys {
  /// Of the first cache's format, and with its scale. It has its own page size.
  TensorView cache;
  TensorView indices;                 ///< [T, any] int32
  std::optional<TensorView> lengths;  ///< [T] int32
};

struct SparseOptions {
  /// [T] int32: only that many leading indices of a row count.
  std::optional<TensorView> lengths;
  /// [H] float32: the output is scaled by sigmoid(lse - sink). The LSE leaves the sink out.
  std::optional<TensorView> sinks;
  std::optional<ExtraKeys> extra;
  /// [T, H] float32 with any strides. It receives each row's largest logit, or -inf without keys.
  std::optional<TensorView> max_logits;
};

/// What `fused_append` does to its inputs before it stores them.
struct NormAndRotary {
  TensorView q_rope;               ///< [T, H, rope_dim]
  TensorView positions;            ///< [T] int32 or int64
  TensorView norm_weight;          ///< [latent_dim]
  TensorView inverse_frequencies;  ///< [rope_dim / 2] float32; unread for RotaryStyle::none.
  float norm_epsilon = 1e-6F;
  float rotary_scale = 1;  ///< Multiplies the sines and cosines.
  RotaryStyle rotary_style = RotaryStyle::interleaved;
};

/// Enough for every step within the limits of `config`, whichever kernels are chosen.
std::size_t workspace_bytes(const Config& config, Device device);

/// Serves one stream at a time. Once built, only `new_cache`, `check` and `self_check` allocate or
/// synchronise, so every other call can be captured in a CUDA graph. Calls from several threads
/// take turns, and `decode` throws if another thread has replaced the plan that this thread made.
class Attention {
 public:
  /// `workspace` is the caller's uint8 memory, which must outlive this; without it one is
  /// allocated.
  Attention(const Config& config, Device device, const Dispatch& dispatch = {},
            const std::optional<TensorView>& workspace = {});
  /// The same with other kernels than the library's own. `registry` must outlive this.
  Attention(const detail::Registry& registry, const Config& config, Device device,
            const Dispatch& dispatch = {}, const std::optional<TensorView>& workspace = {});
  Attention(Attention&& other) noexcept;
  Attention& operator=(Attention&& other) noexcept;
  ~Attention();

  [[nodiscard]] const Config& config() const;
  [[nodiscard]] Device device() const;

  /// Zeroed rows for a CacheView. The caller's own memory works as well.
  [[nodiscard]] Tensor new_cache(std::int64_t pages) const;

  /// Finds the positions and slots of a step's T tokens from the arguments of `plan`. It needs no
  /// plan. Padding, and the tokens of a request with a bad range or length, get no slot.
  void locate(const TensorView& q_indptr, const TensorView& kv_lens, const TensorView& block_table,
              const TokenPlaces& places, const LocateOptions& options = {},
              Stream stream = nullptr);

  /// Stores latent [T, latent_dim] and rope [T, rope_dim] at slots [T] (int32 or int64), where
  /// slot = page * page_size + offset. Negative slots are skipped.
  void append(const CacheView& cache, const TensorView& latent, const TensorView& rope,
              const TensorView& slots, Stream stream = nullptr);

  /// RMS-normalises `latent` and rotates `rope` and `steps.q_rope`, all in place, then appends.
  void fused_append(const CacheView& cache, const TensorView& latent, const TensorView& rope,
                    const TensorView& slots, const NormAndRotary& steps, Stream stream = nullptr);

  /// Fills rows kv_indptr[b] to kv_indptr[b + 1] of latent [S, latent_dim] and rope [S, rope_dim]
  /// with request b's keys from starts[b] on. Rows that get no key are zeroed.
  void gather(const CacheView& cache, const TensorView& block_table, const TensorView& starts,
              const TensorView& kv_indptr, const TensorView& latent, const TensorView& rope,
              Stream stream = nullptr);

  /// After a tree has been verified. Request b's keys from starts[b] (int32) on are its draft
  /// tokens; those whose bits are set in accepted[b] (int64) move to the front, in order.
  void keep_accepted(const TensorView& cache, const TensorView& block_table,
                     const TensorView& starts, const TensorView& accepted, Stream stream = nullptr);

  /// Once per step, for all layers. q_indptr [B + 1], kv_lens [B] and block_table [B, W] are int32
  /// on the device, and must live until the next plan, as must a tree mask. Lengths include the
  /// new tokens.
  void plan(const TensorView& q_indptr, const TensorView& kv_lens, const TensorView& block_table,
            const PlanOptions& options = {}, Stream stream = nullptr);

  /// The absorbed form: [T, H, latent_dim] and [T, H, rope_dim] give [T, H, latent_dim].
  void decode(const TensorView& q_latent, const TensorView& q_rope, const CacheView& cache,
              const Output& output, Stream stream = nullptr);

  /// The absorbed form, where each token attends to the slots in its row of indices [T, top_k]
  /// (int32). Negative ones are skipped. It needs no plan, and leaves the current one alone.
  /// With Config::rope_in_value the output is [T, H, latent_dim + rope_dim].
  void sparse(const TensorView& q_latent, const TensorView& q_rope, const CacheView& cache,
              const TensorView& indices, const Output& output, Stream stream = nullptr);
  void sparse(const TensorView& q_latent, const TensorView& q_rope, const CacheView& cache,
              const TensorView& indices, const Output& output, const SparseOptions& options,
              Stream stream = nullptr);

  /// The expanded form: q [T, H, nope_dim + rope_dim], k_nope [S, H, nope_dim], k_rope
  /// [S, rope_dim] and v [S, H, value_dim] give [T, H, value_dim]. It needs no plan.
  void prefill(const TensorView& q, const TensorView& k_nope, const TensorView& k_rope,
               const TensorView& v, const TensorView& q_indptr, const TensorView& kv_indptr,
               const Output& output, bool causal = true, Stream stream = nullptr);

  /// Synchronises, and throws if a kernel has met bad metadata since the last check.
  void check();

  /// Compares the kernels with the reference at this config's sizes. Those that fail are barred,
  /// and the next take over. That discards the plan, so call this before capturing graphs.
  /// Every operation is checked. The result lists decode, prefill and all failures, unless
  /// `list_all` asks for the others too.
  std::vector<KernelCheck> self_check();
  std::vector<KernelCheck> self_check(bool list_all);

  /// The kernel for the current plan; before any, for one request of one token.
  [[nodiscard]] std::string_view decode_kernel() const;
  /// Empty if none serves this config.
  [[nodiscard]] std::string_view sparse_kernel() const;
  /// Empty if none serves this config.
  [[nodiscard]] std::string_view prefill_kernel() const;
  /// Which kernels run for the current plan, and why not the others.
  [[nodiscard]] std::string explain() const;

 private:
  friend void detail::use_positive_empty_lse(Attention& attention);

  class State;
  std::unique_ptr<State> state_;
};

/// Joins attention over two disjoint sets of keys. A side whose LSE is infinite is ignored,
/// whatever its output holds. `merged` may be either side's own tensors.
void merge(const Output& a, const Output& b, const Output& merged, Stream stream = nullptr,
           std::string_view backend = "auto");

}  // namespace latentia
