latentia_cuda_sources(portable decode.cu indexer.cu prefill.cu projection.cu)
