latentia_cuda_sources(cuda ops.cu)
