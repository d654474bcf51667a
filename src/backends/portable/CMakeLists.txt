latentia_cuda_sources(portable decode.cu prefill.cu)
