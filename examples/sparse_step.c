/* One step of a sparse model in C99: the indexer picks two of five keys, and attention reads them.
 * On a GPU the calls are the same, with views of device memory, a 16-bit dtype and a stream. */
#include <latentia/latentia.h>
#include <stdio.h>
#include <stdlib.h>

enum { KEYS = 5, TOP_K = 2, HEADS = 4, LATENT = 512, ROPE = 64, INDEX_DIM = 128 };

static const latentia_device cpu = {LATENTIA_CPU, 0};

static void require(latentia_status status) {
  if (status == LATENTIA_OK) return;
  fprintf(stderr, "latentia: %s\n", latentia_last_error());
  exit(EXIT_FAILURE);
}

static latentia_tensor floats(void* data, int32_t rank, const int64_t* shape) {
  return latentia_dense(data, LATENTIA_FLOAT32, cpu, rank, shape);
}

static latentia_tensor integers(void* data, int32_t rank, const int64_t* shape) {
  return latentia_dense(data, LATENTIA_INT32, cpu, rank, shape);
}

/* Caches the request's index keys, and writes the slots of the best ones to `picked`. */
static void pick_keys(const latentia_tensor* slots, const latentia_tensor* picked) {
  latentia_indexer_config config = latentia_default_indexer_config();
  config.heads = 1;
  config.top_k = TOP_K;
  config.dtype = LATENTIA_FLOAT32;
  latentia_indexer* indexer;
  latentia_cache* cache;
  require(latentia_indexer_create(&config, cpu, NULL, NULL, &indexer));
  require(latentia_indexer_new_cache(indexer, 1, &cache));

  /* Keys 1 and 4 match the query best. */
  float k_values[KEYS][INDEX_DIM] = {{1}, {8}, {2}, {-9}, {4}};
  const latentia_tensor k = floats(k_values, 2, (int64_t[]){KEYS, INDEX_DIM});
  require(latentia_indexer_append(indexer, latentia_cache_tensor(cache), &k, slots, NULL));

  int32_t offsets[] = {0, 1}, lengths[] = {KEYS}, pages[] = {0};
  const latentia_tensor q_indptr = integers(offsets, 1, (int64_t[]){2});
  const latentia_tensor kv_lens = integers(lengths, 1, (int64_t[]){1});
  const latentia_tensor block_table = integers(pages, 2, (int64_t[]){1, 1});
  require(latentia_indexer_plan(indexer, &q_indptr, &kv_lens, &block_table, 1, 1, NULL));

  float q_values[INDEX_DIM] = {1}, weight = 1;
  const latentia_tensor q = floats(q_values, 3, (int64_t[]){1, 1, INDEX_DIM});
  const latentia_tensor weights = floats(&weight, 2, (int64_t[]){1, 1});
  require(latentia_indexer_select(indexer, &q, &weights, latentia_cache_tensor(cache), picked, true,
                                  NULL));
  require(latentia_indexer_check(indexer));
  latentia_cache_destroy(cache);
  latentia_indexer_destroy(indexer);
}

/* Caches the request's latents, and returns the first value of attention over the picked ones. */
static float attend(const latentia_tensor* slots, const latentia_tensor* picked) {
  latentia_config config = latentia_default_config();
  config.heads = HEADS;
  config.softmax_scale = 0.135234;
  config.dtype = LATENTIA_FLOAT32;
  latentia_attention* attention;
  latentia_cache* cache;
  require(latentia_attention_create(&config, cpu, NULL, NULL, &attention));
  require(latentia_attention_new_cache(attention, 1, &cache));
  const latentia_tensor* rows = latentia_cache_tensor(cache);

  float latent_values[KEYS][LATENT] = {{0}, {10}, {20}, {30}, {40}};
  float rope_values[KEYS][ROPE] = {{0}};
  const latentia_tensor latent = floats(latent_values, 2, (int64_t[]){KEYS, LATENT});
  const latentia_tensor rope = floats(rope_values, 2, (int64_t[]){KEYS, ROPE});
  require(latentia_attention_append(attention, rows, NULL, &latent, &rope, slots, NULL));

  /* A query of zeros weighs all keys alike, so the output is the mean of the picked latents. */
  float zeros[HEADS * LATENT] = {0}, out_values[HEADS * LATENT], lse_values[HEADS];
  const latentia_tensor q_latent = floats(zeros, 3, (int64_t[]){1, HEADS, LATENT});
  const latentia_tensor q_rope = floats(zeros, 3, (int64_t[]){1, HEADS, ROPE});
  const latentia_tensor out = floats(out_values, 3, (int64_t[]){1, HEADS, LATENT});
  const latentia_tensor lse = floats(lse_values, 2, (int64_t[]){1, HEADS});
  require(latentia_attention_sparse(attention, &q_latent, &q_rope, rows, NULL, picked, &out, &lse,
                                    NULL, NULL));
  require(latentia_attention_check(attention));
  latentia_cache_destroy(cache);
  latentia_attention_destroy(attention);
  return out_values[0];
}

int main(void) {
  int32_t slot_values[KEYS] = {0, 1, 2, 3, 4}, picks[TOP_K];
  const latentia_tensor slots = integers(slot_values, 1, (int64_t[]){KEYS});
  const latentia_tensor picked = integers(picks, 2, (int64_t[]){1, TOP_K});
  pick_keys(&slots, &picked);
  const float mean = attend(&slots, &picked);
  printf("Latentia %s picked slots %d and %d, whose mean is %g\n", latentia_version(), picks[0],
         picks[1], mean);
  return mean > 24.99F && mean < 25.01F ? EXIT_SUCCESS : EXIT_FAILURE;
}
