#include "latentia/indexer.hpp"

#include "c_api/boundary.hpp"

using namespace latentia;
using namespace latentia::c_api;

struct latentia_indexer {
  Indexer inner;
  std::string explanation;
};

namespace {

template <class Handle>
auto& inner(Handle* indexer) {
  return required("indexer", indexer).inner;
}

IndexerConfig config_from(const latentia_indexer_config* config) {
  const latentia_indexer_config& given = required("config", config);
  const IndexerConfig result{.heads = given.heads,
                             .top_k = given.top_k,
                             .dim = given.dim,
                             .dtype = dtype_from("config", given.dtype),
                             .cache_format = format_from(given.cache_format),
                             .page_size = given.page_size,
                             .max_batch = given.max_batch,
                             .max_tokens = given.max_tokens,
                             .max_context = given.max_context};
  validate(result);
  return result;
}

}  // namespace

latentia_indexer_config latentia_default_indexer_config() {
  constexpr IndexerConfig kDefault;
  static_assert(kDefault.dtype == DType::bfloat16 && kDefault.cache_format == CacheFormat::fp8);
  return {.heads = kDefault.heads,
          .top_k = kDefault.top_k,
          .dim = kDefault.dim,
          .dtype = LATENTIA_BFLOAT16,
          .cache_format = "fp8",
          .page_size = kDefault.page_size,
          .max_batch = kDefault.max_batch,
          .max_tokens = kDefault.max_tokens,
          .max_context = kDefault.max_context};
}

latentia_status latentia_indexer_cache_row_bytes(const latentia_indexer_config* config,
                                                 int64_t* bytes) {
  return guarded([&] { required("bytes", bytes) = cache_row_bytes(config_from(config)); });
}

latentia_status latentia_indexer_workspace_bytes(const latentia_indexer_config* config,
                                                 latentia_device device, size_t* bytes) {
  return guarded([&] {
    required("bytes", bytes) = workspace_bytes(config_from(config), device_from(device));
  });
}

latentia_status latentia_indexer_create(const latentia_indexer_config* config,
                                        latentia_device device, const char* backend,
                                        const latentia_tensor* workspace,
                                        latentia_indexer** indexer) {
  return create("indexer", indexer, [&] {
    return new latentia_indexer{Indexer(config_from(config), device_from(device),
                                        backend == nullptr ? "auto" : backend,
                                        LATENTIA_OPTIONAL_VIEW(workspace))};
  });
}

void latentia_indexer_destroy(latentia_indexer* indexer) { delete indexer; }

latentia_status latentia_indexer_new_cache(const latentia_indexer* indexer, int64_t pages,
                                           latentia_cache** keys) {
  return create("keys", keys, [&] { return cache_handle(inner(indexer).new_cache(pages)); });
}

latentia_status latentia_indexer_append(latentia_indexer* indexer, const latentia_tensor* keys,
                                        const latentia_tensor* k, const latentia_tensor* slots,
                                        void* stream) {
  return guarded([&] {
    inner(indexer).append(LATENTIA_VIEW(keys), LATENTIA_VIEW(k), LATENTIA_VIEW(slots), stream);
  });
}

latentia_status latentia_indexer_plan(latentia_indexer* indexer, const latentia_tensor* q_indptr,
                                      const latentia_tensor* kv_lens,
                                      const latentia_tensor* block_table, int32_t max_q_len,
                                      int32_t ratio, void* stream) {
  return guarded([&] {
    inner(indexer).plan(LATENTIA_VIEW(q_indptr), LATENTIA_VIEW(kv_lens), LATENTIA_VIEW(block_table),
                        {.max_q_len = max_q_len, .ratio = ratio}, stream);
  });
}

latentia_status latentia_indexer_select(latentia_indexer* indexer, const latentia_tensor* q,
                                        const latentia_tensor* weights, const latentia_tensor* keys,
                                        const latentia_tensor* picked, bool slots, void* stream) {
  return guarded([&] {
    inner(indexer).select(LATENTIA_VIEW(q), LATENTIA_VIEW(weights), LATENTIA_VIEW(keys),
                          LATENTIA_VIEW(picked), slots ? Picks::slots : Picks::positions, stream);
  });
}

latentia_status latentia_indexer_check(latentia_indexer* indexer) {
  return guarded([&] { inner(indexer).check(); });
}

latentia_status latentia_indexer_self_check(latentia_indexer* indexer, int32_t* barred) {
  return guarded([&] {
    int32_t& count = required("barred", barred);
    count = count_failures(inner(indexer).self_check());
  });
}

latentia_status latentia_indexer_explain(latentia_indexer* indexer, const char** text) {
  return guarded([&] {
    latentia_indexer& handle = required("indexer", indexer);
    handle.explanation = handle.inner.explain();
    required("text", text) = handle.explanation.c_str();
  });
}
