/* Latentia's C99 API. Each call does what its namesake in attention.hpp or indexer.hpp does, and
 * docs/attention.md gives the contracts. Shapes use T query tokens, S keys, H heads and B requests.
 *
 * No call throws. A pointer may be NULL only where it is called optional. A `stream` is a
 * cudaStream_t; NULL is the default stream, and the CPU ignores it. */
#ifndef LATENTIA_LATENTIA_H_
#define LATENTIA_LATENTIA_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LATENTIA_API __attribute__((visibility("default")))

typedef enum latentia_status {
  LATENTIA_OK = 0,
  LATENTIA_ERROR = 1,         /* A refused argument, bad metadata, or a failure of CUDA. */
  LATENTIA_OUT_OF_MEMORY = 2, /* On the host. */
  LATENTIA_INTERNAL_ERROR = 3
} latentia_status;

/* The message of this thread's last failed call. It stays valid until the next one fails. */
LATENTIA_API const char* latentia_last_error(void);

/* The library's version, such as "0.2.0". */
LATENTIA_API const char* latentia_version(void);

/* Tensors */

enum {
  LATENTIA_BFLOAT16,
  LATENTIA_FLOAT16,
  LATENTIA_FLOAT32,
  LATENTIA_INT32,
  LATENTIA_INT64,
  LATENTIA_UINT8
};
enum { LATENTIA_CPU, LATENTIA_CUDA };
enum { LATENTIA_MAX_RANK = 4 };

typedef struct latentia_device {
  int32_t type; /* LATENTIA_CPU or LATENTIA_CUDA */
  int32_t index;
} latentia_device;

/* A view of memory that the caller owns. Calls copy the view, so it may be a temporary. */
typedef struct latentia_tensor {
  void* data;
  int32_t dtype; /* FP8 values are LATENTIA_UINT8. */
  latentia_device device;
  int32_t rank;
  int64_t shape[LATENTIA_MAX_RANK];
  int64_t strides[LATENTIA_MAX_RANK]; /* In elements. */
} latentia_tensor;

/* A view of row-major memory without gaps. With a bad rank or shape, calls refuse the result. */
LATENTIA_API latentia_tensor latentia_dense(void* data, int32_t dtype, latentia_device device,
                                            int32_t rank, const int64_t* shape);

/* A zeroed cache that the library allocated. The caller's own memory works as well. */
typedef struct latentia_cache latentia_cache;

LATENTIA_API const latentia_tensor* latentia_cache_tensor(const latentia_cache* cache);
/* This and the other `destroy` functions accept NULL. */
LATENTIA_API void latentia_cache_destroy(latentia_cache* cache);

/* Attention */

typedef struct latentia_config {
  int32_t heads;        /* Required. */
  double softmax_scale; /* Required. */
  int32_t latent_dim, rope_dim, nope_dim, value_dim;
  int32_t dtype;
  const char* cache_format; /* Such as "native" or "fp8". */
  int32_t page_size, max_batch, max_tokens, max_context;
  bool batch_invariant, rope_in_value, power_of_two_scales, fp8_products;
} latentia_config;

/* DeepSeek's sizes, with the required fields at zero. */
LATENTIA_API latentia_config latentia_default_config(void);

LATENTIA_API latentia_status latentia_cache_row_bytes(const latentia_config* config,
                                                      int64_t* bytes);
LATENTIA_API latentia_status latentia_workspace_bytes(const latentia_config* config,
                                                      latentia_device device, size_t* bytes);

/* Each field is optional. The first three name a back end or a kernel to force. */
typedef struct latentia_dispatch {
  const char *backend, *decode_backend, *prefill_backend;
  const char* tuning_table; /* A file from `latentia tune`. */
} latentia_dispatch;

typedef struct latentia_attention latentia_attention;

/* `dispatch` and `workspace` are optional. The workspace is uint8, and must outlive the result. */
LATENTIA_API latentia_status latentia_attention_create(const latentia_config* config,
                                                       latentia_device device,
                                                       const latentia_dispatch* dispatch,
                                                       const latentia_tensor* workspace,
                                                       latentia_attention** attention);
LATENTIA_API void latentia_attention_destroy(latentia_attention* attention);

LATENTIA_API latentia_status latentia_attention_new_cache(const latentia_attention* attention,
                                                          int64_t pages, latentia_cache** cache);

/* Each field is optional, and zeros mean one rank that holds every key. */
typedef struct latentia_locate_options {
  const latentia_tensor*
      tree_mask;                   /* As for a plan. Positions then follow the depth in the tree. */
  const latentia_tensor* requests; /* [T] int32; receives each token's request. */
  int32_t rank, ranks, interleave; /* Key i of a request lives on rank i / interleave % ranks. */
} latentia_locate_options;

/* Fills positions [T] (int32) and slots [T] (int64) from the arguments of a plan. `options` is
 * optional. */
LATENTIA_API latentia_status latentia_attention_locate(
    latentia_attention* attention, const latentia_tensor* q_indptr, const latentia_tensor* kv_lens,
    const latentia_tensor* block_table, const latentia_tensor* positions,
    const latentia_tensor* slots, const latentia_locate_options* options, void* stream);

/* In the calls below, `scale` is the one float32 of an "fp8" cache, and NULL in other formats. */

/* Stores latent [T, latent_dim] and rope [T, rope_dim] at slots [T]. */
LATENTIA_API latentia_status latentia_attention_append(latentia_attention* attention,
                                                       const latentia_tensor* cache,
                                                       const latentia_tensor* scale,
                                                       const latentia_tensor* latent,
                                                       const latentia_tensor* rope,
                                                       const latentia_tensor* slots, void* stream);

enum { LATENTIA_ROTARY_NONE, LATENTIA_ROTARY_INTERLEAVED, LATENTIA_ROTARY_HALF_SPLIT };

typedef struct latentia_norm_and_rotary {
  const latentia_tensor* q_rope;      /* [T, H, rope_dim] */
  const latentia_tensor* positions;   /* [T] int32 or int64 */
  const latentia_tensor* norm_weight; /* [latent_dim] */
  const latentia_tensor*
      inverse_frequencies; /* [rope_dim / 2] float32; optional if nothing turns. */
  float norm_epsilon;
  float rotary_scale; /* Multiplies the sines and cosines, so it is usually 1. */
  int32_t rotary_style;
} latentia_norm_and_rotary;

/* RMS-normalises `latent` and rotates `rope` and `steps->q_rope`, all in place, then appends. */
LATENTIA_API latentia_status latentia_attention_fused_append(
    latentia_attention* attention, const latentia_tensor* cache, const latentia_tensor* scale,
    const latentia_tensor* latent, const latentia_tensor* rope, const latentia_tensor* slots,
    const latentia_norm_and_rotary* steps, void* stream);

/* Copies request b's keys from starts[b] on to rows kv_indptr[b] to kv_indptr[b + 1]. */
LATENTIA_API latentia_status
latentia_attention_gather(latentia_attention* attention, const latentia_tensor* cache,
                          const latentia_tensor* scale, const latentia_tensor* block_table,
                          const latentia_tensor* starts, const latentia_tensor* kv_indptr,
                          const latentia_tensor* latent, const latentia_tensor* rope, void* stream);

/* Keeps the draft tokens whose bits are set in accepted [B] (int64). */
LATENTIA_API latentia_status latentia_attention_keep_accepted(
    latentia_attention* attention, const latentia_tensor* cache, const latentia_tensor* block_table,
    const latentia_tensor* starts, const latentia_tensor* accepted, void* stream);

/* All zeros is the default. */
typedef struct latentia_plan_options {
  int32_t max_q_len; /* A hint for choosing a kernel. Zero counts as one. */
  bool non_causal;
  const latentia_tensor* tree_mask; /* [T] int64; optional. */
  bool shared_prefixes;             /* Requests that start with the same pages read them once. */
} latentia_plan_options;

/* q_indptr [B + 1], kv_lens [B] and block_table [B, W] are int32 on the device. Their memory, and a
 * tree mask's, must live until the next plan. `options` is optional. */
LATENTIA_API latentia_status latentia_attention_plan(
    latentia_attention* attention, const latentia_tensor* q_indptr, const latentia_tensor* kv_lens,
    const latentia_tensor* block_table, const latentia_plan_options* options, void* stream);

/* The absorbed form. q_latent and out are [T, H, latent_dim], q_rope is [T, H, rope_dim], and lse
 * is [T, H] float32. */
LATENTIA_API latentia_status latentia_attention_decode(
    latentia_attention* attention, const latentia_tensor* q_latent, const latentia_tensor* q_rope,
    const latentia_tensor* cache, const latentia_tensor* scale, const latentia_tensor* out,
    const latentia_tensor* lse, void* stream);

/* Each field is optional, but a second cache needs its indices. */
typedef struct latentia_sparse_options {
  const latentia_tensor* lengths; /* [T] int32: only that many leading indices count. */
  const latentia_tensor* sinks;   /* [H] float32 */
  const latentia_tensor *extra_cache, *extra_indices, *extra_lengths;
  const latentia_tensor* max_logits; /* [T, H] float32; receives each row's largest logit. */
} latentia_sparse_options;

/* The absorbed form over the slots in indices [T, top_k] (int32). `options` is optional. */
LATENTIA_API latentia_status latentia_attention_sparse(
    latentia_attention* attention, const latentia_tensor* q_latent, const latentia_tensor* q_rope,
    const latentia_tensor* cache, const latentia_tensor* scale, const latentia_tensor* indices,
    const latentia_tensor* out, const latentia_tensor* lse, const latentia_sparse_options* options,
    void* stream);

/* The expanded form: q [T, H, nope_dim + rope_dim], k_nope [S, H, nope_dim], k_rope [S, rope_dim]
 * and v [S, H, value_dim] give out [T, H, value_dim]. */
LATENTIA_API latentia_status latentia_attention_prefill(
    latentia_attention* attention, const latentia_tensor* q, const latentia_tensor* k_nope,
    const latentia_tensor* k_rope, const latentia_tensor* v, const latentia_tensor* q_indptr,
    const latentia_tensor* kv_indptr, const latentia_tensor* out, const latentia_tensor* lse,
    bool causal, void* stream);

/* Synchronises, and fails if a kernel has met bad metadata since the last check. */
LATENTIA_API latentia_status latentia_attention_check(latentia_attention* attention);

/* Compares the kernels with the reference, and counts those that failed and were barred. */
LATENTIA_API latentia_status latentia_attention_self_check(latentia_attention* attention,
                                                           int32_t* barred);

/* Which kernels run, and why not the others. The handle owns the text until the next such call. */
LATENTIA_API latentia_status latentia_attention_explain(latentia_attention* attention,
                                                        const char** text);

/* Joins attention over two disjoint sets of keys. `out` and `lse` may be either side's own. */
LATENTIA_API latentia_status latentia_merge(const latentia_tensor* out_a,
                                            const latentia_tensor* lse_a,
                                            const latentia_tensor* out_b,
                                            const latentia_tensor* lse_b,
                                            const latentia_tensor* out, const latentia_tensor* lse,
                                            void* stream);

/* The indexer of sparse models */

typedef struct latentia_indexer_config {
  int32_t heads; /* Required. */
  int32_t top_k; /* Required. */
  int32_t dim;
  int32_t dtype;
  const char* cache_format; /* "fp8" or "native" */
  int32_t page_size, max_batch, max_tokens, max_context;
} latentia_indexer_config;

/* DeepSeek's sizes, with the required fields at zero. */
LATENTIA_API latentia_indexer_config latentia_default_indexer_config(void);

LATENTIA_API latentia_status latentia_indexer_cache_row_bytes(const latentia_indexer_config* config,
                                                              int64_t* bytes);
LATENTIA_API latentia_status latentia_indexer_workspace_bytes(const latentia_indexer_config* config,
                                                              latentia_device device,
                                                              size_t* bytes);

typedef struct latentia_indexer latentia_indexer;

/* `backend` and `workspace` are optional. The workspace is uint8, and must outlive the result. */
LATENTIA_API latentia_status latentia_indexer_create(const latentia_indexer_config* config,
                                                     latentia_device device, const char* backend,
                                                     const latentia_tensor* workspace,
                                                     latentia_indexer** indexer);
LATENTIA_API void latentia_indexer_destroy(latentia_indexer* indexer);

LATENTIA_API latentia_status latentia_indexer_new_cache(const latentia_indexer* indexer,
                                                        int64_t pages, latentia_cache** keys);

/* Stores k [T, dim] at slots [T]. */
LATENTIA_API latentia_status latentia_indexer_append(latentia_indexer* indexer,
                                                     const latentia_tensor* keys,
                                                     const latentia_tensor* k,
                                                     const latentia_tensor* slots, void* stream);

/* The tensors are those of latentia_attention_plan. A key stands for `ratio` tokens, usually 1. */
LATENTIA_API latentia_status latentia_indexer_plan(latentia_indexer* indexer,
                                                   const latentia_tensor* q_indptr,
                                                   const latentia_tensor* kv_lens,
                                                   const latentia_tensor* block_table,
                                                   int32_t max_q_len, int32_t ratio, void* stream);

/* q [T, H, dim] and weights [T, H] (float32) give picked [T, top_k] (int32). It holds positions
 * within the request or, with `slots`, the indices that latentia_attention_sparse takes. */
LATENTIA_API latentia_status latentia_indexer_select(
    latentia_indexer* indexer, const latentia_tensor* q, const latentia_tensor* weights,
    const latentia_tensor* keys, const latentia_tensor* picked, bool slots, void* stream);

LATENTIA_API latentia_status latentia_indexer_check(latentia_indexer* indexer);
LATENTIA_API latentia_status latentia_indexer_self_check(latentia_indexer* indexer,
                                                         int32_t* barred);
LATENTIA_API latentia_status latentia_indexer_explain(latentia_indexer* indexer, const char** text);

#ifdef __cplusplus
}
#endif

#endif /* LATENTIA_LATENTIA_H_ */
