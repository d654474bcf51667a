// What a decode kernel reads to do its share of a plan. The key source, the mask, the products and
// the output each vary without the others.
#pragma once

#include "backends/cuda/keys/key_source.cuh"
#include "backends/cuda/keys/mask.hpp"
#include "backends/cuda/merge/output.cuh"
#include "latentia/config.hpp"

namespace latentia::detail::gpu {

// The queries, and what their products with the stored keys mean.
struct ProductParams {
  RowTensor q_latent, q_rope;
  const float* cache_scale;  // Only Scaling::per_cache has one.
  Divisor heads;
  CacheFormat format;
  int rope_dim;
  float scale_log2;  // The softmax scale, for powers of two.
};

struct DecodeParams {
  PlanView plan;
  FaultWord* fault;
  KeySource keys;
  Mask mask;
  ProductParams products;
  Output output;

  // False for an idle partition, and for all if a graph replays this decode after a plan for
  // another kernel, which the merge reports.
  __device__ bool has_work(const Piece& first) const {
    const int rows = first.rows;  // Read beside the header, not after it.
    return (plan.header->signature == plan.signature) & (rows > 0);
  }

  // Some thread must call this for each piece.
  __device__ void report_if_cut_short(const Piece& piece) const {
    if (piece.q_end > output.tokens) report(fault, FaultKind::q_indptr, piece.request, piece.q_end);
  }
};

}  // namespace latentia::detail::gpu
