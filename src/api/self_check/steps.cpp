// The step on which each attention operation is tried. Each has a long request, large logits and a
// request without keys. Whatever a kernel must not read holds NaN or -1.
#include <algorithm>
#include <limits>
#include <numeric>
#include <random>

#include "api/self_check/host_cache.hpp"
#include "api/self_check/trial.hpp"
#include "backends/reference/elements.hpp"
#include "base/message.hpp"

namespace latentia::detail::checking {
namespace {

constexpr double kLargeLogits = 30;

// What decode and sparse attention have in common.
class AbsorbedTrial : public Trial {
 protected:
  AbsorbedTrial(const Config& config, std::vector<Request> requests, int padding,
                FeatureSet features)
      : Trial(config, std::move(requests), padding, absorbed_value_dim(config)),
        features_(features),
        q_latent_(queries(config.latent_dim, config.latent_dim + config.rope_dim)),
        q_rope_(queries(config.rope_dim, config.latent_dim + config.rope_dim)) {}

  // For as many tokens as `output` has.
  [[nodiscard]] DecodeArgs decode_args(Arena& arena, const HostCache& cache,
                                       const Output& output) const {
    const std::int64_t tokens = output.out.shape[0];
    DecodeArgs args{.q_latent = arena.copy_of(leading(q_latent_, tokens)),
                    .q_rope = arena.copy_of(leading(q_rope_, tokens)),
                    .cache = cache.upload(arena),
                    .out = output.out,
                    .lse = output.lse};
    if (uses(Feature::empty_lse)) args.empty_lse = std::numeric_limits<float>::infinity();
    return args;
  }

  [[nodiscard]] bool uses(Feature feature) const { return features_.contains(feature); }

 private:
  FeatureSet features_;
  TensorView q_latent_, q_rope_;
};

class DecodeTrial final : public AbsorbedTrial {
 public:
  DecodeTrial(const Config& config, FeatureSet features)
      : AbsorbedTrial(config, requests_for(config.heads, features), 1, features),
        paging_(host_, lengths(), config.page_size),
        cache_(host_, config, paging_.pages),
        batch_{indptr(&Request::queries), host_.int32s(lengths()), paging_.block_table} {
    cache_.randomise(host_, paging_.slots);
    if (uses(Feature::tree_mask)) batch_.tree_mask = binary_trees();
    if (uses(Feature::shared_prefixes)) {
      // The second request's keys are the first of the first's.
      auto* table = static_cast<std::int32_t*>(batch_.block_table.data);
      std::copy_n(table, (requests_[1].keys - 1) / config.page_size + 1,
                  table + batch_.block_table.strides[0]);
    }
  }

 private:
  static std::vector<Request> requests_for(int heads, FeatureSet features) {
    if (features.contains(Feature::shared_prefixes))
      return {{1, 400}, {2, 330, kLargeLogits}, {1, 0}, {1, 9}};
    return features.empty() ? plain_requests(heads) : tree_requests();
  }

  static std::vector<Request> plain_requests(int heads) {
    // However few the heads, one request reaches every block of the widest tile, and the next tile.
    constexpr int kWidestTile = 256;
    const int queries = kWidestTile / heads + 1;
    return {{1, 1100}, {queries, 127 + queries, kLargeLogits}, {1, 0}, {2, 1}, {0, 9}};
  }

  // The first tree lies across the boundary of two key tiles, and the second has no context.
  static std::vector<Request> tree_requests() { return {{6, 67}, {3, 3}, {1, 0}}; }

  [[nodiscard]] std::vector<std::int32_t> lengths() const {
    std::vector<std::int32_t> keys;
    for (const Request& request : requests_) keys.push_back(request.keys);
    return keys;
  }

  TensorView binary_trees() {
    std::vector<std::int64_t> words;
    for (const Request& request : requests_) {
      const std::size_t root = words.size();
      for (int token = 0; token < request.queries; ++token) {
        const std::int64_t ancestors = token == 0 ? 0 : words[root + (token - 1) / 2];
        words.push_back(ancestors | std::int64_t{1} << token);
      }
    }
    words.resize(config_.max_tokens);
    return host_.list(DType::int64, words);
  }

  void launch(Kernel& kernel, Arena& arena, const Result& output, int requests) const override {
    Batch batch{arena.copy_of(leading(batch_.q_indptr, requests + 1)),
                arena.copy_of(leading(batch_.kv_lens, requests)),
                arena.copy_of(leading(batch_.block_table, requests))};
    if (batch_.tree_mask.data != nullptr) batch.tree_mask = arena.copy_of(batch_.tree_mask);
    batch.shared_prefixes = batch.always_shares = uses(Feature::shared_prefixes);
    const DecodeArgs args = decode_args(arena, cache_, output);
    auto& decode = static_cast<DecodeKernel&>(kernel);
    decode.plan(batch, nullptr);
    decode.decode(batch, args, nullptr);
  }

  Paging paging_;
  HostCache cache_;
  Batch batch_;
};

// Each token is a request. Its keys lie at random places in its list, with -1 between them.
class SparseTrial final : public AbsorbedTrial {
 public:
  SparseTrial(const Config& config, FeatureSet features)
      : AbsorbedTrial(config, {{1, kTopK}, {1, 130, kLargeLogits}, {1, 0}, {1, 1}}, 0, features),
        sinks_(host_.normal(DType::float32, {config.heads}, 3)) {
    add_list(kTopK, config.page_size);
    if (uses(Feature::extra)) add_list(70, 2);
  }

 private:
  static constexpr int kTopK = 300;

  struct List {
    HostCache cache;
    TensorView indices, lengths;
  };

  void add_list(int top_k, int page_size) {
    const HostCache cache(host_, config_.dtype, layout_of(config_), 2 * top_k / page_size + 1,
                          page_size);
    std::vector<std::int32_t> slots(cache.view().slots());
    std::iota(slots.begin(), slots.end(), 0);
    std::ranges::shuffle(slots, engine_);
    const std::int32_t poisoned_slot = slots.back();
    slots.resize(top_k);
    cache.randomise(host_, slots);

    const TensorView indices = host_.poisoned(DType::int32, {std::ssize(requests_), top_k});
    std::vector<std::int32_t> lengths;
    auto* list = static_cast<std::int32_t*>(indices.data);
    for (const Request& request : requests_) {
      const int length = uses(Feature::lengths) ? std::min(2 * request.keys, top_k - 7) : top_k;
      std::ranges::sample(slots, list, std::min(request.keys, length), engine_);
      std::shuffle(list, list + length, engine_);
      std::fill(list + length, list + top_k, poisoned_slot);
      lengths.push_back(length);
      list += top_k;
    }
    lists_.push_back({cache, indices, host_.int32s(lengths)});
  }

  void launch(Kernel& kernel, Arena& arena, const Result& output, int tokens) const override {
    const Output own{leading(output.out, tokens), leading(output.lse, tokens)};
    SparseArgs args{.decode = decode_args(arena, lists_[0].cache, own)};
    for (std::size_t index = 0; index < lists_.size(); ++index) {
      const List& list = lists_[index];
      KeyList& keys = args.lists.at(index);
      keys.cache = index == 0 ? args.decode.cache : list.cache.upload(arena);
      keys.indices = arena.copy_of(leading(list.indices, tokens));
      if (uses(Feature::lengths)) keys.lengths = arena.copy_of(leading(list.lengths, tokens));
    }
    if (uses(Feature::sinks)) args.sinks = arena.copy_of(sinks_);
    if (uses(Feature::max_logits)) args.max_logits = leading(output.max_logits, tokens);
    static_cast<SparseKernel&>(kernel).sparse(args, nullptr);
  }

  std::mt19937 engine_;
  TensorView sinks_;
  std::vector<List> lists_;
};

class PrefillTrial final : public Trial {
 public:
  explicit PrefillTrial(const Config& config)
      : Trial(config, {{130, 131}, {5, 390, kLargeLogits}, {1, 0}, {2, 1}, {0, 9}}, 1,
              config.value_dim) {
    const int key_dim = config.nope_dim + config.rope_dim;
    const int keys = total(&Request::keys);
    inputs_ = {queries(key_dim, key_dim),
               host_.normal(config.dtype, {keys, config.heads, config.nope_dim}),
               host_.normal(config.dtype, {keys, config.rope_dim}),
               host_.normal(config.dtype, {keys, config.heads, config.value_dim}),
               indptr(&Request::queries),
               indptr(&Request::keys)};
  }

 private:
  void launch(Kernel& kernel, Arena& arena, const Result& output, int requests) const override {
    static_cast<PrefillKernel&>(kernel).prefill(
        {arena.copy_of(inputs_.q), arena.copy_of(inputs_.k_nope), arena.copy_of(inputs_.k_rope),
         arena.copy_of(inputs_.v), arena.copy_of(leading(inputs_.q_indptr, requests + 1)),
         arena.copy_of(leading(inputs_.kv_indptr, requests + 1)), output.out, output.lse},
        nullptr);
  }

  PrefillArgs inputs_;
};

}  // namespace

FeatureSet call_features(const KernelTraits& traits) {
  FeatureSet features;
  for (const Feature feature : traits.features.members()) {
    // There is no default, so that the compiler asks how a new feature is to be tried.
    switch (feature) {
      case Feature::batch_invariant:
      case Feature::rope_in_value:
      case Feature::fp8_products:
      case Feature::shared_prefixes:  // It runs other code, and so has a trial of its own.
        break;
      case Feature::tree_mask:
      case Feature::lengths:
      case Feature::sinks:
      case Feature::extra:
      case Feature::max_logits:
      case Feature::empty_lse:
        features.insert(feature);
        break;
    }
  }
  return features;
}

std::unique_ptr<Trial> make_trial(Operation operation, const Config& config, FeatureSet features) {
  switch (operation) {
    case Operation::decode:
      return std::make_unique<DecodeTrial>(config, features);
    case Operation::sparse:
      return std::make_unique<SparseTrial>(config, features);
    case Operation::prefill:
      return std::make_unique<PrefillTrial>(config);
    default:
      fail("the self-check has no step for ", name_of(operation));
  }
}

}  // namespace latentia::detail::checking
