// What a decode kernel reads to do its share of a plan. The key source, the mask, the products and
// the output each vary without the others.
#pragma once

#include "backends/cuda/keys/listed_keys.cuh"
#include "backends/cuda/keys/mask.hpp"
#include "backends/cuda/keys/paged_keys.cuh"
#include "backends/cuda/merge/output.cuh"
#include "backends/cuda/plan/sparse_plan.hpp"

namespace latentia::detail::gpu {

// The queries, and what their products with the stored keys mean.
struct ProductParams {
  RowTensor q_latent, q_rope;
  const float* cache_scale;  // Only Scaling::per_cache has one.
  Divisor heads;
  CacheFormat format;
  int latent_dim;
  int rope_dim;
  float scale_log2;  // The softmax scale, for powers of two.
};

// What does not depend on the key source.
struct DecodeParams {
  Mask mask;
  ProductParams products;
  Output output;

  // The partial results still need their places.
  static DecodeParams of(const Config& config, const DecodeArgs& args) {
    const Divisor heads(config.heads);
    return {.mask = {.heads = heads},
            .products = {.q_latent = RowTensor::of(args.q_latent),
                         .q_rope = RowTensor::of(args.q_rope),
                         .cache_scale = args.cache.scale,
                         .heads = heads,
                         .format = config.cache_format,
                         .latent_dim = config.latent_dim,
                         .rope_dim = config.rope_dim,
                         .scale_log2 = static_cast<float>(config.softmax_scale * kLog2OfE)},
            .output = {.out = RowTensor::of(args.out),
                       .lse = RowTensor::of(args.lse),
                       .heads = heads,
                       .tokens = static_cast<int>(args.q_latent.shape[0]),
                       .columns = absorbed_value_dim(config),
                       .empty_lse = args.empty_lse}};
  }

  // The same call for some of the tokens, which then count from zero.
  [[nodiscard]] DecodeParams of_tokens(int begin, int end) const {
    DecodeParams part = *this;
    for (RowTensor* tensor : {&part.products.q_latent, &part.products.q_rope, &part.output.out,
                              &part.output.lse, &part.output.max_logits}) {
      if (tensor->data != nullptr) tensor->data += begin * tensor->token_bytes;
    }
    part.output.tokens = end - begin;
    return part;
  }
};

// Decode's keys, and the pieces that the planner wrote.
struct PagedWork {
  PlanView plan;
  PagedKeys keys;
  int optional_signature = 0;  // PlanHeader::kStacked, if the call can run such a plan too.

  // False for an idle partition, and for all if a graph replays this decode after a plan for
  // another kernel, which the merge reports.
  __device__ bool has_work(const Piece& first) const {
    const int rows = first.rows;  // Read beside the header, not after it.
    return (plan.header->signature == plan.signature) & (rows > 0);
  }

  // Some thread must call this for each piece.
  __device__ void report_if_cut_short(const Piece& piece, int tokens) const {
    if (piece.q_end > tokens) report(keys.fault, FaultKind::q_indptr, piece.request, piece.q_end);
  }
};

// Sparse attention's keys, and the formula for its pieces.
struct ListedWork {
  SparsePlan plan;
  ListedKeys keys;

  // The plan must have such a piece.
  __device__ Piece piece(int round, int partition) const {
    Piece piece = plan.piece_at(round, partition);
    piece.second_list = keys.lists[0].length(piece.request);
    plan.fit(piece, piece.second_list + keys.lists[1].length(piece.request));
    return piece;
  }
};

template <class Work>
struct ParamsWith {
  DecodeParams decode;
  Work work;
};

inline bool can_start_early(const DeviceInfo& device) { return device.compute_capability >= 90; }

}  // namespace latentia::detail::gpu
