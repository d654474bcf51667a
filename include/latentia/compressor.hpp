// What DeepSeek-V4's layer does around `sparse`: it rotates rows, compresses groups of tokens into
// single rows, and lists the slots that each token attends to. All metadata stays on the device,
// and nothing is allocated, so a CUDA graph can capture every call.
#pragma once

#include <memory>
#include <optional>

#include "latentia/attention.hpp"

namespace latentia {

/// An RMS norm over a whole row, and then a rotation of the pairs (2i, 2i + 1) at the row's end.
struct RowTransform {
  TensorView inverse_frequencies;         ///< float32, one for each pair that turns.
  float rotary_scale = 1;                 ///< Multiplies the sines and cosines.
  bool inverse = false;                   ///< Turns the other way.
  std::optional<float> norm_epsilon;      ///< Without it, there is no norm.
  std::optional<TensorView> norm_weight;  ///< float32, one for each value of a row.
};

/// Transforms `rows` [T, H, D] in place, at `positions` [T] (int32 or int64). It rounds once.
void rotate(const TensorView& rows, const TensorView& positions, const RowTransform& transform,
            Stream stream = nullptr);

/// A step's tokens, as Attention::locate finds them.
struct PagedTokens {
  TensorView requests;   ///< [T] int32; negative for padding.
  TensorView positions;  ///< [T] int32
  TensorView table;      ///< [B, W] int32: each request's pages.
  int page_size = 0;     ///< The tokens that a page stands for.
};

// The next two give a page that is negative or missing the slot 2^31 - 1. That is outside every
// cache, so the call that uses the slot reports it.

/// Fills row t of int32 `slots` [T, N] with the slots of token t and of those before it, the newest
/// first and then -1. `lengths` [T] gets their number. The table is a ring: position p is in column
/// p / page_size % W. A table that is wide enough for the whole request never wraps.
void list_window(const PagedTokens& tokens, const TensorView& slots, const TensorView& lengths,
                 Stream stream = nullptr);

/// For a cache with a row for each `ratio` tokens. Int32 `new_slots` [T] gets the slot of the row
/// that a token completes, or -1. `lengths` [T] gets the number of rows that it sees, at most N,
/// and the leading entries of `slots` [T, N] get their slots. N may be 0.
void list_compressed(const PagedTokens& tokens, int ratio, const TensorView& new_slots,
                     const TensorView& slots, const TensorView& lengths, Stream stream = nullptr);

/// D is the width of a cached row, and C is D. If groups overlap, C is 2 D: a row then pools the
/// first halves of the previous group's tokens with the second halves of its own.
struct CompressInputs {
  TensorView values;         ///< [T, C]
  TensorView gates;          ///< [T, C]: the logits of a softmax over the group, for each channel.
  TensorView position_bias;  ///< [ratio, C] float32, added to the gates.
  TensorView positions;      ///< [T] int32: each token's place in its request.
  TensorView window;         ///< [T, N] from list_window, with N at least ratio * C / D.
  TensorView new_slots;      ///< [T] from list_compressed.
  RowTransform transform;    ///< A row is rotated at the position of its group's first token.
};

/// Writes compressed rows into the caches of an Attention or an Indexer.
class Compressor {
 public:
  Compressor(const Config& config, Device device);
  Compressor(const IndexerConfig& config, Device device);
  Compressor(Compressor&&) noexcept;
  Compressor& operator=(Compressor&&) noexcept;
  ~Compressor();

  [[nodiscard]] Device device() const;

  /// Stores the tokens' values and gates in `state` [window pages, page size, 2 C], at their slots
  /// in the window. Then each token that completes a group pools it from there, and writes the row
  /// to `cache`, whose page size is free. Nothing in the state is accumulated, so it is right for
  /// any request whose window is right. `cache` and `state` may be views of one pool, if no page in
  /// use is in both.
  void compress(const CacheView& cache, const TensorView& state, const CompressInputs& inputs,
                Stream stream = nullptr);

  /// Synchronises, and throws if a call has met a slot outside its cache since the last check.
  void check();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace latentia
