// Planning one step of a whole MLA layer on the host: which form each request takes, and how the
// keys of the expanded ones are cut to fit a fixed workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "latentia/config.hpp"

namespace latentia {

/// `sparse` is the absorbed form over the keys that an indexer picks.
enum class Form : std::uint8_t { absorbed, expanded, sparse };

/// The seconds that a unit of each kind of work takes on a device.
struct FormCosts {
  double absorbed_launch = 0;  ///< Using the absorbed form at all in a step.
  double absorb_flop = 0;      ///< Projecting queries into the latent space, and outputs back.
  double decode_flop = 0;
  double expanded_launch = 0;  ///< Each chunk of the expanded form.
  double gather_byte = 0;
  double expand_flop = 0;  ///< Projecting the latent up to keys and values.
  double prefill_flop = 0;
  int prefill_tile = 1;  ///< Prefill works on whole tiles of this many queries.
};

/// What benchmarks/form_costs.py measured for this type of device.
FormCosts measured_form_costs(DeviceType device);

/// The time that one request adds to a step, launches aside. `kv_len` includes the `q_len` new
/// keys. For the sparse form it counts the picked keys, and the indexer's time is left out.
double form_seconds(const Config& config, const FormCosts& costs, Form form, int q_len, int kv_len);

/// Byte offsets of a step's buffers, with T = max_tokens and S = chunk_tokens. The two forms run
/// one after the other, so their buffers overlap.
struct StepWorkspace {
  int chunk_tokens = 0;
  std::size_t bytes = 0;

  std::size_t positions = 0;  ///< [T] int32
  std::size_t slots = 0;      ///< [T] int64
  std::size_t query = 0;   ///< [T, H, nope + rope]: one form's rows, where they are not adjacent.
  std::size_t output = 0;  ///< [T, H, value]: likewise.
  std::size_t lse = 0;     ///< [T, H] float32

  std::size_t latent_query = 0;   ///< [T, H, latent]
  std::size_t latent_output = 0;  ///< [T, H, latent]

  std::size_t latent = 0;        ///< [S, latent]
  std::size_t rope = 0;          ///< [S, rope]
  std::size_t keys_values = 0;   ///< [S, H, nope + value]
  std::size_t chunk_output = 0;  ///< [T, H, value]
  std::size_t chunk_lse = 0;     ///< [T, H] float32
};

/// `chunk_tokens` is how many keys are expanded at a time: at least max_tokens.
StepWorkspace step_workspace(const Config& config, std::optional<int> chunk_tokens = {});

/// One round of gather, up-projection and prefill, over adjacent requests of the batch. Absorbed
/// requests among them have no queries and no keys.
struct Chunk {
  int first_request = 0;
  int first_query = 0;  ///< Among the expanded form's rows.
  std::vector<std::int32_t> q_indptr;
  std::vector<std::int32_t> kv_indptr;
  std::vector<std::int32_t> starts;  ///< Each request's first key in this chunk.
};

struct StepPlan {
  std::vector<Form> forms;                   ///< For each request.
  std::vector<std::int32_t> token_requests;  ///< For each token, its request.
  std::vector<std::int32_t> token_keys;      ///< For each token, its place among that one's keys.

  std::vector<std::int32_t> absorbed_rows;  ///< The tokens of each form, rising.
  std::vector<std::int32_t> expanded_rows;

  /// Attention::plan's arguments over absorbed_rows. Expanded requests are empty here.
  std::vector<std::int32_t> q_indptr;
  std::vector<std::int32_t> kv_lens;
  int max_q_len = 0;

  /// The first chunk is causal, and has every expanded row and every new key. The others hold
  /// earlier keys alone, need no mask, and are merged into it.
  std::vector<Chunk> chunks;

  /// Attention::locate's arguments: all the requests, whatever their forms.
  std::vector<std::int32_t> whole_q_indptr;
  std::vector<std::int32_t> whole_kv_lens;

  /// The sparse form's tokens, and Indexer::plan's arguments over them.
  std::vector<std::int32_t> sparse_rows;
  std::vector<std::int32_t> sparse_q_indptr;
  std::vector<std::int32_t> sparse_kv_lens;
  int sparse_max_q_len = 0;
};

struct StepOptions {
  FormCosts costs;
  std::optional<Form> form;  ///< Forces every request into one form.
  std::optional<int> chunk_tokens;
  /// A sparse model's top_k. Longer requests take the sparse form, whatever `form` says. An indexer
  /// would pick every key of the others, so they attend densely.
  std::optional<int> top_k = {};
};

/// `kv_lens` include the new tokens. Throws Error if the batch is past the config's limits.
StepPlan plan_step(const Config& config, const StepOptions& options,
                   std::span<const std::int64_t> q_lens, std::span<const std::int64_t> kv_lens);

}  // namespace latentia
